"""Which of a checkpoint's tensors make each of a model's, as transformers renames, stacks and splits them."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from neuron_po.model.describe.config import BEFORE_5
from neuron_po.model.describe.families import MIXTRAL_EXPERTS, QWEN_EXPERTS

Tensors = dict[str, Tensor]
_FUSED_EXPERTS = re.compile(r"(.+)\.mlp\.experts\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class Conversion:
    stored: list[str]
    shapes: dict[str, list[int]]
    """The model's tensors that the stored ones make."""
    rearrange: Callable[[Tensors], Tensors] | None = None
    """None where one tensor is at most renamed."""
    stock: bool = True
    """Whether the installed transformers reads the stored names."""

    def load(self, read: Callable[[str], Tensor]) -> Tensors:
        if self.rearrange is None:
            return dict.fromkeys(self.shapes, read(self.stored[0]))
        return self.rearrange({name: read(name) for name in self.stored})

    def store(self, tensors: Tensors, stored_shapes: dict[str, list[int]]) -> Tensors:
        """The inverse of `load`. Loading the entries' own numbers shows where each one came from."""
        if self.rearrange is None:
            return dict(zip(self.stored, tensors.values(), strict=True))
        sizes = [torch.Size(stored_shapes[name]).numel() for name in self.stored]

        def cut(flat: Tensor) -> Tensors:
            pieces = zip(self.stored, flat.split(sizes), strict=True)
            return {name: piece.view(stored_shapes[name]) for name, piece in pieces}

        flat = next(iter(tensors.values())).new_zeros(sum(sizes))
        numbers = torch.arange(len(flat), dtype=torch.int32 if len(flat) < 2**31 else torch.int64)
        for name, origins in self.rearrange(cut(numbers)).items():
            flat[origins] = tensors[name].to(flat.dtype)
        return {name: piece.clone() for name, piece in cut(flat).items()}


def conversions(model: Any, stored: dict[str, list[int]]) -> list[Conversion]:
    """Every stored tensor is in one. What the model has no place for keeps its name."""
    return (_before_5 if BEFORE_5 else _from_tables)(model, stored)


def _rearranged(
    names: list[str], stored: dict[str, list[int]], rearrange: Callable[[Tensors], Tensors], stock: bool = True
) -> Conversion:
    made = rearrange({name: torch.empty(stored[name], device="meta") for name in names})
    return Conversion(names, {name: list(tensor.shape) for name, tensor in made.items()}, rearrange, stock)


def _from_tables(model: Any, stored: dict[str, list[int]]) -> list[Conversion]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table, wanted, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found = []
    # For each converted tensor of the model: its stored tensors, and the pattern that each one matched.
    gathered: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, wanted)
        if target not in wanted:
            target, pattern = name, None
        if pattern is None:
            found.append(Conversion([name], {target: stored[name]}))
        else:
            gathered[target][name] = pattern

    def convert(target: str, tensors: Tensors) -> Tensors:
        patterns = gathered[target]
        converter = copy.deepcopy(by_pattern[next(iter(patterns.values()))])
        for name, pattern in patterns.items():
            converter.add_tensor(target, name, pattern, tensors[name])
        made = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    return found + [
        _rearranged(list(names), stored, functools.partial(convert, target)) for target, names in gathered.items()
    ]


def _before_5(model: Any, stored: dict[str, list[int]]) -> list[Conversion]:
    wanted, found = model.state_dict(), []
    for name, shape in stored.items():
        target = next((target for target in _names_before_5(model, name) if target in wanted), None)
        router = name.replace(".mlp.gate.", ".block_sparse_moe.gate.")
        if target is None and router in wanted:
            found.append(Conversion([name], {router: shape}, stock=False))
        elif target is None and (split := _expert_splitter(name, wanted)):
            found.append(_rearranged([name], stored, split, stock=False))
        else:
            found.append(Conversion([name], {target or name: shape}))
    return found


def _names_before_5(model: Any, name: str) -> Iterable[str]:
    yield name
    for pattern, replacement in model._checkpoint_conversion_mapping.items():
        yield re.sub(pattern, replacement, name)
    # Some checkpoints, such as GPT-2's, leave out the base model's prefix.
    yield f"{model.base_model_prefix}.{name}"
    yield model._fix_state_dict_key_on_load(name)[0]


def _expert_splitter(name: str, wanted: Tensors) -> Callable[[Tensors], Tensors] | None:
    """transformers 5 can save a layer's experts as one tensor, where 4.57 has a module for each."""
    if not (match := _FUSED_EXPERTS.fullmatch(name)):
        return None
    for mixture, gate, up, down in (QWEN_EXPERTS, MIXTRAL_EXPERTS):
        experts = f"{match[1]}.{mixture}.experts"
        if f"{experts}.0.{down}.weight" in wanted:
            return functools.partial(_split_experts, experts, [down] if match[2] == "down_proj" else [gate, up])
    return None


def _split_experts(experts: str, projections: list[str], tensors: Tensors) -> Tensors:
    (fused,) = tensors.values()
    return {
        f"{experts}.{number}.{projection}.weight": part
        for number, expert in enumerate(fused)
        for projection, part in zip(projections, expert.chunk(len(projections)), strict=True)
    }
