"""The sums over ranks that join a sharded block's parts: y = reduce_from_tp(f_rank(copy_to_tp(x)))."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.families import family_of
from neuron_po.model.describe.hf_model import replace_forward
from neuron_po.model.network.sharding import Shard


class _CopyToTp(torch.autograd.Function):
    """Every rank reads the same input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, backend: Backend) -> Tensor:
        ctx.backend = backend
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.backend.all_reduce(gradient, "tensor"), None


class _ReduceFromTp(torch.autograd.Function):
    """Sum the ranks' parts. All go on with the same sum, so each part's gradient is the sum's."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, backend: Backend) -> Tensor:
        return backend.all_reduce(tensor, "tensor")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def copy_to_tp(tensor: Tensor, backend: Backend) -> Tensor:
    return _CopyToTp.apply(tensor, backend) if backend.mesh.tensor_size > 1 else tensor


def reduce_from_tp(tensor: Tensor, backend: Backend) -> Tensor:
    return _ReduceFromTp.apply(tensor, backend) if backend.mesh.tensor_size > 1 else tensor


def connect(block: Any, shard: Shard, backend: Backend) -> None:
    """One collective into and one out of a block's attention, and the same for its MLP."""

    def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if args:
            return (copy_to_tp(args[0], backend), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": copy_to_tp(kwargs["hidden_states"], backend)}

    def after(_: nn.Module, args: tuple, output: Any) -> Any:
        return (
            (reduce_from_tp(output[0], backend), *output[1:])
            if isinstance(output, tuple)
            else reduce_from_tp(output, backend)
        )

    attention = block.self_attn
    for part in (attention, block.mlp if hasattr(block, "mlp") else block.block_sparse_moe):
        part.register_forward_pre_hook(before, with_kwargs=True)
        part.register_forward_hook(after)
    if hasattr(attention, "qkv_proj"):
        # Phi-3 cuts its fused projection by these counts.
        attention.config = copy.copy(attention.config)
        attention.config.num_attention_heads = len(shard.heads)
        attention.num_key_value_heads = len(shard.kv_heads)
    if family_of(shard.model_spec.config).norm_across_heads:
        query_columns = shard.all_heads * shard.head_width
        key_columns = shard.all_kv_heads * shard.copies * shard.head_width
        for norm, columns in ((attention.q_norm, query_columns), (attention.k_norm, key_columns)):
            replace_forward(norm, partial(_norm_across_ranks, norm, columns, backend))


def _norm_across_ranks(norm: Any, columns: int, backend: Backend, hidden: Tensor) -> Tensor:
    """weight * x / sqrt(mean(x^2) + epsilon), with the mean over all ranks' `columns`. Padding adds zeros."""
    values = hidden.float()
    # Each rank goes on to use the sum for its own heads, so the sum's gradient is summed as well.
    squares = copy_to_tp(reduce_from_tp((values * values).sum(-1, keepdim=True), backend), backend)
    return (norm.weight * (values * torch.rsqrt(squares / columns + norm.variance_epsilon))).to(hidden.dtype)
