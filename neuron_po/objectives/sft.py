"""Supervised fine-tuning."""

from torch import Tensor

from neuron_po.objectives.base import Answers, Knobs, Metrics, Objective, per_token, token_loss


class Sft(Objective):
    def losses(self, answers: Answers, knobs: Knobs) -> Tensor:
        return token_loss(answers, knobs)

    def margins(self, answers: Answers, knobs: Knobs) -> Tensor:
        return answers.logp[:, 0] / answers.tokens[:, 0]

    def metrics(self, answers: Answers, knobs: Knobs) -> Metrics:
        return {
            "entropy": per_token(answers.entropy, answers.tokens),
            "mean_token_accuracy": per_token(answers.correct, answers.tokens),
        }
