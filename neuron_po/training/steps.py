"""One optimizer step, and one evaluation, for any objective."""

import math
from collections.abc import Callable

import numpy as np
import torch
from transformers import get_scheduler

from neuron_po.data.schedule import Schedule, Step
from neuron_po.engine.loss import LossContext, Outcome, OwnLoss, StepLoss
from neuron_po.engine.optimizer import AdamStep
from neuron_po.errors import RunFailed
from neuron_po.job.train import Train
from neuron_po.learner.passes import Passes, Work
from neuron_po.model.network.routing import balancing_loss
from neuron_po.training.reference import MovingReference, ReferenceScores

ROWS_LISTED = 64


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
        passes: Passes,
        reference: ReferenceScores | None,
        moving: MovingReference | None = None,
        own_loss: OwnLoss | None = None,
        router_coefficient: float = 0.0,
    ) -> None:
        self.schedule, self.examples, self.settings = schedule, schedule.examples, schedule.settings
        self.passes, self.objective = passes, passes.objective
        self.reference, self.moving = reference, moving
        self.own_loss, self.router_coefficient = own_loss, router_coefficient
        self.learning_rate = learning_rates(self.settings, schedule.steps)
        self._prepared: dict[int, Work] = {}

    def train(self, number: int) -> Outcome:
        """Step `number`, counted from 0."""
        passes, step = self.passes, self.schedule[number]
        work = self._prepared.pop(number, None) or self._work(step.examples)
        known = self._known(step.examples, passes.scored_tokens(work.examples), self._baseline(step, number))
        loss = StepLoss(self.objective, known, self.own_loss)
        seed = [self.settings.seed, number] if passes.engine.spec.has_dropout else None

        # A loss over the whole step needs all of its scores before any gradient: one more forward pass.
        weights, values, router_loss, router_weights = None, None, None, None
        if self.objective.couples_examples or self.router_coefficient:
            scored = passes.score(work, seed)
            self._require_finite(np.isfinite(scored.sums).all(), "loss", number, step)
            if self.objective.couples_examples:
                weights, values = loss.differentiate(scored.sums)
            if scored.router_load is not None:
                router_loss, router_weights = balancing_loss(scored.router_load)
                router_weights *= self.router_coefficient

        results = passes.accumulate(work, loss, weights, seed, router_weights)
        if number + 1 < self.schedule.steps:
            # Packed while the device is still busy with this step.
            self._prepared[number + 1] = self._work(self.schedule[number + 1].examples)
        sums = passes.gather(work, results).sums
        outcome = self._with_router_loss(loss.outcome(sums, values), router_loss)
        self._require_finite(np.isfinite(sums).all() and math.isfinite(outcome.loss), "loss", number, step)
        outcome.grad_norm = float(passes.engine.update(self._adam_step(number)).cpu())
        self._require_finite(math.isfinite(outcome.grad_norm), "gradient", number, step)
        if self.moving:
            self.moving.after_step(number + 1)
        return outcome

    def evaluate(self) -> Outcome:
        numbers, steps = self.examples.eval, self.schedule.evaluation()
        scored, tokens = self.passes.score_all(self.examples, numbers, "Evaluating")
        sizes = [len(step.examples) for step in steps]
        baselines = [self._baseline(step, number) for number, step in enumerate(steps, self.schedule.steps)]
        known = self._known(numbers, tokens, np.concatenate(baselines))
        values: dict[str, float] = {}
        if self.objective.couples_examples:
            # Such a loss depends on which examples meet, so it sees steps of the size that it trains on.
            for part in np.split(np.arange(len(numbers)), np.cumsum(sizes)[:-1]):
                loss = StepLoss(self.objective, LossContext(*(field[part] for field in known)), self.own_loss)
                for name, value in loss.differentiate(scored.sums[part])[1].items():
                    values[name] = values.get(name, 0.0) + value * len(part) / len(numbers)
        router_loss = None if scored.router_load is None else balancing_loss(scored.router_load)[0]
        return self._with_router_loss(StepLoss(self.objective, known).outcome(scored.sums, values), router_loss)

    def _work(self, numbers: np.ndarray) -> Work:
        return self.passes.prepare([self.examples[number] for number in numbers])

    def _known(self, numbers: np.ndarray, tokens: np.ndarray, baseline: np.ndarray) -> LossContext:
        reference = self.reference.of(numbers) if self.reference else np.zeros_like(tokens)
        if self.moving and self.moving.has_moved:
            reference = self.moving.scores(self.examples, numbers)
        return LossContext.of(self.examples, numbers, reference, tokens, baseline)

    def _baseline(self, step: Step, number: int) -> np.ndarray:
        """For each example, the step's mean log-ratio of a prompt with another example's answer."""
        if step.partners is None or self.reference is None:
            return np.zeros(len(step.examples))
        log_ratios = self.passes.score_mismatched(self.examples, step) - self.reference.of_mismatched(number)
        return np.full(len(step.examples), log_ratios.mean())

    def _with_router_loss(self, outcome: Outcome, router_loss: float | None) -> Outcome:
        if router_loss is not None:
            outcome.metrics["loss"] = outcome.loss + self.router_coefficient * router_loss, 1.0
            outcome.metrics["aux_loss"] = router_loss, 1.0
        return outcome

    def _adam_step(self, number: int) -> AdamStep:
        settings = self.settings
        return AdamStep.of(
            step=number + 1,
            learning_rate=self.learning_rate(number),
            betas=(settings.adam_beta1, settings.adam_beta2),
            epsilon=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            max_norm=settings.max_grad_norm,
        )

    def _require_finite(self, is_finite: object, what: str, number: int, step: Step) -> None:
        if is_finite:
            return
        rows = sorted(set(self.examples.rows[step.examples].tolist()))
        raise RunFailed(
            f"The {what} of step {number + 1} is not finite, so the run stops without taking it. Its rows, from 0: "
            f"{', '.join(map(str, rows[:ROWS_LISTED]))}{' ...' if rows[ROWS_LISTED:] else ''}. Check them, lower "
            "train.learning_rate, or set precision=float32; a changed job needs --overwrite."
        )
