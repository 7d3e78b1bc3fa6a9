"""Attention over forest rows: an answer sees its own prompt and itself, and nothing else."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from neuron_po.data.batches import Batch

ATTENTION = "neuron_po_forest"
# Finite, because trn1 transposes by matmul, which turns an infinity into NaN.
HIDDEN = -1e9


@dataclass
class Forest:
    blocks: list[int]
    """Lengths of stretches that attend only within themselves; with fixed shapes, the whole row."""
    masks: dict[int | None, list[Tensor]]
    """For each sliding window, each block's additive mask, [rows, 1, tokens, tokens]."""
    fused: bool

    @classmethod
    def grow(cls, tokens: Tensor, blocks: list[int], window: int | None, dtype: torch.dtype, fused: bool) -> "Forest":
        parts = tokens.split(blocks, dim=2) if len(blocks) > 1 else [tokens]
        masks = {None: [_mask(part, None, dtype) for part in parts]}
        narrow = window is not None and window < max(blocks)
        masks_by_window = {window: [_mask(part, window, dtype) for part in parts] if narrow else masks[None]}
        return cls(blocks, masks_by_window | masks, fused)


def _mask(tokens: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    _, query_position, query_tree, query_branch = tokens[:, :, None, :, None]
    _, key_position, key_tree, key_branch = tokens[:, :, None, None, :]
    on_path = (key_branch == 0) | (key_branch == query_branch)
    visible = (key_tree == query_tree) & on_path & (key_position <= query_position)
    if window is not None:
        visible = visible & (query_position - key_position < window)
    return (~visible).to(dtype) * HIDDEN


def without_padding(batch: Batch, least_block: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """For a backend that tolerates changing shapes: the tokens as one row, the entries to match, and its blocks."""
    flat = batch.tokens.reshape(4, -1)
    text = flat[2] >= 0
    entries = batch.entries.copy()
    entries[0] = (np.cumsum(text) - 1)[entries[0]]
    blocks: list[int] = []
    for size in np.bincount(flat[2, text]).tolist():
        if blocks and blocks[-1] < least_block:
            blocks[-1] += size
        else:
            blocks.append(size)
    return flat[:, None, text], entries, blocks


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
    pieces = [part.split(forest.blocks, dim=2) if len(forest.blocks) > 1 else [part] for part in (query, key, value)]
    outputs = []
    for q, k, v, mask in zip(*pieces, forest.masks[sliding_window], strict=True):
        if forest.fused and not softcap:
            output = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, dropout, scale=scale, enable_gqa=True
            )
        else:
            output = _explicit(q, k, v, mask, dropout, scale, softcap)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous(), None


def _explicit(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float, scale: float, softcap: float | None
) -> Tensor:
    rows, kv_heads, length, width = k.shape
    # The query heads of one key-value head are stacked, so that keys and values need no copies.
    scores = (q * scale).reshape(rows, kv_heads, -1, width) @ k.transpose(2, 3)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = torch.softmax(scores.view(rows, -1, length, length) + mask, -1, dtype=torch.float32).to(q.dtype)
    if dropout:
        weights = torch.nn.functional.dropout(weights, dropout)
    return (weights.view(rows, kv_heads, -1, length) @ v).view(rows, -1, length, v.shape[-1])


AttentionInterface.register(ATTENTION, forest_attention)
