"""The tested families' rotation, norms and gated MLP, with less elementwise work than the stock ones."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from neuron_po.model.describe.hf_model import replace_forward


def use_short_rotation(attention: Any) -> None:
    """gpt-oss, which has no `rotate_half`, already rotates in this way."""
    if "rotate_half" in inspect.unwrap(type(attention).forward).__globals__:
        replace_forward(attention, partial(_forward_with_short_rotation(attention.__class__), attention))


@cache
def _forward_with_short_rotation(attention_class: Any) -> Callable[..., Any]:
    """The stock code, which finds the rotation among its module's names. Other models in the process keep theirs."""
    stock = inspect.unwrap(attention_class.forward)
    # Given the module's name, torch.compile would look the rotation up in the module itself.
    names = {name: value for name, value in stock.__globals__.items() if name != "__name__"}
    names["apply_rotary_pos_emb"] = _rotate_both
    return FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)


def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, heads, tokens, width], with `cos` and `sin` [rows, tokens, rotated width]."""
    first, second = sin[:, None].float().chunk(2, -1)
    cos, signed_sin = cos[:, None].float(), torch.cat([-first, second], -1)
    return _rotate(query, cos, signed_sin), _rotate(key, cos, signed_sin)


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """(x, y) -> (x cos - y sin, y cos + x sin). It splits, since a slice's backward pass fills a tensor with zeros."""
    if kept_width := heads.shape[-1] - cos.shape[-1]:
        rotated, kept = heads.split([cos.shape[-1], kept_width], -1)
        return torch.cat([_rotate(rotated, cos, signed_sin), kept], -1)
    # One cast each way, where torch-xla would cast around every product in bfloat16.
    values = heads.float()
    first, second = values.chunk(2, -1)
    return (values * cos + torch.cat([second, first], -1) * signed_sin).to(heads.dtype)


def use_short_derivatives(tower: nn.Module) -> None:
    """Where nothing fuses them: autograd's own derivatives cast and pass over a tensor many times."""
    for module in tower.modules():
        if hasattr(module, "variance_epsilon"):
            replace_forward(module, partial(_rms_norm, module))
        elif hasattr(module, "gate_proj") and isinstance(getattr(module, "act_fn", None), nn.SiLU | SiLUActivation):
            replace_forward(module, partial(_gated_mlp, module))


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    return _RmsNorm.apply(hidden, norm.weight, norm.variance_epsilon)


def _gated_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(_SwiGlu.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


class _RmsNorm(torch.autograd.Function):
    """y = weight * n, with n = x * r and r = 1 / sqrt(mean(x^2) + epsilon). The weight is frozen.

    With g = weight * dy:  dx = r * (g - n * mean(g * n))
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        values = hidden.float()
        factor = torch.rsqrt((values * values).mean(-1, keepdim=True) + epsilon)
        ctx.save_for_backward(normed := values * factor, factor, weight)
        return (normed * weight.float()).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        normed, factor, weight = ctx.saved_tensors
        grad_normed = grad_output.float() * weight.float()
        along = (grad_normed * normed).mean(-1, keepdim=True)
        return ((grad_normed - normed * along) * factor).to(grad_output.dtype), None, None


class _SwiGlu(torch.autograd.Function):
    """y = silu(gate) * up, where dy / dgate = y + sigmoid(gate) * (up - y)."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, output := _times(nn.functional.silu(gate), up))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up, output = ctx.saved_tensors
        return _times(grad_output, output.lerp(up, gate.sigmoid())), _times(grad_output, nn.functional.silu(gate))


def _times(one: Tensor, other: Tensor) -> Tensor:
    """The same product as `*`, around which torch-xla would cast to float32 and back."""
    return torch.addcmul(one.new_zeros(()), one, other)
