"""Losses on a chosen and a rejected answer, under TRL's names."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from neuron_po.job import Job
from neuron_po.objectives.base import Answers, Knobs, Metrics, Objective, log_sigmoid, mean, per_token, token_loss


@dataclass
class Pair:
    answers: Answers
    knobs: Knobs

    def __post_init__(self) -> None:
        self.beta, self.smoothing = self.knobs["beta"], self.knobs["label_smoothing"]
        self.chosen, self.rejected = (self.beta * self.answers.log_ratio).unbind(1)
        self.margin = self.chosen - self.rejected

    def gap_per_token(self, values: Tensor) -> Tensor:
        return gap(values / self.answers.tokens)

    def logistic(self, margin: Tensor) -> Tensor:
        return -(1 - self.smoothing) * log_sigmoid(margin) - self.smoothing * log_sigmoid(-margin)

    def nll(self) -> Tensor:
        return token_loss(self.answers, self.knobs)


def gap(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def squared(values: Tensor) -> Tensor:
    return values * values


def exo_pair(p: Pair) -> Tensor:
    right = torch.sigmoid(p.margin) * (log_sigmoid(p.margin) - torch.log(1 - p.smoothing))
    return right + torch.sigmoid(-p.margin) * (log_sigmoid(-p.margin) - torch.log(p.smoothing))


def robust(p: Pair) -> Tensor:
    return (p.smoothing * log_sigmoid(-p.margin) - (1 - p.smoothing) * log_sigmoid(p.margin)) / (1 - 2 * p.smoothing)


def discopop(p: Pair) -> Tensor:
    blend = torch.sigmoid(p.margin / p.knobs["discopop_tau"])
    # Below -80 the blend is zero, and the exponential would overflow.
    return -log_sigmoid(p.margin) * (1 - blend) + torch.exp(-p.margin.clamp(min=-80)) * blend


def orpo(p: Pair) -> Tensor:
    average = (p.answers.logp / p.answers.tokens).clamp(max=-1e-6)
    return p.nll() - p.beta * log_sigmoid(gap(average - torch.log1p(-torch.exp(average))))


def simpo(p: Pair) -> Tensor:
    margin = p.beta * p.gap_per_token(p.answers.logp) - p.knobs["simpo_gamma"]
    return p.logistic(margin) + p.knobs["cpo_alpha"] * p.nll()


PAIR_LOSSES: dict[str, Callable[[Pair], Tensor]] = {
    "sigmoid": lambda p: p.logistic(p.margin),
    "hinge": lambda p: torch.relu(1 - p.margin),
    "ipo": lambda p: squared(p.gap_per_token(p.answers.log_ratio) - 0.5 / p.beta),
    "exo_pair": exo_pair,
    "nca_pair": lambda p: -log_sigmoid(p.chosen) - (log_sigmoid(-p.chosen) + log_sigmoid(-p.rejected)) / 2,
    "robust": robust,
    "bco_pair": lambda p: -log_sigmoid(p.chosen) - log_sigmoid(-p.rejected),
    "sppo_hard": lambda p: squared((p.chosen - 0.5) / p.beta) + squared((p.rejected + 0.5) / p.beta),
    "apo_zero": lambda p: torch.sigmoid(-p.chosen) + torch.sigmoid(p.rejected),
    "apo_down": lambda p: torch.sigmoid(p.chosen) + torch.sigmoid(-p.margin),
    "discopop": discopop,
    "sft": Pair.nll,
    "sigmoid_norm": lambda p: -log_sigmoid(p.beta * p.gap_per_token(p.answers.log_ratio)),
    "orpo": orpo,
    "simpo": simpo,
    "cpo": lambda p: p.logistic(p.beta * gap(p.answers.logp)) + p.knobs["cpo_alpha"] * p.nll(),
}


class Dpo(Objective):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        weights = job.loss.loss_weights or [1.0] * len(job.losses)
        self.settings |= {f"weight {place}": weight for place, weight in enumerate(weights)}

    def losses(self, answers: Answers, knobs: Knobs) -> Tensor:
        pair = Pair(answers, knobs)
        terms = [knobs[f"weight {place}"] * PAIR_LOSSES[name](pair) for place, name in enumerate(self.job.losses)]
        return sum(terms[1:], terms[0])

    def _rewards(self, answers: Answers, knobs: Knobs) -> Tensor:
        averaged = not self.job.needs_reference and {"orpo", "simpo"} & set(self.job.losses)
        return knobs["beta"] * (answers.logp / answers.tokens if averaged else answers.log_ratio)

    def margins(self, answers: Answers, knobs: Knobs) -> Tensor:
        return gap(self._rewards(answers, knobs))

    def metrics(self, answers: Answers, knobs: Knobs) -> Metrics:
        rewards = self._rewards(answers, knobs)
        result = {
            "rewards/accuracies": mean(gap(rewards) > 0),
            "rewards/margins": mean(gap(rewards)),
            "entropy": per_token(answers.entropy, answers.tokens),
            "mean_token_accuracy": per_token(answers.correct[:, 0], answers.tokens[:, 0]),
        }
        for side, name in enumerate(("chosen", "rejected")):
            result[f"rewards/{name}"] = mean(rewards[:, side])
            result[f"logps/{name}"] = mean(answers.score[:, side])
            result[f"logits/{name}"] = per_token(answers.logits[:, side], answers.tokens[:, side])
        return result
