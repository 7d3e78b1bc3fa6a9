"""The load that a mixture's routers put on their experts, for the auxiliary loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from neuron_po.model.describe.families import expert_count, experts_per_token
from neuron_po.model.describe.hf_model import forward_of, replace_forward
from neuron_po.model.describe.mixtures import routers
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.network.mixture.dispatch import one_hot, top_k
from neuron_po.model.network.side_losses import attach_loss


@dataclass
class Routing:
    """Handed to every router in one batch's forward pass."""

    copies: Tensor
    """[tokens]: the sequences that each token belongs to."""
    weights: Tensor | None = None
    """[experts]: the loss's gradient with respect to each expert's summed probability. None while only counting."""
    load: Tensor | None = None
    """[2, experts]: how often each was chosen, and its probability, summed over tokens and layers."""


class Routers:
    """Listens to a stock model's routers."""

    def __init__(self, model: Any, model_spec: ModelSpec, ranks: int) -> None:
        self.routing: Routing | None = None
        self.experts, self.k, self.ranks = expert_count(model_spec.config), experts_per_token(model_spec.config), ranks
        self._logits: list[Tensor] = []
        for name in routers(model) if model_spec.router_aux_loss_coef is not None else ():
            model.get_submodule(name).register_forward_hook(self._hear)
            sparse_block = model.get_submodule(name.rpartition(".")[0])
            replace_forward(sparse_block, partial(self._run_block, forward_of(sparse_block)))

    def _hear(self, router: Any, inputs: Any, output: Any) -> None:
        if self.routing:
            tensors = [value for value in tree_leaves(output) if isinstance(value, Tensor)]
            logits = next(value for value in tensors if value.is_floating_point() and value.shape[-1] == self.experts)
            self._logits.append(logits.reshape(-1, self.experts))

    def _run_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        output, *rest = result if isinstance(result, tuple) else (result,)
        while self.routing and self._logits:
            output = self._note(self.routing, self._logits.pop(), output)
        return (output, *rest) if isinstance(result, tuple) else output

    def _note(self, routing: Routing, logits: Tensor, output: Tensor) -> Tensor:
        """Count a router's load or, given the loss's weights, tie its part of the loss to `output`."""
        copies = routing.copies.float()[:, None]
        probability = (copies * logits.softmax(-1, dtype=torch.float32)).sum(0)  # [experts]
        if routing.weights is not None:
            # Each tensor-parallel rank has the whole router, and its input's gradient is summed over them.
            return attach_loss(output, (routing.weights * probability).sum() / self.ranks)
        chosen = one_hot(top_k(logits, self.k).indices, self.experts).sum(1)  # [tokens, experts]
        load = torch.stack([(copies * chosen).sum(0), probability])
        routing.load = load if routing.load is None else routing.load + load
        return output


def balancing_loss(load: np.ndarray) -> tuple[float, np.ndarray]:
    """experts * sum of (share of tokens routed to e) * (mean probability of e), and its gradient as `weights`."""
    chosen, probability = load
    tokens = probability.sum()
    weights = len(chosen) * chosen / tokens**2
    return float(weights @ probability), weights
