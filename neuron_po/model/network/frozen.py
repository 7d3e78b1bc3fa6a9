"""Fill a skeleton with one rank's frozen weights. Each goes to the device as it is read, so the host holds no model."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from neuron_po.backends.eager import Backend
from neuron_po.model.describe.mixtures import known_layouts
from neuron_po.model.network.layers import Vocabulary
from neuron_po.model.network.mixture.experts import Experts, install_experts, load_experts
from neuron_po.model.network.quantized_layers import QuantizedLinear, QuantizedWeight, read_codes
from neuron_po.model.network.sharding import Shard
from neuron_po.model.weights.adapted import FrozenWeights
from neuron_po.model.weights.codes import Coded

_ROWS_AT_ONCE = 4096


class WeightSource(Protocol):
    shapes: dict[str, list[int]]

    def read(self, name: str, dtype: torch.dtype, index: np.ndarray | None = None, dim: int = 0) -> Tensor: ...


class FrozenTensors:
    """What a network has put on its device. With `sibling`, what that holds already is not read again."""

    def __init__(
        self, shard: Shard, weights: WeightSource | None, backend: Backend, sibling: "FrozenTensors | None" = None
    ) -> None:
        self.shard, self.model_spec, self.backend = shard, shard.model_spec, backend
        self.experts: dict[str, Experts] = {}
        """What runs each layer's routed experts."""
        self._weights = weights
        # New tokens give a table more rows, so the shape is part of the key.
        self._held: dict[tuple[str, tuple[int, ...]], Any] = {}
        if sibling and not (self.model_spec.changes_frozen_weights or sibling.model_spec.changes_frozen_weights):
            self._held |= sibling._held

    def _read(self, name: str) -> Tensor | Coded:
        weights, quantization, dtype = self._weights, self.model_spec.quantization, self.backend.dtype
        if quantization and name in quantization.names:
            assert isinstance(weights, FrozenWeights | None), "only a checkpoint is quantized"
            return read_codes(quantization, weights.checkpoint if weights else None, self.shard, name)
        if weights is None:
            return torch.zeros(self.shard.shape_of(name), dtype=dtype)
        part = self.shard.slice_of(name)
        return weights.read(name, dtype, part.entries, part.dim) if part else weights.read(name, dtype)

    def _on_device(self, name: str) -> nn.Parameter | QuantizedWeight:
        if (key := (name, self.model_spec.parameters[name])) not in self._held:
            if isinstance(value := self._read(name), Coded):
                self._held[key] = QuantizedWeight(value, self.backend)
            else:
                self._held[key] = nn.Parameter(self.backend.put(value), requires_grad=False)
        return self._held[key]

    def fill(self, model: Any) -> None:
        model_spec, backend, weights = self.model_spec, self.backend, self._weights
        for owner in known_layouts(model):
            if (owner, ()) not in self._held:
                self._held[owner, ()] = load_experts(model, owner, self._read, backend)
            self.experts[owner] = replace(self._held[owner, ()], loras={})
            install_experts(model, owner, self.experts[owner])
        prefixes = tuple(f"{owner}." for owner in self.experts)
        for name in model_spec.parameters:
            if not model_spec.holds(name) or name.startswith(prefixes):
                continue
            if isinstance(value := self._on_device(name), QuantizedWeight):
                model.set_submodule(name.removesuffix(".weight"), QuantizedLinear(value))
            else:
                _assign(model, name, value)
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

    def head_row_sum(self, vocabulary: Vocabulary) -> Tensor:
        """Of this rank's rows that are in use. Summed on the host, since a device would need a graph for it."""
        name = f"{self.model_spec.head}.weight"
        total = torch.zeros(self.shard.shape_of(name)[1])
        if self._weights is not None:
            rows = self.shard.vocabulary[vocabulary.live_on_host.numpy()]
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                part = self._weights.read(name, self.backend.dtype, rows[start : start + _ROWS_AT_ONCE])
                # numpy's sums do not depend on the number of threads.
                total += torch.from_numpy(part.float().numpy().sum(0))
        return self.backend.put(total)


def _assign(model: nn.Module, name: str, value: Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, value)
