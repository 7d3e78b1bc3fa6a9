"""A minibatch's loss and gradient, for any objective."""

from dataclasses import dataclass

import numpy as np

from neuron_po.engine.engine import Scores, Seed
from neuron_po.engine.loss import LossContext, Outcome, OwnLoss, StepLoss
from neuron_po.engine.programs import COLUMNS, SCORE
from neuron_po.engine.state import AdapterState
from neuron_po.learner.minibatch import Minibatch, resized
from neuron_po.learner.passes import Passes
from neuron_po.model.network.routing import balancing_loss


class NotFinite(ArithmeticError):
    """A score or the loss is infinite or NaN."""


def reference_columns(sums: np.ndarray) -> np.ndarray:
    """From the engine's sums to `Minibatch.reference`."""
    return np.delete(sums, np.s_[SCORE + 1 : COLUMNS], -1)


@dataclass
class MinibatchLoss:
    """`start` sets the device to work, and `outcome` waits for it. The host is free in between."""

    passes: Passes
    state: AdapterState
    batch: Minibatch
    """With the reference's scores, if the loss needs them."""
    own_loss: OwnLoss | None
    router_coefficient: float

    def __post_init__(self) -> None:
        self.counts = self.passes.scored_tokens(self.batch.examples)
        self.tokens = int(self.counts.max()) if self.own_loss or self.passes.objective.reads_tokens else 0
        """How many of an answer's tokens the loss sees one by one."""
        self.loss = StepLoss(self.passes.objective, self._context(), self.own_loss)
        self._values: dict[str, float] | None = None
        self._router_loss: float | None = None
        self._results: list[Scores] = []

    def _context(self) -> LossContext:
        batch, (examples, answers) = self.batch, self.counts.shape

        def padded(array: np.ndarray | None, columns: int) -> np.ndarray:
            return np.zeros((examples, answers, columns)) if array is None else resized(array, (answers, columns))

        reference = padded(batch.reference, 1 + self.tokens)
        token_logps = np.concatenate([reference[..., 1:], padded(batch.old_token_logps, self.tokens)], -1)
        return LossContext(
            reference=reference[..., 0],
            tokens=np.maximum(self.counts, 1),
            ranks=resized(batch.ranks, [answers], fill=-1),
            labels=batch.labels[:, None],
            weights=batch.weights[:, None],
            baseline=self._baseline()[:, None],
            token_logps=np.moveaxis(token_logps, -1, 0),
        )

    def _baseline(self) -> np.ndarray:
        """For each example, its step's mean log-ratio of a prompt with another example's answer."""
        steps, reference = self.batch.mismatched, self.batch.mismatched_reference
        if not steps or reference is None:
            return np.zeros(len(self.batch.examples))
        scores = [self.passes.score(self.state, self.passes.prepare(step)).sums[:, 0, SCORE] for step in steps]
        sizes = [len(step) for step in steps]
        log_ratios = np.split(np.concatenate(scores) - reference, np.cumsum(sizes)[:-1])
        return np.repeat([step.mean() for step in log_ratios], sizes)

    def start(self, seed: Seed) -> None:
        """Add the gradient to the state's."""
        passes, gradient, router_weights = self.passes, None, None
        work = self.batch.work = self.batch.work or passes.prepare(self.batch.examples)
        is_on_host = self.own_loss or passes.objective.couples_examples or work.splits_examples
        # A loss over the whole step needs all of its scores before any gradient: one more forward pass.
        if is_on_host or self.router_coefficient:
            scored = passes.score(self.state, work, seed, self.tokens)
            _require_finite(scored.sums)
            if is_on_host:
                gradient, self._values = self.loss.differentiate(scored.sums)
            if scored.router_load is not None:
                self._router_loss, router_weights = balancing_loss(scored.router_load)
                router_weights *= self.router_coefficient
        self._results = passes.accumulate(self.state, work, self.loss, gradient, seed, router_weights)

    def outcome(self) -> Outcome:
        assert self.batch.work is not None
        sums = self.passes.gather(self.batch.work, self._results, self.tokens).sums
        outcome = self._outcome(sums, 1.0)
        _require_finite(sums, outcome.loss)
        return outcome

    def evaluate(self) -> Outcome:
        """With no gradient. Its loss counts by its examples in a mean of several."""
        scored = self.passes.score_all(self.state, self.batch.examples, "Evaluating", self.tokens)
        if scored.router_load is not None:
            self._router_loss = balancing_loss(scored.router_load)[0]
        return self._outcome(scored.sums, len(self.batch.examples))

    def _outcome(self, sums: np.ndarray, weight: float) -> Outcome:
        outcome = self.loss.outcome(sums, self._values, weight)
        if self._router_loss is not None:
            outcome.metrics["loss"] = weight * (outcome.loss + self.router_coefficient * self._router_loss), weight
            outcome.metrics["aux_loss"] = weight * self._router_loss, weight
        return outcome


def _require_finite(*values: np.ndarray | float) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise NotFinite
