"""The layers that read the adapter: a linear layer with its LoRA, and an embedding with its LoRA and trained rows."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.families import scored_vocabulary
from neuron_po.model.describe.lora import LoraTarget
from neuron_po.model.network.collectives import reduce_from_tp
from neuron_po.model.network.sharding import PADDING, Shard, Slice


class Lora:
    """This rank's part of one LoRA, scaling * B A dropout(x), in the model's precision. Each pass lends its tensors."""

    a: Tensor | None = None
    """None leaves the LoRA out."""
    b: Tensor

    def __init__(self, target: LoraTarget, part: Slice | None, backend: Backend) -> None:
        self.inputs, self.dropout, self.scaling = target.inputs, 0.0, backend.number(target.scaling)
        self.own_inputs = backend.put(torch.from_numpy(part.entries.clip(0))) if part and part.dim == 1 else None
        """This rank's, where the inputs are cut."""

    def lend(self, a: Tensor | None, b: Tensor | None, dropout: float) -> None:
        vars(self).update(a=a, b=b, dropout=dropout)

    def dropped(self, hidden: Tensor) -> Tensor:
        """[tokens, inputs]"""
        if not self.dropout:
            return hidden
        # Drawn at full width from a seed that tensor-parallel ranks share, so all hold parts of one mask.
        kept = nn.functional.dropout(hidden.new_ones(len(hidden), self.inputs), self.dropout)
        return hidden * (kept if self.own_inputs is None else kept.index_select(1, self.own_inputs))

    def scaled(self, inner: Tensor) -> Tensor:
        return (inner * self.scaling).to(inner.dtype)

    def inner(self, hidden: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, rank]: all but the product with B."""
        assert self.a is not None
        return self.scaled(nn.functional.linear(self.dropped(hidden), self.a))


class AdaptedLinear(nn.Module):
    """PEFT's LoRA layer, with the update added in place."""

    def __init__(self, base: nn.Module, lora: Lora) -> None:
        super().__init__()
        self.base, self.lora = base, lora

    @property
    def weight(self) -> Tensor:
        """As in PEFT, a model that asks a layer for its weight is given the frozen one."""
        return cast(Tensor, self.base.weight)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.base, "bias", None)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.lora.a is None:
            return self.base(hidden)
        flat = hidden.reshape(-1, hidden.shape[-1])
        inner = self.lora.inner(flat)
        return self.base(flat).addmm_(inner, self.lora.b.t()).view(*hidden.shape[:-1], -1)


class Vocabulary:
    """This rank's stretch of the vocabulary, and the trained tokens that lie in it."""

    def __init__(self, shard: Shard, backend: Backend) -> None:
        index, trained = shard.vocabulary, np.array(shard.model_spec.tokens, np.int64)
        self.size, self.total = len(index), scored_vocabulary(shard.model_spec.config)
        self.is_whole = shard.size == 1 and self.size == self.total and not len(trained)
        self.offset = backend.put(torch.tensor([shard.rank * len(index)]))
        self.live_on_host = torch.from_numpy((index != PADDING) & (index < self.total) & ~np.isin(index, trained))
        """Padding and the stale rows of trained tokens are out of use."""
        self.live = backend.put(self.live_on_host.float())
        self.live_on_all_ranks = 0 if len(trained) else max(self.total - (shard.size - 1) * self.size, 0)
        """So many of the first rows need no mask. It is the same on every rank, as their graph is."""
        if len(trained):
            self.trained = backend.put(torch.from_numpy(trained))
            self.owned = backend.put(torch.from_numpy(np.isin(trained, index)).float())

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each id's row in the frozen table, 1 where this rank has the id, and 1 where that row is in use too."""
        local = ids - self.offset
        row = local.clamp(0, self.size - 1)
        is_here = (row == local).float()
        return row, is_here, is_here * self.live.index_select(0, row)

    def choose_trained(self, ids: Tensor) -> Tensor:
        """[ids, trained tokens]: 1 where an id is that token and this rank owns it."""
        return (ids[:, None] == self.trained).float() * self.owned


class AdaptedEmbedding:
    """Makes a stock embedding look up this rank's rows and the trained ones, add its LoRA, and sum over ranks."""

    def __init__(self, table: Any, vocabulary: Vocabulary, lora: Lora | None, backend: Backend) -> None:
        self.table, self.vocabulary, self.lora, self.backend = table, vocabulary, lora, backend
        self.rows: Tensor | None = None
        """[trained tokens, width]"""
        if lora or not vocabulary.is_whole:
            table.padding_idx = None
            self.look_up, table.forward = table.forward, self.forward

    def forward(self, ids: Tensor) -> Tensor:
        flat, dtype = ids.flatten(), self.backend.dtype
        row, is_here, is_live = self.vocabulary.locate(flat)
        hidden = self.look_up(row) * is_live[:, None].to(dtype)
        if self.rows is not None:
            hidden = hidden + self._scaled(self.vocabulary.choose_trained(flat).to(dtype) @ self.rows)
        if self.lora and self.lora.a is not None:
            # In float32, since the backward pass adds up all the places where one token stands.
            inner = self.lora.a.t().float().index_select(0, row) * is_here[:, None]
            hidden = hidden + self._scaled(self.lora.scaled(inner).to(dtype) @ self.lora.b.t())
        return reduce_from_tp(hidden, self.backend).view(*ids.shape, -1)

    def _scaled(self, rows: Tensor) -> Tensor:
        """Gemma's table scales what it returns."""
        scale = getattr(self.table, "embed_scale", None)
        return rows if scale is None else rows * torch.as_tensor(scale, dtype=rows.dtype)


class ScoredOnly:
    """Runs the last block's MLP on the tokens that the head sees. The others' results reach nothing."""

    def __init__(self, mlp: nn.Module) -> None:
        self.scored: Tensor | None = None
        self.whole, mlp.forward = mlp.forward, self.forward

    def forward(self, hidden: Tensor) -> Tensor:
        if self.scored is None or not len(self.scored):
            return self.whole(hidden)
        flat, indices = hidden.flatten(0, 1), torch.arange(len(self.scored), device=hidden.device)
        index_of_token = indices.new_zeros(len(flat)).scatter(0, self.scored, indices)
        return self.whole(flat.index_select(0, self.scored)).index_select(0, index_of_token).view_as(hidden)
