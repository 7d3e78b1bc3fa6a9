"""A mixture's routed experts and their LoRAs, as batched products over the blocks that dispatch.py lays out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.families import (
    ExpertNames,
    expert_count,
    expert_width,
    experts_per_token,
    family_of,
    text_config,
)
from neuron_po.model.describe.hf_model import forward_of, replace_forward
from neuron_po.model.describe.mixtures import DOWN, GATE, GATE_UP, UP
from neuron_po.model.network.layers import Lora
from neuron_po.model.network.mixture.dispatch import WithoutSort, buffer_shape, dispatch, one_hot, top_k
from neuron_po.model.network.quantized_layers import QuantizedWeight
from neuron_po.model.weights.codes import Coded, stack_experts

Read = Callable[[str], Any]
"""From a parameter's name to this rank's slice of it on the host: a tensor or, if it is quantized, its codes."""


def gathered_weights(config: Any, tokens: int) -> int:
    """The numbers, over all ranks, in the copy that a layer makes for a moment of each block's weights."""
    if not (experts := expert_count(config)):
        return 0
    blocks, _ = buffer_shape(tokens * experts_per_token(config), experts)
    return blocks * 2 * expert_width(config) * config.hidden_size


@dataclass
class StackedWeight:
    weight: Tensor
    """[experts, in, out]"""
    backend: Backend

    def of_blocks(self, expert: Tensor) -> Tensor:
        return self.weight.index_select(0, expert)

    def times(self, blocks: Tensor, expert: Tensor) -> Tensor:
        """[blocks, block, in] -> [blocks, block, out], each block by its own expert's matrix."""
        return _BlockProduct.apply(blocks, expert, self)


class _BlockProduct(torch.autograd.Function):
    """Gathers the matrices again on the way back. Keeping them would take twice the memory of the model."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, expert: Tensor, stacked: StackedWeight) -> Tensor:
        ctx.stacked = stacked
        ctx.save_for_backward(expert)
        return torch.bmm(blocks, stacked.of_blocks(expert))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient, expert = ctx.stacked.backend.barrier(gradient, *ctx.saved_tensors)
        return torch.bmm(gradient, ctx.stacked.of_blocks(expert).transpose(1, 2)), None, None


class _GatheredProduct(torch.autograd.Function):
    """blocks @ a.mT, where blocks = hidden[source]. Keeps `hidden`, as the blocks hold each token up to 2k times."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, a: Tensor, hidden: Tensor, source: Tensor, backend: Backend) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(a, hidden, source)
        return torch.bmm(blocks, a.transpose(1, 2))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, hidden, source = ctx.saved_tensors
        gradient, source = ctx.backend.barrier(gradient, source)
        return torch.bmm(gradient, a), torch.bmm(gradient.transpose(1, 2), _blocks(hidden, source)), None, None, None


def _blocks(hidden: Tensor, source: Tensor) -> Tensor:
    return hidden.index_select(0, source.flatten()).view(*source.shape, -1)


def _times_b(lora: Lora, inner: Tensor, expert: Tensor) -> Tensor:
    return torch.bmm(lora.scaled(inner), lora.b.index_select(0, expert).transpose(1, 2))


