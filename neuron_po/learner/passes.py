"""Run the engine over a list of examples: pack them, take this rank's chains, and gather every rank's scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from neuron_po import console
from neuron_po.data.examples import Example, Examples
from neuron_po.data.pack.batches import Chain, build_chain
from neuron_po.data.pack.packing import WINDOW, Packer, Round
from neuron_po.data.schedule import Step
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.engine import Engine, LossTerms, Scores, Seed
from neuron_po.engine.loss import StepLoss
from neuron_po.engine.programs import COLUMNS
from neuron_po.objectives.base import Objective

# The first two of an answer's `COLUMNS`.
SCORE, LOGP = 0, 1


@dataclass
class Work:
    examples: Sequence[Example]
    chains: list[Chain]
    """This rank's."""


@dataclass
class Gathered:
    """The same on every rank."""

    sums: np.ndarray
    """[examples, answers, COLUMNS]"""
    router_load: np.ndarray | None = None


class Passes:
    def __init__(self, engine: Engine, objective: Objective, packing: bool, ranks: Ranks) -> None:
        self.engine, self.objective, self.ranks = engine, objective, ranks
        self.backend, self.mesh, self.format = engine.backend, engine.backend.mesh, engine.format
        self.packer = Packer(self.format, packing, self.mesh.data_size, self.backend.most_tokens or math.inf)
        self.window = WINDOW * self.mesh.data_size

    def prepare(self, examples: Sequence[Example], rounds: list[Round] | None = None) -> Work:
        chains = []
        for one in self.packer.rounds(examples) if rounds is None else rounds:
            rows = one.rows_of(self.mesh.data_rank, self.mesh.data_size)
            # Filler only keeps lock-step devices in step.
            if rows or self.backend.choice.chip:
                tail_weight = self.objective.tail_weight
                chains.append(build_chain(self.format, examples, rows, one.length, one.is_long, tail_weight))
        return Work(examples, chains)

    def scored_tokens(self, examples: Sequence[Example]) -> np.ndarray:
        """[examples, answers], with 0 where there is no answer."""
        counts = np.zeros((len(examples), self.format.answers))
        needs_context = self.format.kind != "encoder" and not self.objective.is_reward_model
        for row, example in zip(counts, examples, strict=True):
            row[: len(example.answers)] = example.scored_tokens(needs_context)
        return counts

    def score(self, work: Work, seed: Seed = None, adapter: Tensor | None = None) -> Gathered:
        seeded = zip(work.chains, self._seeds(work, seed), strict=True)
        return self.gather(work, [self.engine.score(chain, its_seed, adapter) for chain, its_seed in seeded])

    def accumulate(
        self, work: Work, loss: StepLoss, weights: np.ndarray | None, seed: Seed, router_weights: np.ndarray | None
    ) -> list[Scores]:
        """`weights` is the gradient of a loss that the host has taken over the whole step."""
        results = []
        for chain, its_seed in zip(work.chains, self._seeds(work, seed), strict=True):
            its_loss: LossTerms | np.ndarray
            if weights is not None:
                its_loss = weights[chain.members]
            elif chain.is_long:
                # No row holds a whole example, so no graph can take its loss.
                its_loss, _ = loss.differentiate(self.engine.score(chain, its_seed).sums(), chain.members)
            else:
                its_loss = loss.terms(chain.members)
            results.append(self.engine.accumulate(chain, its_loss, its_seed, router_weights))
        return results

    def _seeds(self, work: Work, seed: Seed) -> list[Seed]:
        """The same for all ranks of one model, and nothing to save: they follow from the step."""
        return [seed and [*seed, self.mesh.data_rank, place] for place in range(len(work.chains))]

    def gather(self, work: Work, results: list[Scores]) -> Gathered:
        sums = np.zeros((len(work.examples), self.format.answers, COLUMNS))
        # The ranks of one model hold the same scores.
        own = results if self.mesh.tensor_rank == 0 else []
        for chain, scores in zip(work.chains, own, strict=False):
            sums[chain.members] = scores.sums()
        gathered = Gathered(self.ranks.sum(sums))
        if self.engine.spec.balances_routers:
            loads = [load.cpu().numpy() for scores in own for load in scores.router_loads]
            # The first rank always has a chain, so it knows the shape.
            shape = self.ranks.share(loads[0].shape if loads else None)
            gathered.router_load = self.ranks.sum(sum(loads, np.zeros(shape))) if shape else None
        return gathered

    def score_all(self, examples: Examples, numbers: np.ndarray, label: str) -> tuple[Gathered, np.ndarray]:
        """Any number of examples, a window at a time. Also returns `scored_tokens`."""
        parts, tokens = [], []
        with console.progress(label, len(numbers)) as advance:
            for start in range(0, len(numbers), self.window):
                work = self.prepare([examples[number] for number in numbers[start : start + self.window]])
                parts.append(self.score(work))
                tokens.append(self.scored_tokens(work.examples))
                advance(len(work.examples))
        loads = [part.router_load for part in parts if part.router_load is not None]
        empty = np.zeros((0, self.format.answers, COLUMNS))
        sums = np.concatenate([empty, *(part.sums for part in parts)])
        return Gathered(sums, np.sum(loads, 0) if loads else None), np.concatenate([empty[..., 0], *tokens])

    def score_mismatched(self, examples: Examples, step: Step) -> np.ndarray:
        """[examples, 1]: each of a step's prompts with its partner's answer."""
        assert step.partners is not None
        mismatched = [examples.mismatched(*pair) for pair in zip(step.examples, step.partners, strict=True)]
        return self.score(self.prepare(mismatched)).sums[..., SCORE]

    def logps(self, examples: Examples, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each answer's log-probability or reward, and its scored tokens. Both are [examples, answers]."""
        gathered, tokens = self.score_all(examples, numbers, "Scoring")
        return gathered.sums[..., LOGP], tokens
