"""Between the engine's arrays and an objective's `Answers`; and a step's loss as the host computes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuron_po.engine.engine import LossTerms
from neuron_po.engine.programs import COLUMNS, DIFFERENTIABLE_COLUMNS
from neuron_po.engine.spec import TracedLoss
from neuron_po.objectives.answers import Answers, Metrics
from neuron_po.objectives.base import Objective

OwnLoss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, dict[str, float]]]
"""From a step's sums and its stacked `LossContext` to the gradient, and the loss among its own metrics."""


CONTEXT_FIELDS = 8


class LossContext(NamedTuple):
    """What the host knows of some examples before they are scored. Each is [examples, answers], or broadcasts to it."""

    reference: np.ndarray
    tokens: np.ndarray
    ranks: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    baseline: np.ndarray
    rewards: np.ndarray | float = np.nan
    truncated: np.ndarray | float = 0.0
    token_logps: np.ndarray | None = None
    """[2 * tokens, examples, answers], for a loss that reads tokens: the reference's, and then the old policy's.

    The old policy's are NaN while it is still the present one.
    """

    def of(self, places: np.ndarray) -> "LossContext":
        stacked = self.stacked()[:, places]
        return LossContext(*stacked[:CONTEXT_FIELDS])._replace(token_logps=stacked[CONTEXT_FIELDS:])

    def stacked(self) -> np.ndarray:
        fields = np.stack(np.broadcast_arrays(*self[:CONTEXT_FIELDS])).astype(np.float64)  # type: ignore[arg-type]
        return fields if self.token_logps is None else np.concatenate([fields, self.token_logps])


def answers_of(sums: Tensor, context: Tensor) -> Answers:
    """From [examples, answers, COLUMNS + tokens] and a stacked `LossContext`."""
    reference, tokens, ranks, labels, weights, baseline, rewards, truncated = context[:CONTEXT_FIELDS]
    score, logp, *statistics = sums[..., :COLUMNS].unbind(-1)
    entropy, correct, logits, log_collision = (statistic.detach() for statistic in statistics)
    per_example = labels[:, 0], weights[:, 0], baseline[:, 0]
    token_logps = reference_token_logps = old = sums[..., COLUMNS:]
    if len(context) > CONTEXT_FIELDS:
        reference_token_logps, old = context[CONTEXT_FIELDS:].movedim(0, -1).chunk(2, -1)
        old = old.where(~old.isnan(), token_logps.detach())
    sampled = rewards, truncated > 0, token_logps, reference_token_logps, old
    return Answers(
        score, logp, entropy, correct, logits, log_collision, reference, tokens, ranks, *per_example, *sampled
    )


def differentiable(gradient: np.ndarray) -> np.ndarray:
    """Of a gradient with respect to all of the sums' columns, those that the engine takes."""
    return np.delete(gradient, np.s_[DIFFERENTIABLE_COLUMNS:COLUMNS], -1)


def _unscored(context: np.ndarray) -> Answers:
    return answers_of(
        torch.zeros(*context.shape[1:], COLUMNS + (len(context) - CONTEXT_FIELDS) // 2), torch.from_numpy(context)
    )


def traced_loss(name: str, objective: Objective) -> TracedLoss:
    names = list(objective.hyperparameters(_unscored(np.ones((CONTEXT_FIELDS, 1, objective.answers)))))

    def example_losses(sums: Tensor, context: Tensor, hyperparameters: Tensor) -> Tensor:
        hyper = dict(zip(names, hyperparameters.split(1), strict=True))
        return objective.example_losses(answers_of(sums, context), hyper)

    on_host = objective.couples_examples
    return TracedLoss(
        objective=name,
        # All losses that run on the host share their graphs.
        names=("on the host",) if on_host else tuple(objective.losses),
        choices=tuple(objective.graph_choices()),
        token_scores=objective.token_scores,
        example_losses=None if on_host else example_losses,
        context_fields=CONTEXT_FIELDS,
        hyperparameters=len(names),
        needs_collision=objective.needs_collision,
        is_tempered=objective.scores_at_sampling_temperature,
    )


@dataclass
class Outcome:
    metrics: Metrics
    margins: np.ndarray
    """[examples]: how right the model is about each."""
    tokens: np.ndarray
    """[examples, 2]: the scored tokens of each one's best and worst answer."""

    @property
    def loss(self) -> float:
        total, count = self.metrics["loss"]
        return total / (count or 1)

    @classmethod
    def empty(cls) -> "Outcome":
        return cls({"loss": (0.0, 0.0)}, np.zeros(0), np.zeros((0, 2)))

    @classmethod
    def joined(cls, parts: list["Outcome"]) -> "Outcome":
        metrics: Metrics = {}
        for part in parts:
            for name, (total, count) in part.metrics.items():
                before = metrics.get(name, (0.0, 0.0))
                metrics[name] = before[0] + total, before[1] + count
        margins, tokens = [part.margins for part in parts], [part.tokens for part in parts]
        return cls(metrics, np.concatenate(margins), np.concatenate(tokens))


class StepLoss:
    """The loss of one step, or of a held-out set: the weighted mean of the examples' losses, or the user's own."""

    def __init__(self, objective: Objective, context: LossContext, own: OwnLoss | None = None) -> None:
        self.objective, self.own, self.context = objective, own, context.stacked()
        self.unscored = unscored = _unscored(self.context)
        self.shares = unscored.weights / (float(unscored.weights.sum()) or 1)
        self.numbers = objective.hyperparameters(unscored)
        self.hyper = {name: torch.tensor([number], dtype=torch.float64) for name, number in self.numbers.items()}

    def answers(self, sums: np.ndarray) -> Answers:
        return answers_of(torch.from_numpy(sums).double(), torch.from_numpy(self.context))

    def terms(self, members: list[int]) -> LossTerms:
        return LossTerms(self.context[:, members], self.shares[members].numpy(), list(self.numbers.values()))

    def differentiate(
        self, sums: np.ndarray, members: list[int] | slice = slice(None)
    ) -> tuple[np.ndarray, dict[str, float]]:
        """The loss's gradient with respect to the differentiable columns, and the loss among its own metrics.

        Unless it couples examples, `members` may be some of the step's.
        """
        if self.own:
            gradient, values = self.own(sums, self.context)
            return differentiable(gradient), values
        with torch.enable_grad():
            leaf = torch.from_numpy(sums).double().requires_grad_()
            answers = answers_of(leaf, torch.from_numpy(self.context[:, members]))
            loss = (self.objective.example_losses(answers, self.hyper) * self.shares[members]).sum()
            (grad_sums,) = torch.autograd.grad(loss, leaf)
        return differentiable(grad_sums.numpy()), {"loss": loss.item()}

    def outcome(self, sums: np.ndarray, values: dict[str, float] | None = None, weight: float = 1.0) -> Outcome:
        """`values` are the loss and its own metrics, where they are known already. `weight` is theirs in a mean."""
        objective, answers = self.objective, self.answers(sums)
        values = values or self.differentiate(sums)[1]
        metrics = objective.metrics(answers, self.hyper)
        metrics |= {name: (weight * value, weight) for name, value in values.items()}
        worst = answers.tokens.gather(1, answers.ranks.argmax(1, keepdim=True))
        tokens = torch.cat([answers.tokens[:, :1], worst], 1)
        return Outcome(metrics, objective.margins(answers, self.hyper).numpy(), tokens.numpy())
