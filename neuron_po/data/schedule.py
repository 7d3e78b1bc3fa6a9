"""Which examples make up each step. Follows from the seed alone, so a step's number is the data position."""

import math
from dataclasses import dataclass

import numpy as np

from neuron_po.data.examples import Examples
from neuron_po.data.mixture import Mixture

ROTATIONS_TRIED = 64


@dataclass
class Step:
    examples: np.ndarray
    partners: np.ndarray | None
    """For a loss with a baseline: whose answer each prompt is scored with."""


class Schedule:
    def __init__(self, examples: Examples) -> None:
        self.examples, self.settings, self.mixture = examples, examples.job.train, Mixture(examples)
        if self.settings.batch_tokens:
            size = max(round(self.settings.batch_tokens / self.mixture.mean(examples.sizes)), 1)
            self.settings = self.settings.model_copy(update={"batch_size": size})
        objective = examples.job.objective
        self.iterations = objective.iterations
        """Consecutive steps that train on the same examples."""
        self.steps_per_epoch = math.ceil(self.mixture.size / self.settings.batch_size) * self.iterations
        self.steps = self.settings.max_steps or math.ceil(self.settings.num_train_epochs * self.steps_per_epoch)
        self.mismatches = objective.needs_baseline and not examples.prompts_only
        self._epoch, self._order = -1, examples.train

    def __getitem__(self, number: int) -> Step:
        epoch, place = divmod(number, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self.mixture.order(epoch)
        return self._step(self._order, place // self.iterations * self.settings.batch_size)

    def epoch(self, steps_taken: int) -> float:
        whole, steps = divmod(steps_taken, self.steps_per_epoch)
        return whole + steps / self.iterations * self.settings.batch_size / self.mixture.size

    def used_examples(self) -> np.ndarray:
        """Those that some step trains on, ascending."""
        used = np.zeros(len(self.examples.sizes), bool)
        for epoch, start in enumerate(range(0, self.steps, self.steps_per_epoch)):
            batches = math.ceil((self.steps - start) / self.iterations)
            used[self.mixture.order(epoch)[: batches * self.settings.batch_size]] = True
            if used.sum() == len(self.examples.train):
                break
        return np.flatnonzero(used)

    def evaluation(self) -> list[Step]:
        order = self.examples.eval
        return [self._step(order, start) for start in range(0, len(order), self.settings.batch_size)]

    def _step(self, order: np.ndarray, start: int) -> Step:
        members = order[start : start + self.settings.batch_size]
        if not self.mismatches or len(self.examples.train) == 1:
            return Step(members, None)
        prompts = self.examples.entries["prompt_hash"]
        if len(members) == 1:
            others = order if len(order) > 1 else self.examples.train
            nearby = others[(start - np.arange(1, ROTATIONS_TRIED)) % len(others)]
            nearby = nearby[nearby != members[0]] if (nearby != members[0]).any() else nearby
            return Step(members, nearby[[np.argmax(prompts[nearby] != prompts[members[0]])]])
        return Step(members, np.roll(members, partner_shift(prompts[members])))


def partner_shift(prompts: np.ndarray) -> int:
    """The rotation that gives the fewest examples an answer to their own prompt. `prompts` has a key for each."""
    shifts = range(1, min(len(prompts), ROTATIONS_TRIED))
    return min(shifts, key=lambda shift: (prompts == np.roll(prompts, shift)).sum())
