"""Which linear layers get a LoRA. PEFT decides each one's rank and scaling."""

import copy
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from neuron_po.errors import Refused, first_line
from neuron_po.model.describe.families import FUSED_OUT_PROJ
from neuron_po.model.describe.hf_model import is_within, text_tower, without_weights
from neuron_po.model.describe.mixtures import routed_parts

ALL_LINEAR = "all-linear"


class LoraSettings(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def alpha(self) -> float: ...
    @property
    def dropout(self) -> float: ...
    @property
    def target_modules(self) -> str | Sequence[str]: ...


@dataclass(frozen=True)
class LoraTarget:
    """A linear layer that has a LoRA: y = W x + scaling * B A x, with A [rank, inputs] and B [outputs, rank]."""

    module: str
    rank: int
    scaling: float
    inputs: int
    outputs: int

    @property
    def a(self) -> str:
        return f"base_model.model.{self.module}.lora_A.weight"

    @property
    def b(self) -> str:
        return f"base_model.model.{self.module}.lora_B.weight"


def new_config(model: Any, settings: LoraSettings) -> LoraConfig:
    layers = _adaptable(model)
    asked = _names(settings.target_modules, layers)
    for target in asked:
        _require_target(model, target, layers)
    chosen = [layer for layer in layers if _matches(layer, asked)]
    # Whoever loads the adapter matches these names again, so they must reach no other tower and no expert.
    everything = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    reaches_more = sum(_matches(name, asked) for name in everything) > len(chosen)
    names = chosen if reaches_more else asked
    return LoraConfig(r=settings.rank, lora_alpha=settings.alpha, lora_dropout=settings.dropout, target_modules=names)


def _names(targets: str | Sequence[str], layers: list[str]) -> list[str]:
    """`targets` is `auto`, names in a list or between commas, or, as in PEFT, one pattern for a layer's whole name."""
    if isinstance(targets, str) and re.search(r"[\\|*+?(\[^$]", targets):
        try:
            return [layer for layer in layers if re.fullmatch(targets, layer)] or [targets]
        except re.error as error:
            raise Refused(f"lora.target_modules: {targets!r} is not a regular expression ({error}).") from None
    names = [name.strip() for name in targets.split(",")] if isinstance(targets, str) else list(targets)
    return sorted({layer.rpartition(".")[2] for layer in layers}) if names in (["auto"], [ALL_LINEAR]) else names


def _matches(name: str, targets: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{target}" for target in targets))


def _adaptable(model: Any) -> list[str]:
    """The text tower's linear layers, less the head, the routers and the routed experts."""
    tower, routed, head = text_tower(model), routed_parts(model), model.get_output_embeddings()
    fused = ["out_proj"] if model.config.model_type in FUSED_OUT_PROJ else []
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not _matches(name, fused)
        if is_within(name, tower) and not any(is_within(name, part) for part in routed)
    ]


def _require_target(model: Any, target: str, layers: list[str]) -> None:
    if any(_matches(layer, [target]) for layer in layers):
        return
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(module in tables and _matches(name, [target]) for name, module in model.named_modules()):
        raise Refused(f"lora.target_modules: {_on_table(target)}")
    known = ", ".join(sorted({layer.rpartition(".")[2] for layer in layers}))
    frozen = " Routers and routed experts stay frozen." if routed_parts(model) else ""
    raise Refused(f"lora.target_modules: the model has no layer {target!r} to adapt; it has {known}.{frozen}")


def _on_table(name: str) -> str:
    return f"LoRA on {name} is not supported. To train token rows, use lora.trainable_tokens."


def inject(model: Any, config: LoraConfig, key: str) -> list[LoraTarget]:
    """Let PEFT adapt a skeleton, and read what it did. `key` is the job key that a refusal names."""
    routed = routed_parts(model)
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    # PEFT shortens the names that it is given, by which they may come to match more.
    used = copy.deepcopy(config)
    try:
        with without_weights(), warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(used, model)
    except ValueError as error:
        raise Refused(f"{key}: {first_line(error)}") from None
    config.fan_in_fan_out = used.fan_in_fan_out
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    for name, layer in layers.items():
        if any(is_within(name, part) for part in routed):
            raise Refused(f"{key}: LoRA on {name} is not supported: routers and routed experts stay frozen.")
        if name == head or "default" not in layer.lora_A:
            raise Refused(f"{key}: {_on_table(name)}")
        if not isinstance(layer.base_layer, nn.Linear | Conv1D):
            raise Refused(f"{key}: LoRA on {name} is not supported: it is no linear layer.")
    return [
        LoraTarget(name, layer.r["default"], layer.scaling["default"], layer.in_features, layer.out_features)
        for name, layer in layers.items()
    ]
