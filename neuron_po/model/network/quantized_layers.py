"""Frozen weights that stay in 4 or 8 bits on the device, and are dequantized for each product, forward and backward."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.quantization import Quantization
from neuron_po.model.network.sharding import Shard
from neuron_po.model.weights.codes import BLOCK, INT8_STEP, NF4_LEVELS, Coded
from neuron_po.model.weights.files import take
from neuron_po.model.weights.weights import Weights

# While a layer is dequantized: its codes and its values in float32, and the result.
_DEQUANTIZING_BYTES = 12


class QuantizedWeight:
    """One matrix [out, in], or one for each expert. With `inputs_first` they are [in, out]."""

    def __init__(self, coded: Coded, backend: Backend, inputs_first: bool = False) -> None:
        self.backend, self.inputs_first = backend, inputs_first
        self.columns, self.dtype = coded.codes.shape[-1], coded.dtype
        codes = coded.codes
        if coded.levels is not None:
            # A byte holds a column of the left half and one of the right, so that unpacking interleaves nothing.
            left, right = pad(codes, (0, self.columns % 2)).chunk(2, -1)
            codes = left * 16 + right
        self.codes, self.scales = backend.put(codes.contiguous()), backend.put(coded.scales.contiguous())
        self.levels = None if coded.levels is None else backend.put(coded.levels)

    def times(self, hidden: Tensor, expert: Tensor | None = None) -> Tensor:
        """[..., in] -> [..., out]. With `expert` [blocks], each of [blocks, block, in] by its own expert's matrix."""
        return _Product.apply(hidden, expert, self)

    def matrix(self, codes: Tensor, scales: Tensor, expert: Tensor | None) -> Tensor:
        """[..., in, out], in the backend's precision."""
        if expert is not None:
            codes, scales = codes.index_select(0, expert), scales.index_select(0, expert)
        values = codes.float() if self.levels is None else self._levels_of(codes, self.levels)
        values = (values.view(*scales.shape, -1) * scales[..., None]).flatten(-2)
        if self.levels is None:
            values = values * INT8_STEP
        values = values.to(self.dtype).to(self.backend.dtype)
        return values if self.inputs_first else values.transpose(-1, -2)

    def _levels_of(self, pairs: Tensor, levels: Tensor) -> Tensor:
        if self.backend.gathers_cheaply:
            codes = torch.cat([pairs >> 4, pairs & 15], -1)[..., : self.columns].int()
            return levels.index_select(0, codes.flatten()).view(codes.shape)
        left = (pairs.float() / 16).floor()
        codes = torch.cat([left, pairs.float() - 16 * left], -1)[..., : self.columns]
        # Each bit of a code, from the lowest, chooses one of every two levels that are left: 15 selects in all.
        choices = [levels[code : code + 1] for code in range(16)]
        while len(choices) > 1:
            higher_bits = (codes / 2).floor()
            is_odd, codes = codes > 2 * higher_bits, higher_bits
            choices = [torch.where(is_odd, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]


class _Product(torch.autograd.Function):
    """Autograd's own product would keep the dequantized matrix for the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, expert: Tensor | None, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(expert)
        codes, scales = weight.codes, weight.scales
        if ctx.needs_input_grad[0]:
            # A checkpointed block runs twice, and a compiler would keep the first run's matrix for the second.
            hidden, codes, scales = weight.backend.barrier(hidden, codes, scales)
        return hidden @ weight.matrix(codes, scales, expert)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, (expert,) = ctx.weight, ctx.saved_tensors
        # Without the barrier a compiler sees the forward pass's work repeated, and keeps its result instead.
        gradient, codes, scales = weight.backend.barrier(gradient, weight.codes, weight.scales)
        return gradient @ weight.matrix(codes, scales, expert).transpose(-1, -2), None, None


class QuantizedLinear(nn.Module):
    bias: Tensor | None

    def __init__(self, quantized: QuantizedWeight) -> None:
        super().__init__()
        self.quantized = quantized
        self.register_parameter("bias", None)

    @property
    def weight(self) -> Tensor:
        """For the few models that use a layer's weight without calling the layer."""
        return self.quantized.matrix(self.quantized.codes, self.quantized.scales, None).t()

    def forward(self, hidden: Tensor) -> Tensor:
        product = self.quantized.times(hidden)
        return product if self.bias is None else product + self.bias


def _layout(quantization: Quantization, shard: Shard, name: str) -> tuple[list[int], int]:
    """The shape of a rank's codes, and how many scales each row has."""
    whole, shape = shard.model_spec.parameters[name], shard.shape_of(name)
    if name in quantization.transposed:
        whole, shape = whole[::-1], shape[::-1]
    if quantization.kind == "int8":
        return shape, 1
    neighbours = math.gcd(BLOCK, whole[-1])
    part = shard.slice_of(name)
    if part and part.dim == len(shape) - 1:
        # Ranks may part a block, at a multiple of their own width or of a head's.
        neighbours = math.gcd(neighbours, shape[-1], shard.head_width)
    return shape, shape[-1] // neighbours


def read_codes(quantization: Quantization, weights: Weights | None, shard: Shard, name: str) -> Coded:
    """A rank's slice. The whole weight is rounded first, so that the layout changes nothing."""
    shape, scales_per_row = _layout(quantization, shard, name)
    if weights is None:
        levels = None if quantization.kind == "int8" else torch.tensor(NF4_LEVELS, dtype=torch.float32)
        codes = torch.zeros(shape, dtype=torch.int8 if levels is None else torch.uint8)
        return Coded(codes, torch.zeros(*shape[:-1], scales_per_row, dtype=torch.float32), levels, quantization.dtype)
    whole, part = weights.coded(name, quantization), shard.slice_of(name)
    codes, scales = whole.codes, whole.scales
    if part:
        codes = take(codes, codes.dtype, part.entries, part.dim)
    if part and part.dim < len(shape) - 1:
        scales = take(scales, scales.dtype, part.entries, part.dim)
    elif part and quantization.kind != "int8":
        firsts = part.entries[:: shape[-1] // scales_per_row]
        neighbours = whole.codes.shape[-1] // scales.shape[-1]
        scales = take(scales, scales.dtype, np.floor_divide(firsts, neighbours), part.dim)
    return Coded(codes, scales, whole.levels, quantization.dtype)


def held_bytes(quantization: Quantization, shard: Shard, name: str) -> int:
    shape, scales_per_row = _layout(quantization, shard, name)
    row = shape[-1] if quantization.kind == "int8" else math.ceil(shape[-1] / 2)
    return math.prod(shape[:-1]) * (row + 4 * scales_per_row)


def weight_bytes(shard: Shard, number: int) -> int:
    """What a rank's frozen weights take at `number` bytes unless quantized, with room to dequantize the largest."""
    quantized = shard.model_spec.quantization
    if quantized is None:
        return number * shard.weight_count()
    counts = [math.prod(shard.shape_of(name)) for name in quantized.names]
    held = sum(held_bytes(quantized, shard, name) for name in quantized.names)
    return number * (shard.weight_count() - sum(counts)) + held + _DEQUANTIZING_BYTES * max(counts, default=0)
