"""bfloat16 on a CPU that has no instructions for it, where torch's own matmuls are tens of times slower."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_MATMULS = (
    _aten.mm.default,
    _aten.bmm.default,
    _aten.addmm.default,
    _aten.addmm_.default,
    _ATTENTION,
    _ATTENTION_BACKWARD,
)


class Float32Matmuls(TorchDispatchMode):
    """Multiply in float32 and round the result, as bfloat16 hardware does. Stored tensors stay bfloat16."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _MATMULS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        upcast, options = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs or {}))
        result = func(*upcast, **options)
        if func is _aten.addmm_.default:
            return args[0].copy_(result)
        if func is _ATTENTION:
            return result[0].bfloat16(), result[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)
