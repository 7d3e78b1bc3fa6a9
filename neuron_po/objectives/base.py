"""What every objective receives and returns."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from neuron_po.job import Job

# A metric is a sum and a count, so that it can be averaged over any run of steps.
Metrics = dict[str, tuple[float, float]]
Knobs = dict[str, Tensor]
_NUMBERS = ("beta", "label_smoothing", "discopop_tau", "simpo_gamma", "cpo_alpha", "center_rewards_coefficient")


@dataclass
class Answers:
    """Each is [examples, answers], chosen first."""

    score: Tensor
    """The log-probability, with `ld_alpha` applied, or the reward."""
    logp: Tensor
    entropy: Tensor
    correct: Tensor
    logits: Tensor
    reference: Tensor
    tokens: Tensor
    value: Tensor
    """[examples]: the label, margin or score."""

    @classmethod
    def of(cls, scores: Tensor, reference: Tensor, tokens: Tensor, value: Tensor) -> "Answers":
        score, logp, entropy, correct, logits = scores.unbind(-1)
        return cls(score, logp, entropy, correct, logits, reference, tokens, value)

    @property
    def log_ratio(self) -> Tensor:
        return self.score - self.reference


class Objective:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = {name: float(job.loss_option(name)) for name in _NUMBERS}

    def prepare(self, values: np.ndarray) -> None:
        """See the training examples' labels before the first step."""

    def numbers(self, tokens: np.ndarray, baseline: float = 0.0) -> dict[str, float]:
        """All that a step's loss depends on besides scores. On a device they are tensors, so they change no graph."""
        # A per-example loss is averaged over examples, so this turns a sum over tokens into their mean.
        examples_per_token = len(tokens) / max(float(tokens[:, 0].sum()), 1)
        return self.settings | {"examples_per_token": examples_per_token, "baseline": baseline}

    def losses(self, answers: Answers, knobs: Knobs) -> Tensor:
        """[examples]; their mean is the step's loss."""
        raise NotImplementedError

    def metrics(self, answers: Answers, knobs: Knobs) -> Metrics:
        raise NotImplementedError

    def margins(self, answers: Answers, knobs: Knobs) -> Tensor:
        """[examples]: how right the model is about each; the report shows the lowest."""
        return -self.losses(answers, knobs)


def mean(values: Tensor) -> tuple[float, float]:
    return float(values.sum()), float(values.numel())


def per_token(sums: Tensor, tokens: Tensor) -> tuple[float, float]:
    return float(sums.sum()), float(tokens.sum())


def token_loss(answers: Answers, knobs: Knobs) -> Tensor:
    """Each example's part of the mean negative log-likelihood over the step's (chosen) scored tokens."""
    return -answers.logp[:, 0] * knobs["examples_per_token"]


def log_sigmoid(x: Tensor) -> Tensor:
    return torch.nn.functional.logsigmoid(x)
