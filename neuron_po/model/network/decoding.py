"""Attention while sampling. Each slot's one query sees its prompt in a shared pool, and its answer in its own cache."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.model.network.earlier_rows import AttentionSettings
from neuron_po.model.network.masks import HIDDEN


class Slots(NamedTuple):
    """Arrays on the host and tensors on the device, each [slots]."""

    ids: Any
    """The token to feed, or -1 for the one that the slot drew last."""
    position: Any
    cached: Any
    """How many tokens its cache holds, which is where this one is written."""
    anchor: Any
    """The depth-first index of its prompt's last token in the pool. It sees that token and its ancestors."""


class PoolKeys(NamedTuple):
    """Each [keys], as in `Tokens`, with indices that count on from one trie to the next."""

    dfs_index: Any
    subtree_end: Any
    position: Any


@dataclass
class Decoding:
    """What every attention layer is told of a decoding step. The layers take their parts in the order that they run."""

    slots: Slots
    pool_keys: PoolKeys
    pool: list[list[Tensor]]
    """For each stretch of the pool, every layer's keys and values: [key heads, tokens, width]."""
    caches: list[Tensor]
    """Every layer's keys and values: [slots, key heads, tokens, width]. They are replaced as they are written."""
    backend: Backend
    _next: int = 0
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> tuple[Tensor, Tensor]:
        """From [1, heads, slots, width] to the same. Also returns the scores, [1, heads, slots, keys]."""
        place, (_, key_heads, slots, _) = self._next, key.shape
        self._next += 2
        own_keys, own_values = self._write(place, key), self._write(place + 1, value)
        query = (query * settings.scale).reshape(key_heads, -1, slots, query.shape[-1])  # [key heads, group, slots, .]
        own = (query.permute(2, 0, 1, 3) @ own_keys.transpose(2, 3)).permute(1, 2, 0, 3)
        pooled = [query.flatten(1, 2) @ part[place].transpose(1, 2) for part in self.pool]
        scores = torch.cat([own, *(part.view(*own.shape[:3], -1) for part in pooled)], -1)
        if settings.softcap:
            scores = torch.tanh(scores / settings.softcap) * settings.softcap
        scores = scores + self._mask(settings.window, own.shape[-1], scores.dtype)
        sizes = [part.shape[-1] for part in (own, *pooled)]
        own_weights, *pool_weights = self.backend.softmax(scores).split(sizes, -1)
        output = (own_weights.permute(2, 0, 1, 3) @ own_values).permute(1, 2, 0, 3)
        for weights, part in zip(pool_weights, self.pool, strict=True):
            output = output + (weights.flatten(1, 2) @ part[place + 1]).view(output.shape)
        return output.flatten(0, 1)[None], scores.flatten(0, 1)[None]

    def _write(self, place: int, new: Tensor) -> Tensor:
        by_slot = new.permute(2, 1, 0, 3)
        index = self.slots.cached[:, None, None, None].expand_as(by_slot)
        self.caches[place] = self.backend.scatter(self.caches[place], 2, index, by_slot)
        return self.caches[place]

    def _mask(self, window: int | None, cache_tokens: int, dtype: torch.dtype) -> Tensor:
        """[slots, keys], additive: the slot's own cache, and then the pool."""
        if window not in self._masks:
            slot, key = Slots(*(field[:, None] for field in self.slots)), self.pool_keys
            age = slot.cached - torch.arange(cache_tokens, device=slot.cached.device)
            own, pooled = age >= 0, (key.dfs_index <= slot.anchor) & (slot.anchor <= key.subtree_end)
            if window is not None:
                own, pooled = own & (age < window), pooled & (slot.position - key.position < window)
            self._masks[window] = torch.cat([(~own).to(dtype), (~pooled).to(dtype)], 1) * HIDDEN
        return self._masks[window]
