"""The engine: chains of batches in, scores and gradients out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.data.pack import trimming
from neuron_po.data.pack.batches import Chain, Entries, Tokens, build_chain
from neuron_po.engine.calling import OnDevice
from neuron_po.engine.key_values import KeyValues
from neuron_po.engine.optimizer import AdamStep, State
from neuron_po.engine.programs import COLUMNS, DIFFERENTIABLE_COLUMNS, LossInputs, Programs, answer_sums
from neuron_po.engine.spec import EngineSpec
from neuron_po.model.network.adapter_shard import AdapterShard
from neuron_po.model.network.forward import DeviceBatch
from neuron_po.model.network.network import Network
from neuron_po.model.weights.adapter import unflatten
from neuron_po.model.weights.weights import Weights

Seed = Sequence[int] | None
"""What a chain's dropout masks follow from; None for no dropout."""


@dataclass
class Scores:
    """A chain's results. They are left on the device, which may still be computing them."""

    examples: int
    answers: int
    values: list[Tensor] = field(default_factory=list)
    entries: list[Entries] = field(default_factory=list)
    router_loads: list[Tensor] = field(default_factory=list)

    def sums(self) -> np.ndarray:
        """[examples, answers, COLUMNS]"""
        total = torch.zeros(self.examples, self.answers, COLUMNS, dtype=torch.float64)
        for values, entries in zip(self.values, self.entries, strict=True):
            total += answer_sums(values.cpu().double(), Entries(*map(torch.from_numpy, entries)), *total.shape[:2])
        # Rounded as stored reference scores are, so that an unchanged policy has a log-ratio of exactly zero.
        return total.float().numpy()


@dataclass
class LossTerms:
    """What the traced loss needs for a chain's examples."""

    known: np.ndarray
    """[fields, examples, answers]. These become `LossInputs`, which says what each is."""
    shares: np.ndarray
    hyperparameters: Sequence[float]


