"""A loss that arises inside a block. It cannot be returned from there, least of all under gradient checkpointing."""

from typing import Any

import torch
from torch import Tensor


class _AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        ctx.dtype = loss.dtype
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=ctx.dtype)


def attach_loss(tensor: Tensor, loss: Tensor) -> Tensor:
    """`tensor`, unchanged. A backward pass that reaches it also differentiates the scalar `loss`."""
    return _AttachLoss.apply(tensor, loss) if loss.requires_grad else tensor
