"""From hidden states to each token's numbers, without ever holding the logits whole.

With logits z = finish(W h) over the vocabulary and p = softmax(z):

    log p[target] = z[target] - logsumexp(z)
    entropy       = logsumexp(z) - sum(p * z)
    log sum(p^2)  = logsumexp(2 z) - 2 logsumexp(z)

All are sums over columns, so they are built up from blocks of columns, then from trained rows, then from ranks.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.packing_mode import Logits
from neuron_po.model.network.collectives import copy_to_tp, reduce_from_tp
from neuron_po.model.network.layers import Vocabulary
from neuron_po.model.network.masks import HIDDEN

HEAD_COLUMNS = 5
LEAST_COLUMNS = 128


@dataclass
class LanguageHead:
    weight: Tensor
    """[this rank's columns, width], frozen."""
    bias: Tensor | None
    vocabulary: Vocabulary
    logits: Logits
    block: int
    """Logits held at once."""
    backend: Backend

    def finish(self, products: Tensor) -> Tensor:
        """softcap * tanh(scale * products / softcap), in float32."""
        scale, softcap = self.logits.scale, self.logits.softcap
        logits = products.float() if scale == 1 else products.float() * scale
        return torch.tanh(logits / softcap) * softcap if softcap else logits

    def slope(self, logits: Tensor) -> Tensor | None:
        """The derivative of soft-capping, from its result: 1 - tanh^2. None without a cap."""
        if not self.logits.softcap:
            return None
        tanh = logits / self.logits.softcap
        return 1 - tanh * tanh

    def __call__(self, hidden: Tensor, targets: Tensor, rows: Tensor | None, collision: bool = False) -> Tensor:
        """[tokens, 5]: log-probability, entropy, 1 if the target is likeliest, mean logit and, if asked, log sum(p^2).

        `hidden` is [tokens, width], and `rows`, the head's rows that train, [trained tokens, width].
        """
        vocabulary, hidden = self.vocabulary, copy_to_tp(hidden, self.backend)
        column, target_is_here = vocabulary.locate(targets)
        frozen = _FrozenLogits.apply(hidden, column, self, hidden.requires_grad, collision)
        log_mass, target_logit, top, expected, total, squares = frozen
        target_logit = target_logit * target_is_here
        if rows is not None:
            trained = self.finish(hidden @ rows.t())  # [tokens, trained tokens]
            target_logit = target_logit + (trained * vocabulary.choose_trained(targets)).sum(1)
            total = total + (trained.detach() * vocabulary.owned).sum(1)
            trained = trained + (1 - vocabulary.owned) * HIDDEN
            top = torch.maximum(top, trained.detach().amax(1))
        # With all ranks' largest logit taken out, mass = sum(exp(z - top)) and moment = sum(z * exp(z - top)).
        top = self.backend.all_reduce(top, "tensor", "max")
        mass = torch.exp(log_mass - top)
        moment = mass.detach() * expected
        squares = mass.detach() * mass.detach() * squares  # sum(exp(2 (z - top)))
        if rows is not None:
            masses = torch.exp(trained - top[:, None])
            mass = mass + masses.sum(1)
            moment = moment + (masses * trained).detach().sum(1)
            squares = squares + (masses * masses).detach().sum(1)
        sums = reduce_from_tp(torch.stack([mass, target_logit, moment, total, squares]), self.backend)
        mass, target_logit, moment, total, squares = sums
        log_mass = torch.log(mass)
        log_probability = target_logit - top - log_mass
        entropy = top + log_mass - moment / mass
        log_collision = torch.log(squares) - 2 * log_mass if collision else squares
        statistics = [entropy, (target_logit >= top).float(), total / vocabulary.total, log_collision]
        return torch.stack([log_probability, *(statistic.detach() for statistic in statistics)], 1)


class _FrozenLogits(torch.autograd.Function):
    """A running log-sum-exp over blocks of this rank's columns.

    Returns, each [tokens]: logsumexp(z), z[column], max(z), sum(p * z), sum(z), and sum(p^2) or zeros. Only the first
    two have a gradient:

        d logsumexp(z) / dh = scale * (p * slope) @ W        d z[column] / dh = scale * slope[column] * W[column]

    W is frozen, so the first is made in the same pass, and no logit is kept for the way back.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, column: Tensor, head: LanguageHead, gradient: bool, collision: bool
    ) -> tuple[Tensor, ...]:
        vocabulary, step = head.vocabulary, max(head.block // len(hidden), LEAST_COLUMNS)
        top = torch.full_like(column, HIDDEN, dtype=torch.float32)
        mass, moment, total, squares, target_logit = (torch.zeros_like(top) for _ in range(5))
        direction = torch.zeros_like(hidden, dtype=torch.float32) if gradient else None
        for start in range(0, vocabulary.size, step):
            block = slice(start, start + step)
            weight, live = head.weight[block], vocabulary.live[block]
            bias = None if head.bias is None else head.bias[block]
            logits = head.finish(torch.nn.functional.linear(hidden, weight, bias))  # [tokens, step]
            place = (column - start).clamp(0, len(weight) - 1)
            target_logit = torch.where(place + start == column, logits.gather(1, place[:, None])[:, 0], target_logit)
            total = total + (logits if vocabulary.is_whole else logits * live).sum(1)
            slope = head.slope(logits) if gradient else None
            if not vocabulary.is_whole:
                logits += (1 - live) * HIDDEN
            # The sums so far were taken under the old top, and fade by exp(old top - new top).
            top, old_top = torch.maximum(top, logits.amax(1)), top
            fade = torch.exp(old_top - top)
            masses = (logits - top[:, None]).exp_()
            mass = mass * fade + masses.sum(1)
            moment = moment * fade + logits.mul_(masses).sum(1)
            if collision:
                squares = squares * fade * fade + (masses * masses).sum(1)
            if direction is not None:
                part = (masses if slope is None else masses * slope).to(weight.dtype) @ weight
                direction = direction.mul_(fade[:, None]).add_(part)
        if direction is not None:
            ctx.head = head
            ctx.save_for_backward(direction / mass[:, None], column, target_logit)
        statistics = top, moment / mass, total, squares / (mass * mass)
        ctx.mark_non_differentiable(*statistics)
        return top + torch.log(mass), target_logit, *statistics

    @staticmethod
    def backward(ctx: Any, grad_log_mass: Tensor, of_target: Tensor, *_: Tensor) -> tuple[Any, ...]:
        head, (direction, column, target_logit) = ctx.head, ctx.saved_tensors
        if (slope := head.slope(target_logit)) is not None:
            of_target = of_target * slope
        gradient = grad_log_mass[:, None] * direction + of_target[:, None] * head.weight.index_select(0, column)
        return (gradient * head.logits.scale).to(head.weight.dtype), None, None, None, None


def reward_head(hidden: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """[tokens, 5] as from the language head, with the reward first and zeros for the statistics."""
    if (copies := backend.mesh.tensor_size) > 1:
        # Every rank computes the whole gradient, and the update sums over ranks.
        weight = weight.detach() + (weight - weight.detach()) / copies
    return torch.nn.functional.pad(hidden.float() @ weight.float().t(), (0, HEAD_COLUMNS - 1))
