"""Attention over forest rows: an answer sees its own prompt and itself, and nothing else."""

from collections.abc import Sequence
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
# A block is (its tokens, the block that holds its prompt or -1). Its queries see no key outside those two.
Blocks = list[tuple[int, int]]


@dataclass
class Forest:
    blocks: Blocks
    """With fixed shapes there is one, the whole row."""
    masks: dict[int | None, list[Tensor]]
    """For each sliding window, each block's additive mask, [rows, 1, queries, keys]."""
    fused: bool

    @classmethod
    def grow(cls, tokens: Tensor, blocks: Blocks, window: int | None, dtype: torch.dtype, fused: bool) -> "Forest":
        pairs = list(zip(_queries(tokens, blocks), _keys(tokens, blocks), strict=True))
        return cls(
            blocks,
            {size: [_mask(*pair, size, dtype) for pair in pairs] for size in dict.fromkeys((None, window))},
            fused,
        )


def _queries(tensor: Tensor, blocks: Blocks) -> Sequence[Tensor]:
    return tensor.split([size for size, _ in blocks], dim=2) if len(blocks) > 1 else [tensor]


def _keys(tensor: Tensor, blocks: Blocks) -> list[Tensor]:
    parts = _queries(tensor, blocks)
    return [
        part if prompt < 0 else torch.cat([parts[prompt], part], 2)
        for part, (_, prompt) in zip(parts, blocks, strict=True)
    ]


def _mask(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    _, query_position, query_tree, query_branch = queries[:, :, None, :, None]
    _, key_position, key_tree, key_branch = keys[:, :, None, None, :]
    on_path = (key_branch == 0) | (key_branch == query_branch)
    visible = (key_tree == query_tree) & on_path & (key_position <= query_position)
    if window is not None:
        visible = visible & (query_position - key_position < window)
    return (~visible).to(dtype) * HIDDEN


def without_padding(batch: Batch, least_block: int) -> tuple[np.ndarray, np.ndarray, Blocks]:
    """For a backend that tolerates changing shapes: the tokens as one row, the entries to match, and its blocks."""
    flat = batch.tokens.reshape(4, -1)
    text = flat[2] >= 0
    entries = batch.entries.copy()
    entries[0] = (np.cumsum(text) - 1)[entries[0]]
    blocks: Blocks = []
    for prompt, *answers in (
        np.bincount(flat[2, text] * 3 + flat[3, text], minlength=3 * len(batch.members)).reshape(-1, 3).tolist()
    ):
        size = prompt + sum(answers)
        if size >= 3 * least_block:
            root = len(blocks) if prompt else -1
            blocks += [block for block in ((prompt, -1), *((answer, root) for answer in answers)) if block[0]]
        elif blocks and blocks[-1][0] < least_block and blocks[-1][1] < 0:
            blocks[-1] = blocks[-1][0] + size, -1
        else:
            blocks.append((size, -1))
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
    pieces = _queries(query, forest.blocks), _keys(key, forest.blocks), _keys(value, forest.blocks)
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
    (rows, kv_heads, keys, width), queries = k.shape, q.shape[2]
    # The query heads of one key-value head are stacked, so that keys and values need no copies.
    scores = (q * scale).reshape(rows, kv_heads, -1, width) @ k.transpose(2, 3)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = torch.softmax(scores.view(rows, -1, queries, keys) + mask, -1, dtype=torch.float32).to(q.dtype)
    if dropout:
        weights = torch.nn.functional.dropout(weights, dropout)
    return (weights.view(rows, kv_heads, -1, keys) @ v).view(rows, -1, queries, v.shape[-1])


AttentionInterface.register(ATTENTION, forest_attention)
