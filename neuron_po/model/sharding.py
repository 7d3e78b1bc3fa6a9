"""Tensor parallelism: which entries of each dimension a rank holds, and the collectives between blocks.

A sharded dimension is an index vector, with -1 for padding. Every rank's vectors have the same length.
"""

import copy
import fnmatch
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.model.blueprint import Blueprint
from neuron_po.model.families import head_sizes


class Shard:
    def __init__(self, blueprint: Blueprint, size: int, rank: int) -> None:
        self.blueprint, self.size, self.rank = blueprint, size, rank
        heads, kv_heads, self.head_width = head_sizes(blueprint.config)
        # Where ranks outnumber key-value heads, each head is copied, and the copies share out its query heads.
        group, copies = heads // kv_heads, max(1, size // kv_heads)
        units = self._even(kv_heads * copies)
        members = (units % copies * math.ceil(group / copies))[:, None] + np.arange(math.ceil(group / copies))
        self.kv_heads = units // copies
        self.heads = np.where(
            (units[:, None] >= 0) & (members < group), self.kv_heads[:, None] * group + members, -1
        ).ravel()
        self.vocabulary = self._even(blueprint.config.vocab_size)

    def _even(self, total: int) -> np.ndarray:
        each = math.ceil(total / self.size)
        index = np.arange(self.rank * each, (self.rank + 1) * each)
        return np.where(index < total, index, -1)

    def _features(self, heads: np.ndarray) -> np.ndarray:
        return np.where(heads[:, None] >= 0, heads[:, None] * self.head_width + np.arange(self.head_width), -1).ravel()

    def split(self, module: str) -> tuple[int, np.ndarray] | None:
        """The dimension of a module's weight that is sharded, and this rank's index along it."""
        blueprint, config = self.blueprint, self.blueprint.config
        if module in (blueprint.embedding, blueprint.head):
            return 0, self.vocabulary
        inner = module.removeprefix(f"{blueprint.prefix}.")
        plan = config.base_model_tp_plan if self.size > 1 else {}
        style = next((style for pattern, style in plan.items() if fnmatch.fnmatchcase(inner, pattern)), "")
        if not style.startswith(("colwise", "rowwise")):
            return None
        heads, kv_heads, width = head_sizes(config)
        query, key = (self._features(self.heads), heads * width), (self._features(self.kv_heads), kv_heads * width)
        mlp = self._even(config.intermediate_size), config.intermediate_size
        segments = {
            "q_proj": [query],
            "k_proj": [key],
            "v_proj": [key],
            "o_proj": [query],
            "qkv_proj": [query, key, key],
            "gate_proj": [mlp],
            "up_proj": [mlp],
            "down_proj": [mlp],
            "gate_up_proj": [mlp, mlp],
        }[module.rpartition(".")[2]]
        starts = np.cumsum([0, *(length for _, length in segments)])
        joined = [np.where(index >= 0, index + start, -1) for (index, _), start in zip(segments, starts, strict=False)]
        return int(style.startswith("rowwise")), np.concatenate(joined)

    def slice_of(self, parameter: str) -> tuple[int, np.ndarray]:
        """As `split`, for any parameter."""
        module, _, kind = parameter.rpartition(".")
        whole = np.arange(self.blueprint.parameters[parameter][0])
        dim, index = self.split(module) or (0, whole)
        if kind == "bias" and dim == 1:
            # The outputs of all ranks are summed, so only the first adds the bias.
            return 0, whole if self.rank == 0 else np.full_like(whole, -1)
        return dim, index

    def shape_of(self, parameter: str) -> list[int]:
        dim, index = self.slice_of(parameter)
        return [len(index) if axis == dim else size for axis, size in enumerate(self.blueprint.parameters[parameter])]


class _Enter(torch.autograd.Function):
    """Every rank reads the same input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, backend: Backend) -> Tensor:
        ctx.backend = backend
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.backend.all_reduce(gradient, "tensor"), None


class _Leave(torch.autograd.Function):
    """Sum the ranks' parts. All go on with the same sum, so each part's gradient is the sum's."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, backend: Backend) -> Tensor:
        return backend.all_reduce(tensor, "tensor")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def enter(tensor: Tensor, backend: Backend) -> Tensor:
    return _Enter.apply(tensor, backend) if backend.mesh.tensor_size > 1 else tensor


def leave(tensor: Tensor, backend: Backend) -> Tensor:
    return _Leave.apply(tensor, backend) if backend.mesh.tensor_size > 1 else tensor


def connect(block: Any, shard: Shard, backend: Backend) -> None:
    """One collective into and one out of a block's attention, and the same for its MLP."""

    def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if args:
            return (enter(args[0], backend), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": enter(kwargs["hidden_states"], backend)}

    def after(_: nn.Module, args: tuple, output: Any) -> Any:
        return (leave(output[0], backend), *output[1:]) if isinstance(output, tuple) else leave(output, backend)

    for part in (block.self_attn, block.mlp):
        part.register_forward_pre_hook(before, with_kwargs=True)
        part.register_forward_hook(after)
    if hasattr(block.self_attn, "qkv_proj"):
        # Phi-3 cuts its fused projection by these counts.
        block.self_attn.config = copy.copy(block.self_attn.config)
        block.self_attn.config.num_attention_heads = len(shard.heads)
        block.self_attn.num_key_value_heads = len(shard.kv_heads)
