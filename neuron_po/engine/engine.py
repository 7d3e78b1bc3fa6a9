"""The engine: chains of batches in, scores and gradients out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.data.pack import trimming
from neuron_po.data.pack.batches import Chain, Entries, Tokens, build_chain
from neuron_po.engine.calling import OnDevice
from neuron_po.engine.key_values import KeyValues
from neuron_po.engine.optimizer import AdamStep, OptimizerState
from neuron_po.engine.programs import COLUMNS, DIFFERENTIABLE_COLUMNS, LOGP, SCORE, LossInputs, Programs, answer_sums
from neuron_po.engine.spec import EngineSpec
from neuron_po.engine.state import AdapterState
from neuron_po.model.network.adapter_shard import AdapterShard
from neuron_po.model.network.forward import DeviceBatch
from neuron_po.model.network.network import Network
from neuron_po.model.weights.adapter import unflatten
from neuron_po.model.weights.weights import Weights

Seed = Sequence[int] | None
"""What a chain's dropout masks follow from; None for no dropout."""


@dataclass
class Scores:
    """A chain's results, by row. They are left on the device, which may still be computing them."""

    chain: Chain
    values: dict[int, Tensor] = field(default_factory=dict)
    entries: dict[int, Entries] = field(default_factory=dict)
    router_loads: list[Tensor] = field(default_factory=list)

    def sums(self, tokens: int = 0) -> np.ndarray:
        """[examples, answers, COLUMNS + tokens]: after an answer's sums come its first `tokens` log-probabilities."""
        examples, answers = len(self.chain.members), self.chain.answers
        total = torch.zeros(examples, answers, COLUMNS + tokens, dtype=torch.float64)
        for row, on_device in self.values.items():
            values, entries = on_device.cpu().double(), Entries(*map(torch.from_numpy, self.entries[row]))
            total[..., :COLUMNS] += answer_sums(values, entries, examples, answers)
            if tokens:
                columns = COLUMNS + self.chain.batches[row].answer_positions
                total.flatten(0, 1)[entries.slot, columns] = values[entries.token, LOGP]
        # Rounded as stored reference scores are, so that an unchanged policy has a log-ratio of exactly zero.
        return total.float().numpy()


@dataclass
class LossTerms:
    """What the traced loss needs for a chain's examples. These become `LossInputs`, which says what each is."""

    context: np.ndarray
    shares: np.ndarray
    hyperparameters: Sequence[float]


