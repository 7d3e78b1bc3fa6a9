"""Losses on a chosen and a rejected answer, under TRL's names. Each gives [examples, chosen, rejected]."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from neuron_po.objectives.answers import Answers, Hyperparameters, better, gap, log_sigmoid, squared, worse

if TYPE_CHECKING:
    from torch import Tensor

# e^80 is close to float32's largest number.
LARGEST_EXPONENT = 80

# f'(policy / reference) for each f-divergence, from the log-ratio and alpha - 1.
DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "reverse_kl": lambda ratio, _: ratio,
    "forward_kl": lambda ratio, _: 1 - (-ratio).exp(),
    "js_divergence": lambda ratio, _: math.log(2) + log_sigmoid(ratio),
    "alpha_divergence": lambda ratio, power: ((power * ratio).clamp(max=LARGEST_EXPONENT).exp() - 1) / power,
}


class Pair:
    """The terms that the losses are written in."""

    def __init__(self, answers: Answers, hyper: Hyperparameters, divergence: str, sft_per_answer: bool) -> None:
        self.answers, self.hyper, self.sft_per_answer = answers, hyper, sft_per_answer
        self.beta, self.smoothing = hyper["beta"], hyper["label_smoothing"]
        rewards = self.beta * answers.log_ratio
        self.chosen, self.rejected = better(rewards), worse(rewards)
        self.scores = DIVERGENCES[divergence](answers.log_ratio, hyper["f_alpha_divergence_coef"] - 1)
        self.margin = self.beta * gap(self.scores)

    def gap_per_token(self, values: Tensor) -> Tensor:
        return gap(values / self.answers.tokens)

    def logistic(self, margin: Tensor) -> Tensor:
        return -(1 - self.smoothing) * log_sigmoid(margin) - self.smoothing * log_sigmoid(-margin)

    def nll(self) -> Tensor:
        """The pair's part of the mean negative log-likelihood over the step's chosen tokens, or answers."""
        if self.sft_per_answer:
            return -better(self.answers.logp / self.answers.tokens)
        return -better(self.answers.logp) * self.hyper["examples_per_token"]


def exo_pair(p: Pair) -> Tensor:
    right = p.margin.sigmoid() * (log_sigmoid(p.margin) - (1 - p.smoothing).log())
    wrong = (-p.margin).sigmoid() * (log_sigmoid(-p.margin) - p.smoothing.log())
    return right + wrong


def robust(p: Pair) -> Tensor:
    return (p.smoothing * log_sigmoid(-p.margin) - (1 - p.smoothing) * log_sigmoid(p.margin)) / (1 - 2 * p.smoothing)


def discopop(p: Pair) -> Tensor:
    blend = (p.margin / p.hyper["discopop_tau"]).sigmoid()
    exponential = (-p.margin).clamp(max=LARGEST_EXPONENT).exp()
    return -log_sigmoid(p.margin) * (1 - blend) + exponential * blend


def udpo(p: Pair) -> Tensor:
    odds = p.smoothing / (1 - p.smoothing)
    scale = (1 + odds.sqrt()) / (1 - odds.sqrt())
    # log(sigmoid(z) + odds * sigmoid(-z)) = log sigmoid(z) + log(1 + odds * e^-z)
    log_odds = odds.clamp(min=1e-30).log()
    return -scale * (log_sigmoid(p.margin) - log_sigmoid(p.margin - log_odds))


def aot(p: Pair) -> Tensor:
    policy, reference = (gap(values).sort(0).values for values in (p.answers.score, p.answers.reference))
    return p.logistic(p.beta * (policy - reference))


def aot_unpaired(p: Pair) -> Tensor:
    return p.logistic(p.chosen.sort(0).values - p.rejected.sort(0).values)


def orpo(p: Pair) -> Tensor:
    average = (p.answers.logp / p.answers.tokens).clamp(max=-1e-6)
    log_odds = average - (-average.exp()).log1p()
    return p.nll() - p.beta * log_sigmoid(gap(log_odds))


def simpo(p: Pair) -> Tensor:
    margin = p.beta * p.gap_per_token(p.answers.logp) - p.hyper["simpo_gamma"]
    return p.logistic(margin) + p.hyper["cpo_alpha"] * p.nll()


PAIR_LOSSES: dict[str, Callable[[Pair], Tensor]] = {
    "sigmoid": lambda p: p.logistic(p.margin),
    "hinge": lambda p: (1 - p.margin).relu(),
    "ipo": lambda p: squared(p.gap_per_token(p.scores) - 0.5 / p.beta),
    "exo_pair": exo_pair,
    "nca_pair": lambda p: -log_sigmoid(p.chosen) - (log_sigmoid(-p.chosen) + log_sigmoid(-p.rejected)) / 2,
    "robust": robust,
    "bco_pair": lambda p: -log_sigmoid(p.chosen) - log_sigmoid(-p.rejected),
    "sppo_hard": lambda p: squared((p.chosen - 0.5) / p.beta) + squared((p.rejected + 0.5) / p.beta),
    "aot": aot,
    "aot_unpaired": aot_unpaired,
    "apo_zero": lambda p: (-p.chosen).sigmoid() + p.rejected.sigmoid(),
    "apo_down": lambda p: p.chosen.sigmoid() + (p.rejected - p.chosen).sigmoid(),
    "discopop": discopop,
    "sigmoid_norm": lambda p: -log_sigmoid(p.beta * p.gap_per_token(p.scores)),
    "udpo": udpo,
    "sft": Pair.nll,
    "orpo": orpo,
    "simpo": simpo,
    "cpo": lambda p: p.logistic(p.beta * gap(p.answers.logp)) + p.hyper["cpo_alpha"] * p.nll(),
}
