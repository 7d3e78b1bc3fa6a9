"""Weights as 4-bit or 8-bit codes and their scales, on the host: bitsandbytes' rounding, and the files that hold it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from neuron_po.errors import Refused

BLOCK = 64
INT8_STEP = 1 / 127
# The 16 quantiles of a normal distribution that NF4 rounds to (QLoRA, arXiv 2305.14314, appendix E).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_MXFP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_BLOCKS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Coded:
    """A weight is its code's level times its scale. Neighbours along the last dimension share a scale."""

    codes: Tensor
    """[..., columns], one byte for each weight."""
    scales: Tensor
    """[..., columns / neighbours], float32."""
    levels: Tensor | None
    """[16]. None for int8, where a code's level is code / 127."""
    dtype: torch.dtype = torch.float32
    """What the product is rounded to."""

    def dequantized(self) -> Tensor:
        values = self.codes.float() if self.levels is None else self.levels[self.codes.int()]
        values.unflatten(-1, (self.scales.shape[-1], -1)).mul_(self.scales[..., None])
        return (values.mul_(INT8_STEP) if self.levels is None else values).to(self.dtype)


def stack_experts(experts: list[list[Coded]]) -> Coded:
    """Each expert's matrices one below the other, and the experts along a new first dimension."""
    codes = torch.stack([torch.cat([matrix.codes for matrix in matrices]) for matrices in experts])
    scales = torch.stack([torch.cat([matrix.scales for matrix in matrices]) for matrices in experts])
    return replace(experts[0][0], codes=codes, scales=scales)


def to_nf4(weight: Tensor) -> Coded:
    """Each 64 weights, in the order of memory, are divided by the largest of them and take the nearest level."""
    levels = torch.tensor(NF4_LEVELS, dtype=torch.float32)
    midpoints = (levels[:-1] + levels[1:]) / 2
    blocks = pad(weight.flatten(), (0, -weight.numel() % BLOCK)).view(-1, BLOCK)
    codes, scales = [], []
    for part in blocks.split(_BLOCKS_AT_ONCE):
        largest = part.abs().amax(1, keepdim=True).float()
        codes.append(torch.bucketize(part.float() * (1 / largest.clamp(min=1e-38)), midpoints).to(torch.uint8))
        scales.append(largest)
    return _in_shape(torch.cat(codes).flatten(), torch.cat(scales).flatten(), BLOCK, levels, list(weight.shape))


def to_int8(weight: Tensor) -> Coded:
    """Each row is scaled so that its largest weight is 127. bitsandbytes starts from float16."""
    weight = weight.half().float()
    largest = weight.abs().amax(-1, keepdim=True)
    return Coded((weight * (127 / largest)).nan_to_num_(0).round_().to(torch.int8), largest, None)


def _in_shape(codes: Tensor, scales: Tensor, block: int, levels: Tensor, shape: list[int]) -> Coded:
    """A block may run on into the next row. Its scale is then repeated for stretches that do not."""
    count, neighbours = math.prod(shape), math.gcd(BLOCK, shape[-1])
    scales = scales.repeat_interleave(block // neighbours)[: count // neighbours]
    return Coded(codes[:count].view(shape), scales.view(*shape[:-1], -1), levels)


@dataclass(frozen=True)
class Saved4Bit:
    """What bitsandbytes notes beside a 4-bit weight."""

    shape: list[int]
    dtype: torch.dtype
    block: int
    scales_block: int | None
    """Set under double quantization, where the scales are 8-bit codes themselves."""
    scales_offset: float

    @classmethod
    def parse(cls, name: str, note: Tensor) -> "Saved4Bit":
        try:
            state = json.loads(note.numpy().tobytes())
            nested = state.get("nested_blocksize"), state.get("nested_offset", 0.0)
            return cls(state["shape"], getattr(torch, state["dtype"]), state["blocksize"], *nested)
        except (ValueError, KeyError, AttributeError):
            raise Refused(f"model: the quantization state of {name} is damaged.") from None

    def coded(self, name: str, read: Callable[[str], Tensor]) -> Coded:
        if self.block % BLOCK:
            raise Refused(f"model: {name} is quantized in blocks of {self.block}. Only multiples of {BLOCK} are read.")
        pairs, scales = read(name).flatten().view(torch.uint8), read(f"{name}.absmax")
        if self.scales_block:
            scales_of_scales = read(f"{name}.nested_absmax").repeat_interleave(self.scales_block)[: len(scales)]
            scales = read(f"{name}.nested_quant_map")[scales.int()] * scales_of_scales + self.scales_offset
        codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()
        levels = read(f"{name}.quant_map").float()
        return replace(_in_shape(codes, scales.float(), self.block, levels, self.shape), dtype=self.dtype)


def dequantize_mxfp4(pairs: Tensor, exponents: Tensor) -> Tensor:
    """[experts, out, groups, 16] and [experts, out, groups] -> [experts, in, out], exact in bfloat16."""
    levels = torch.tensor(_MXFP4_LEVELS, dtype=torch.float32)
    experts, outputs, groups, width = pairs.shape
    values = torch.empty(experts, groups * width * 2, outputs, dtype=torch.bfloat16)
    for expert in range(experts):
        codes = torch.stack([pairs[expert] & 15, pairs[expert] >> 4], -1).flatten(-2)
        values[expert] = torch.ldexp(levels[codes.int()], exponents[expert, ..., None].int() - 127).flatten(1).t()
    return values
