"""The layers that read the adapter: a linear layer with its LoRA, and an embedding with rows that train."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.families import scored_vocabulary
from neuron_po.model.describe.lora import LoraTarget
from neuron_po.model.network.collectives import reduce_from_tp
from neuron_po.model.network.sharding import PADDING, Shard, Slice


class AdaptedLinear(nn.Module):
    """PEFT's LoRA layer, base(x) + scaling * B A dropout(x), computed in the model's precision and added in place."""

    a: Tensor | None = None
    """None leaves the LoRA out."""
    b: Tensor

    def __init__(self, base: nn.Module, target: LoraTarget, part: Slice | None, backend: Backend) -> None:
        super().__init__()
        self.base, self.inputs, self.dropout = base, target.inputs, 0.0
        self.scaling = backend.number(target.scaling)
        self.own_inputs = backend.put(torch.from_numpy(part.entries.clip(0))) if part and part.dim == 1 else None
        """This rank's, where the inputs are cut."""

    def lend(self, a: Tensor | None, b: Tensor | None, dropout: float) -> None:
        # Past nn.Module's own setter, which is slow.
        vars(self).update(a=a, b=b, dropout=dropout)

    @property
    def weight(self) -> Tensor:
        """As in PEFT, a model that asks a layer for its weight is given the frozen one."""
        return cast(Tensor, self.base.weight)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.base, "bias", None)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.a is None:
            return self.base(hidden)
        flat = hidden.reshape(-1, hidden.shape[-1])
        seen = flat
        if self.dropout:
            # Drawn at full width from a seed that tensor-parallel ranks share, so all hold parts of one mask.
            kept = nn.functional.dropout(flat.new_ones(len(flat), self.inputs), self.dropout)
            seen = flat * (kept if self.own_inputs is None else kept.index_select(1, self.own_inputs))
        inner = (nn.functional.linear(seen, self.a) * self.scaling).to(flat.dtype)
        return self.base(flat).addmm_(inner, self.b.t()).view(*hidden.shape[:-1], -1)


class Vocabulary:
    """This rank's stretch of the vocabulary, and the trained tokens that lie in it."""

    def __init__(self, shard: Shard, backend: Backend) -> None:
        index, trained = shard.vocabulary, np.array(shard.model_spec.tokens, np.int64)
        self.size, self.total = len(index), scored_vocabulary(shard.model_spec.config)
        self.is_whole = shard.size == 1 and self.size == self.total and not len(trained)
        self.offset = backend.put(torch.tensor([shard.rank * len(index)]))
        # Padding and the stale rows of trained tokens are out of use.
        self.live = backend.put(
            torch.from_numpy((index != PADDING) & (index < self.total) & ~np.isin(index, trained)).float()
        )
        if len(trained):
            self.trained = backend.put(torch.from_numpy(trained))
            self.owned = backend.put(torch.from_numpy(np.isin(trained, index)).float())

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row in the frozen table, and 1 where that row is the one to use."""
        local = ids - self.offset
        row = local.clamp(0, self.size - 1)
        return row, (row == local).float() * self.live.index_select(0, row)

    def choose_trained(self, ids: Tensor) -> Tensor:
        """[ids, trained tokens]: 1 where an id is that token and this rank owns it."""
        return (ids[:, None] == self.trained).float() * self.owned


class AdaptedEmbedding:
    """Makes a stock embedding look up this rank's rows and the trained ones, and sum over ranks."""

    def __init__(self, table: Any, vocabulary: Vocabulary, backend: Backend) -> None:
        self.table, self.vocabulary, self.backend = table, vocabulary, backend
        self.rows: Tensor | None = None
        """[trained tokens, width]"""
        if not vocabulary.is_whole:
            table.padding_idx = None
            self.look_up, table.forward = table.forward, self.forward

    def forward(self, ids: Tensor) -> Tensor:
        row, here = self.vocabulary.locate(ids.flatten())
        hidden = self.look_up(row) * here[:, None].to(self.backend.dtype)
        if self.rows is not None:
            trained = self.vocabulary.choose_trained(ids.flatten()).to(self.rows.dtype) @ self.rows
            # Gemma's table scales what it returns.
            scale = getattr(self.table, "embed_scale", None)
            hidden = hidden + (trained if scale is None else trained * torch.as_tensor(scale, dtype=trained.dtype))
        return reduce_from_tp(hidden, self.backend).view(*ids.shape, -1)
