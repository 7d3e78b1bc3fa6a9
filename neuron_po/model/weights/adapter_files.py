"""The flat buffer in PEFT's files, with all else that PEFT needs to give the same model."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from neuron_po.errors import Refused
from neuron_po.files import write_json
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.describe.peft_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREFIX,
    RESUME_PREFIX,
    RESUME_TOKENS,
    opened_tensors,
)
from neuron_po.model.weights.adapted import FrozenWeights, MergedWeights
from neuron_po.model.weights.adapter import joined, unflatten
from neuron_po.model.weights.factors import start_factors, stored_factors, to_stored
from neuron_po.model.weights.weights import Weights


def _stored_name(model_spec: ModelSpec, name: str) -> str:
    """Where the tables are stored whole, what trains in them is stored a second time, for the run to go on from."""
    is_of_table = name.startswith((f"{PREFIX}{model_spec.embedding}.", f"{PREFIX}{model_spec.head}."))
    return RESUME_PREFIX + name.removeprefix(PREFIX) if is_of_table and model_spec.stores_tables_whole else name


def as_stored(model_spec: ModelSpec, flat: Tensor) -> dict[str, Tensor]:
    tensors = unflatten(model_spec.trainable(), flat)
    for target in model_spec.targets:
        tensors |= to_stored(target, tensors.pop(target.a), tensors.pop(target.b))
    return {_stored_name(model_spec, name): tensor for name, tensor in tensors.items()}


def flatten(model_spec: ModelSpec, stored: dict[str, Tensor]) -> Tensor:
    """From the tensors that `save_tensors` or `save_adapter` wrote."""
    shapes = model_spec.trainable()
    for target in model_spec.targets:
        del shapes[target.a], shapes[target.b]
        shapes |= target.stored_shapes()
    names = {name: _stored_name(model_spec, name) for name in shapes}
    frozen = {name for target in model_spec.router_targets for name in target.stored_shapes()}
    extra = {name for name in stored if ".lora_" in name} - frozen - set(names.values())
    wrong = [name for name, key in names.items() if key not in stored or stored[key].shape != shapes[name]]
    if wrong or extra:
        raise Refused(
            f"The stored adapter does not have the layout that its job describes: see {min([*wrong, *extra])}."
        )
    tensors = {name: stored[key] for name, key in names.items()}
    for target in model_spec.targets:
        tensors[target.a], tensors[target.b] = stored_factors(target, tensors.__getitem__)
    return joined(model_spec, tensors)


def save_tensors(model_spec: ModelSpec, flat: Tensor, path: Path) -> None:
    _save(as_stored(model_spec, flat), path)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(own, path, {"format": "pt"})


def save_adapter(model_spec: ModelSpec, flat: Tensor, folder: Path) -> None:
    """With only the keys that every supported PEFT knows, whichever one is installed."""
    by_table = {table.rpartition(".")[2]: model_spec.tokens for table in model_spec.tables}
    tokens = by_table if len(by_table) > 1 else model_spec.tokens
    copies = _copied_modules(model_spec) + (["score"] if model_spec.reward else [])
    is_on_stacks = model_spec.router_targets or any(target.experts for target in model_spec.targets)
    config = model_spec.peft_layout | {
        # PEFT cannot load a LoRA on a stack of experts with dropout.
        "lora_dropout": 0.0 if is_on_stacks else model_spec.dropout,
        "peft_type": "LORA",
        "task_type": model_spec.task_type,
        "base_model_name_or_path": None if Path(model_spec.source).is_absolute() else model_spec.source,
        "inference_mode": True,
        "bias": "none",
        "modules_to_save": copies or None,
        "trainable_token_indices": tokens if model_spec.tokens and not model_spec.stores_tables_whole else None,
    }
    write_json(folder / ADAPTER_CONFIG, config)
    _save(as_stored(model_spec, flat) | _frozen_tensors(model_spec, flat), folder / ADAPTER_WEIGHTS)


def _whole_tables(model_spec: ModelSpec) -> list[str]:
    tables = [model_spec.embedding] if model_spec.reward else [model_spec.embedding, model_spec.head]
    return tables if model_spec.stores_tables_whole else []


def _copied_modules(model_spec: ModelSpec) -> list[str]:
    saved = model_spec.start.saved_modules if model_spec.start else []
    return list(dict.fromkeys([*saved, *_whole_tables(model_spec)]))


def whole_parameters(model_spec: ModelSpec) -> list[str]:
    """Those that the saved adapter holds whole. PEFT also saves tables that have not changed, which are left out."""
    names = [name for name in model_spec.parameters if name.rpartition(".")[0] in _whole_tables(model_spec)]
    if model_spec.start and model_spec.start.whole:
        frozen, copies = FrozenWeights(model_spec, Weights(model_spec.source)), _copied_modules(model_spec)
        names += [name for name in model_spec.start.whole if name.rpartition(".")[0] in copies or frozen.differs(name)]
    return list(dict.fromkeys(names))


def _frozen_tensors(model_spec: ModelSpec, flat: Tensor) -> dict[str, Tensor]:
    """What PEFT needs besides the trained tensors to give the same model."""
    tensors = {RESUME_TOKENS: torch.tensor(model_spec.tokens)} if model_spec.stores_tables_whole else {}
    if start := model_spec.start:
        with opened_tensors(start.folder) as file:
            for target in start.router_targets:
                tensors |= to_stored(target, *start_factors(start, target, file.get_tensor))
    if not (names := whole_parameters(model_spec)):
        return tensors
    merged = MergedWeights(model_spec, Weights(model_spec.source), unflatten(model_spec.trainable(), flat))
    # PEFT loads a tensor by the name that it has inside its own wrapper.
    wrappers = {target.module: ".base_layer" for target in (*model_spec.targets, *model_spec.router_targets)}
    wrappers |= {table: ".token_adapter.base_layer" for table in model_spec.tables if model_spec.tokens}
    for name in names:
        module, _, attribute = name.rpartition(".")
        if module in _whole_tables(model_spec):
            tensors[PREFIX + name] = merged.tensor(name, torch.float32)
        elif model_spec.holds(name) or model_spec.ties[name] not in names:
            tensors[f"{PREFIX}{module}{wrappers.get(module, '')}.{attribute}"] = merged.frozen.resized(name)
    return tensors
