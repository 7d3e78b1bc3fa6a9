"""The device programs. Each is a pure function of tensors whose shapes follow from the spec alone."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from neuron_po.data.pack.batches import Entries, Tokens
from neuron_po.engine.draws import Drawn, TokenDrawer
from neuron_po.engine.optimizer import OptimizerState, adamw
from neuron_po.engine.spec import EngineSpec
from neuron_po.model.network.adapter_shard import AdapterShard
from neuron_po.model.network.decoding import Decoding, PoolKeys, Slots
from neuron_po.model.network.earlier_rows import KeyValueLayout, RowContext
from neuron_po.model.network.forward import DeviceBatch, next_logits, through_trees, token_values
from neuron_po.model.network.heads import HEAD_COLUMNS
from neuron_po.model.network.mixture.routing import Routing
from neuron_po.model.network.network import Network
from neuron_po.model.weights.adapter import unflatten

# A token's part of its answer's score, and then the head's columns.
COLUMNS = 1 + HEAD_COLUMNS
SCORE, LOGP = 0, 1
# Only the score and the log-probability carry a gradient.
DIFFERENTIABLE_COLUMNS = 2


class EarlierRows(NamedTuple):
    """With fixed shapes there are none, or always as many; a row that is not there has tokens that reach nothing."""

    tokens: list[Tensor]
    key_values: list[Tensor]


class KeyValueGradients(NamedTuple):
    """What later rows have left for the keys and values of this row and of those before it."""

    own: Tensor
    earlier: list[Tensor]
    valid: Tensor
    """[1]: 0 where there is no later row, and the buffers hold what another chain left."""


class LossInputs(NamedTuple):
    """For the loss inside the graph."""

    entries: Entries
    context: Tensor
    """[fields, examples, answers]: a stacked `LossContext`."""
    shares: Tensor
    """[examples]: each one's share of the step's loss; 0 for an empty slot."""
    hyperparameters: Tensor


class Pool(NamedTuple):
    """The prompts that slots read."""

    keys: Tensor
    """`PoolKeys`, stacked."""
    key_values: list[Tensor]
    spans: Tensor | None
    """On the host, where shapes may change: the buffer, start and end of each stretch that some slot sees."""


class Scored(NamedTuple):
    values: Tensor
    """[tokens, COLUMNS]"""
    key_values: Tensor | None
    router_load: Tensor | None


class Accumulated(NamedTuple):
    gradient: Tensor
    values: Tensor
    earlier_gradients: list[Tensor]


class Updated(NamedTuple):
    state: OptimizerState
    norm: Tensor
    shard: Tensor | None
    """This rank's part, unless that is the whole."""


def answer_sums(values: Tensor, entries: Entries, examples: int, answers: int) -> Tensor:
    """From [tokens, COLUMNS] to [examples, answers, COLUMNS]. An entry whose slot is past the last is padding."""
    picked = values.index_select(0, entries.token)
    weighted = torch.cat([picked[:, :1] * entries.weight[:, None], picked[:, 1:]], 1)
    sums = values.new_zeros(examples * answers + 1, COLUMNS).index_add(0, entries.slot, weighted)
    return sums[:-1].view(examples, answers, COLUMNS)


