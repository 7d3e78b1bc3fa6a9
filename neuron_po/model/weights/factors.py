"""A LoRA's A and B, between the flat buffer's shapes and those of PEFT's files."""

from collections.abc import Callable

import torch
from torch import Tensor

from neuron_po.model.describe.lora import LoraTarget
from neuron_po.model.describe.start_adapter import StartAdapter


def to_stored(target: LoraTarget, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    tensors = [a, b]
    if target.is_stored_by_expert:
        tensors = [factor for pair in zip(a, b, strict=True) for factor in pair]
    elif target.experts:
        # A is [experts * rank, inputs], and B [outputs, rank * experts].
        tensors = [a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)]
    return dict(zip(target.stored_shapes(), tensors, strict=True))


def stored_factors(target: LoraTarget, read: Callable[[str], Tensor]) -> tuple[Tensor, Tensor]:
    """The inverse of `to_stored`."""
    tensors = [read(name).float() for name in target.stored_shapes()]
    if target.is_stored_by_expert:
        return torch.stack(tensors[::2]), torch.stack(tensors[1::2])
    a, b = tensors
    if target.experts:
        return a.unflatten(0, (target.experts, -1)), b.unflatten(1, (-1, target.experts)).permute(2, 0, 1)
    return a, b


def start_factors(start: StartAdapter, target: LoraTarget, read: Callable[[str], Tensor]) -> tuple[Tensor, Tensor]:
    """`read` takes the names in the start adapter's file."""
    a, b = stored_factors(target, lambda name: read(start.keys[name]))
    return (b.mT, a.mT) if start.is_swapped(target) else (a, b)
