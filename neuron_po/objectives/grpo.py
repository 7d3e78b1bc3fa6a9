"""GRPO and its relatives, as TRL defines them. An example is a prompt's group of sampled answers."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from neuron_po.objectives.answers import Answers, Hyperparameters, Metrics, per_token
from neuron_po.objectives.base import FUNCTION, Objective, Option, Positive, Takes, beta_option

if TYPE_CHECKING:
    from torch import Tensor

TOKEN_LOSSES = ("dapo", "grpo", "dr_grpo", "cispo")
LOSSES = (*TOKEN_LOSSES, "rloo")
STD_EPSILON = 1e-4

OPTIONS = {
    "beta": replace(beta_option(LOSSES), default_by_loss=dict.fromkeys(TOKEN_LOSSES, 0.0) | {"rloo": 0.05}),
    "epsilon": Option(Positive, "GRPO clips the ratio at 1 - epsilon. Default: 0.2.", 0.2, read_by=LOSSES),
    "epsilon_high": Option(
        Positive, "And at 1 + epsilon_high; cispo, at epsilon_high. Default: epsilon.", None, read_by=LOSSES
    ),
    "scale_rewards": Option(
        Literal["group", "batch", "none"],
        "Whose standard deviation divides an advantage: group (the default), batch or none.",
        default="group",
        read_by=TOKEN_LOSSES,
    ),
    "num_iterations": Option(
        Annotated[int, Field(ge=1, le=64)],
        "Steps that train on each batch of sampled answers. Default: 1.",
        default=1,
        read_by=(*LOSSES, FUNCTION),
        off=1,
    ),
    "importance_sampling_level": Option(
        Literal["token", "sequence"],
        "token (the default), or sequence for one ratio an answer (GSPO).",
        default="token",
        read_by=TOKEN_LOSSES,
        off="token",
    ),
    "mask_truncated_completions": Option(
        bool, "Leave cut-off answers out of the loss. Default: false.", False, read_by=LOSSES, off=False
    ),
}


class Grpo(Objective):
    description = "its own answers and a reward (GRPO)"
    loss_names = LOSSES
    options = OPTIONS
    needs_reward = scores_at_sampling_temperature = True
    # In published LoRA runs on GSM8K, at rank 16. TRL's 1e-6 is for full tuning.
    default_learning_rate = 1e-4

    def data_taken(self, roles: Collection[str]) -> Takes:
        return Takes(answers=2, whole_groups=True)

    def check(self) -> None:
        """A beta of 0 turns the reference off."""

    @property
    def needs_reference(self) -> bool:
        return self.option("beta") > 0

    @property
    def couples_examples(self) -> bool:
        return True

    @property
    def reads_tokens(self) -> bool:
        return True

    @property
    def iterations(self) -> int:
        return self.option("num_iterations")

    @property
    def is_linear_on_policy(self) -> bool:
        return not self.needs_reference and self.losses != [FUNCTION]

    def has_gradient(self, answers: Answers) -> Tensor:
        return (self._advantages(answers) != 0).any(1) | (not self.is_linear_on_policy)

    def example_losses(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        (name,), mask = self.losses, self._mask(answers)
        log_ratios, lengths = (answers.token_logps - answers.old_token_logps) * mask, mask.sum(-1)
        advantages = self._advantages(answers)
        if name == "rloo":
            return self._clipped(log_ratios.sum(-1).exp(), advantages).sum(1) * self._scale(answers, answers.present)
        if self.option("importance_sampling_level") == "sequence":
            ratios = (log_ratios.sum(-1) / lengths.clamp(min=1)).exp()[..., None]
        else:
            ratios = log_ratios.exp()
        if name == "cispo":
            losses = -ratios.clamp(max=self._epsilon_high).detach() * advantages[..., None] * answers.token_logps
        else:
            losses = self._clipped(ratios, advantages[..., None])
        if self.needs_reference:
            losses = losses + hyper["beta"] * self._divergences(answers)
        sums = (losses * mask).sum(-1)
        if name == "grpo":
            return (sums / lengths.clamp(min=1)).sum(1) * self._scale(answers, answers.present)
        counts = answers.present * self.max_new_tokens if name == "dr_grpo" else lengths
        return sums.sum(1) * self._scale(answers, counts)

    def _scale(self, answers: Answers, counts: Tensor) -> Tensor:
        """The step's loss is a mean over groups. This factor turns it into a sum that is divided by all `counts`."""
        return answers.weights.sum() / (answers.weights * counts.sum(1)).sum().clamp(min=1e-9)

    def _mask(self, answers: Answers) -> Tensor:
        is_left_out = answers.truncated & self.option("mask_truncated_completions")
        return answers.token_mask & ~is_left_out[..., None]

    @property
    def _epsilon_high(self) -> float:
        return self.option("epsilon_high") or self.option("epsilon")

    def _clipped(self, ratios: Tensor, advantages: Tensor) -> Tensor:
        """-min(r A, clip(r) A)"""
        clipped = ratios.clamp(1 - self.option("epsilon"), 1 + self._epsilon_high)
        return -(ratios * advantages).minimum(clipped * advantages)

    def _divergences(self, answers: Answers) -> Tensor:
        """Each token's estimate of KL(policy, reference): r (e^d - d - 1), with d = reference - policy."""
        mask = self._mask(answers)
        gaps = (answers.reference_token_logps - answers.token_logps) * mask
        return (gaps.exp() - gaps - 1) * ((answers.token_logps - answers.old_token_logps) * mask).exp()

    def _advantages(self, answers: Answers) -> Tensor:
        """[groups, answers]. An answer with no reward counts in no mean, and gets 0."""
        rewards = answers.rewards
        if self.losses == ["rloo"] and self.needs_reference:
            drift = (answers.old_token_logps - answers.reference_token_logps) * self._mask(answers)
            rewards = rewards - self.option("beta") * drift.sum(-1)
        counts = rewards.isfinite().sum(1, keepdim=True)
        # From the group's best, so that equal rewards leave exactly 0.
        shifted = rewards - rewards.nan_to_num(nan=-float("inf")).amax(1, keepdim=True)
        centred = shifted - shifted.nanmean(1, keepdim=True)
        if self.losses == ["rloo"]:
            # A reward less the mean of the others.
            return (centred * counts / (counts - 1)).nan_to_num(0)
        if (scope := self.option("scale_rewards")) != "none":
            centred = centred / (_deviation(rewards if scope == "group" else rewards.reshape(1, -1)) + STD_EPSILON)
        return centred.nan_to_num(0)

    def metrics(self, answers: Answers, hyper: Hyperparameters) -> Metrics:
        if not self.needs_reference:
            return {}
        return {"kl": per_token(self._divergences(answers), self._mask(answers))}


def _deviation(rewards: Tensor) -> Tensor:
    """Of each row's finite values, with Bessel's correction."""
    squares = (rewards - rewards.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
    return (squares / (rewards.isfinite().sum(1, keepdim=True) - 1)).sqrt()