class Programs:
    def __init__(self, spec: EngineSpec, network: Network) -> None:
        self.spec, self.network, self.backend = spec, network, network.backend
        self.adapter_shard = AdapterShard(network.shard, self.backend.put)
        self.key_value_layout = KeyValueLayout()
        self.draw = TokenDrawer(len(network.shard.vocabulary), self.backend)

    def adapter_of(self, flat: Tensor, left_out: frozenset[str] = frozenset()) -> dict[str, Tensor]:
        pieces = unflatten(self.adapter_shard.shapes, flat.to(self.backend.dtype))
        return {name: piece for name, piece in pieces.items() if name not in left_out}

    def _values(
        self, adapter: dict[str, Tensor], batch: DeviceBatch, context: RowContext | None, routing: Routing | None
    ) -> Tensor:
        values = token_values(self.network, adapter, batch, context, routing, self.spec.loss.needs_collision)
        return torch.cat([self.spec.loss.token_scores(values[:, :1]), values], 1)

    def _context(self, earlier: EarlierRows | None) -> RowContext | None:
        if earlier is None:
            return None
        layout = self.key_value_layout
        return RowContext(layout, earlier.tokens, [layout.split(flat) for flat in earlier.key_values])

    def _routing(self, batch: DeviceBatch, weights: Tensor | None = None) -> Routing | None:
        return Routing(Tokens(*batch.tokens).copies.flatten(), weights) if self.spec.balances_routers else None

    @torch.no_grad()
    def score(
        self, flat: Tensor, zero_loras: frozenset[str], batch: DeviceBatch, earlier: EarlierRows | None, dropout: bool
    ) -> Scored:
        adapter = self.adapter_of(flat, frozenset() if dropout else zero_loras)
        context, routing = self._context(earlier), self._routing(batch)
        with self.network.using(adapter, dropout, dropout and self.spec.model_dropout):
            values = self._values(adapter, batch, context, routing)
        return Scored(values, _flat(context.own) if context else None, routing.load if routing else None)

    @torch.no_grad()
    def prefill(self, flat: Tensor, zero_loras: frozenset[str], batch: DeviceBatch, earlier: EarlierRows) -> Tensor:
        """`score` without the head: a row's keys and values."""
        context = self._context(earlier)
        assert context is not None
        with self.network.using(self.adapter_of(flat, zero_loras)), self.backend.uncompiled():
            through_trees(self.network, batch, context)
        return _flat(context.own)

    @torch.no_grad()
    def decode(
        self,
        flat: Tensor,
        zero_loras: frozenset[str],
        stacked_slots: Tensor,
        previous: Tensor,
        pool: Pool,
        caches: list[Tensor],
        uniform: Tensor,
        draw_settings: Tensor,
        seeks_threshold: bool,
    ) -> tuple[Drawn, list[Tensor]]:
        """One more token for each slot. `previous` holds those that the last step drew."""
        slots, adapter = Slots(*stacked_slots), self.adapter_of(flat, zero_loras)
        slots = slots._replace(ids=slots.ids.where(slots.ids >= 0, previous))
        decoding = Decoding(slots, PoolKeys(*pool.keys), self._stretches(pool), list(caches), self.backend)
        with self.network.using(adapter), self.backend.uncompiled():
            logits = next_logits(self.network, adapter, decoding)
        return self.draw(logits, uniform, draw_settings, seeks_threshold), decoding.caches

    def _stretches(self, pool: Pool) -> list[list[Tensor]]:
        layers = [self.key_value_layout.split(flat) for flat in pool.key_values]
        if pool.spans is None:
            return [[tensor[row] for tensor in own] for own in layers for row in range(len(own[0]))]
        return [[tensor[0, :, start:end] for tensor in layers[number]] for number, start, end in pool.spans.tolist()]

    def accumulate(
        self,
        flat: Tensor,
        gradient: Tensor,
        batch: DeviceBatch,
        token_weights: Tensor,
        loss_inputs: LossInputs | None,
        earlier: EarlierRows | None,
        later: KeyValueGradients | None,
        router_weights: Tensor | None,
    ) -> Accumulated:
        """Add the gradient of the traced loss, plus that of sum(token_weights * values), which the host chose."""
        spec, context = self.spec, self._context(earlier)
        adapter = {name: piece.detach().requires_grad_() for name, piece in self.adapter_of(flat).items()}
        if context and later:
            # Earlier rows' keys and values are leaves here, and this row's get the gradient that later rows left.
            context.earlier = [[piece.detach().requires_grad_() for piece in row] for row in context.earlier]
            context.gradient = self.key_value_layout.split(later.own * later.valid)
        with torch.enable_grad(), self.network.using(adapter, True, spec.model_dropout):
            values = self._values(adapter, batch, context, self._routing(batch, router_weights))
            loss = (token_weights * values[:, :DIFFERENTIABLE_COLUMNS]).sum()
            if loss_inputs and spec.loss.example_losses:
                sums = answer_sums(values, loss_inputs.entries, *loss_inputs.context.shape[1:])
                losses = spec.loss.example_losses(sums, loss_inputs.context, loss_inputs.hyperparameters)
                loss = loss + (losses * loss_inputs.shares).sum()
            loss.backward()
        earlier_gradients = []
        if context and later:
            rows = zip(later.earlier, context.earlier, strict=True)
            earlier_gradients = [before * later.valid + _flat_gradient(row) for before, row in rows]
        return Accumulated(gradient + _flat_gradient(adapter.values()), values.detach(), earlier_gradients)

    @torch.no_grad()
    def update(self, state: OptimizerState, numbers: Tensor) -> Updated:
        """`state` holds the whole adapter, and the gradient of this rank's part."""
        shard = self.adapter_shard
        # Tensor-parallel ranks hold parts of one gradient and data-parallel ranks other batches': one sum serves both.
        gradient = self.backend.all_reduce(shard.as_whole(state.gradient), "world")
        after, norm = adamw(state._replace(gradient=gradient), numbers)
        if not shard.cuts:
            return Updated(after, norm, None)
        return Updated(after._replace(gradient=torch.zeros_like(state.gradient)), norm, shard.part_of(after.adapter))


def _flat(tensors: Collection[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _flat_gradient(leaves: Collection[Tensor]) -> Tensor:
    return _flat([torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]).float()
