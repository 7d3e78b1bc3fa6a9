"""What a loss is given, and the arithmetic that losses share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# A metric is a sum and a count, so that it can be averaged over any run of steps.
Metrics = dict[str, tuple[float, float]]
# Tensors of shape [1], so that no graph has their values baked in.
Hyperparameters = dict[str, "Tensor"]
# Finite, because trn1 transposes by matmul, which turns an infinity into NaN.
LOG_OF_ZERO = -1e9


@dataclass
class Answers:
    """Some examples' answers, the best first. Each field is [examples, answers] unless it says otherwise."""

    score: Tensor
    """The answer's log-probability, with `loss.ld_alpha` applied; for a reward model, its reward."""
    logp: Tensor
    """The plain sum of its scored tokens' log-probabilities. This, `score` and `token_logps` carry a gradient."""
    entropy: Tensor
    correct: Tensor
    """How many of its scored tokens are the model's likeliest."""
    logits: Tensor
    log_collision: Tensor
    """log(sum of p^2 over the vocabulary), summed over its scored tokens. Zero unless `loss.use_weighting` is set."""
    reference: Tensor
    """`score` under the reference; zero where there is none."""
    tokens: Tensor
    """How many tokens are scored; 1 where there is no answer, so that it can be divided by."""
    ranks: Tensor
    """0 for the best answer, equal for ties, and -1 where there is no answer."""
    labels: Tensor
    """[examples]: KTO's vote as 1 or 0, or a reward model's margin or target score."""
    weights: Tensor
    """[examples]"""
    baseline: Tensor
    """[examples]: the mean log-ratio of the step's prompts with one another's answers, where the loss needs it."""
    rewards: Tensor
    """For sampled answers: what the job's `reward` gave each, and NaN where it gave none."""
    truncated: Tensor
    """For sampled answers: true where one met the token limit."""
    token_logps: Tensor
    """[examples, answers, tokens]: each scored token's log-probability, with a gradient; 0 past an answer's end."""
    reference_token_logps: Tensor
    """The same under the reference; zero where there is none."""
    old_token_logps: Tensor
    """The same under the policy that wrote the answer, with no gradient. Without `loss.num_iterations`, this one."""

    @property
    def token_mask(self) -> Tensor:
        """[examples, answers, tokens]: true for the tokens that an answer has."""
        positions = self.token_logps.new_ones(self.token_logps.shape[-1]).cumsum(0)
        return (positions <= self.tokens[..., None]) & self.present[..., None]

    @property
    def log_ratio(self) -> Tensor:
        return self.score - self.reference

    @property
    def present(self) -> Tensor:
        return self.ranks >= 0


class Pairs:
    """Every strictly ordered pair of an example's answers. Values are [examples, better answer, worse answer]."""

    def __init__(self, ranks: Tensor) -> None:
        self.ordered = (better(ranks) >= 0) & (better(ranks) < worse(ranks))
        self.count = self.ordered.to(ranks.dtype).sum((1, 2)).clamp(min=1)

    def mean(self, values: Tensor) -> Tensor:
        """[examples]: the mean over each one's pairs."""
        values = values.expand_as(self.ordered).to(self.count.dtype)
        return values.where(self.ordered, values.new_zeros(())).sum((1, 2)) / self.count

    def plackett_luce(self, scores: Tensor) -> Tensor:
        """[examples]: -sum_i log(e^s_i / (e^s_i + sum of e^s_j over the answers j that rank below i))."""
        gaps = -gap(scores)
        rivals = gaps.where(self.ordered, gaps.new_full((), LOG_OF_ZERO)).logsumexp(2)
        return -log_sigmoid(-rivals).sum(1)


def better(values: Tensor) -> Tensor:
    return values[:, :, None]


def worse(values: Tensor) -> Tensor:
    return values[:, None, :]


def gap(values: Tensor) -> Tensor:
    return better(values) - worse(values)


def squared(values: Tensor) -> Tensor:
    # A power would be an operator of its own on the chip.
    return values * values


def log_sigmoid(values: Tensor) -> Tensor:
    from torch.nn.functional import logsigmoid

    return logsigmoid(values)


def mean(values: Tensor) -> tuple[float, float]:
    return float(values.sum()), float(values.numel())


def per_token(sums: Tensor, tokens: Tensor) -> tuple[float, float]:
    return float(sums.sum()), float(tokens.sum())
