"""The tested families' rotary position embedding, in under half of the stock one's elementwise work."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from neuron_po.model.describe.hf_model import replace_forward


def use_short_rotation(attention: Any) -> None:
    """gpt-oss, which has no `rotate_half`, already rotates in this way."""
    if "rotate_half" in inspect.unwrap(type(attention).forward).__globals__:
        replace_forward(attention, partial(_forward_with_short_rotation(type(attention)), attention))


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
