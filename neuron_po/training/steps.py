"""A run's steps and evaluations, as minibatches for the learner."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from neuron_po.data.schedule import Schedule, Step
from neuron_po.engine.loss import Outcome, OwnLoss
from neuron_po.errors import RunFailed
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
        self._packed: dict[int, Minibatch] = {}

    def train(self, number: int) -> tuple[Outcome, float]:
        """Step `number`, counted from 0. Returns its outcome and its gradient's norm."""
        batch = self._packed.pop(number, None) or self._pack(number)
        self._add_reference(batch, [self.schedule[number]], number)
        try:
            loss = self.learner.backward(batch, self.own_loss)
            if number + 1 < self.schedule.steps:
                # Packed while the device is still busy with this step.
                self._packed[number + 1] = self._pack(number + 1)
            outcome = loss.outcome()
        except NotFinite:
            raise _not_finite("loss", number, batch) from None
        grad_norm = self.learner.update(self.learning_rate(number))
        if not math.isfinite(grad_norm):
            raise _not_finite("gradient", number, batch)
        if self.moving:
            self.moving.after_step()
        return outcome, grad_norm

    def evaluate(self) -> Outcome:
        steps = self.schedule.evaluation()
        # A loss that depends on which examples meet sees steps of the size that it trains on.
        size = 1 if self.learner.objective.couples_examples else len(steps)
        outcomes = []
        for first in range(0, len(steps), size):
            batch = Minibatch.of(self.schedule.examples, steps[first : first + size])
            self._add_reference(batch, steps[first : first + size], self.schedule.steps + first)
            outcomes.append(self.learner.evaluate(batch, self.own_loss))
        return Outcome.joined(outcomes)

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


def _not_finite(what: str, number: int, batch: Minibatch) -> RunFailed:
    records = sorted(set(batch.records.tolist()))
    return RunFailed(
        f"The {what} of step {number + 1} is not finite, so the run stops without taking it. Its records, from 0: "
        f"{', '.join(map(str, records[:RECORDS_LISTED]))}{' ...' if records[RECORDS_LISTED:] else ''}. Check them, "
        "lower train.learning_rate, or set precision=float32; a changed job needs --overwrite."
    )
