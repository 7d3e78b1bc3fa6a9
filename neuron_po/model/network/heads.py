"""From hidden states to each token's numbers, without ever holding the logits whole.

With logits z = finish(W h + B u) over the vocabulary, where u = scaling * A h is a LoRA's, and p = softmax(z):

    log p[target] = z[target] - logsumexp(z)
    entropy       = logsumexp(z) - sum(p * z)
    log sum(p^2)  = logsumexp(2 z) - 2 logsumexp(z)

All are sums over columns, so they are built up from blocks of columns, then from trained rows, then from ranks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.packing_mode import Logits
from neuron_po.model.network.collectives import copy_to_tp, reduce_from_tp
from neuron_po.model.network.layers import Lora, Vocabulary
from neuron_po.model.network.masks import HIDDEN

HEAD_COLUMNS = 5
LEAST_COLUMNS = 128


class _Request(NamedTuple):
    """What one call of the head works out, besides the log-probability."""

    gradient: bool
    statistics: bool
    collision: bool
    inverse_temperature: Tensor | None


@dataclass
class LanguageHead:
    weight: Tensor
    """[this rank's columns, width], frozen."""
    bias: Tensor | None
    row_sum: Tensor
    """[width], float32: the sum of the weight's rows that are in use."""
    lora: Lora | None
    vocabulary: Vocabulary
    logits: Logits
    block: int
    """Logits held at once."""
    backend: Backend

    def __call__(
        self,
        hidden: Tensor,
        targets: Tensor,
        rows: Tensor | None,
        collision: bool = False,
        inverse_temperature: Tensor | None = None,
        statistics: bool = True,
    ) -> Tensor:
        """[tokens, 5]: log-probability, entropy, 1 if the target is likeliest, mean logit and log sum(p^2).

        `hidden` is [tokens, width], and `rows`, the head's rows that train, [trained tokens, width]. Without
        `collision` the last column is zero, and without `statistics` so are the entropy and the mean logit.
        """
        vocabulary, hidden = self.vocabulary, copy_to_tp(hidden, self.backend)
        inner, b = self._lora_factors(hidden)
        column, _, target_is_live = vocabulary.locate(targets)
        gradient = hidden.requires_grad or (inner is not None and inner.requires_grad)
        request = _Request(gradient, statistics, collision, inverse_temperature)
        frozen = _FrozenLogits.apply(hidden, inner, b, column, self, request)
        log_mass, target_logit, top, expected, total, squares = frozen
        target_logit = target_logit * target_is_live
        if rows is not None:
            trained = _tempered(self._trained_logits(hidden, rows, inner), inverse_temperature)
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
        log_mass, zeros = torch.log(mass), torch.zeros_like(top)
        figures = [
            top + log_mass - moment / mass if statistics else zeros,
            (target_logit >= top).float(),
            total / vocabulary.total if statistics else zeros,
            torch.log(squares) - 2 * log_mass if collision else zeros,
        ]
        return torch.stack([target_logit - top - log_mass, *(figure.detach() for figure in figures)], 1)

    @torch.no_grad()
    def all_logits(self, hidden: Tensor, rows: Tensor | None) -> Tensor:
        """[a few tokens, this rank's columns], in float32, with HIDDEN in padding."""
        vocabulary, (inner, b) = self.vocabulary, self._lora_factors(hidden)
        logits = self.block_logits(hidden, inner, b, slice(0, vocabulary.size))
        if vocabulary.is_whole:
            return logits
        in_use = vocabulary.live
        logits = logits * in_use
        if rows is not None:
            column = vocabulary.locate(vocabulary.trained)[0]
            logits = logits.index_add(1, column, self._trained_logits(hidden, rows, inner) * vocabulary.owned)
            in_use = in_use.index_add(0, column, vocabulary.owned)
        return logits + (1 - in_use) * HIDDEN

    def blocks(self, tokens: int) -> Iterator[slice]:
        step, size = max(self.block // tokens, LEAST_COLUMNS), self.vocabulary.size
        return (slice(start, min(start + step, size)) for start in range(0, size, step))

    def block_logits(self, hidden: Tensor, inner: Tensor | None, b: Tensor | None, block: slice) -> Tensor:
        products = linear(hidden, self.weight[block], None if self.bias is None else self.bias[block])
        return self._finish(products if inner is None or b is None else products.addmm_(inner, b[block].t()))

    def slope(self, logits: Tensor) -> Tensor | None:
        """The derivative of soft-capping, from its result: 1 - tanh^2. None without a cap."""
        if not self.logits.softcap:
            return None
        tanh = logits / self.logits.softcap
        return 1 - tanh * tanh

    def _finish(self, products: Tensor) -> Tensor:
        """softcap * tanh(scale * products / softcap), in float32."""
        scale, softcap = self.logits.scale, self.logits.softcap
        logits = products.float() if scale == 1 else products.float() * scale
        return torch.tanh(logits / softcap) * softcap if softcap else logits

    def _lora_factors(self, hidden: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """u and B."""
        return (self.lora.inner(hidden), self.lora.b) if self.lora and self.lora.a is not None else (None, None)

    def _trained_logits(self, hidden: Tensor, rows: Tensor, inner: Tensor | None) -> Tensor:
        """[tokens, trained tokens]. Only those that this rank owns are right."""
        column = self.vocabulary.locate(self.vocabulary.trained)[0]
        products = linear(hidden, rows, None if self.bias is None else self.bias.index_select(0, column))
        if self.lora and inner is not None:
            products = products + linear(inner, self.lora.b.index_select(0, column))
        return self._finish(products)


def _tempered(values: Tensor, inverse_temperature: Tensor | None) -> Tensor:
    return values if inverse_temperature is None else values * inverse_temperature


def _masked(logits: Tensor, vocabulary: Vocabulary, block: slice) -> Tensor:
    if block.stop <= vocabulary.live_on_all_ranks:
        return logits
    return logits.add_((1 - vocabulary.live[block]) * HIDDEN)


class _FrozenLogits(torch.autograd.Function):
    """A running log-sum-exp over blocks of this rank's columns.

    Returns, each [tokens]: logsumexp(z), z[column], max(z), sum(p * z), sum(z) and sum(p^2). Only the first two have
    a gradient:

        d logsumexp(z) / dh = factor * (p * slope) @ W        d z[column] / dh = factor * slope[column] * W[column]

    `factor` is the model's scale over the temperature. W is frozen, so p @ W is made in the same pass, and no logit
    is kept for the way back. Where z = factor * W h, two of the sums need no pass over the logits:

        sum(p * z) = factor * (p @ W) . h                     sum(z) = factor * (sum of W's rows) . h
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        inner: Tensor | None,
        b: Tensor | None,
        column: Tensor,
        head: LanguageHead,
        request: _Request,
    ) -> tuple[Tensor, ...]:
        vocabulary, inverse_temperature = head.vocabulary, request.inverse_temperature
        is_linear = not head.logits.softcap and head.bias is None and inner is None
        sums_logits = request.statistics and not is_linear
        sums_moment = request.statistics and not (is_linear and request.gradient)
        top = torch.full_like(column, HIDDEN, dtype=torch.float32)
        mass, moment, total, squares, target_logit = (torch.zeros_like(top) for _ in range(5))
        direction = torch.zeros_like(hidden, dtype=torch.float32) if request.gradient else None
        for block in head.blocks(len(hidden)):
            logits = head.block_logits(hidden, inner, b, block)  # [tokens, columns]
            index = (column - block.start).clamp(0, logits.shape[1] - 1)
            in_block = index + block.start == column
            target_logit = torch.where(in_block, logits.gather(1, index[:, None])[:, 0], target_logit)
            if sums_logits:
                total = total + (logits if vocabulary.is_whole else logits * vocabulary.live[block]).sum(1)
            slope = head.slope(logits) if request.gradient else None
            logits = _masked(_tempered(logits, inverse_temperature), vocabulary, block)
            # The sums so far were taken under the old top, and fade by exp(old top - new top).
            top, old_top = torch.maximum(top, logits.amax(1)), top
            fade = torch.exp(old_top - top)
            masses = (logits - top[:, None] if sums_moment else logits.sub_(top[:, None])).exp_()
            mass = mass * fade + masses.sum(1)
            if sums_moment:
                moment = moment * fade + logits.mul_(masses).sum(1)
            if request.collision:
                squares = squares * fade * fade + (masses * masses).sum(1)
            if direction is not None:
                part = (masses if slope is None else masses * slope).to(hidden.dtype) @ head.weight[block]
                direction = direction.mul_(fade[:, None]).add_(part)
        log_mass, expected = top + torch.log(mass), moment / mass
        if request.statistics and is_linear:
            total = (hidden * head.row_sum).sum(1) * head.logits.scale
        if direction is not None:
            direction = direction / mass[:, None]
            if request.statistics and is_linear:
                expected = _tempered((direction * hidden).sum(1) * head.logits.scale, inverse_temperature)
            ctx.head, ctx.inverse_temperature = head, inverse_temperature
            for_lora = () if inner is None else (hidden, inner, b, log_mass)
            ctx.save_for_backward(direction, column, target_logit, *for_lora)
        figures = top, expected, _tempered(total, inverse_temperature), squares / (mass * mass)
        ctx.mark_non_differentiable(*figures)
        return log_mass, _tempered(target_logit, inverse_temperature), *figures

    @staticmethod
    def backward(ctx: Any, grad_log_mass: Tensor, grad_target: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        head, (direction, column, target_logit, *for_lora) = ctx.head, ctx.saved_tensors
        if (slope := head.slope(target_logit)) is not None:
            grad_target = grad_target * slope
        grad_log_mass, grad_target = (
            _tempered(gradient[:, None] * head.logits.scale, ctx.inverse_temperature)
            for gradient in (grad_log_mass, grad_target)
        )
        grad_hidden = grad_log_mass * direction + grad_target * head.weight.index_select(0, column)
        grad_inner = grad_b = None
        if for_lora:
            hidden, inner, b, log_mass = for_lora
            # Or a compiler would keep the forward pass's logits, all of them.
            hidden, _ = head.backend.barrier(hidden, grad_log_mass)
            weighted = (grad_log_mass * inner).to(b.dtype)
            grad_inner, parts = grad_target * b.index_select(0, column), []
            # B's gradient needs each column's probability, so the logits are made again.
            for block in head.blocks(len(hidden)):
                logits = head.block_logits(hidden, inner, b, block)
                slope = head.slope(logits)
                logits = _masked(_tempered(logits, ctx.inverse_temperature), head.vocabulary, block)
                shares = logits.sub_(log_mass[:, None]).exp_()
                shares = (shares if slope is None else shares * slope).to(b.dtype)
                grad_inner = grad_inner + grad_log_mass * (shares @ b[block])
                parts.append(shares.t() @ weighted)
                hidden, grad_inner = head.backend.barrier(hidden, grad_inner)
            grad_b = torch.cat(parts).float().index_add(0, column, grad_target * inner)
            grad_inner, grad_b = grad_inner.to(b.dtype), grad_b.to(b.dtype)
        return grad_hidden.to(head.weight.dtype), grad_inner, grad_b, None, None, None


def reward_head(hidden: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """[tokens, 5] as from the language head, with the reward first and zeros for the statistics."""
    if (copies := backend.mesh.tensor_size) > 1:
        # Every rank computes the whole gradient, and the update sums over ranks.
        weight = weight.detach() + (weight - weight.detach()) / copies
    return torch.nn.functional.pad(hidden.float() @ weight.float().t(), (0, HEAD_COLUMNS - 1))
