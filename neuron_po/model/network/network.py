"""One rank's share of a model, on its device: transformers' own modules, with a few of their parts exchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from neuron_po.backends.eager import Backend, head_block
from neuron_po.model.describe import hf_model
from neuron_po.model.describe.lora import LoraTarget
from neuron_po.model.describe.model_spec import ModelSpec, rows_name
from neuron_po.model.network.attention import ATTENTION
from neuron_po.model.network.collectives import connect
from neuron_po.model.network.frozen import WeightSource, load
from neuron_po.model.network.heads import LanguageHead
from neuron_po.model.network.layers import AdaptedEmbedding, AdaptedLinear, Vocabulary
from neuron_po.model.network.routing import Routers
from neuron_po.model.network.sharding import Shard


class Network:
    def __init__(
        self, model_spec: ModelSpec, backend: Backend, weights: WeightSource | None, checkpointing: bool = False
    ) -> None:
        """Without `weights` the model is all zeros, which traces the same graphs."""
        self.model_spec, self.backend = model_spec, backend
        self.shard = shard = Shard(model_spec, backend.mesh.tensor_size, backend.mesh.tensor_rank)
        self.model = model = model_spec.stock(ATTENTION if model_spec.takes_forest else "eager", backend.dtype).eval()
        self.trunk = hf_model.trunk(model)
        hf_model.fix_rope(model)
        load(model, shard, weights, backend)
        vocabulary = Vocabulary(shard, backend)
        self.embedding = AdaptedEmbedding(model.get_input_embeddings(), vocabulary, backend)
        # A start adapter may have a LoRA in a tower that text does not pass through.
        used = [target for target in model_spec.targets if hf_model.is_within(target.module, model_spec.tower)]
        self.adapted = {target: self._adapt(target) for target in used}
        self.routers = Routers(model, model_spec, shard.size)
        for block in hf_model.blocks(model):
            if shard.size > 1:
                connect(block, shard, backend)
            block.forward = backend.compile_block(block.forward)
            if checkpointing and not hf_model.shares_keys(block):
                block.forward = _recomputed(block.forward, backend)
        if not model_spec.reward:
            head, logits = model.get_output_embeddings(), model_spec.packing_mode.logits
            self.head = LanguageHead(head.weight, head.bias, vocabulary, logits, head_block(backend.choice), backend)
            head.forward = _stop_at_head

    def _adapt(self, target: LoraTarget) -> AdaptedLinear:
        base, part = self.model.get_submodule(target.module), self.shard.slice_of(f"{target.module}.weight")
        layer = AdaptedLinear(base, target, part, self.backend)
        self.model.set_submodule(target.module, layer)
        return layer

    @contextmanager
    def using(self, adapter: dict[str, Tensor], dropout: bool = False, own_dropout: bool = False) -> Iterator[None]:
        """Lend the layers their tensors. On XLA, one that stayed alive would become an output of the graph."""
        if self.model.training != own_dropout:
            self.model.train(own_dropout)
        rate = self.model_spec.dropout if dropout else 0.0
        for target, layer in self.adapted.items():
            layer.lend(adapter.get(target.a), adapter.get(target.b), rate)
        self.embedding.rows = adapter.get(rows_name(self.model_spec.embedding))
        try:
            yield
        finally:
            for layer in self.adapted.values():
                layer.lend(None, None, 0.0)
            self.embedding.rows = self.routers.routing = None

    def head_input(self, **inputs: Any) -> Tensor:
        """[rows, tokens, width]: run the stock model on `inputs`, up to its head."""
        if self.model_spec.reward:
            return self.trunk(**inputs, use_cache=False)[0]
        try:
            self.model(**inputs, use_cache=False)
        except _ReachedHead as reached:
            return reached.hidden
        raise self.model_spec.refusal("it makes its logits without calling its head")


class _ReachedHead(Exception):
    """Leaves the stock model with all that it does before its head done, and no logits made."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _stop_at_head(hidden: Tensor) -> NoReturn:
    raise _ReachedHead(hidden)


def _recomputed(forward: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    """Keep only a block's inputs for the backward pass. Each input with a gradient must be named to the checkpoint."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        hidden, *others = (place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
        if not leaves[hidden].requires_grad:
            # Or the checkpoint would have no backward pass, and the LoRA inside it no gradient.
            leaves[hidden] = leaves[hidden].detach().requires_grad_()
        places = [hidden, *(place for place in others if leaves[place].requires_grad)]

        def again(*tensors: Tensor) -> Any:
            given = dict(zip(places, tensors, strict=True))
            args, kwargs = tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
            return forward(*args, **kwargs)

        return backend.checkpoint(again, *(leaves[place] for place in places))

    return run
