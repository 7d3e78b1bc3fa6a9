"""KTO: one answer and a vote."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal

from neuron_po.objectives.answers import Answers, Hyperparameters, Metrics, mean, per_token
from neuron_po.objectives.base import Objective, Option, Positive, Takes, beta_option

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

LOSSES = ("kto", "apo_zero_unpaired")
# The ratio of the weighted classes that KTO's authors advise.
LEAST_RATIO, MOST_RATIO = 1.0, 1.33
OPTIONS = {
    "beta": beta_option(LOSSES),
    "desirable_weight": Option(
        Positive, "KTO's weight for desirable answers. Default: 1.", 1.0, read_by=LOSSES, off=1.0
    ),
    "undesirable_weight": Option(
        Positive | Literal["auto"],
        "KTO's weight for undesirable answers; `auto` balances the classes. Default: 1.",
        default=1.0,
        read_by=LOSSES,
        off=1.0,
    ),
}


class Kto(Objective):
    description = "labelled answers (KTO)"
    loss_names = LOSSES
    options = OPTIONS
    remedy_for_falling_logps = "raise loss.desirable_weight"
    class_ratio = 1.0
    """Desirable examples for each undesirable one."""

    def data_taken(self, roles: Collection[str]) -> Takes:
        return Takes(value="label", splits_pairs=True)

    @property
    def needs_reference(self) -> bool:
        return True

    @property
    def needs_baseline(self) -> bool:
        # apo_zero_unpaired is the same loss with a baseline of zero.
        return self.losses == ["kto"]

    def undesirable_weight(self) -> float:
        given: Any = self.option("undesirable_weight")
        return self.option("desirable_weight") * self.class_ratio if given == "auto" else given

    def prepare(self, labels: np.ndarray, weights: np.ndarray) -> list[str]:
        good, bad = weights[labels == 1].sum(), weights[labels == 0].sum()
        self.class_ratio = float(good / bad) if good and bad else 1.0
        if not good or not bad:
            return [f"every example is {'desirable' if good else 'undesirable'}. Check the label column."]
        even = self.option("desirable_weight") * self.class_ratio
        ratio = even / self.undesirable_weight()
        if LEAST_RATIO <= round(ratio, 2) <= MOST_RATIO or not self.reads("undesirable_weight"):
            return []
        return [
            f"the weighted classes stand at {ratio:.2f} to 1 ({good:.0f} desirable, {bad:.0f} undesirable); KTO's "
            f"authors advise 1 to 1.33. Set loss.undesirable_weight between {even / MOST_RATIO:.3g} and {even:.3g}, "
            "or to auto."
        ]

    def hyperparameters(self, answers: Answers) -> dict[str, float]:
        return super().hyperparameters(answers) | {"undesirable_weight": self.undesirable_weight()}

    def _gains(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        # The baseline estimates a KL divergence, which cannot be negative.
        return hyper["beta"] * (answers.log_ratio[:, 0] - answers.baseline.clamp(min=0))

    def example_losses(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        gains = self._gains(answers, hyper)
        if_desirable = hyper["desirable_weight"] * (-gains).sigmoid()
        if_undesirable = hyper["undesirable_weight"] * gains.sigmoid()
        return answers.labels * if_desirable + (1 - answers.labels) * if_undesirable

    def rewards(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        return hyper["beta"] * answers.log_ratio

    def margins(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        return self._gains(answers, hyper) * (2 * answers.labels - 1)

    def accuracies(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        return (self.margins(answers, hyper) > 0).to(answers.score.dtype)

    def metrics(self, answers: Answers, hyper: Hyperparameters) -> Metrics:
        result = {
            "entropy": per_token(answers.entropy, answers.tokens),
            "rewards/accuracies": mean(self.accuracies(answers, hyper)),
        }
        for name, members in (("chosen", answers.labels == 1), ("rejected", answers.labels == 0)):
            result[f"rewards/{name}"] = mean(self.rewards(answers, hyper)[members])
            result[f"logps/{name}"] = mean(answers.score[members])
            result[f"logits/{name}"] = per_token(answers.logits[members], answers.tokens[members])
        if self.needs_baseline:
            result["kl"] = mean(answers.baseline.clamp(min=0).mean())
            result["kl_unclamped"] = mean(answers.baseline.mean())
        return result

    def answer_names(self, label: float, count: int) -> list[str]:
        return ["desirable" if label else "undesirable"]
