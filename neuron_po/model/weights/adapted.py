"""A checkpoint's weights as an adapter changes them: what it replaces, and its updates merged in."""

import re
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from neuron_po.model.describe.lora import LoraTarget
from neuron_po.model.describe.mixtures import GATE, GATE_UP, PROJECTIONS, UP
from neuron_po.model.describe.model_spec import ModelSpec, rows_name
from neuron_po.model.describe.peft_files import opened_tensors
from neuron_po.model.weights.factors import start_factors
from neuron_po.model.weights.files import take
from neuron_po.model.weights.weights import Weights

_ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<number>\d+)\.(?P<projection>\w+)\.weight")


class FrozenWeights:
    """What is trained against: the checkpoint, with the start adapter's whole tensors and its routers' LoRAs."""

    def __init__(self, model_spec: ModelSpec, checkpoint: Weights) -> None:
        self.model_spec, self.checkpoint, self.shapes = model_spec, checkpoint, checkpoint.shapes
        whole, ties = model_spec.start.whole if model_spec.start else {}, model_spec.ties
        self.replaced = whole | {ties[name]: key for name, key in whole.items() if name in ties}
        """From a parameter, under each of its names, to its name in the start adapter's file."""
        self.replaced |= {name: self.replaced[main] for name, main in ties.items() if main in self.replaced}
        self.routers = {f"{target.module}.weight": target for target in model_spec.router_targets}

    def replacement(self, name: str) -> Tensor:
        assert self.model_spec.start
        with opened_tensors(self.model_spec.start.folder) as file:
            return file.get_tensor(self.replaced[name])

    def read(self, name: str, dtype: torch.dtype, index: np.ndarray | None = None, dim: int = 0) -> Tensor:
        if name not in self.replaced and name not in self.routers:
            return self.checkpoint.read(name, dtype, index, dim)
        tensor = self.replacement(name) if name in self.replaced else self.checkpoint.tensor(name)
        if (start := self.model_spec.start) and (target := self.routers.get(name)):
            with opened_tensors(start.folder) as file:
                a, b = start_factors(start, target, file.get_tensor)
            tensor = tensor.float() + target.scaling * b @ a
        return tensor.to(dtype, copy=True) if index is None else take(tensor, dtype, index, dim)

    def resized(self, name: str) -> Tensor:
        """A replacement in its own precision, with zeros for tokens that were added since."""
        tensor = self.replacement(name)
        if name.rpartition(".")[0] not in (self.model_spec.embedding, self.model_spec.head):
            return tensor
        return take(tensor, tensor.dtype, np.arange(self.model_spec.config.vocab_size), 0)

    def are_the_checkpoints(self) -> bool:
        """Also where PEFT has saved the tables with their LoRA, unchanged."""
        return not self.routers and not any(map(self.differs, self.replaced))

    def differs(self, name: str) -> bool:
        """Whether a replacement is not the checkpoint's own tensor. Rows that train do not count."""
        tensor, tokens = self.replacement(name), self.model_spec.tokens
        own = self.checkpoint.read(name, tensor.dtype, np.arange(len(tensor)))
        unequal = (tensor != own).view(len(tensor), -1).any(1)
        unequal[self.checkpoint.shape(name)[0] :] = True
        if name in (f"{self.model_spec.embedding}.weight", f"{self.model_spec.head}.weight"):
            unequal[[token for token in tokens if token < len(tensor)]] = False
        return bool(unequal.any()) or len(tensor) < self.checkpoint.shape(name)[0]


class MergedWeights:
    """The stock model's parameters with a trained adapter folded in."""

    def __init__(self, model_spec: ModelSpec, checkpoint: Weights, adapter: dict[str, Tensor]) -> None:
        self.model_spec, self.adapter, self.frozen = model_spec, adapter, FrozenWeights(model_spec, checkpoint)
        self._targets: dict[str, list[LoraTarget]] = defaultdict(list)
        """By parameter. Where transformers 4.57 has one for each expert, by the projection's name."""
        for target in model_spec.targets:
            name = target.module if target.experts else f"{target.module}.weight"
            stack = f"{target.module.rpartition('.')[0]}.{GATE_UP}"
            is_half = target.experts and target.projection in (GATE, UP) and stack in checkpoint.parameters
            self._targets[stack if is_half else name].append(target)
        self._rows = {f"{table}.weight": rows_name(table) for table in model_spec.tables if model_spec.tokens}
        if model_spec.tied and self._rows:
            self._rows[f"{model_spec.head}.weight"] = rows_name(model_spec.embedding)

    def is_changed(self, name: str) -> bool:
        """Whether the merged parameter is not the checkpoint's."""
        quantization, frozen = self.model_spec.quantization, self.frozen
        changed = (
            self._targets,
            self._rows,
            frozen.replaced,
            frozen.routers,
            quantization.names if quantization else (),
        )
        return any(name in names for names in changed) or self._of_one_expert(name) is not None

    def tensor(self, name: str, dtype: torch.dtype, vocabulary: int | None = None) -> Tensor:
        """In float32. The base is rounded to `dtype` first, as for training. A table has `vocabulary` rows."""
        model_spec = self.model_spec
        if name.rpartition(".")[0] in (model_spec.embedding, model_spec.head):
            weight = self.frozen.read(name, dtype, np.arange(vocabulary or model_spec.config.vocab_size)).float()
        elif model_spec.quantization and name in model_spec.quantization.names:
            weight = self.frozen.checkpoint.dequantized(name, model_spec.quantization).to(dtype).float()
        else:
            weight = self.frozen.read(name, dtype).float()
        if name in self._rows:
            weight[model_spec.tokens] = self.adapter[self._rows[name]]
        for target in self._targets.get(name, ()):
            outputs = weight.mT if target.inputs_first else weight
            start = target.outputs if target.projection == UP and name.endswith(GATE_UP) else 0
            update = self.adapter[target.b] @ self.adapter[target.a]
            outputs[..., start : start + target.outputs, : target.inputs].add_(update, alpha=target.scaling)
        if factors := self._of_one_expert(name):
            a, b, scaling = factors
            weight.add_(b @ a, alpha=scaling)
        return weight

    def _of_one_expert(self, name: str) -> tuple[Tensor, Tensor, float] | None:
        """A, B and the scaling, for a parameter of transformers 4.57 that is one expert's projection."""
        if not (match := _ONE_EXPERT.fullmatch(name)) or not (projection := PROJECTIONS.get(match["projection"])):
            return None
        holders = (projection, GATE_UP) if projection in (GATE, UP) else (projection,)
        for target in (one for holder in holders for one in self._targets.get(f"{match['experts']}.{holder}", ())):
            a, b = (self.adapter[factor][int(match["number"])] for factor in (target.a, target.b))
            return a, b.chunk(2)[projection == UP] if target.projection == GATE_UP else b, target.scaling
        return None
