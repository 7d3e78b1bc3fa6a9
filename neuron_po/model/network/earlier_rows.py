"""Attention for an example that spans rows: a row also sees the keys and values of the rows before it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.errors import Refused
from neuron_po.model.network.masks import tree_mask
from neuron_po.model.network.side_losses import attach_loss


class KeyValueLayout:
    """Where each attention layer's keys and values lie in a row's flat buffer. The first forward pass shows it."""

    def __init__(self) -> None:
        self.layers: list[nn.Module] = []
        self.shapes: list[torch.Size] = []
        """Each [rows, heads, tokens, width]: a layer's keys, and then its values."""

    def split(self, flat: Tensor) -> list[Tensor]:
        """For a row of any length."""
        widths = [rows * heads * width for rows, heads, _, width in self.shapes]
        pieces = flat.split([width * (len(flat) // sum(widths)) for width in widths])
        return [piece.view(*shape[:2], -1, shape[3]) for piece, shape in zip(pieces, self.shapes, strict=True)]


@dataclass
class RowContext:
    """What one row takes from the earlier rows, and leaves for the later ones."""

    layout: KeyValueLayout
    earlier_tokens: list[Tensor]
    earlier: list[list[Tensor]]
    """For each earlier row, every layer's keys and values."""
    gradient: list[Tensor] | None = None
    """In a backward pass: what later rows left for this row's keys and values."""
    own: list[Tensor] = field(default_factory=list)
    """Otherwise: this row's keys and values, as the layers make them."""

    def place_of(self, module: nn.Module, key: Tensor, value: Tensor) -> int:
        """Of the layer's keys; its values come next."""
        layout = self.layout
        if self.gradient is None:
            if len(self.own) == len(layout.shapes):
                layout.layers.append(module)
                layout.shapes += [key.shape, value.shape]
            return len(self.own)
        # With gradient checkpointing, a backward pass meets the layers in another order.
        if layout.layers.count(module) > 1:
            raise Refused("shape: this model attends twice in one layer, so its examples must fit one row. Raise it.")
        return 2 * layout.layers.index(module)

    def leave(self, place: int, key: Tensor, value: Tensor, output: Tensor) -> Tensor:
        """Keep a layer's keys and values, or tie their gradient to its `output`, which is returned."""
        if self.gradient is not None:
            grad_key, grad_value = self.gradient[place : place + 2]
            return attach_loss(output, (key.float() * grad_key).sum() + (value.float() * grad_value).sum())
        self.own += [key, value]
        return output


@dataclass(frozen=True)
class AttentionSettings:
    scale: float
    window: int | None
    softcap: float | None
    dropout: float
    backend: Backend


def attend_across_rows(
    query: Tensor, keys_and_values: list[Tensor], tokens: list[Tensor], settings: AttentionSettings
) -> tuple[Tensor, Tensor]:
    """The query's own row comes first. Returns [rows, heads, queries, width], and each query's log-sum-exp."""
    return _AcrossRows.apply(tokens, settings, query * settings.scale, *keys_and_values)


def grouped(tensor: Tensor, key: Tensor) -> Tensor:
    """Stack the query heads of each key-value head, so that keys and values need no copies."""
    return tensor.reshape(*key.shape[:2], -1, tensor.shape[-1])


def _scores(query: Tensor, key: Tensor, softcap: float | None) -> Tensor:
    """[rows, heads, queries, keys], in float32."""
    scores = (grouped(query, key) @ key.transpose(2, 3)).float().view(*query.shape[:3], -1)
    return torch.tanh(scores / softcap) * softcap if softcap else scores


class _AcrossRows(torch.autograd.Function):
    """One row of keys at a time, with a running log-sum-exp. The backward pass makes each row's scores again."""

    @staticmethod
    def forward(
        ctx: Any, tokens: list[Tensor], settings: AttentionSettings, query: Tensor, *rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.tokens, ctx.settings, ctx.kept = tokens, settings, []
        for number, (key, value, key_tokens) in enumerate(zip(rows[::2], rows[1::2], tokens, strict=True)):
            mask = tree_mask(tokens[0], key_tokens, settings.window, torch.float32)
            scores = _scores(query, key, settings.softcap) + mask
            if number == 0:
                # Every query sees itself, so the maximum is a real score from here on.
                top = scores.amax(-1, keepdim=True)
                mass, output = torch.zeros_like(top), top.new_zeros(*query.shape[:3], value.shape[-1])
            before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
            fade, weights = torch.exp(before - top), torch.exp(scores - top)
            mass = mass * fade + weights.sum(-1, keepdim=True)
            if settings.dropout:
                ctx.kept.append(nn.functional.dropout(torch.ones_like(weights, dtype=value.dtype), settings.dropout))
                weights = weights * ctx.kept[-1]
            output = output * fade + (grouped(weights.to(value.dtype), key) @ value).view_as(output)
        output, log_mass = output / mass, top + mass.log()
        ctx.save_for_backward(query, output, log_mass, *rows)
        return output.to(query.dtype), log_mass

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_log_mass: Tensor) -> tuple[Tensor | None, ...]:
        (query, output, log_mass, *rows), settings = ctx.saved_tensors, ctx.settings
        # d scores = weights * (d weights - sum of weights * d weights + d log_mass), and that sum is d output . output.
        shift = (grad_output.float() * output).sum(-1, keepdim=True) - grad_log_mass
        grad_query, grad_rows = torch.zeros_like(query, dtype=torch.float32), []
        for number, (key, value, key_tokens) in enumerate(zip(rows[::2], rows[1::2], ctx.tokens, strict=True)):
            # Or a compiler would keep the forward pass's scores, or make those of all rows at once.
            again, _ = settings.backend.barrier(query, grad_query if number else grad_output)
            scores = _scores(again, key, settings.softcap)
            mask = tree_mask(ctx.tokens[0], key_tokens, settings.window, torch.float32)
            weights = kept_weights = torch.exp(scores + mask - log_mass)
            grad_weights = (grouped(grad_output, key) @ value.transpose(2, 3)).float().view_as(weights)
            if settings.dropout:
                kept_weights, grad_weights = weights * ctx.kept[number], grad_weights * ctx.kept[number]
            grad_scores = weights * (grad_weights - shift)
            if settings.softcap:
                capped = scores / settings.softcap
                grad_scores = grad_scores * (1 - capped * capped)
            grad_scores = grouped(grad_scores.to(key.dtype), key)
            grad_query = grad_query + (grad_scores @ key).view_as(query)
            grad_key = grad_scores.transpose(2, 3) @ grouped(query, key)
            grad_value = grouped(kept_weights.to(value.dtype), key).transpose(2, 3) @ grouped(grad_output, key)
            grad_rows += [grad_key, grad_value]
        return None, None, grad_query.to(query.dtype), *grad_rows
