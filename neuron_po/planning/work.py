"""The FLOPs of a whole run: its examples are packed as training packs them, and each batch is counted."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np

from neuron_po.backends.eager import Backend
from neuron_po.backends.hardware import neuron_instance
from neuron_po.data.examples import Example
from neuron_po.data.pack.packing import WINDOW, Bin, Packer, Round
from neuron_po.data.schedule import Schedule, Step
from neuron_po.job import Job
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.planning.flops import BatchSize, FlopCounter
from neuron_po.planning.prices import price_list
from neuron_po.planning.setup import Setup

# Packing needs the tokens, so a run of more examples is scaled up from so many.
EXAMPLES_COUNTED = 2048
# Made-up examples are all alike, so few will do.
TOKENS_MADE_UP = 1 << 15


@dataclass(frozen=True)
class Flops:
    """Over all ranks, padding included."""

    reference: float
    steps: float
    evaluation: float

    @property
    def total(self) -> float:
        return self.reference + self.steps + self.evaluation


@dataclass(frozen=True)
class Sample:
    """Lists of examples that are each packed together. They stand for `total` examples."""

    groups: list[list[Example]]
    total: int

    @property
    def scale(self) -> float:
        return self.total / max(sum(map(len, self.groups)), 1)

    def joined(self, other: "Sample | None" = None) -> "Sample":
        """As one list, for a pass that packs across steps."""
        samples = [self, other] if other else [self]
        scale, examples = max(sample.scale for sample in samples) or 1, []
        for sample in samples:
            # Each keeps its share of the whole.
            examples += list(chain.from_iterable(sample.groups))[: math.ceil(round(sample.total / scale, 6))]
        return Sample([examples], sum(sample.total for sample in samples))


@dataclass(frozen=True)
class Demand:
    """What a run asks of the device, whatever the shape and the layout."""

    steps: int
    steps_per_epoch: int
    train: Sample
    first_epoch: Sample
    held_out: Sample
    mismatched: Sample
    """For a baseline: each step's prompts with other examples' answers."""
    held_out_mismatched: Sample

    @classmethod
    def of_data(cls, schedule: Schedule, most: int = EXAMPLES_COUNTED) -> "Demand":
        examples, count = schedule.examples, math.ceil(most / schedule.settings.batch_size)
        steps = [schedule[number] for number in range(min(schedule.steps, count))]
        evaluation = schedule.evaluation()[:count]
        seen, held_out = round(schedule.epoch(schedule.steps) * len(examples.train)), len(examples.eval)

        def own(steps: list[Step], total: int) -> Sample:
            return Sample([[examples[number] for number in step.examples] for step in steps], total)

        def mismatched(steps: list[Step], total: int) -> Sample:
            pairs = [zip(step.examples, step.partners, strict=True) for step in steps if step.partners is not None]
            return Sample([[examples.mismatched(*pair) for pair in step] for step in pairs], total if pairs else 0)

        # The reference pass takes examples in the order of their rows.
        in_order = Step(np.sort(np.concatenate([step.examples for step in steps[: schedule.steps_per_epoch]])), None)
        return cls(
            schedule.steps,
            schedule.steps_per_epoch,
            train=own(steps, seen),
            first_epoch=own([in_order], min(seen, len(examples.train))),
            held_out=own(evaluation, held_out),
            mismatched=mismatched(steps, seen),
            held_out_mismatched=mismatched(evaluation, held_out),
        )

    @classmethod
    def of_sizes(cls, job: Job, train: int, held_out: int, prompt: int, answers: list[int]) -> "Demand":
        """Examples of one size, which share nothing with one another."""
        batch = job.train.batch_size
        steps_per_epoch = math.ceil(train / batch)
        steps = job.train.max_steps or math.ceil(job.train.num_train_epochs * steps_per_epoch)
        seen = steps // steps_per_epoch * train + steps % steps_per_epoch * batch

        def made_up(total: int, together: int) -> Sample:
            examples = [
                Example(np.full(prompt, number), [np.full(length, number + n) for n, length in enumerate(answers)])
                for number in range(0, min(total, together) * len(answers), len(answers))
            ]
            return Sample([examples], total)

        step, baseline = min(batch, train, EXAMPLES_COUNTED), job.objective.needs_baseline
        window = min(WINDOW, math.ceil(TOKENS_MADE_UP / (prompt + sum(answers))))
        return cls(
            steps,
            steps_per_epoch,
            train=made_up(seen, step),
            first_epoch=made_up(min(seen, train), window),
            held_out=made_up(held_out, window),
            mismatched=made_up(seen * baseline, step),
            held_out_mismatched=made_up(held_out * baseline, step),
        )


class _Passes:
    """What it costs to run one model over examples."""

    def __init__(self, setup: Setup, model_spec: ModelSpec) -> None:
        job, backend, self.layout = setup.job, Backend(setup.choice), setup.layout
        self.trims, format = backend.skips_padding, setup.sizer.format_of(model_spec)
        self.format = format.as_one_row() if self.trims else format
        self.packer = Packer(self.format, job.packing, self.layout.data, backend.most_tokens or math.inf)
        self.counter = FlopCounter(model_spec, self.layout.tensor, job.train.gradient_checkpointing, job.answers)

    def score(self, sample: Sample) -> float:
        """Group by group."""
        return sample.scale * sum(self._cost(self.counter.forward, *each) for each in self._rounds(sample))

    def score_all(self, sample: Sample) -> float:
        """Packed across steps, a window at a time."""
        (examples,), window = sample.joined().groups, WINDOW * self.layout.data
        windows = Sample([examples[start : start + window] for start in range(0, len(examples), window)], sample.total)
        if sample.scale <= 1 or self.trims:
            return self.score(windows)
        # A sample's last round and last row are emptier than the whole set's, so the other rows are scaled up.
        rounds = [(one, self._cost(self.counter.forward, one, group)) for one, group in self._rounds(windows)]
        rows = [(len(row.members), cost) for one, cost in rounds for row in one.bins]
        members, cost = np.sum(rows[:-1] or rows, axis=0) / (1, self.format.rows * self.layout.data)
        least = min(cost for _, cost in rounds)
        return math.ceil(round(sample.total / members * cost / least, 6)) * least

    def train(self, sample: Sample, scores_first: bool, loss_is_on_host: bool) -> float:
        """A long chain is scored before its gradient is taken, for its loss and for its keys and values."""
        total = 0.0
        for one, group in self._rounds(sample):
            again = one.length > 1 if loss_is_on_host else one.is_long
            total += (scores_first + again) * self._cost(self.counter.forward, one, group)
            total += self._cost(self.counter.with_gradient, one, group)
        return sample.scale * total

    def _rounds(self, sample: Sample) -> Iterator[tuple[Round, list[Example]]]:
        return ((one, group) for group in sample.groups if group for one in self.packer.rounds(group))

    def _cost(self, count: Callable[[BatchSize], float], one: Round, group: list[Example]) -> float:
        if self.trims:
            return self.layout.tensor * sum(count(_trimmed(row, group)) for row in one.bins)
        # Ranks with nothing to do run filler.
        first, later = (count(self.counter.fixed_size(self.format, is_later)) for is_later in (False, True))
        return self.layout.world * (first + (one.length - 1) * later)


def _trimmed(row: Bin, group: list[Example]) -> BatchSize:
    """Without padding, a token attends to about half of its own example."""
    sizes = np.array([group[member].size for member in row.members])
    scored = sum(int((answer >= 0).sum()) for member in row.members for answer in group[member].answers)
    return BatchSize(row.tokens, float(np.average(sizes, weights=sizes)) / 2, scored)


def count(setup: Setup, demand: Demand) -> Flops:
    objective, policy = setup.job.objective, _Passes(setup, setup.model_spec)
    scores_first = objective.couples_examples or setup.router_coefficient > 0
    steps = policy.train(demand.train, scores_first, objective.couples_examples) + policy.score(demand.mismatched)
    held_out = policy.score_all(demand.held_out)
    evaluations = _evaluations(setup.job, demand)
    evaluation = evaluations * (held_out + policy.score(demand.held_out_mismatched))
    if objective.reference_sync:
        # Once the reference has moved, it is scored anew.
        moved = max(1 - objective.reference_sync[0] / demand.steps, 0)
        steps += moved * policy.score(demand.train)
        evaluation += math.ceil(moved * (evaluations - 1)) * held_out
    reference = 0.0
    if objective.needs_reference:
        model = _Passes(setup, setup.reference) if setup.reference else policy
        reference = model.score_all(demand.first_epoch.joined(demand.held_out))
        reference += model.score_all(demand.mismatched.joined(demand.held_out_mismatched))
    return Flops(reference, steps, evaluation)


def _evaluations(job: Job, demand: Demand) -> int:
    """Before the first step, at each interval, and after the last step."""
    every = job.train.intervals(demand.steps, demand.steps_per_epoch).eval
    return 1 + math.ceil(demand.steps / (every or demand.steps))


def describe_work(setup: Setup, schedule: Schedule) -> dict[str, Any]:
    """What a run keeps of its work and its machine, from which its share of the peak and its cost follow."""
    choice, layout, here = setup.choice, setup.layout, neuron_instance()
    return {
        "flops": asdict(count(setup, Demand.of_data(schedule))),
        "backend": choice.name,
        "precision": choice.precision,
        "instance": here.kind if here and choice.chip else None,
        "nodes": layout.world // layout.per_node,
        "world_size": layout.world,
        "tensor_parallel_size": layout.tensor,
        "peak": choice.chip and price_list().peak(choice.chip, choice.precision, layout.world),
    }
