"""Attention over forest rows: an answer sees its own prompt and itself, and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from neuron_po.backends.eager import Backend

ATTENTION = "neuron_po_forest"
# Finite, because trn1 transposes by matmul, which turns an infinity into NaN.
HIDDEN = -1e9


@dataclass
class Blocks:
    """Stretches of the row's queries, each with only the keys that it can see. With fixed shapes there are none."""

    keys: Tensor | None = None
    sizes: Sequence[tuple[int, int]] = ()

    def of_queries(self, tensor: Tensor) -> Sequence[Tensor]:
        return [tensor] if self.keys is None else tensor.split([size for size, _ in self.sizes], 2)

    def of_keys(self, tensor: Tensor) -> Sequence[Tensor]:
        if self.keys is None:
            return [tensor]
        # Gathering is fast only along the first dimension.
        gathered = tensor.movedim(2, 0).index_select(0, self.keys)
        return [part.movedim(0, 2) for part in gathered.split([size for _, size in self.sizes])]


@dataclass
class Forest:
    blocks: Blocks
    masks: dict[int | None, list[Tensor]]
    """For each sliding window, each block's additive mask, [rows, 1, queries, keys]."""
    backend: Backend

    @classmethod
    def grow(cls, tokens: Tensor, blocks: Blocks, window: int | None, backend: Backend) -> "Forest":
        pairs = list(zip(blocks.of_queries(tokens), blocks.of_keys(tokens), strict=True))
        masks = {size: [_mask(*pair, size, backend.dtype) for pair in pairs] for size in dict.fromkeys((None, window))}
        return cls(blocks, masks, backend)


def _mask(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    _, query_position, query_place, _ = queries[:, :, None, :, None]
    _, key_position, key_place, key_reach = keys[:, :, None, None, :]
    visible = (key_place <= query_place) & (query_place <= key_reach)
    if window is not None:
        visible = visible & (query_position - key_position < window)
    return (~visible).to(dtype) * HIDDEN


def forest_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    forest: Forest,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    pieces = forest.blocks.of_queries(query), forest.blocks.of_keys(key), forest.blocks.of_keys(value)
    outputs = []
    for q, k, v, mask in zip(*pieces, forest.masks[sliding_window], strict=True):
        if k.shape[2] > forest.backend.most_explicit_keys and not softcap:
            output = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, dropout, scale=scale, enable_gqa=True
            )
        else:
            output = _explicit(q, k, v, mask, dropout, scale, softcap, forest.backend)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous(), None


def _explicit(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float, scale: float, softcap: float | None, backend: Backend
) -> Tensor:
    (rows, kv_heads, keys, width), queries = k.shape, q.shape[2]
    # The query heads of one key-value head are stacked, so that keys and values need no copies.
    scores = (q * scale).reshape(rows, kv_heads, -1, width) @ k.transpose(2, 3)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = backend.softmax(scores.view(rows, -1, queries, keys) + mask)
    if dropout:
        weights = torch.nn.functional.dropout(weights, dropout)
    return (weights.view(rows, kv_heads, -1, keys) @ v).view(rows, -1, queries, v.shape[-1])


AttentionInterface.register(ATTENTION, forest_attention)
