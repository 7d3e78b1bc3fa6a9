"""Attention over rows that hold tries, in place of transformers' own: a token sees only its own sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from neuron_po.backends.eager import Backend
from neuron_po.model.network.decoding import Decoding
from neuron_po.model.network.earlier_rows import AttentionSettings, RowContext, attend_across_rows, grouped
from neuron_po.model.network.masks import tree_mask

ATTENTION = "neuron_po_forest"
# Eight blocks do 9/16 of the square's work. More would save little, and lengthen the graph.
LEAST_FIXED_BLOCK, MOST_FIXED_BLOCKS = 256, 8


@dataclass
class Blocks:
    """Stretches of the row's queries, each with only the keys that it may see. With no sizes, the row is one."""

    keys: Tensor | None = None
    """Each block's keys in turn, with -1 for padding. None where each takes the row's first keys."""
    sizes: Sequence[tuple[int, int]] = ()
    """Each block's queries and keys."""

    @classmethod
    def causal(cls, tokens: int) -> "Blocks":
        """For fixed shapes: whatever the trie, no token sees a later one."""
        count = min(max(tokens // LEAST_FIXED_BLOCK, 1), MOST_FIXED_BLOCKS)
        edges = [tokens * number // count for number in range(count + 1)]
        return cls(None, [(end - start, end) for start, end in pairwise(edges)])

    def of_queries(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.split([queries for queries, _ in self.sizes], 2) if self.sizes[1:] else [tensor]

    def of_keys(self, tensor: Tensor) -> Sequence[Tensor]:
        if self.keys is None:
            return [*(tensor[:, :, :keys] for _, keys in self.sizes[:-1]), tensor]
        # Gathering is fast only along the first dimension.
        gathered = tensor.movedim(2, 0).index_select(0, self.keys.clamp(min=0))
        return [part.movedim(0, 2) for part in gathered.split([keys for _, keys in self.sizes])]

    def masks(self, tokens: Tensor, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        keys = self.of_keys(tokens) if self.keys is None else self._gathered(tokens, self.keys)
        return [tree_mask(*block, window, dtype) for block in zip(self.of_queries(tokens), keys, strict=True)]

    def _gathered(self, tokens: Tensor, places: Tensor) -> Sequence[Tensor]:
        # Padding gets a reach of -1, so nothing sees it.
        return tokens[:, :, places].where(places >= 0, -1).split([keys for _, keys in self.sizes], 2)


def mean_keys(tokens: int) -> float:
    """The keys that a query is multiplied with, in a fixed row that sees no earlier one."""
    return sum(queries * keys for queries, keys in Blocks.causal(tokens).sizes) / tokens


@dataclass
class Forest:
    """What every attention layer is told of a batch."""

    tokens: Tensor
    blocks: Blocks
    masks: dict[int | None, list[Tensor]]
    """For each sliding window, each block's additive mask, [rows, 1, queries, keys]."""
    backend: Backend
    context: RowContext | None = None

    @classmethod
    def grow(
        cls, tokens: Tensor, blocks: Blocks, window: int | None, backend: Backend, context: RowContext | None = None
    ) -> "Forest":
        masks = {size: blocks.masks(tokens, size, backend.dtype) for size in dict.fromkeys((None, window))}
        return cls(tokens, blocks, masks, backend, context)


def forest_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    forest: Forest | Decoding,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [rows, heads, tokens, width] to [rows, tokens, heads, width]. `s_aux` holds each head's sink logit."""
    if attention_mask is not None:
        raise ValueError("the model makes a mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    settings = AttentionSettings(scale, sliding_window, softcap, dropout, forest.backend)
    if isinstance(forest, Decoding):
        output, scores = forest.attend(query, key, value, settings)
        if s_aux is not None:
            output = _beside_sinks(output, scores.float().logsumexp(-1, keepdim=True), s_aux)
        return output.transpose(1, 2).contiguous(), None
    context = forest.context
    place = context.place_of(module, key, value) if context else 0
    if context and context.earlier:
        earlier = [tensor for row in context.earlier for tensor in row[place : place + 2]]
        tokens = [forest.tokens, *context.earlier_tokens]
        output, log_mass = attend_across_rows(query, [key, value, *earlier], tokens, settings)
        outputs = [output if s_aux is None else _beside_sinks(output, log_mass, s_aux)]
    elif not forest.backend.fuses_softmax and not dropout:
        outputs = _attend_unfused(query, key, value, forest, s_aux, settings)
    else:
        pieces = forest.blocks.of_queries(query), forest.blocks.of_keys(key), forest.blocks.of_keys(value)
        outputs = [
            _attend(*block, s_aux, settings) for block in zip(*pieces, forest.masks[sliding_window], strict=True)
        ]
    outputs = [output.transpose(1, 2) for output in outputs]
    output = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()
    return context.leave(place, key, value, output) if context else output, None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor | None, settings: AttentionSettings
) -> Tensor:
    """softmax(scale * query . key + mask) @ value"""
    backend, softcap = settings.backend, settings.softcap
    if key.shape[2] > backend.max_unfused_keys and not softcap and sinks is None:
        if not backend.fuses_grouped_heads:
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, settings.dropout, scale=settings.scale, enable_gqa=backend.fuses_grouped_heads
        )
    scores = grouped(query * settings.scale, key) @ key.transpose(2, 3)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.view(*query.shape[:3], -1) + mask
    weights = backend.softmax(scores)
    if settings.dropout:
        weights = torch.nn.functional.dropout(weights, settings.dropout)
    output = (grouped(weights, key) @ value).view(*query.shape[:3], -1)
    return output if sinks is None else _beside_sinks(output, scores.float().logsumexp(-1, keepdim=True), sinks)


def _attend_unfused(
    query: Tensor, key: Tensor, value: Tensor, forest: Forest, sinks: Tensor | None, settings: AttentionSettings
) -> list[Tensor]:
    """Each block's `_attend`, with the fewest passes over the scores: the output is normalised, and not the weights.

    A column of ones beside the values sums the weights, in the product's float32. Only the weights are kept.
    """
    blocks, softcap, outputs = forest.blocks, settings.softcap, []
    keys, values = blocks.of_keys(key * settings.scale), blocks.of_keys(pad(value, (0, 1), value=1.0))
    for query_block, *block in zip(blocks.of_queries(query), keys, values, forest.masks[settings.window], strict=True):
        key_block, value_block, mask = block
        scores = grouped(query_block, key) @ key_block.transpose(2, 3)
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.view(*query_block.shape[:3], -1) + mask
        top = scores.detach().amax(-1, keepdim=True)
        sums = (grouped((scores - top).exp(), key) @ value_block).view(*query_block.shape[:3], -1)
        weighted, mass = sums.split(value.shape[-1], -1)
        output = weighted / mass
        outputs.append(output if sinks is None else _beside_sinks(output, top + mass.float().log(), sinks))
    return outputs


def _beside_sinks(output: Tensor, log_mass: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more key, whose value is zero: the others keep mass / (mass + e^sink) of their weight."""
    return output * torch.sigmoid(log_mass - sinks.float()[:, None, None]).to(output.dtype)


AttentionInterface.register(ATTENTION, forest_attention)
