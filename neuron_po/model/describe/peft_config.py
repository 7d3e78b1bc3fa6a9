"""The keys of adapter_config.json that make PEFT build the same LoRAs, under transformers 4.57 and 5 alike."""

import math
import re
from collections import defaultdict
from typing import Any

from torch import nn

from neuron_po.model.describe.lora import LoraSize, LoraTarget
from neuron_po.model.describe.mixtures import DOWN, GATE_UP, PROJECTIONS, ExpertLayer, expert_layers, routed_parts


def peft_layout(model: Any, size: LoraSize, targets: list[LoraTarget]) -> dict[str, Any]:
    has_stacks = any(target.experts and not target.is_stored_by_expert for target in targets)
    by_expert = any(target.is_stored_by_expert for target in targets)

    def is_parameter(target: LoraTarget) -> bool:
        if target.kind == "router":
            return has_stacks or not (by_expert or isinstance(model.get_submodule(target.module), nn.Linear))
        return bool(target.experts) and not target.is_stored_by_expert

    layers = expert_layers(model)
    modules = [target for target in targets if not is_parameter(target)]
    parameters = [_parameter(target, layers) for target in targets if is_parameter(target)]
    if (names := _short_names(model, modules)) is None:
        names = [target.stored_as.format(number) for target in modules for number in range(target.experts or 1)]
        # PEFT converts only short names to the stacks of transformers 5. Under 4.57 these match nothing.
        parameters += [_parameter(target, layers) for target in modules if target.experts]
    sizes = _other_sizes(size, targets)
    return {
        "r": size.r,
        "lora_alpha": size.lora_alpha,
        "use_rslora": size.use_rslora,
        "rank_pattern": {pattern: other.r for pattern, other in sizes.items()},
        "alpha_pattern": {pattern: other.lora_alpha for pattern, other in sizes.items()},
        "target_modules": names,
        **({"target_parameters": list(dict.fromkeys(parameters))} if parameters else {}),
        "fan_in_fan_out": any(target.inputs_first and target.kind == "linear" for target in targets),
    }


def _parameter(target: LoraTarget, layers: dict[str, ExpertLayer]) -> str:
    """Its name in transformers 5."""
    if not target.experts:
        return f"{target.stored_as}.weight"
    experts = layers[target.module.rpartition(".")[0]].module_in_5
    is_half = target.is_stored_by_expert and target.projection != DOWN
    return f"{experts}.{GATE_UP if is_half else target.projection}"


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _short_names(model: Any, targets: list[LoraTarget]) -> list[str] | None:
    """The last parts of the targets' names, unless they would reach another layer, tower or expert too."""
    leaves = {_leaf(target.stored_as) for target in targets}
    expert_modules = tuple(f"{name}." for name in routed_parts(model) if _leaf(name) == "experts")
    reached = sum(_leaf(name) in leaves for name, _ in model.named_modules() if not name.startswith(expert_modules))
    reached += len(expert_modules) * len(leaves & PROJECTIONS.keys())
    return sorted(leaves) if reached == len(targets) else None


def _other_sizes(size: LoraSize, targets: list[LoraTarget]) -> dict[str, LoraSize]:
    """A pattern for each layer whose rank or alpha is not the adapter's. Experts share one where they all agree."""
    sizes = {}
    of_experts: dict[str, dict[str, LoraSize]] = defaultdict(dict)
    for target in targets:
        if target.experts:
            block = re.escape(target.module.rsplit(".", 3)[0]) + r"\.\w+"
            for ending, expert_size in _expert_sizes(target).items():
                of_experts[ending][block] = expert_size
        elif target.size != size:
            sizes[target.stored_as if target.kind != "router" else _router_pattern(target)] = target.size
    endings: dict[LoraSize, list[str]] = defaultdict(list)
    for ending, by_block in of_experts.items():
        if len(distinct := set(by_block.values())) > 1:
            sizes |= {rf"{block}\.experts\.{ending}": other for block, other in by_block.items()}
        elif distinct != {size} or ending == GATE_UP:
            endings[distinct.pop()].append(ending)
    # Joined, as PEFT warns of a pattern that matches nothing. Sorted, they stay ahead of its own for gate_up_proj.
    return sizes | {rf".*\.experts\.({'|'.join(alike)})": other for other, alike in endings.items()}


def _router_pattern(target: LoraTarget) -> str:
    block, _, router = target.module.rsplit(".", 2)
    return rf"{re.escape(block)}\.\w+\.{router}(\.weight)?"


def _expert_sizes(target: LoraTarget) -> dict[str, LoraSize]:
    """By the end of the name that each version of transformers has for it."""
    size = target.size
    if not target.is_stored_by_expert:
        return {target.projection: size}
    each = {rf"\d+\.{_leaf(target.stored_as)}": size}
    if target.projection == DOWN:
        return each | {DOWN: size}
    # For transformers 5, PEFT joins the gate's and the up projection's LoRAs into one of twice the rank.
    alpha = size.lora_alpha * (math.sqrt(2) if size.use_rslora else 2)
    return each | {GATE_UP: LoraSize(2 * size.r, alpha, size.use_rslora)}
