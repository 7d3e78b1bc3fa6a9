"""The work of a whole run: its examples are packed as training packs them, and each batch is counted."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from neuron_po.backends.eager import Backend
from neuron_po.backends.hardware import neuron_instance
from neuron_po.data.examples import Example
from neuron_po.data.pack.format import BatchFormat
from neuron_po.data.pack.packing import WINDOW, Bin, Packer, Round
from neuron_po.data.pack.paths import paths_of, places_in_trie
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.planning.cost import BatchSize, Cost, CostModel
from neuron_po.planning.demand import Demand, Sample
from neuron_po.planning.placement import Placement, Rates
from neuron_po.planning.spent import STEP_PHASES

Work = dict[str, Cost]
"""By phase, over all ranks, padding included."""


def count_work(placement: Placement, demand: Demand) -> Work:
    policy = _Passes(placement, placement.model_spec)
    reference = _Passes(placement, placement.reference) if placement.reference else policy
    # Before the first step, at each interval, and after the last step.
    every = placement.job.train.intervals(demand.steps, demand.steps_per_epoch).eval
    at_intervals = math.ceil(demand.steps / (every or demand.steps)) - 1
    evaluations = demand.sweep.evaluations(at_intervals) if demand.sweep else at_intervals + 2
    count = _on_policy_work if demand.answer_tokens else _offline_work
    work = count(placement, demand, policy, reference, evaluations)
    work["steps"] += demand.steps * placement.layout.world * policy.costs.update()
    runs = demand.sweep.runs_of_steps if demand.sweep else 1
    return {phase: runs * cost if phase in STEP_PHASES else cost for phase, cost in work.items()}


def _offline_work(
    placement: Placement, demand: Demand, policy: "_Passes", model: "_Passes", evaluations: float
) -> Work:
    """`model` is the reference."""
    objective, held_out = placement.job.objective, policy.score_all(demand.held_out)
    steps = policy.train(demand.train) + policy.score(demand.mismatched)
    evaluation = evaluations * (held_out + policy.score(demand.held_out_mismatched))
    if objective.reference_sync:
        # Once the reference has moved, it is scored anew.
        moved = max(1 - objective.reference_sync[0] / demand.steps, 0)
        steps += moved * policy.score(demand.train)
        evaluation += math.ceil(moved * (evaluations - 1)) * held_out
    reference = Cost()
    if objective.needs_reference:
        reference = model.score_all(demand.first_epoch.joined(demand.held_out))
        reference += model.score_all(demand.mismatched.joined(demand.held_out_mismatched))
    return {"reference": reference, "steps": steps, "evaluation": evaluation}


def _on_policy_work(
    placement: Placement, demand: Demand, policy: "_Passes", model: "_Passes", evaluations: float
) -> Work:
    """The reference, `model`, scores each step's answers as they come. The reward's own work is not counted."""
    job, objective = placement.job, placement.job.objective
    train, held_out = (prompts.answered(job, demand.answer_tokens) for prompts in (demand.train, demand.held_out))
    share_sampled = 1 / getattr(objective, "iterations", 1)

    def besides_the_policy(answered: Sample) -> Cost:
        # A baseline's mismatched answers are as many and as long as the others.
        baseline = objective.needs_baseline * policy.score(answered)
        return baseline + objective.needs_reference * (1 + objective.needs_baseline) * model.score(answered)

    prefill, decode = _sampling(placement, policy.costs, demand.train, demand.answer_tokens)
    held_out_prefill, held_out_decode = _sampling(placement, policy.costs, demand.held_out, demand.answer_tokens)
    return {
        "reference": Cost(),
        "steps": policy.train(train) + share_sampled * (prefill + besides_the_policy(train)),
        "evaluation": evaluations * (held_out_prefill + policy.score(held_out) + besides_the_policy(held_out)),
        "sampling": share_sampled * decode,
        "evaluation_sampling": evaluations * held_out_decode,
    }


def _sampling(placement: Placement, costs: CostModel, prompts: Sample, tokens: int) -> tuple[Cost, Cost]:
    """The prompts' pass, and the decoding of answers of so many tokens. Each copy of the model takes its share."""
    rollout, layout, decoding = placement.job.sampling, placement.layout, placement.decoding
    prefill = decode = Cost()
    for group in filter(None, prompts.groups):
        own = math.ceil(len(group) / layout.data)
        prompt_tokens = math.ceil(own * np.mean([len(one.prompt) for one in group]))
        if decoding and placement.has_fixed_shapes:
            row = replace(costs.fixed_size(), scored=0)
            prefill += math.ceil(prompt_tokens / row.tokens) * costs.score(row)
            step = costs.decode(decoding.slots, decoding.tokens, placement.pool_tokens)
        else:
            prefill += costs.score(BatchSize(prompt_tokens, prompt_tokens / own / 2, scored=0))
            step = costs.decode(min(rollout.slots, own * rollout.n), tokens // 2, prompt_tokens)
        decode += math.ceil(own * rollout.n / rollout.slots) * tokens * step
    return prompts.scale * layout.world * prefill, prompts.scale * layout.world * decode


def least_seconds(work: Work, rates: Rates) -> dict[str, float]:
    """By phase: the time of its busiest engine."""
    return {phase: max(rates.seconds(cost).values()) for phase, cost in work.items()}


def describe_work(placement: Placement, demand: Demand) -> dict[str, Any]:
    """What a run keeps of its work and its machine, from which its share of the peak and its cost follow."""
    choice, layout, rates, here = placement.choice, placement.layout, placement.rates, neuron_instance()
    work = count_work(placement, demand)
    return {
        "flops": {phase: cost.flops for phase, cost in work.items()},
        "least_seconds": rates and least_seconds(work, rates),
        "seconds_by_engine": rates and rates.seconds(sum(work.values(), Cost())),
        "backend": choice.name,
        "precision": choice.precision,
        "instance": here.kind if here and choice.chip else None,
        "nodes": layout.world // layout.per_node,
        "world_size": layout.world,
        "tensor_parallel_size": layout.tensor,
        "peak": rates and rates.flops,
    }


@dataclass(frozen=True)
class Fill:
    """Of one epoch on fixed shapes, over all data-parallel ranks."""

    batches: int
    written: int
    """Tokens, with a prompt counted once for each answer."""
    shared: int
    """Tokens, with every shared prefix counted once in a row."""
    scored: int
    """Those of them that need logits."""
    slots: int


def measure_fill(placement: Placement, epoch: Sample) -> Fill:
    format, ranks = placement.format, placement.layout.data
    packer, batches, written, shared, scored = Packer(format, placement.job.packing, ranks), 0, 0, 0, 0
    for step in (_fitting(format, group) for group in epoch.groups):
        written += sum(len(example.prompt) + len(answer) for example in step for answer in example.answers)
        for one in packer.rounds(step):
            batches += one.length * ranks
            for row in one.bins:
                paths = [path for member in row.members for path in paths_of(step[member], format)]
                for trie in [paths] if format.kind == "trees" else [[path] for path in paths]:
                    places = places_in_trie(trie)
                    shared += max(int(laid.max(initial=-1)) for laid in places) + 1
                    scored += len(
                        np.unique(np.concatenate([laid[path.scored] for laid, path in zip(places, trie, strict=True)]))
                    )
    batches, written, shared, scored = (round(count * epoch.scale) for count in (batches, written, shared, scored))
    return Fill(batches, written, shared, scored, batches * math.prod(format.shape))


class _Passes:
    """What it costs to run one model over examples."""

    def __init__(self, placement: Placement, model_spec: ModelSpec) -> None:
        self.layout, self.trims = placement.layout, not placement.has_fixed_shapes
        self.costs, format = placement.cost_model(model_spec), placement.format_of(model_spec)
        self.format = format.as_one_row() if self.trims else format
        preferred_tokens = Backend(placement.choice).max_batch_tokens or math.inf
        self.packer = Packer(self.format, placement.job.packing, self.layout.data, preferred_tokens)
        self.couples_examples = placement.job.objective.couples_examples
        self.scoring, self.accumulating = cache(self.costs.score), cache(self.costs.accumulate)

    def score(self, sample: Sample) -> Cost:
        """Group by group."""
        return sample.scale * sum((self._cost(self.scoring, *each) for each in self._rounds(sample)), Cost())

    def score_all(self, sample: Sample) -> Cost:
        """Packed across steps, a window at a time."""
        (examples,), window = sample.joined().groups, WINDOW * self.layout.data
        windows = Sample([examples[start : start + window] for start in range(0, len(examples), window)], sample.total)
        if sample.scale <= 1 or self.trims:
            return self.score(windows)
        # A sample's last round and last row are emptier than the whole set's, so the other rows are scaled up.
        rounds = [(one, self._cost(self.scoring, one, group)) for one, group in self._rounds(windows)]
        rows = [(len(row.members), cost) for one, cost in rounds for row in one.bins]
        members, costs = zip(*rows[:-1] or rows, strict=True)
        total = sample.total / sum(members) / (self.format.rows * self.layout.data) * sum(costs, Cost())
        # Rounds come whole.
        least = min(cost.flops for _, cost in rounds)
        return math.ceil(round(total.flops / least, 6)) * least / total.flops * total

    def train(self, sample: Sample) -> Cost:
        """A loss over the whole step, and a long chain, are scored before their gradient is taken."""
        total = Cost()
        for one, group in self._rounds(sample):
            is_split = not self.trims and not any(group is own for own in sample.groups)
            is_on_host = self.couples_examples or is_split
            again = one.length > 1 if is_on_host else one.is_long
            # The routers' loss is over the whole step too.
            total += ((is_on_host or self.format.keeps_last_token) + again) * self._cost(self.scoring, one, group)
            total += self._cost(self.accumulating, one, group)
        return sample.scale * total

    def _rounds(self, sample: Sample) -> Iterator[tuple[Round, list[Example]]]:
        groups = (_fitting(self.format, group) for group in sample.groups if group)
        return ((one, group) for group in groups for one in self.packer.rounds(group))

    def _cost(self, program: Callable[[BatchSize], Cost], one: Round, group: list[Example]) -> Cost:
        if self.trims:
            return self.layout.tensor * sum((program(_trimmed(row, group)) for row in one.bins), Cost())
        # Ranks with nothing to do run filler.
        first, later = (program(self.costs.fixed_size(is_later)) for is_later in (False, True))
        return self.layout.world * (first + (one.length - 1) * later)


def _fitting(format: BatchFormat, group: list[Example]) -> list[Example]:
    """Sampled answers that are too long to be one example are run one by one. Otherwise the same list."""
    if format.kind != "trees" or all(example.size <= format.example_tokens for example in group):
        return group
    return [Example(example.prompt, [answer]) for example in group for answer in example.answers]


def _trimmed(row: Bin, group: list[Example]) -> BatchSize:
    """Without padding, a token attends to about half of its own example."""
    sizes = np.array([group[member].size for member in row.members])
    scored = sum(int((answer >= 0).sum()) for member in row.members for answer in group[member].answers)
    return BatchSize(row.tokens, float(np.average(sizes, weights=sizes)) / 2, scored)
