"""Run the engine over a list of examples: pack them, take this rank's chains, and gather every rank's scores."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from neuron_po import console
from neuron_po.data.examples import Example
from neuron_po.data.pack.batches import Chain, build_chain
from neuron_po.data.pack.packing import WINDOW, Packer, Round
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.engine import Engine, LossTerms, Scores, Seed
from neuron_po.engine.loss import StepLoss
from neuron_po.engine.programs import COLUMNS
from neuron_po.engine.state import AdapterState
from neuron_po.errors import Refused
from neuron_po.objectives.base import Objective


@dataclass
class Work:
    """Examples, packed. A part is an example or, where the batch format cannot hold that, one of its answers."""

    examples: Sequence[Example]
    parts: list[tuple[int, slice]]
    """Each part's example, and which of its answers it has."""
    chains: list[Chain]
    """This rank's. Their members count among the parts."""
    answers: int
    """The answer slots of each example in the results."""

    @property
    def splits_examples(self) -> bool:
        return any(answers.start for _, answers in self.parts)


@dataclass
class Gathered:
    """The same on every rank."""

    sums: np.ndarray
    """[examples, answers, COLUMNS], and after those columns each token's log-probability, if that was asked for."""
    router_load: np.ndarray | None = None


class Passes:
    def __init__(self, engine: Engine, objective: Objective, packing: bool, ranks: Ranks) -> None:
        self.engine, self.objective, self.packing, self.ranks = engine, objective, packing, ranks
        self.backend, self.mesh = engine.backend, engine.backend.mesh
        self.window = WINDOW * self.mesh.data_size

    def packer(self, examples: Sequence[Example]) -> Packer:
        format = self.engine.format
        if self.backend.skips_padding and examples:
            format = format.grown_for(
                answers=self.answer_slots(examples),
                example_tokens=max(example.size for example in examples),
                sequence_tokens=max(len(one.prompt) + max(map(len, one.answers)) for one in examples),
                can_chain=self.engine.spec.model_spec.takes_forest,
            )
        return Packer(format, self.packing, self.mesh.data_size, self.backend.max_batch_tokens or math.inf)

    def answer_slots(self, examples: Sequence[Example]) -> int:
        least = self.objective.takes.answers if self.backend.skips_padding else self.engine.format.answers
        return max([least, *(len(example.answers) for example in examples)])

    def prepare(
        self,
        examples: Sequence[Example],
        rounds: list[Round] | None = None,
        skipped: Collection[int] = (),
        temperature: float = 1.0,
    ) -> Work:
        """`rounds` are some of `packer(examples).rounds(examples)`. The examples in `skipped` are not run."""
        parts = [(n, part) for n, one in enumerate(examples) if n not in skipped for part in self._parts_of(one)]
        listed = [Example(examples[number].prompt, examples[number].answers[answers]) for number, answers in parts]
        packer, tail_weight, chains = self.packer(listed), self.objective.tail_weight, []
        for one in packer.rounds(listed) if rounds is None else rounds:
            rows = one.rows_of(self.mesh.data_rank, self.mesh.data_size)
            # Filler only keeps lock-step devices in step.
            if rows or self.backend.choice.chip:
                chains.append(build_chain(packer.format, listed, rows, one.length, one.is_long, tail_weight))
                chains[-1].temperature = temperature
        return Work(examples, parts, chains, self.answer_slots(examples))

    def _parts_of(self, example: Example) -> list[slice]:
        format, count = self.engine.format, len(example.answers)
        is_too_long = format.kind == "trees" and example.size > format.example_tokens
        if format.scored_tokens and sum(scored := example.scored_tokens()) > format.scored_tokens:
            if max(scored) > format.scored_tokens or self.objective.tail_weight != 1:
                raise Refused(f"scored_tokens: an example's answers have {sum(scored)} tokens. Add scored_tokens=null.")
            is_too_long = True
        # Where shapes may change, single answers keep a large group's rows short.
        splits = self.objective.takes.whole_groups or not self.backend.skips_padding
        if not (splits and (count > format.answers or is_too_long)):
            return [slice(0, count)]
        if self.objective.tail_weight != 1:
            raise Refused(f"loss.ld_alpha: a pair has {example.size} tokens and must fit whole. Raise `context`.")
        return [slice(answer, answer + 1) for answer in range(count)]

    def scored_tokens(self, examples: Sequence[Example]) -> np.ndarray:
        """[examples, answers], with 0 where there is no answer."""
        counts = np.zeros((len(examples), self.answer_slots(examples)))
        needs_context = self.engine.format.kind != "encoder" and not self.objective.is_reward_model
        for row, example in zip(counts, examples, strict=True):
            row[: len(example.answers)] = example.scored_tokens(needs_context)
        return counts

    def score(self, state: AdapterState, work: Work, seed: Seed = None, tokens: int = 0) -> Gathered:
        """`tokens` is the length of the longest answer, where each token's log-probability is wanted."""
        seeded = zip(work.chains, self._seeds(work, seed), strict=True)
        return self.gather(work, [self.engine.score(state, chain, its_seed) for chain, its_seed in seeded], tokens)

    def accumulate(
        self,
        state: AdapterState,
        work: Work,
        loss: StepLoss,
        gradient: np.ndarray | None,
        seed: Seed,
        router_weights: np.ndarray | None,
    ) -> list[Scores]:
        """`gradient` is that of a loss which the host has taken over the whole step."""
        results = []
        for chain, its_seed in zip(work.chains, self._seeds(work, seed), strict=True):
            members = [work.parts[member][0] for member in chain.members]
            its_loss: LossTerms | np.ndarray
            if gradient is not None:
                its_loss = np.zeros((len(members), chain.answers, gradient.shape[-1]))
                for own, member in zip(its_loss, chain.members, strict=True):
                    part = gradient[work.parts[member]]
                    own[: len(part)] = part
            elif chain.is_long:
                # No row holds a whole example, so no graph can take its loss.
                its_loss, _ = loss.differentiate(self.engine.score(state, chain, its_seed).sums(), members)
            else:
                its_loss = loss.terms(members)
            results.append(self.engine.accumulate(state, chain, its_loss, its_seed, router_weights))
        return results

    def _seeds(self, work: Work, seed: Seed) -> list[Seed]:
        """The same for all ranks of one model, and nothing to save: they follow from the step."""
        return [seed and [*seed, self.mesh.data_rank, place] for place in range(len(work.chains))]

    def gather(self, work: Work, results: list[Scores], tokens: int = 0) -> Gathered:
        sums = np.zeros((len(work.examples), work.answers, COLUMNS + tokens))
        # The ranks of one model hold the same scores.
        own = results if self.mesh.tensor_rank == 0 else []
        for scores in own:
            for member, found in zip(scores.chain.members, scores.sums(tokens), strict=True):
                number, answers = work.parts[member]
                sums[number, answers] = found[: answers.stop - answers.start]
        gathered = Gathered(self.ranks.sum(sums))
        if self.engine.spec.balances_routers:
            loads = [load.cpu().numpy() for scores in own for load in scores.router_loads]
            # If any rank has a chain the first does, so it knows the shape.
            shape = self.ranks.share(loads[0].shape if loads else None)
            gathered.router_load = self.ranks.sum(sum(loads, np.zeros(shape))) if shape else None
        return gathered

    def score_all(
        self, state: AdapterState, examples: Sequence[Example], label: str, tokens: int = 0, temperature: float = 1.0
    ) -> Gathered:
        """Any number of examples, a window at a time."""
        sums, loads = np.zeros((len(examples), self.answer_slots(examples), COLUMNS + tokens)), []
        with console.progress(label, len(examples)) as advance:
            for start in range(0, len(examples), self.window):
                work = self.prepare(examples[start : start + self.window], temperature=temperature)
                part = self.score(state, work, tokens=tokens)
                sums[start : start + self.window, : work.answers] = part.sums
                loads += [] if part.router_load is None else [part.router_load]
                advance(len(work.examples))
        return Gathered(sums, np.sum(loads, 0) if loads else None)
