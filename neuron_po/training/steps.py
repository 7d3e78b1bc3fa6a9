"""A run's steps and evaluations, as minibatches for the learner."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from transformers import get_scheduler

from neuron_po.data.schedule import Schedule, Step
from neuron_po.engine.loss import Outcome, OwnLoss
from neuron_po.errors import Diverged
from neuron_po.job.train import Train
from neuron_po.learner.gradients import NotFinite
from neuron_po.learner.learner import Learner
from neuron_po.learner.minibatch import Minibatch
from neuron_po.runs.history import History
from neuron_po.training.insights import note_worst
from neuron_po.training.reference import MovingReference, ReferenceScores

RECORDS_LISTED = 64


def learning_rates(settings: Train, steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 0."""
    carrier = torch.optim.SGD([torch.zeros(1)], lr=settings.learning_rate)
    warmup, options = settings.warmup(steps), settings.scheduler_options
    factor = get_scheduler(settings.lr_scheduler_type, carrier, warmup, steps, options).lr_lambdas[0]
    return lambda step: settings.learning_rate * factor(step)


class Taken(NamedTuple):
    outcome: Outcome
    grad_norm: float
    examples: int
    tokens: int


class Steps:
    def __init__(
        self,
        schedule: Schedule,
        learner: Learner,
        reference: ReferenceScores | None,
        moving: MovingReference | None = None,
        own_loss: OwnLoss | None = None,
    ) -> None:
        self.schedule, self.learner = schedule, learner
        self.reference, self.moving, self.own_loss = reference, moving, own_loss
        self.learning_rate = learning_rates(schedule.settings, schedule.steps)
        learner.has_moved = any(map(self.learning_rate, range(learner.state.step)))
        self._packed: dict[int, Minibatch] = {}

    @property
    def can_save(self) -> bool:
        return True

    def train(self, number: int) -> Taken:
        """Step `number`, counted from 0."""
        batch = self._packed.pop(number, None) or self._pack(number)
        self._add_reference(batch, [self.schedule[number]], number)

        def pack_next() -> None:
            if number + 1 < self.schedule.steps:
                self._packed[number + 1] = self._pack(number + 1)

        outcome, grad_norm = self.take(batch, number, meanwhile=pack_next)
        return Taken(outcome, grad_norm, len(batch.examples), sum(example.size for example in batch.examples))

    def take(
        self, batch: Minibatch | None, number: int, meanwhile: Callable[[], None] = lambda: None
    ) -> tuple[Outcome, float]:
        """Returns the outcome and the gradient's norm. `meanwhile` runs while the device is busy."""
        outcome = Outcome.empty()
        if batch:
            try:
                loss = self.learner.backward(batch, self.own_loss)
                meanwhile()
                outcome = loss.outcome()
            except NotFinite:
                raise _not_finite("loss", number, batch) from None
        grad_norm = self.learner.update(self.learning_rate(number))
        if batch and not math.isfinite(grad_norm):
            raise _not_finite("gradient", number, batch)
        if self.moving:
            self.moving.after_step()
        return outcome, grad_norm

    def evaluate(self) -> Outcome:
        examples, steps, outcomes = self.schedule.examples, self.schedule.evaluation(), []
        has_sources = len(examples.by_source(examples.eval)) > 1
        # A loss that depends on which examples meet sees steps of the size that it trains on.
        size = 1 if self.learner.objective.couples_examples else len(steps)
        for first in range(0, len(steps), size):
            own = steps[first : first + size]
            batch = Minibatch.of(examples, own)
            self._add_reference(batch, own, self.schedule.steps + first)
            parts = examples.by_source(np.concatenate([step.examples for step in own])) if has_sources else None
            outcomes.append(self.learner.evaluate(batch, self.own_loss, parts))
        return Outcome.joined(outcomes)

    def held_out_cost(self, outcome: Outcome) -> float:
        """The best evaluation has the lowest."""
        return outcome.loss

    def note_logged(self, history: History) -> None:
        """Keep what goes with the log entry of the last step."""

    def note_evaluation(self, history: History, outcome: Outcome) -> None:
        note_worst(history, self.learner, self.schedule.examples, outcome)

    def _pack(self, number: int) -> Minibatch:
        batch = Minibatch.of(self.schedule.examples, [self.schedule[number]])
        batch.work = self.learner.passes.prepare(batch.examples)
        return batch

    def _add_reference(self, batch: Minibatch, steps: list[Step], first: int) -> None:
        """Once the reference has moved, the learner scores it anew."""
        if self.reference and not (self.moving and self.moving.has_moved):
            self.reference.fill(batch, steps, first)


def _not_finite(what: str, number: int, batch: Minibatch) -> Diverged:
    records = sorted(set(batch.records.tolist()))
    return Diverged(
        f"The {what} of step {number + 1} is not finite, so the run stops without taking it. Its records, from 0: "
        f"{', '.join(map(str, records[:RECORDS_LISTED]))}{' ...' if records[RECORDS_LISTED:] else ''}. Check them, "
        "lower train.learning_rate, or set precision=float32; a changed job needs --overwrite."
    )
