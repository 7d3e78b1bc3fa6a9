"""Keep less for the backward pass on a CPU, where activations are most of the memory.

A gated MLP keeps four wide tensors: gate, up, act(gate) and act(gate) * up. The last two follow from the first two,
bit for bit, in one pass each. So they are freed, and recomputed from what their own autograd nodes have kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import gelu, silu

_RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "SiluBackward0": lambda node: silu(node._saved_self),
    "GeluBackward0": lambda node: gelu(node._saved_self, approximate=node._saved_approximate),
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
}


def recomputing_activations() -> saved_tensors_hooks:
    return saved_tensors_hooks(_keep, lambda restore: restore())


def _keep(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    # A tensor with a gradient is used in the backward pass before its maker frees the inputs.
    if tensor.requires_grad and _has_recipe(whole.grad_fn) and _is_all_of(tensor, whole):
        return partial(_recomputed, whole.grad_fn, tensor.shape)
    # Detached, or a node that keeps its own result would keep itself alive.
    return partial(_unchanged, tensor.detach(), tensor._version)


def _has_recipe(node: Any) -> bool:
    """A product keeps a factor only if the other has a gradient."""
    return node is not None and node.name() in _RECIPES and all(source for source, _ in node.next_functions)


def _is_all_of(view: Tensor, whole: Tensor) -> bool:
    return view.numel() == whole.numel() and view.is_contiguous() and whole.is_contiguous()


@torch.no_grad()
def _recomputed(node: Any, shape: torch.Size) -> Tensor:
    return _RECIPES[node.name()](node).reshape(shape)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd leaves this check to whoever keeps the tensors."""
    if tensor._version != version:
        raise RuntimeError("a tensor that the backward pass needs was changed in place")
    return tensor
