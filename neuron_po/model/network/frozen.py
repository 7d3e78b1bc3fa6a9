"""Fill a skeleton with one rank's frozen weights. Each goes to the device as it is read, so the host holds no model."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.mixtures import known_layouts
from neuron_po.model.network import experts
from neuron_po.model.network.quantized_layers import QuantizedLinear, QuantizedWeight, read_codes
from neuron_po.model.network.sharding import Shard
from neuron_po.model.weights.codes import Coded
from neuron_po.model.weights.weights import Weights


class WeightSource(Protocol):
    shapes: dict[str, list[int]]

    def read(self, name: str, dtype: torch.dtype, index: np.ndarray | None = None, dim: int = 0) -> Tensor: ...


def load(model: Any, shard: Shard, weights: WeightSource | None, backend: Backend) -> None:
    model_spec = shard.model_spec

    def read(name: str) -> Tensor:
        if weights is None:
            return torch.zeros(shard.shape_of(name), dtype=backend.dtype)
        part = shard.slice_of(name)
        return weights.read(name, backend.dtype, part.entries, part.dim) if part else weights.read(name, backend.dtype)

    quantized = model_spec.quantization

    def read_quantized(name: str) -> Coded:
        assert quantized and isinstance(weights, Weights | None), "only a checkpoint is quantized"
        return read_codes(quantized, weights, shard, name)

    def read_expert(name: str) -> Tensor | Coded:
        return read_quantized(name) if quantized and name in quantized.names else read(name)

    stacked = known_layouts(model)
    for owner in stacked:
        experts.install(model, owner, read_expert, backend)
    prefixes = tuple(f"{owner}." for owner in stacked)
    for name in model_spec.parameters:
        if not model_spec.holds(name) or name.startswith(prefixes):
            continue
        if quantized and name in quantized.names:
            layer = QuantizedLinear(QuantizedWeight(read_quantized(name), backend))
            model.set_submodule(name.removesuffix(".weight"), layer)
        else:
            _assign(model, name, nn.Parameter(backend.put(read(name)), requires_grad=False))
    for name, main in model_spec.ties.items():
        _assign(model, name, model.get_parameter(main))
    # What is left never runs, but a model may ask any of its parameters for the device.
    unused = nn.Parameter(backend.put(torch.zeros(1, dtype=backend.dtype)), requires_grad=False)
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter.is_meta:
            _assign(model, name, unused)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if weights is not None and name in model_spec.buffers and name in weights.shapes:
            buffer = weights.read(name, buffer.dtype)
        _assign(model, name, backend.put(buffer))


def _assign(model: nn.Module, name: str, value: Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, value)