class Engine:
    def __init__(
        self, spec: EngineSpec, backend: Backend, weights: Weights | None, sibling: "Engine | None" = None
    ) -> None:
        """Without `weights` the model is all zeros, which traces the same graphs. `sibling` lends its frozen ones."""
        self.spec, self.backend = spec, backend
        self.format = spec.format.as_one_row() if backend.skips_padding else spec.format
        checkpointing = spec.trains and spec.gradient_checkpointing
        lender = sibling.network if sibling else None
        self.network: Network = Network(spec.model_spec, backend, weights, checkpointing, lender)
        self.programs = Programs(spec, self.network)
        self._shard_on_host = AdapterShard(self.network.shard, torch.Tensor.cpu)
        self._score = OnDevice(self.programs.score, backend)
        self._accumulate = OnDevice(self.programs.accumulate, backend)
        self._update = OnDevice(self.programs.update, backend)
        self._prefill = OnDevice(self.programs.prefill, backend)
        self.sampler: Any = None
        """Kept here by `Sampler.of`, since its graphs and buffers must last as long as the engine."""
        self.key_values = KeyValues(self.format.context_rows, backend)
        self._scored_last: tuple[Tensor, Chain, Seed] | None = None
        """The adapter, chain and seed whose keys and values `key_values` holds."""

    def load(self, adapter: Tensor, moments: tuple[Tensor, Tensor] | None = None, step: int = 0) -> AdapterState:
        """Put an adapter on the device. `moments` are AdamW's after `step` updates."""
        shard, weights = self._shard_on_host.part_of(adapter), self.backend.put(adapter)
        state = AdapterState(weights, weights if shard is adapter else self.backend.put(shard), step=step)
        if moments:
            state.exp_avg, state.exp_avg_sq = map(self.backend.put, moments)
        if self.backend.skips_padding:
            named = unflatten(self.spec.model_spec.trainable(), adapter)
            state.zero_loras = frozenset(one.a for one in self.spec.model_spec.targets if not named[one.b].any())
        return state

    def load_zeros(self) -> AdapterState:
        return self.load(torch.zeros(self.spec.model_spec.trainable_count or 1))

    def prefill(self, state: AdapterState, chain: Chain, key_values: KeyValues) -> None:
        """Leave a chain's keys and values in `key_values`, and score nothing."""
        for row in range(len(chain.batches)):
            batch, earlier = self._put_batch(chain, row)[0], key_values.before(chain, row)
            key_values.keep(row, self._prefill(state.shard, state.zero_loras, batch, earlier))

    def score(self, state: AdapterState, chain: Chain, seed: Seed = None) -> Scores:
        scores = Scores(chain)
        for row in range(len(chain.batches)):
            batch, scores.entries[row] = self._put_batch(chain, row)
            earlier = self.key_values.before(chain, row) if self._has_context(chain) else None
            self._seed(seed, row)
            scored = self._score(state.shard, state.zero_loras, batch, earlier, seed is not None)
            scores.values[row] = scored.values
            if scored.key_values is not None:
                self.key_values.keep(row, scored.key_values)
            if scored.router_load is not None:
                scores.router_loads.append(scored.router_load)
        if self._has_context(chain):
            self._scored_last = state.shard, chain, seed
        return scores

    def accumulate(
        self,
        state: AdapterState,
        chain: Chain,
        loss: LossTerms | np.ndarray,
        seed: Seed = None,
        router_weights: np.ndarray | None = None,
    ) -> Scores:
        """Add a chain's gradient to the state's, last row first.

        `loss` is for the traced loss, or is the gradient of any loss with respect to the differentiable columns of
        each answer's sums and, after those, to its tokens' log-probabilities.
        """
        has_context = self._has_context(chain)
        # A chain of one row reads no keys and values, but its graph needs the buffers to exist.
        needs_key_values = has_context and (len(chain.batches) > 1 or not self.key_values.buffers)
        if needs_key_values and not self._was_scored_last(state, chain, seed):
            self.score(state, chain, seed)
        scores = Scores(chain)
        for row in reversed(range(len(chain.batches))):
            batch, entries = self._put_batch(chain, row)
            self._seed(seed, row)
            result = self._accumulate(
                state.shard,
                self._or_zeros(state.gradient, state.shard),
                batch,
                self._put_token_weights(batch, entries, chain.batches[row].answer_positions, loss),
                self._put_loss_inputs(entries, chain.answers, loss),
                self.key_values.before(chain, row) if has_context else None,
                self.key_values.gradients_after(chain, row) if has_context else None,
                None if router_weights is None else self._put(router_weights.astype(np.float32)),
            )
            state.gradient = result.gradient
            self.key_values.keep_gradients(row, result.earlier_gradients)
            scores.values[row], scores.entries[row] = result.values, entries
        return scores

    def update(self, state: AdapterState, step: AdamStep) -> Tensor:
        """Take an optimizer step, and return the gradient's norm."""
        before = OptimizerState(
            adapter=state.weights,
            gradient=self._or_zeros(state.gradient, state.shard),
            exp_avg=self._or_zeros(state.exp_avg, state.weights),
            exp_avg_sq=self._or_zeros(state.exp_avg_sq, state.weights),
        )
        after, norm, shard = self._update(before, self.backend.put(torch.tensor(step)))
        state.weights, state.gradient, state.exp_avg, state.exp_avg_sq = after
        state.shard = state.weights if shard is None else shard
        state.zero_loras = frozenset()
        return norm

    def warm_up(self) -> None:
        """Meet every graph once, with an adapter of its own: a device that only extracts graphs returns junk."""
        spec, state = self.spec, self.load_zeros()
        chain = build_chain(self.format, [], [], min(self.format.context_rows, 2))
        loads = self.score(state, chain).router_loads
        if spec.trains:
            seed = [0] if spec.has_dropout else None
            # A sampled group may be too large for one example, and its loss is then taken on the host.
            on_host = spec.loss.example_losses is None or spec.decoding or len(chain.batches) > 1
            if seed and (on_host or spec.balances_routers):
                self.score(state, chain, seed)
            weights = np.zeros((0, self.format.answers, DIFFERENTIABLE_COLUMNS))
            self.accumulate(state, chain, weights, seed, np.zeros(loads[0].shape[1]) if loads else None)
            self.update(state, AdamStep.of(1, 0.0)).cpu()
        self._scored_last = None

    def _or_zeros(self, buffer: Tensor | None, like: Tensor) -> Tensor:
        return self.backend.put(torch.zeros(len(like))) if buffer is None else buffer

    def _was_scored_last(self, state: AdapterState, chain: Chain, seed: Seed) -> bool:
        if self._scored_last is None:
            return False
        last_shard, last_chain, last_seed = self._scored_last
        return last_shard is state.shard and last_chain is chain and last_seed == seed

    def _has_context(self, chain: Chain) -> bool:
        """With fixed shapes every row leaves its keys and values, so that a chain's first needs no graph of its own."""
        if self.backend.skips_padding:
            return len(chain.batches) > 1
        assert len(chain.batches) <= self.format.context_rows, "an example was not cut to `format.example_tokens`"
        return self.format.context_rows > 1

    def _seed(self, seed: Seed, row: int) -> None:
        if seed is not None:
            # XLA would bake a 0 or a 1 into the graph.
            self.backend.seed(int(np.random.RandomState([*seed, row]).randint(2, 2**31)))

    def _put(self, array: np.ndarray) -> Tensor:
        return self.backend.put(torch.from_numpy(np.ascontiguousarray(array)))

    def _put_batch(self, chain: Chain, row: int) -> tuple[DeviceBatch, Entries]:
        """The batch on the device, and its entries as they count among the tokens that the head sees."""
        backend, batch = self.backend, chain.batches[row]
        if backend.skips_padding and len(chain.batches) == 1:
            batch = trimming.without_padding(batch)
        moved = DeviceBatch(self._put(batch.tokens), None if batch.prompts is None else self._put(batch.prompts))
        if self.spec.loss.is_tempered:
            moved = moved._replace(inverse_temperature=backend.put(torch.tensor([1 / chain.temperature])))
        if backend.skips_padding and row == 0 and self.format.kind == "trees" and self.spec.model_spec.takes_forest:
            keys, sizes = trimming.attention_blocks(Tokens(*batch.tokens[:, 0]), backend.attention_block)
            moved = moved._replace(block_keys=self._put(keys), block_sizes=torch.tensor(sizes))
        fixed_size = self.format.rows * (self.format.scored_tokens or 0)
        if not (backend.skips_unused_entries or fixed_size):
            return moved, batch.entries
        scored, entries = trimming.scored_tokens_only(batch.entries, fixed_size)
        return moved._replace(scored=self._put(scored)), entries

    def _put_token_weights(
        self, batch: DeviceBatch, entries: Entries, answer_positions: np.ndarray, loss: LossTerms | np.ndarray
    ) -> Tensor:
        """A token's weight is the sum of those of the answers that score it."""
        tokens = batch.tokens.shape[1:].numel() if batch.scored is None else len(batch.scored)
        weights = np.zeros((tokens, DIFFERENTIABLE_COLUMNS), np.float32)
        if isinstance(loss, np.ndarray):
            by_slot = loss.reshape(-1, loss.shape[-1])
            of_entries = by_slot[entries.slot, :DIFFERENTIABLE_COLUMNS]
            # An entry's weight counts in the score, and not in the log-probability.
            of_entries[:, SCORE] *= entries.weight
            if loss.shape[-1] > DIFFERENTIABLE_COLUMNS:
                of_entries[:, LOGP] += by_slot[entries.slot, DIFFERENTIABLE_COLUMNS + answer_positions]
            np.add.at(weights, entries.token, of_entries)
        return self._put(weights)

    def _put_loss_inputs(self, entries: Entries, answers: int, loss: LossTerms | np.ndarray) -> LossInputs | None:
        traced, format = self.spec.loss, self.format
        if traced.example_losses is None:
            return None
        if isinstance(loss, np.ndarray):
            # The graph holds the loss all the same; no example has a share in it.
            entries = Entries(*(field[:0] for field in entries))
            context, harmless = np.ones((traced.context_fields, 0, answers)), [0.25] * traced.hyperparameters
            loss = LossTerms(context, np.zeros(0), harmless)
        examples = max(len(loss.shares), 1) if self.backend.skips_padding else format.examples
        if not self.backend.skips_padding:
            entries = _padded(entries, format.entries, unused_slot=examples * answers)
        empty = examples - len(loss.shares)
        # Ones, so that an empty slot's loss is finite before its share of zero removes it.
        context = np.pad(np.nan_to_num(loss.context), ((0, 0), (0, empty), (0, 0)), constant_values=1)
        return LossInputs(
            entries=Entries(*map(self._put, entries)),
            context=self._put(context.astype(np.float32)),
            shares=self._put(np.pad(loss.shares, (0, empty)).astype(np.float32)),
            hyperparameters=self._put(np.array(loss.hyperparameters, np.float32)),
        )


def _padded(entries: Entries, size: int, unused_slot: int) -> Entries:
    padding = (0, size - len(entries.token))
    return Entries(
        token=np.pad(entries.token, padding),
        slot=np.pad(entries.slot, padding, constant_values=unused_slot),
        weight=np.pad(entries.weight, padding),
    )