@dataclass
class Experts:
    """out[t] = sum over j of weights[t, j] * expert chosen[t, j] of hidden[t]. Sharded, it is this rank's part."""

    count: int
    up: StackedWeight | QuantizedWeight
    """With the gate's columns, where there is a gate."""
    down: StackedWeight | QuantizedWeight
    activation: Callable[[Tensor], Tensor]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    loras: dict[str, Lora] = field(default_factory=dict, kw_only=True)
    """By projection."""

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, width], [tokens, k], [tokens, k] -> [tokens, width]. The names are those of transformers."""
        slot, source, expert = dispatch(top_k_index, self.count)
        weights = top_k_weights.to(hidden_states.dtype)
        blocks = _blocks(hidden_states, source)
        inner = self._with_up_loras(self.up.times(blocks, expert), hidden_states, blocks, source, expert)
        if self.up_bias is not None:
            inner = inner + self.up_bias.index_select(0, expert)[:, None]
        inner = self.activation(inner.flatten(0, 1))
        # Weighed here, where a slot is narrowest, since the backward pass keeps what is weighed.
        inner = inner * weights.new_zeros(len(inner)).scatter(0, slot, weights.flatten())[:, None]
        outputs = self.down.times(inner.view(*source.shape, -1), expert)
        if (lora := self.loras.get(DOWN)) and lora.a is not None:
            seen = lora.dropped(inner).view(*source.shape, -1)
            outputs = outputs + _times_b(lora, torch.bmm(seen, lora.a.index_select(0, expert).transpose(1, 2)), expert)
        output = outputs.flatten(0, 1).index_select(0, slot).view(*weights.shape, -1).sum(1)
        if self.down_bias is None:
            return output
        shares = (one_hot(top_k_index, self.count).to(weights.dtype) * weights[..., None]).sum(1)  # [tokens, experts]
        return output + shares @ self.down_bias

    def _with_up_loras(self, inner: Tensor, hidden: Tensor, blocks: Tensor, source: Tensor, expert: Tensor) -> Tensor:
        """The gate and the up projection share their input, and so one product with their As."""
        loras = {name: lora for name, lora in self.loras.items() if name != DOWN and lora.a is not None}
        if not loras:
            return inner
        if (first := next(iter(loras.values()))).dropout:
            hidden = first.dropped(hidden)
            blocks = _blocks(hidden, source)
        a = [lora.a for lora in loras.values() if lora.a is not None]
        joined = torch.cat(a, 1).index_select(0, expert)
        parts = _GatheredProduct.apply(blocks, joined, hidden.detach(), source, self.up.backend)
        parts = parts.split([one.shape[1] for one in a], 2)
        updates = {name: _times_b(lora, part, expert) for (name, lora), part in zip(loras.items(), parts, strict=True)}
        update = next(iter(updates.values()))
        if update.shape != inner.shape:
            update = torch.cat(
                [updates[name] if name in updates else torch.zeros_like(update) for name in (GATE, UP)], 2
            )
        return inner + update


def load_experts(model: Any, name: str, read_parameter: Read, backend: Backend) -> Experts:
    stock = model.get_submodule(name)

    def read(parameter: str) -> Any:
        return read_parameter(f"{name}.{parameter}")

    if hasattr(stock, "is_transposed"):
        return _stacked_experts(stock, read, backend)
    # transformers 4 has no common form for experts.
    if names := family_of(text_config(model.config)).expert_names:
        return _listed_experts(stock, names, read, backend)
    up, down = (_stacked(read(stack), True, backend) for stack in (GATE_UP, DOWN))
    biases = [backend.put(read(f"{stack}_bias")) for stack in (GATE_UP, DOWN)]
    return Experts(len(stock.down_proj), up, down, partial(_clamped_swiglu, stock.alpha, stock.limit), *biases)


def install_experts(model: Any, name: str, experts: Experts) -> None:
    """Make a sparse block run `experts`, on fixed shapes, in place of its own."""
    config, block = text_config(model.config), model.get_submodule(name.removesuffix(".experts"))
    if hasattr(block.experts, "is_transposed"):
        replace_forward(block.experts, experts)
        replace_forward(block, partial(_without_sort, forward_of(block)))
        return
    # transformers 4 routes inside the block's own loop.
    if family_of(config).interleaved_experts:
        router = block.router
        replace_forward(router, lambda hidden: nn.functional.linear(hidden, router.weight, router.bias))
    else:
        router = block.gate
    replace_forward(block, partial(_route, block, router, experts, experts_per_token(config)))


def _stacked(weight: Tensor | Coded, inputs_first: bool, backend: Backend) -> StackedWeight | QuantizedWeight:
    if isinstance(weight, Coded):
        return QuantizedWeight(weight, backend, inputs_first)
    return StackedWeight(backend.put((weight if inputs_first else weight.mT).contiguous()), backend)


def _stacked_experts(stock: Any, read: Read, backend: Backend) -> Experts:
    names = [GATE_UP if stock.has_gate else UP, DOWN]
    up, down = (_stacked(read(name), stock.is_transposed, backend) for name in names)
    biases = [backend.put(read(f"{name}_bias")) for name in names if stock.has_bias]
    return Experts(len(stock.down_proj), up, down, stock._apply_gate if stock.has_gate else stock.act_fn, *biases)


def _listed_experts(stock: Any, names: ExpertNames, read: Read, backend: Backend) -> Experts:
    def stack(*projections: str) -> StackedWeight | QuantizedWeight:
        matrices = [[read(f"{expert}.{name}.weight") for name in projections] for expert in range(len(stock))]
        if isinstance(matrices[0][0], Coded):
            return _stacked(stack_experts(matrices), False, backend)
        return _stacked(torch.stack([torch.cat(parts) for parts in matrices]), False, backend)

    return Experts(len(stock), stack(names.gate, names.up), stack(names.down), partial(_gated, stock[0].act_fn))


def _gated(activation: Callable[[Tensor], Tensor], inner: Tensor) -> Tensor:
    gate, up = inner.chunk(2, -1)
    return activation(gate) * up


def _clamped_swiglu(alpha: float, limit: float, inner: Tensor) -> Tensor:
    gate, up = inner.view(len(inner), -1, 2).unbind(-1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def _without_sort(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with WithoutSort():
        return forward(*args, **kwargs)


def _route(block: Any, router: nn.Module, experts: Experts, k: int, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    flat = hidden_states.flatten(0, 1)
    if block.training and (jitter := getattr(block, "jitter_noise", 0)):
        flat = flat * torch.empty_like(flat).uniform_(1 - jitter, 1 + jitter)
    logits = router(flat)
    chosen = top_k(logits, k).indices
    weights = logits.softmax(-1, dtype=torch.float32).gather(1, chosen)
    if getattr(block, "norm_topk_prob", True):
        weights = weights / weights.sum(1, keepdim=True)
    return experts(flat, chosen, weights).view_as(hidden_states), logits
