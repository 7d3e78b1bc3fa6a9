"""A LoRA on one layer: its size, its tensors, and their names in PEFT's files."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from neuron_po.model.describe import families
from neuron_po.model.describe.hf_model import is_within, text_tower
from neuron_po.model.describe.mixtures import (
    ExpertLayer,
    routed_parts,
)
from neuron_po.model.describe.peft_files import PREFIX

Kind = Literal["linear", "embedding", "head", "experts", "router"]


@dataclass(frozen=True)
class LoraSize:
    """Under PEFT's names."""

    r: int
    lora_alpha: float
    use_rslora: bool = False

    @property
    def scaling(self) -> float:
        return self.lora_alpha / (math.sqrt(self.r) if self.use_rslora else self.r)


@dataclass(frozen=True)
class LoraTarget:
    """y = W x + scaling * B A x, with A [rank, inputs] and B [outputs, rank]. Experts have a stack of each."""

    module: str
    """For experts, their module and then the projection."""
    kind: Kind
    size: LoraSize
    inputs: int
    outputs: int
    stored_as: str
    """The module's name in an adapter's file, with {} for the number where each expert has tensors of its own."""
    experts: int = 0
    inputs_first: bool = False
    """W is stored [in, out]."""

    @property
    def rank(self) -> int:
        return self.size.r

    @property
    def scaling(self) -> float:
        return self.size.scaling

    @property
    def projection(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def is_stored_by_expert(self) -> bool:
        return "{}" in self.stored_as

    @property
    def a(self) -> str:
        return self.names_under(self.module)[0]

    @property
    def b(self) -> str:
        return self.names_under(self.module)[1]

    def names_under(self, module: str) -> tuple[str, str]:
        form = "lora_embedding_{}" if self.kind == "embedding" else "lora_{}.weight"
        return f"{PREFIX}{module}.{form.format('A')}", f"{PREFIX}{module}.{form.format('B')}"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stack = (self.experts,) if self.experts else ()
        return {self.a: (*stack, self.rank, self.inputs), self.b: (*stack, self.outputs, self.rank)}

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Its tensors in an adapter's file. PEFT stores a stack as one LoRA of all experts' ranks."""
        by_expert = self.is_stored_by_expert
        modules = [self.stored_as.format(number) for number in range(self.experts if by_expert else 1)]
        rank = self.rank * (1 if by_expert else self.experts or 1)
        shapes = (rank, self.inputs), (self.outputs, rank)
        return {name: shape for module in modules for name, shape in zip(self.names_under(module), shapes, strict=True)}


def layer_target(model: Any, name: str, size: LoraSize) -> LoraTarget:
    """For a linear layer, the embedding or the head."""
    layer = model.get_submodule(name)
    is_embedding, is_head = layer is model.get_input_embeddings(), layer is model.get_output_embeddings()
    inputs_first = is_embedding or isinstance(layer, Conv1D)
    inputs, outputs = layer.weight.shape if inputs_first else layer.weight.shape[::-1]
    kind: Kind = "embedding" if is_embedding else "head" if is_head else "linear"
    return LoraTarget(name, kind, size, inputs, outputs, name, inputs_first=inputs_first)


def expert_target(layer: ExpertLayer, projection: str, size: LoraSize, stored_as: str) -> LoraTarget:
    module, (inputs, outputs) = f"{layer.module}.{projection}", layer.sizes(projection)
    return LoraTarget(module, "experts", size, inputs, outputs, stored_as, layer.count, layer.inputs_first)


def stack_targets(layer: ExpertLayer, sizes: dict[str, LoraSize]) -> list[LoraTarget]:
    """As PEFT adapts stacks: it wraps the module once for each, so the first of two is under `base_layer`."""
    names = [f"{layer.module_in_5}.base_layer", layer.module_in_5][-len(sizes) :] if sizes else []
    return [expert_target(layer, stack, sizes[stack], name) for stack, name in zip(sizes, names, strict=True)]


def linear_layers(model: Any) -> list[str]:
    """The text tower's, less the head, the routers and the routed experts."""
    tower, head = text_tower(model), model.get_output_embeddings()
    routed = tuple(f"{name}." for name in routed_parts(model))
    fused = "out_proj" if model.config.model_type in families.FUSED_OUT_PROJ else None
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and name.rpartition(".")[2] != fused
        if is_within(name, tower) and not f"{name}.".startswith(routed)
    ]
