"""A mixture's routed experts, frozen, as batched products over the blocks that dispatch.py lays out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.families import (
    expert_count,
    expert_width,
    experts_per_token,
    family_of,
    text_config,
)
from neuron_po.model.network.dispatch import WithoutSort, buffer_shape, dispatch, one_hot, top_k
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

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, width], [tokens, k], [tokens, k] -> [tokens, width]. The names are those of transformers."""
        slot, source, expert = dispatch(top_k_index, self.count)
        weights = top_k_weights.to(hidden_states.dtype)
        blocks = hidden_states.index_select(0, source.flatten()).view(*source.shape, -1)
        inner = self.up.times(blocks, expert)
        if self.up_bias is not None:
            inner = inner + self.up_bias.index_select(0, expert)[:, None]
        inner = self.activation(inner.flatten(0, 1))
        # Weighed here, where a slot is narrowest, since the backward pass keeps what is weighed.
        inner = inner * weights.new_zeros(len(inner)).scatter(0, slot, weights.flatten())[:, None]
        outputs = self.down.times(inner.view(*source.shape, -1), expert).flatten(0, 1)
        output = outputs.index_select(0, slot).view(*weights.shape, -1).sum(1)
        if self.down_bias is None:
            return output
        shares = (one_hot(top_k_index, self.count).to(weights.dtype) * weights[..., None]).sum(1)  # [tokens, experts]
        return output + shares @ self.down_bias


def install(model: Any, name: str, read_parameter: Read, backend: Backend) -> None:
    """Load the experts of this name, and make their sparse block run them on fixed shapes."""
    config, block = text_config(model.config), model.get_submodule(name.removesuffix(".experts"))
    stock = block.experts

    def read(parameter: str) -> Any:
        return read_parameter(f"{name}.{parameter}")

    if hasattr(stock, "is_transposed"):
        stock.forward = _stacked_experts(stock, read, backend)
        block.forward = partial(_without_sort, block.forward)
        return
    # transformers 4 has no common form for experts, and routes inside the block's own loop.
    if family_of(config).interleaved_experts:
        stock.is_transposed = stock.has_bias = stock.has_gate = True
        stock._apply_gate = partial(_clamped_swiglu, stock.alpha, stock.limit)
        router = block.router
        router.forward = lambda hidden: nn.functional.linear(hidden, router.weight, router.bias)
        experts = _stacked_experts(stock, read, backend)
    else:
        router, experts = block.gate, _listed_experts(stock, read, backend)
    block.forward = partial(_route, block, router, experts, experts_per_token(config))


def _stacked(weight: Tensor | Coded, inputs_first: bool, backend: Backend) -> StackedWeight | QuantizedWeight:
    if isinstance(weight, Coded):
        return QuantizedWeight(weight, backend, inputs_first)
    return StackedWeight(backend.put((weight if inputs_first else weight.mT).contiguous()), backend)


def _stacked_experts(stock: Any, read: Read, backend: Backend) -> Experts:
    names = ["gate_up_proj" if stock.has_gate else "up_proj", "down_proj"]
    up, down = (_stacked(read(name), stock.is_transposed, backend) for name in names)
    biases = [backend.put(read(f"{name}_bias")) for name in names if stock.has_bias]
    return Experts(len(stock.down_proj), up, down, stock._apply_gate if stock.has_gate else stock.act_fn, *biases)


def _listed_experts(stock: Any, read: Read, backend: Backend) -> Experts:
    gate, up, down = ("w1", "w3", "w2") if hasattr(stock[0], "w1") else ("gate_proj", "up_proj", "down_proj")

    def stack(*names: str) -> StackedWeight | QuantizedWeight:
        matrices = [[read(f"{expert}.{name}.weight") for name in names] for expert in range(len(stock))]
        if isinstance(matrices[0][0], Coded):
            return _stacked(stack_experts(matrices), False, backend)
        return _stacked(torch.stack([torch.cat(parts) for parts in matrices]), False, backend)

    return Experts(len(stock), stack(gate, up), stack(down), partial(_gated, stock[0].act_fn))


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
