"""KTO: one answer and a vote."""

import numpy as np
import torch
from torch import Tensor

from neuron_po.job import Job
from neuron_po.objectives.base import Answers, Knobs, Metrics, Objective, mean, per_token

BALANCED = (1.0, 1.33)


def class_weights(job: Job, labels: np.ndarray) -> tuple[float, float]:
    desirable, undesirable = job.loss_option("desirable_weight"), job.loss_option("undesirable_weight")
    good, bad = int(labels.sum()), int((labels == 0).sum())
    if undesirable == "auto":
        undesirable = desirable * good / bad if good and bad else desirable
    return desirable, undesirable


def imbalance(job: Job, labels: np.ndarray) -> str | None:
    good, bad = int(labels.sum()), int((labels == 0).sum())
    if not good or not bad:
        return f"every example is {'desirable' if good else 'undesirable'}. Check the label column."
    desirable, undesirable = class_weights(job, labels)
    ratio = desirable * good / (undesirable * bad)
    if BALANCED[0] - 1e-9 <= ratio <= BALANCED[1] + 1e-9:
        return None
    even = desirable * good / bad
    return (
        f"the weighted classes stand at {ratio:.2f} to 1 ({good} desirable, {bad} undesirable); KTO's authors advise "
        f"1 to 1.33. Set loss.undesirable_weight between {even / BALANCED[1]:.3g} and {even:.3g}, or to auto."
    )


class Kto(Objective):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.prepare(np.zeros(0))

    def prepare(self, values: np.ndarray) -> None:
        self.settings["desirable_weight"], self.settings["undesirable_weight"] = class_weights(self.job, values)

    def losses(self, answers: Answers, knobs: Knobs) -> Tensor:
        # apo_zero_unpaired is the same loss with a baseline of zero.
        gain = knobs["beta"] * (answers.log_ratio[:, 0] - knobs["baseline"])
        good = knobs["desirable_weight"] * torch.sigmoid(-gain)
        return answers.value * good + (1 - answers.value) * knobs["undesirable_weight"] * torch.sigmoid(gain)

    def margins(self, answers: Answers, knobs: Knobs) -> Tensor:
        return knobs["beta"] * (answers.log_ratio[:, 0] - knobs["baseline"]) * (2 * answers.value - 1)

    def metrics(self, answers: Answers, knobs: Knobs) -> Metrics:
        result = {
            "entropy": per_token(answers.entropy, answers.tokens),
            "rewards/accuracies": mean(self.margins(answers, knobs) > 0),
        }
        for name, members in (("chosen", answers.value == 1), ("rejected", answers.value == 0)):
            result[f"rewards/{name}"] = mean(knobs["beta"] * answers.log_ratio[members])
            result[f"logps/{name}"] = mean(answers.score[members])
            result[f"logits/{name}"] = per_token(answers.logits[members], answers.tokens[members])
        return result
