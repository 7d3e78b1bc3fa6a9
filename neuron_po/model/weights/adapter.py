"""The trained tensors: whole, in float32, in one flat buffer, and stored in PEFT's format."""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from neuron_po.errors import Refused
from neuron_po.files import write_json
from neuron_po.model.describe.accounting import ignoring, not_ignored
from neuron_po.model.describe.model_spec import REWARD_HEAD, ModelSpec, rows_name
from neuron_po.model.describe.peft_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREFIX,
    RESUME_PREFIX,
    RESUME_TOKENS,
    STORED_HEADS,
    opened_tensors,
)
from neuron_po.model.weights.adapted import FrozenWeights, MergedWeights
from neuron_po.model.weights.factors import start_factors, stored_factors, to_stored
from neuron_po.model.weights.weights import Weights

ROWS_SAMPLED = 4096


def unflatten(shapes: dict[str, tuple[int, ...]], flat: Tensor) -> dict[str, Tensor]:
    pieces = flat.split([math.prod(shape) for shape in shapes.values()]) if shapes else ()
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def _joined(model_spec: ModelSpec, tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].float().flatten() for name in model_spec.trainable()] or [torch.zeros(1)])


def start_values(model_spec: ModelSpec, weights: Weights, seed: int) -> Tensor:
    """The adapter before its first update. What is new is drawn here, the same on every rank and backend."""
    _require_tensors_used(model_spec, weights)
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for target in model_spec.targets:
        a, b = map(torch.zeros, target.shapes().values())
        # As in PEFT.
        if target.kind == "embedding":
            b.normal_(generator=generator)
        else:
            a.uniform_(-(target.inputs**-0.5), target.inputs**-0.5, generator=generator)
        tensors |= {target.a: a, target.b: b}
    if model_spec.tokens:
        tensors |= {rows_name(table): _token_rows(model_spec, weights, table, seed) for table in model_spec.tables}
    _overlay(model_spec, tensors)
    if model_spec.reward and REWARD_HEAD not in tensors:
        tensors[REWARD_HEAD] = _reward_head(model_spec, weights, seed)
    return _joined(model_spec, tensors)


def _require_tensors_used(model_spec: ModelSpec, weights: Weights) -> None:
    if unused := not_ignored(weights.unused, model_spec.ignored):
        raise Refused(
            f"model: config.json of {model_spec.source} has no place for {len(unused)} of its tensors, such as "
            f"{unused[0]}, so it may describe another model than they do. To go on without them, as transformers "
            f"would, set {ignoring(unused, model_spec.ignored)}."
        )


def _reward_head(model_spec: ModelSpec, weights: Weights, seed: int) -> Tensor:
    """The checkpoint's own, if it has one that gives a single number."""
    stored = {name: shape for name, shape in weights.shapes.items() if name.partition(".")[0] in STORED_HEADS}
    fits = stored.get("score.weight") == [1, model_spec.width] and stored.keys() <= {"score.weight", "score.bias"}
    if unused := not_ignored(stored.keys() - ({"score.weight"} if fits else set()), model_spec.ignored):
        listed = ", ".join(f"{name} {stored[name]}" for name in sorted(unused))
        raise Refused(
            f"model: the head of {model_spec.source} has {listed}, and a reward model's is one score.weight "
            f"[1, {model_spec.width}]. To {'go on without that' if fits else 'train a new head in its place'}, "
            f"set {ignoring(unused, model_spec.ignored)}."
        )
    return weights.read("score.weight", torch.float32) if fits else new_reward_head(model_spec, seed)


def new_reward_head(model_spec: ModelSpec, seed: int) -> Tensor:
    spread = getattr(model_spec.config, "initializer_range", 0.02)
    return torch.randn(1, model_spec.width, generator=torch.Generator().manual_seed(seed)) * spread


def _sample_rows(weights: Weights, table: str) -> Tensor:
    name = f"{table}.weight"
    return weights.read(name, torch.float32, np.arange(min(ROWS_SAMPLED, weights.shape(name)[0])))


def _token_rows(model_spec: ModelSpec, weights: Weights, table: str, seed: int) -> Tensor:
    """A new token starts near the average row, so that it disturbs no other token's probability."""
    frozen, name = FrozenWeights(model_spec, weights), f"{table}.weight"
    rows = frozen.read(name, torch.float32, np.array(model_spec.tokens))
    from_adapter = len(frozen.replacement(name)) if name in frozen.replaced else 0
    # numpy's sums do not depend on the number of threads.
    sample = _sample_rows(weights, table).numpy()
    average, spread = torch.from_numpy(sample.mean(0)), torch.from_numpy(sample.std(0))
    for index, token in enumerate(model_spec.tokens):
        if token >= from_adapter and (token in model_spec.new_tokens or token >= model_spec.stored_vocabulary):
            noise = torch.randn(model_spec.width, generator=torch.Generator().manual_seed(seed + token))
            rows[index] = average + 0.1 * spread * noise
    return rows


def _overlay(model_spec: ModelSpec, tensors: dict[str, Tensor]) -> None:
    """Put the start adapter's tensors in the place of the new ones."""
    if not (start := model_spec.start):
        return
    with opened_tensors(start.folder) as file:
        for target in start.targets:
            a, b = start_factors(start, target, file.get_tensor)
            # A table may have grown, and a new token's entries are zeros.
            tensors[target.a].zero_()[..., : target.inputs] = a
            tensors[target.b].zero_()[..., : target.outputs, :] = b
        for table, (key, tokens) in start.rows.items():
            if table in model_spec.tables:
                indices = [model_spec.tokens.index(token) for token in tokens]
                tensors[rows_name(table)][indices] = file.get_tensor(key).float()
        if start.reward_head:
            tensors[REWARD_HEAD] = file.get_tensor(start.reward_head)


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
    return _joined(model_spec, tensors)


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


def untrained_tokens(model_spec: ModelSpec, weights: Weights, in_use: list[int], special: list[int]) -> list[int]:
    """Special tokens in use whose rows are near zero, or all but equal to another special token's."""
    suspects, found = [token for token in in_use if token not in model_spec.tokens], set()
    frozen = FrozenWeights(model_spec, weights)
    for table in model_spec.tables if suspects else ():
        rows = frozen.read(f"{table}.weight", torch.float32, np.array(suspects))
        others = frozen.read(f"{table}.weight", torch.float32, np.array(special))
        typical = _sample_rows(weights, table).norm(dim=1).median()
        twins = (torch.cdist(rows, others) < 0.02 * typical).sum(1) > 1
        found |= {suspects[index] for index in torch.nonzero(twins | (rows.norm(dim=1) < 0.1 * typical))}
    return sorted(found)
