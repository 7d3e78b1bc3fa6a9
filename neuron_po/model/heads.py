"""From hidden states to each entry's numbers, without ever holding the logits whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.model.forest import HIDDEN
from neuron_po.model.layers import Vocabulary
from neuron_po.model.sharding import enter, leave

LEAST_COLUMNS = 128


@dataclass
class LanguageHead:
    weight: Tensor
    bias: Tensor | None
    vocabulary: Vocabulary
    scale: float
    softcap: float | None
    block: int
    """Logits held at once."""
    backend: Backend

    def finish(self, products: Tensor) -> Tensor:
        logits = products.float() if self.scale == 1 else products.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def slope(self, logits: Tensor) -> Tensor:
        """The derivative of soft-capping, from its result."""
        capped = logits / (self.softcap or 1)
        return 1 - capped * capped

    def __call__(self, hidden: Tensor, targets: Tensor, rows: Tensor | None) -> Tensor:
        """[entries, 4]: log-probability, entropy, 1 where the target is likeliest, mean logit."""
        vocabulary, hidden = self.vocabulary, enter(hidden, self.backend)
        column, here = vocabulary.locate(targets)
        log_mass, picked, top, expected, total = _FrozenLogits.apply(hidden, column, self, hidden.requires_grad)
        picked = picked * here
        if rows is not None:
            trained = self.finish(hidden @ rows.t())
            picked = picked + (trained * vocabulary.choose_trained(targets)).sum(1)
            total = total + (trained.detach() * vocabulary.owned).sum(1)
            trained = trained + (1 - vocabulary.owned) * HIDDEN
            top = torch.maximum(top, trained.detach().amax(1))
        top = self.backend.all_reduce(top, "tensor", "max")
        mass = torch.exp(log_mass - top)
        weighted = mass.detach() * expected
        if rows is not None:
            masses = torch.exp(trained - top[:, None])
            mass, weighted = mass + masses.sum(1), weighted + (masses * trained).detach().sum(1)
        mass, picked, weighted, total = leave(torch.stack([mass, picked, weighted, total]), self.backend)
        log_mass = torch.log(mass)
        extras = [top + log_mass - weighted / mass, (picked >= top).float(), total / vocabulary.total]
        return torch.stack([picked - top - log_mass, *(extra.detach() for extra in extras)], 1)


class _FrozenLogits(torch.autograd.Function):
    """A running log-sum-exp over blocks of this rank's columns.

    The weight is frozen, so the gradient's direction, softmax @ weight, is made in the same pass.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, column: Tensor, head: LanguageHead, gradient: bool) -> tuple[Tensor, ...]:
        vocabulary, step = head.vocabulary, max(head.block // len(hidden), LEAST_COLUMNS)
        top = torch.full_like(column, HIDDEN, dtype=torch.float32)
        mass, weighted, total, picked = (torch.zeros_like(top) for _ in range(4))
        direction = torch.zeros_like(hidden, dtype=torch.float32) if gradient else None
        for start in range(0, vocabulary.size, step):
            weight, live = head.weight[start : start + step], vocabulary.live[start : start + step]
            bias = None if head.bias is None else head.bias[start : start + step]
            logits = head.finish(torch.nn.functional.linear(hidden, weight, bias))
            place = (column - start).clamp(0, len(weight) - 1)
            picked = torch.where(place + start == column, logits.gather(1, place[:, None])[:, 0], picked)
            total = total + logits @ live
            slope = head.slope(logits) if gradient and head.softcap else None
            if not vocabulary.is_whole:
                logits += (1 - live) * HIDDEN
            top, before = torch.maximum(top, logits.amax(1)), top
            fade, masses = torch.exp(before - top), (logits - top[:, None]).exp_()
            mass = mass * fade + masses.sum(1)
            weighted = weighted * fade + logits.mul_(masses).sum(1)
            if direction is not None:
                part = (masses if slope is None else masses * slope).to(weight.dtype) @ weight
                direction = direction.mul_(fade[:, None]).add_(part)
        if direction is not None:
            ctx.head = head
            ctx.save_for_backward(direction / mass[:, None], column, picked)
        statistics = top, weighted / mass, total
        ctx.mark_non_differentiable(*statistics)
        return top + torch.log(mass), picked, *statistics

    @staticmethod
    def backward(ctx: Any, of_mass: Tensor, of_picked: Tensor, *_: Tensor) -> tuple[Any, ...]:
        head, (direction, column, picked) = ctx.head, ctx.saved_tensors
        of_picked = of_picked * head.slope(picked) if head.softcap else of_picked
        gradient = of_mass[:, None] * direction + of_picked[:, None] * head.weight.index_select(0, column)
        return (gradient * head.scale).to(head.weight.dtype), None, None, None


def reward_head(hidden: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """[entries, 4], with the reward first."""
    if (copies := backend.mesh.tensor_size) > 1:
        # Every rank computes the whole gradient, and the update sums over ranks.
        weight = weight.detach() + (weight - weight.detach()) / copies
    return torch.nn.functional.pad(hidden.float() @ weight.float().t(), (0, 3))
