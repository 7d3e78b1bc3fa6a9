"""torch's AdamW on one flat buffer, with every number in a tensor so that none is baked into a graph."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LARGE = 1e30


class OptimizerState(NamedTuple):
    """Flat float32 buffers."""

    adapter: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class AdamStep(NamedTuple):
    """One update's numbers: floats on the host, and tensors of shape [1] on the device."""

    max_norm: Any
    exp_avg_rate: Any
    exp_avg_sq_decay: Any
    exp_avg_sq_rate: Any
    epsilon: Any
    weight_decay: Any
    step_size: Any
    exp_avg_sq_correction: Any

    @classmethod
    def of(
        cls,
        step: int,
        learning_rate: float,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        max_norm: float | None = None,
    ) -> "AdamStep":
        """`step` counts from 1."""
        first, second = betas
        return cls(
            max_norm=max_norm or _LARGE,
            exp_avg_rate=1 - first,
            exp_avg_sq_decay=second,
            exp_avg_sq_rate=1 - second,
            epsilon=epsilon,
            weight_decay=1 - learning_rate * weight_decay,
            step_size=learning_rate / (1 - first**step),
            exp_avg_sq_correction=math.sqrt(1 - second**step),
        )


def adamw(state: OptimizerState, numbers: Tensor) -> tuple[OptimizerState, Tensor]:
    """The next state, and the gradient's norm before clipping. A gradient that is not finite changes nothing."""
    step = AdamStep(*numbers.split(1))
    norm = (state.gradient * state.gradient).sum(0, keepdim=True).sqrt()
    gradient = state.gradient * (step.max_norm / (norm + 1e-6)).clamp(max=1)
    exp_avg = state.exp_avg + step.exp_avg_rate * (gradient - state.exp_avg)
    exp_avg_sq = step.exp_avg_sq_decay * state.exp_avg_sq + step.exp_avg_sq_rate * gradient * gradient
    denominator = exp_avg_sq.sqrt() / step.exp_avg_sq_correction + step.epsilon
    adapter = state.adapter * step.weight_decay - step.step_size * exp_avg / denominator
    finite = norm < torch.full_like(norm, _LARGE)
    updated = OptimizerState(
        adapter=adapter.where(finite, state.adapter),
        gradient=torch.zeros_like(gradient),
        exp_avg=exp_avg.where(finite, state.exp_avg),
        exp_avg_sq=exp_avg_sq.where(finite, state.exp_avg_sq),
    )
    return updated, norm
