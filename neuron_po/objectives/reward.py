"""Reward models: from pairs or rankings, or by regression on a score."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from neuron_po.objectives.answers import (
    Answers,
    Hyperparameters,
    Metrics,
    Pairs,
    better,
    gap,
    log_sigmoid,
    mean,
    squared,
    worse,
)
from neuron_po.objectives.base import NotNegative, Objective, Option, Takes

if TYPE_CHECKING:
    from torch import Tensor

OPTIONS = {
    "center_rewards_coefficient": Option(
        NotNegative,
        "A reward model's penalty on the squared sum of a pair's rewards. Default: 0.",
        default=0.0,
        read_by=("bradley_terry", "plackett_luce"),
        off=0.0,
    )
}


class Reward(Objective):
    description = "preferences, as a reward model"
    loss_names = ("bradley_terry", "regression", "plackett_luce")
    options = OPTIONS
    is_reward_model = True

    def default(self, roles: Collection[str]) -> str:
        return "regression" if "score" in roles else "bradley_terry"

    def data_taken(self, roles: Collection[str]) -> Takes:
        # A cut answer's reward would be read at another token than its last.
        if self.losses == ["regression"] or "score" in roles:
            return Takes(value="score", overlong="drop")
        return Takes(answers=2, value=None if self.losses == ["plackett_luce"] else "margin", overlong="drop")

    def check(self) -> None:
        if self.takes.answers == 1 and self.losses[0] in ("bradley_terry", "plackett_luce"):
            raise ValueError(f"dataset.columns.score: the {self.losses[0]} loss reads no such column")

    def example_losses(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        rewards = answers.score
        if self.takes.answers == 1:
            return squared(rewards[:, 0] - answers.labels)
        pairs = Pairs(answers.ranks)
        penalty = hyper["center_rewards_coefficient"] * pairs.mean(squared(better(rewards) + worse(rewards)))
        if self.losses == ["plackett_luce"]:
            return penalty + pairs.plackett_luce(rewards)
        return penalty - pairs.mean(log_sigmoid(gap(rewards) - answers.labels[:, None, None]))

    def margins(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        if self.takes.answers == 1:
            return -squared(answers.score[:, 0] - answers.labels)
        return Pairs(answers.ranks).mean(gap(answers.score))

    def accuracies(self, answers: Answers, hyper: Hyperparameters) -> Tensor | None:
        return Pairs(answers.ranks).mean(gap(answers.score) > 0) if self.takes.answers == 2 else None

    def metrics(self, answers: Answers, hyper: Hyperparameters) -> Metrics:
        rewards = answers.score[answers.present]
        result = {"min_reward": mean(rewards.min()), "mean_reward": mean(rewards), "max_reward": mean(rewards.max())}
        if (accuracies := self.accuracies(answers, hyper)) is not None:
            result |= {"accuracy": mean(accuracies), "margin": mean(self.margins(answers, hyper))}
        return result
