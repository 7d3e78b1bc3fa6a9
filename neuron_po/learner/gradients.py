"""A minibatch's loss and gradient, for any objective."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from neuron_po.engine.engine import Scores, Seed
from neuron_po.engine.loss import LossContext, Outcome, OwnLoss, StepLoss
from neuron_po.engine.programs import COLUMNS, SCORE
from neuron_po.engine.state import AdapterState
from neuron_po.learner.minibatch import Minibatch, resized
from neuron_po.learner.passes import Passes, Work
from neuron_po.model.network.mixture.routing import balancing_loss

_BY_SOURCE = ("loss", "rewards/accuracies", "accuracy")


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
    temperature: float = 1.0
    is_reference: bool = False
    """Whether the policy still is the reference. Only rounding then parts their scores, and no metric may show it."""

    def __post_init__(self) -> None:
        self.counts = self.passes.scored_tokens(self.batch.examples)
        self.tokens = int(self.counts.max()) if self.own_loss or self.passes.objective.reads_tokens else 0
        """How many of an answer's tokens the loss sees one by one."""
        self.context = self._context()
        self.loss = StepLoss(self.passes.objective, self.context, self.own_loss)
        self._values: dict[str, float] | None = None
        self._router_loss: float | None = None
        self._results: list[Scores] = []

    def _context(self) -> LossContext:
        batch, (examples, answers) = self.batch, self.counts.shape

        def padded(array: np.ndarray | None, *columns: int, absent: float = 0) -> np.ndarray:
            shape = answers, *columns
            return np.full((examples, *shape), absent, float) if array is None else resized(array, shape, absent)

        reference, old = (
            padded(batch.reference, 1 + self.tokens),
            padded(batch.old_token_logps, self.tokens, absent=np.nan),
        )
        return LossContext(
            reference=reference[..., 0],
            tokens=np.maximum(self.counts, 1),
            ranks=padded(batch.ranks, absent=-1),
            labels=batch.labels[:, None],
            weights=batch.weights[:, None],
            baseline=self._baseline()[:, None],
            rewards=padded(batch.rewards, absent=np.nan),
            truncated=padded(batch.truncated),
            token_logps=np.moveaxis(np.concatenate([reference[..., 1:], old], -1), -1, 0),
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
        passes, objective, gradient, router_weights = self.passes, self.passes.objective, None, None
        work = self.batch.work = self.batch.work or self._pack()
        is_on_host = self.own_loss or objective.couples_examples or work.splits_examples
        is_linear = objective.is_linear_on_policy and not self.own_loss and self.batch.old_token_logps is None
        # A loss over the whole step needs all of its scores before any gradient: one more forward pass.
        if (is_on_host and not is_linear) or self.router_coefficient:
            scored = passes.score(self.state, work, seed, self.tokens)
            _require_finite(scored.sums)
            if is_on_host:
                gradient, self._values = self.loss.differentiate(scored.sums)
            if scored.router_load is not None:
                self._router_loss, router_weights = balancing_loss(scored.router_load)
                router_weights *= self.router_coefficient
        elif is_linear:
            gradient, _ = self.loss.differentiate(np.zeros((*self.counts.shape, COLUMNS + self.tokens)))
        self._results = passes.accumulate(self.state, work, self.loss, gradient, seed, router_weights)

    def _pack(self) -> Work:
        # Every example counts in the routers' load, and in a loss that we do not know.
        runs_all = self.own_loss or self.router_coefficient
        skipped = [] if runs_all else np.flatnonzero(~self.passes.objective.has_gradient(self.loss.unscored)).tolist()
        return self.passes.prepare(self.batch.examples, skipped=set(skipped), temperature=self.temperature)

    def outcome(self) -> Outcome:
        assert self.batch.work is not None
        sums = self.passes.gather(self.batch.work, self._results, self.tokens).sums
        outcome = self._outcome(sums, 1.0)
        _require_finite(sums, outcome.loss)
        if self.batch.old_token_logps is None:
            self.batch.old_token_logps = sums[..., COLUMNS:]
        return outcome

    def evaluate(self, parts: Mapping[str, np.ndarray]) -> Outcome:
        """With no gradient. Its loss counts by its examples in a mean of several.

        Each of `parts` names some of the examples, which also get their metrics under that name.
        """
        passes, objective = self.passes, self.passes.objective
        scored = passes.score_all(self.state, self.batch.examples, "Evaluating", self.tokens, self.temperature)
        if scored.router_load is not None:
            self._router_loss = balancing_loss(scored.router_load)[0]
        outcome = self._outcome(scored.sums, len(self.batch.examples))
        for name, places in parts.items():
            loss = StepLoss(objective, self.context.of(places), self.own_loss)
            metrics = loss.outcome(scored.sums[places], weight=len(places)).metrics
            outcome.metrics |= {f"{name}_{key}": metrics[key] for key in _BY_SOURCE if key in metrics}
        return outcome

    def _outcome(self, sums: np.ndarray, weight: float) -> Outcome:
        if self.is_reference:
            self.context = self.context._replace(reference=sums[..., SCORE], baseline=0 * self.context.baseline)
            self.loss = StepLoss(self.passes.objective, self.context, self.own_loss)
        outcome = self.loss.outcome(sums, self._values, weight)
        if self._router_loss is not None:
            outcome.metrics["loss"] = weight * (outcome.loss + self.router_coefficient * self._router_loss), weight
            outcome.metrics["aux_loss"] = weight * self._router_loss, weight
        return outcome


def _require_finite(*values: np.ndarray | float) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise NotFinite