class Engine:
    def __init__(self, spec: EngineSpec, backend: Backend, weights: Weights | None, adapter: Tensor | None) -> None:
        """Without `weights` and `adapter` the model is all zeros, which traces the same graphs."""
        self.spec, self.backend = spec, backend
        self.format = spec.format.as_one_row() if backend.skips_padding else spec.format
        network = Network(spec.model_spec, backend, weights, spec.trains and spec.gradient_checkpointing)
        self.programs = Programs(spec, network)
        self._shard_on_host = AdapterShard(network.shard, torch.Tensor.cpu)
        self._score = OnDevice(self.programs.score, backend)
        self._accumulate = OnDevice(self.programs.accumulate, backend)
        self._update = OnDevice(self.programs.update, backend)
        self.key_values = KeyValues(self.format.context_rows, backend)
        self._scored_last: tuple[Chain, Seed] | None = None
        """Whose keys and values `key_values` holds."""
        self.load(torch.zeros(spec.model_spec.trainable_count or 1) if adapter is None else adapter)

    def load(self, adapter: Tensor, moments: tuple[Tensor, Tensor] | None = None) -> None:
        """Start from this adapter and AdamW's moments, with no gradient."""
        own = self._shard_on_host.part_of(adapter)
        # An engine that only scores spends no memory on the optimizer.
        own_size, whole_size = (len(own), len(adapter)) if self.spec.trains else (1, 1)
        exp_avg, exp_avg_sq = moments or (torch.zeros(whole_size), torch.zeros(whole_size))
        self.state = State(*map(self.backend.put, (adapter, torch.zeros(own_size), exp_avg, exp_avg_sq)))
        self._own_adapter = self.state.adapter if own is adapter else self.backend.put(own)
        if self.backend.skips_padding:
            # No graph is fixed, so the reference pass can leave a new LoRA out.
            named = unflatten(self.spec.model_spec.trainable(), adapter)
            self.programs.idle = {target.a for target in self.spec.model_spec.targets if not named[target.b].any()}

    def put_adapter(self, adapter: Tensor) -> Tensor:
        """This rank's part of another adapter, on the device."""
        return self.backend.put(self._shard_on_host.part_of(adapter))

    def gradient(self) -> Tensor:
        """On the host: what this rank has added to the whole adapter's gradient since the last update."""
        return self._shard_on_host.as_whole(self.state.gradient.cpu())

    def score(self, chain: Chain, seed: Seed = None, adapter: Tensor | None = None) -> Scores:
        """`adapter`, from `put_adapter`, stands in for the one that is being trained."""
        scores = Scores(len(chain.members), self.format.answers)
        flat = self._own_adapter if adapter is None else adapter
        for row in range(len(chain.batches)):
            batch, entries = self._put_batch(chain, row)
            earlier = self.key_values.before(chain, row) if self._has_context(chain) else None
            self._seed(seed, row)
            scored = self._score(flat, batch, earlier, seed is not None)
            if scored.key_values is not None:
                self.key_values.keep(row, scored.key_values)
            scores.values.append(scored.values)
            scores.entries.append(entries)
            if scored.router_load is not None:
                scores.router_loads.append(scored.router_load)
        self._scored_last = (chain, seed) if adapter is None else None
        return scores

    def accumulate(
        self, chain: Chain, loss: LossTerms | np.ndarray, seed: Seed = None, router_weights: np.ndarray | None = None
    ) -> Scores:
        """Add a chain's gradient, last row first.

        `loss` is for the traced loss or, as a long chain needs, the gradient of any loss with respect to the
        differentiable columns of each answer's sums.
        """
        has_context = self._has_context(chain)
        # A chain of one row reads no keys and values, but its graph needs the buffers to exist.
        needs_key_values = has_context and (len(chain.batches) > 1 or not self.key_values.buffers)
        if needs_key_values and not self._was_scored_last(chain, seed):
            self.score(chain, seed)
        scores = Scores(len(chain.members), self.format.answers)
        for row in reversed(range(len(chain.batches))):
            batch, entries = self._put_batch(chain, row)
            self._seed(seed, row)
            result = self._accumulate(
                self._own_adapter,
                self.state.gradient,
                batch,
                self._put_token_weights(batch, entries, loss),
                self._put_loss_inputs(entries, loss),
                self.key_values.before(chain, row) if has_context else None,
                self.key_values.gradients_after(chain, row) if has_context else None,
                None if router_weights is None else self._put(router_weights.astype(np.float32)),
            )
            self.state = self.state._replace(gradient=result.gradient)
            self.key_values.keep_gradients(row, result.earlier_gradients)
            scores.values.append(result.values)
            scores.entries.append(entries)
        return scores

    def update(self, step: AdamStep) -> Tensor:
        """Take an optimizer step, and return the gradient's norm."""
        self.state, norm, own = self._update(self.state, self.backend.put(torch.tensor(step)))
        self._own_adapter = self.state.adapter if own is None else own
        self.programs.idle, self._scored_last = (), None
        return norm

    def warm_up(self) -> None:
        """Meet every graph once. Nothing of it is kept, for a device that only extracts graphs returns junk."""
        spec, before = self.spec, (self.state, self._own_adapter)
        chain = build_chain(self.format, [], [], min(self.format.context_rows, 2))
        loads = self.score(chain).router_loads
        if spec.trains:
            seed = [0] if spec.has_dropout else None
            scores_first = spec.loss.example_losses is None or spec.balances_routers or len(chain.batches) > 1
            if seed and scores_first:
                self.score(chain, seed)
            weights = np.zeros((0, self.format.answers, DIFFERENTIABLE_COLUMNS))
            self.accumulate(chain, weights, seed, np.zeros(loads[0].shape[1]) if loads else None)
            self.update(AdamStep.of(1, 0.0)).cpu()
        self.state, self._own_adapter = before

    def _was_scored_last(self, chain: Chain, seed: Seed) -> bool:
        if self._scored_last is None:
            return False
        last_chain, last_seed = self._scored_last
        return last_chain is chain and last_seed == seed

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
        if backend.skips_padding and row == 0 and self.format.kind == "trees" and self.spec.model_spec.takes_forest:
            keys, sizes = trimming.attention_blocks(Tokens(*batch.tokens[:, 0]), backend.attention_block)
            moved = moved._replace(block_keys=self._put(keys), block_sizes=torch.tensor(sizes))
        if not backend.skips_unused_entries:
            return moved, batch.entries
        scored, entries = trimming.scored_tokens_only(batch.entries)
        return moved._replace(scored=self._put(scored)), entries

    def _put_token_weights(self, batch: DeviceBatch, entries: Entries, loss: LossTerms | np.ndarray) -> Tensor:
        """A token's weight is the sum of those of the answers that score it."""
        tokens = batch.tokens.shape[1:].numel() if batch.scored is None else len(batch.scored)
        weights = np.zeros((tokens, DIFFERENTIABLE_COLUMNS), np.float32)
        if isinstance(loss, np.ndarray):
            of_entries = loss.reshape(-1, DIFFERENTIABLE_COLUMNS)[entries.slot]
            # An entry's weight counts in the score, the first column, and not in the log-probability.
            of_entries[:, 0] *= entries.weight
            np.add.at(weights, entries.token, of_entries)
        return self._put(weights)

    def _put_loss_inputs(self, entries: Entries, loss: LossTerms | np.ndarray) -> LossInputs | None:
        traced, format = self.spec.loss, self.format
        if traced.example_losses is None:
            return None
        if isinstance(loss, np.ndarray):
            # The graph holds the loss all the same; no example has a share in it.
            entries = Entries(*(field[:0] for field in entries))
            known, harmless = np.ones((traced.known_fields, 0, format.answers)), [0.25] * traced.hyperparameters
            loss = LossTerms(known, np.zeros(0), harmless)
        examples = max(len(loss.shares), 1) if self.backend.skips_padding else format.examples
        if not self.backend.skips_padding:
            entries = _padded(entries, format.entries, unused_slot=examples * format.answers)
        empty = examples - len(loss.shares)
        # Ones, so that an empty slot's loss is finite before its share of zero removes it.
        known = np.pad(loss.known, ((0, 0), (0, empty), (0, 0)), constant_values=1)
        return LossInputs(
            entries=Entries(*map(self._put, entries)),
            known=self._put(known.astype(np.float32)),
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
