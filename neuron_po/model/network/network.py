"""One rank's share of a model, on its device: transformers' own modules, with a few of their parts exchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from neuron_po.backends.eager import Backend, head_block
from neuron_po.backends.selection import Choice
from neuron_po.model.describe import families, hf_model
from neuron_po.model.describe.hf_model import is_within
from neuron_po.model.describe.model_spec import ModelSpec, rows_name
from neuron_po.model.network.attention import ATTENTION
from neuron_po.model.network.collectives import connect
from neuron_po.model.network.elementwise import use_short_derivatives, use_short_rotation
from neuron_po.model.network.frozen import FrozenTensors, WeightSource
from neuron_po.model.network.heads import LanguageHead
from neuron_po.model.network.layers import (
    AdaptedEmbedding,
    AdaptedLinear,
    Lora,
    ScoredOnly,
    Vocabulary,
)
from neuron_po.model.network.mixture.routing import Routers
from neuron_po.model.network.sharding import Shard
from neuron_po.model.weights.adapted import FrozenWeights
from neuron_po.model.weights.weights import Weights


class Network:
    def __init__(
        self,
        model_spec: ModelSpec,
        backend: Backend,
        weights: WeightSource | None,
        checkpointing: bool = False,
        sibling: "Network | None" = None,
    ) -> None:
        """Without `weights` the model is all zeros, which traces the same graphs.

        `sibling` has the same checkpoint, quantization and backend, and lends its frozen tensors.
        """
        self.model_spec, self.backend = model_spec, backend
        self.shard = shard = Shard(model_spec, backend.mesh.tensor_size, backend.mesh.tensor_rank)
        self.model = model = model_spec.stock(ATTENTION if model_spec.takes_forest else "eager", backend.dtype).eval()
        self.trunk = hf_model.trunk(model)
        hf_model.fix_rope(model)
        if isinstance(weights, Weights):
            weights = FrozenWeights(model_spec, weights)
        self.frozen: FrozenTensors = FrozenTensors(shard, weights, backend, sibling.frozen if sibling else None)
        self.frozen.fill(model)
        vocabulary = Vocabulary(shard, backend)
        # A start adapter may have a LoRA in a tower that text does not pass through.
        in_use = [one for one in model_spec.targets if one.kind == "head" or is_within(one.module, model_spec.tower)]
        self.loras = {target: Lora(target, shard.slice_of_lora(target), backend) for target in in_use}
        table_loras = {target.kind: self.loras[target] for target in model_spec.table_targets}
        table = model.get_input_embeddings()
        self.embedding = AdaptedEmbedding(table, vocabulary, table_loras.get("embedding"), backend)
        self._adapt_layers()
        self.routers = Routers(model, model_spec, shard.size)
        if model_spec.shardable and not backend.fuses_softmax:
            use_short_derivatives(self.trunk)
        blocks: list[Any] = hf_model.blocks(model)
        self._prepare_blocks(blocks, checkpointing)
        self.last_mlp = ScoredOnly(blocks[-1].mlp) if last_mlp_skips_tokens(model_spec, backend.choice) else None
        if not model_spec.reward:
            self.head = self._take_head(vocabulary, table_loras.get("head"))

    def _adapt_layers(self) -> None:
        for target, lora in self.loras.items():
            if target.kind == "experts":
                self.frozen.experts[target.module.rpartition(".")[0]].loras[target.projection] = lora
            elif target.kind == "linear":
                self.model.set_submodule(target.module, AdaptedLinear(self.model.get_submodule(target.module), lora))

    def _prepare_blocks(self, blocks: list[Any], checkpointing: bool) -> None:
        names = {module: name for name, module in self.model.named_modules()}
        for block in blocks:
            if self.model_spec.shardable:
                use_short_rotation(block.self_attn)
            if self.shard.size > 1:
                connect(block, self.shard, self.backend)
            block.forward = self.backend.compile_block(block.forward)
            if checkpointing and not hf_model.shares_keys(block):
                is_adapted = any(is_within(target.module, names[block]) for target in self.loras)
                block.forward = _recomputed(block.forward, is_adapted, self.backend)

    def _take_head(self, vocabulary: Vocabulary, lora: Lora | None) -> LanguageHead:
        stock, logits = self.model.get_output_embeddings(), self.model_spec.packing_mode.logits
        stock.forward = _stop_at_head
        row_sum, block = self.frozen.head_row_sum(vocabulary), head_block(self.backend.choice)
        return LanguageHead(stock.weight, stock.bias, row_sum, lora, vocabulary, logits, block, self.backend)

    @contextmanager
    def using(self, adapter: dict[str, Tensor], dropout: bool = False, own_dropout: bool = False) -> Iterator[None]:
        """Lend the layers their tensors. On XLA, one that stayed alive would become an output of the graph."""
        if self.model.training != own_dropout:
            self.model.train(own_dropout)
        rate = self.model_spec.dropout if dropout else 0.0
        for target, lora in self.loras.items():
            lora.lend(adapter.get(target.a), adapter.get(target.b), rate)
        self.embedding.rows = adapter.get(rows_name(self.model_spec.embedding))
        try:
            yield
        finally:
            for lora in self.loras.values():
                lora.lend(None, None, 0.0)
            self.embedding.rows = self.routers.routing = None
            if self.last_mlp:
                self.last_mlp.scored = None

    def head_input(self, **inputs: Any) -> Tensor:
        """[rows, tokens, width]: run the stock model on `inputs`, up to its head."""
        if self.model_spec.reward:
            return self.trunk(**inputs, use_cache=False)[0]
        try:
            self.model(**inputs, use_cache=False)
        except _ReachedHead as reached:
            return reached.hidden
        raise self.model_spec.refusal("it makes its logits without calling its head")


def last_mlp_skips_tokens(model_spec: ModelSpec, choice: Choice) -> bool:
    """Not where that would change a router's load, the dropout masks, or the one graph that all blocks share."""
    is_plain = model_spec.shardable and not families.expert_count(model_spec.config)
    return is_plain and not model_spec.dropout and not choice.compile


class _ReachedHead(Exception):
    """Leaves the stock model with all that it does before its head done, and no logits made."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _stop_at_head(hidden: Tensor) -> NoReturn:
    raise _ReachedHead(hidden)


def _recomputed(forward: Callable[..., Any], is_adapted: bool, backend: Backend) -> Callable[..., Any]:
    """Keep only a block's inputs for the backward pass. Each input with a gradient must be named to the checkpoint."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        hidden, *others = (index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
        needs_anchor = not leaves[hidden].requires_grad
        if needs_anchor and not is_adapted:
            return forward(*args, **kwargs)
        # The first block's input needs no gradient. Yet unless one input does, there is no backward pass.
        anchor = [leaves[hidden].new_zeros(1).requires_grad_()] if needs_anchor else []
        indices = [hidden, *(index for index in others if leaves[index].requires_grad)]

        def again(*tensors: Tensor) -> Any:
            given = dict(zip(indices, tensors, strict=False))
            args, kwargs = tree_unflatten([given.get(index, leaf) for index, leaf in enumerate(leaves)], structure)
            return forward(*args, **kwargs)

        return backend.checkpoint(again, *(leaves[index] for index in indices), *anchor)

    return run
