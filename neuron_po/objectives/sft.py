"""Supervised fine-tuning."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from neuron_po.objectives.answers import Answers, Hyperparameters, Metrics, per_token
from neuron_po.objectives.base import Objective, Takes

if TYPE_CHECKING:
    from torch import Tensor


class Sft(Objective):
    description = "demonstrations (SFT)"
    loss_names = ("nll", "dft")
    # LoRA's best rate is about ten times full tuning's (thinkingmachines.ai/blog/lora).
    default_learning_rate = 3e-4

    def data_taken(self, roles: Collection[str]) -> Takes:
        return Takes(every_turn=True)

    def token_scores(self, logps: Tensor) -> Tensor:
        # DFT weighs each token by its own probability, which carries no gradient.
        return logps * logps.detach().exp() if self.losses == ["dft"] else logps

    def example_losses(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        return -answers.score[:, 0] * hyper["examples_per_token"]

    def margins(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        return answers.logp[:, 0] / answers.tokens[:, 0]

    def metrics(self, answers: Answers, hyper: Hyperparameters) -> Metrics:
        return {
            "entropy": per_token(answers.entropy, answers.tokens),
            "mean_token_accuracy": per_token(answers.correct, answers.tokens),
        }
