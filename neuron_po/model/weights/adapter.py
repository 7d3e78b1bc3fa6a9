"""The trained tensors: whole, in float32, in one flat buffer, and stored in PEFT's format."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.files import read_json, write_json
from neuron_po.model.describe.config import local_file
from neuron_po.model.describe.model_spec import REWARD_HEAD, ModelSpec, rows_name
from neuron_po.model.describe.peft_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    LAYOUT_KEYS,
    STORED_HEADS,
    is_base_weight,
    opened_tensors,
)
from neuron_po.model.weights.weights import Weights

ROWS_SAMPLED = 4096


def flatten(model_spec: ModelSpec, tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].float().flatten() for name in model_spec.trainable()] or [torch.zeros(1)])


def unflatten(shapes: dict[str, tuple[int, int]], flat: Tensor) -> dict[str, Tensor]:
    pieces = flat.split([rows * columns for rows, columns in shapes.values()]) if shapes else ()
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def start_values(model_spec: ModelSpec, weights: Weights, seed: int) -> Tensor:
    """The adapter before its first update. What is new is drawn here, the same on every rank and backend."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for target in model_spec.targets:
        bound = target.inputs**-0.5
        tensors[target.a] = torch.empty(target.rank, target.inputs).uniform_(-bound, bound, generator=generator)
        tensors[target.b] = torch.zeros(target.outputs, target.rank)
    if model_spec.tokens:
        tensors |= {rows_name(table): _token_rows(model_spec, weights, table, seed) for table in model_spec.tables}
    if model_spec.adapter:
        _overlay(model_spec, weights, model_spec.adapter, tensors)
    elif local_file(model_spec.source, ADAPTER_CONFIG, optional=True):
        console.warn(
            f"model: {model_spec.source} also holds an adapter, which transformers would load with it. It is not used. "
            "To continue it, give the same place as `adapter`."
        )
    if model_spec.reward and REWARD_HEAD not in tensors:
        tensors[REWARD_HEAD] = _reward_head(model_spec, weights, seed)
    return flatten(model_spec, tensors)


def _reward_head(model_spec: ModelSpec, weights: Weights, seed: int) -> Tensor:
    """The checkpoint's own, if it has one that gives a single number."""
    stored = {name: shape for name, shape in weights.shapes.items() if name.partition(".")[0] in STORED_HEADS}
    if stored == {"score.weight": [1, model_spec.width]}:
        return weights.read("score.weight", torch.float32)
    if stored.keys() == {"score.weight", "score.bias"} and stored["score.bias"] == [1]:
        console.warn(f"model: score.bias of {model_spec.source} is not used: a reward model's head has no bias.")
        return weights.read("score.weight", torch.float32)
    if stored:
        heads = ", ".join(f"{name} {shape}" for name, shape in stored.items())
        console.warn(
            f"model: the stored head of {model_spec.source} ({heads}) is not used: a reward model has one label, in "
            f"score.weight [1, {model_spec.width}]. The rewards come from a new, random head until it is trained."
        )
    return new_reward_head(model_spec, seed)


def new_reward_head(model_spec: ModelSpec, seed: int) -> Tensor:
    spread = getattr(model_spec.config, "initializer_range", 0.02)
    return torch.randn(1, model_spec.width, generator=torch.Generator().manual_seed(seed)) * spread


def _sample_rows(weights: Weights, table: str) -> Tensor:
    return weights.read(
        f"{table}.weight", torch.float32, np.arange(min(ROWS_SAMPLED, weights.shape(f"{table}.weight")[0]))
    )


def _token_rows(model_spec: ModelSpec, weights: Weights, table: str, seed: int) -> Tensor:
    """A new token starts near the average row, so that it disturbs no other token's probability."""
    rows = weights.read(f"{table}.weight", torch.float32, np.array(model_spec.tokens))
    # numpy's sums do not depend on the number of threads.
    sample = _sample_rows(weights, table).numpy()
    average, spread = torch.from_numpy(sample.mean(0)), torch.from_numpy(sample.std(0))
    for place, token in enumerate(model_spec.tokens):
        if token in model_spec.new_tokens or token >= model_spec.stored_vocabulary:
            noise = torch.randn(model_spec.width, generator=torch.Generator().manual_seed(seed + token))
            rows[place] = average + 0.1 * spread * noise
    return rows


def _overlay(model_spec: ModelSpec, weights: Weights, folder: Path, tensors: dict[str, Tensor]) -> None:
    """Put a stored adapter's tensors in the place of the new ones."""
    with opened_tensors(folder) as file:
        stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    listed = read_json(folder / ADAPTER_CONFIG).get("trainable_token_indices")
    for table in (model_spec.embedding, model_spec.head):
        # A tied head, or a reward model's, has no rows of its own.
        rows = tensors.get(rows_name(table))
        for name in [name for name in stored if is_base_weight(name) and name.startswith(f"base_model.model.{table}.")]:
            whole = stored.pop(name)
            if table in model_spec.tables:
                _require_only_grown(model_spec, weights, table, whole)
            if rows is not None:
                held = [token for token in model_spec.tokens if token < len(whole)]
                rows[: len(held)] = whole[held].float()
        trained = stored.pop(rows_name(table), None)
        if trained is not None and rows is not None:
            by_table = listed if isinstance(listed, dict) else {table: listed}
            ids = next(ids for key, ids in by_table.items() if table.endswith(key))
            rows[[model_spec.tokens.index(token) for token in ids]] = trained.float()
    _require_fit(model_spec, stored)
    tensors |= stored


def _require_only_grown(model_spec: ModelSpec, weights: Weights, table: str, whole: Tensor) -> None:
    base = weights.read(f"{table}.weight", whole.dtype)
    if not torch.equal(whole[: len(base)], base):
        raise Refused(
            f"adapter: {model_spec.adapter} holds a whole {table}, which is not that of {model_spec.source} with rows "
            "added. This job cannot continue it. Merge it first."
        )


def _require_fit(model_spec: ModelSpec, stored: dict[str, Tensor]) -> None:
    shapes, start = model_spec.trainable(), f"adapter: {model_spec.adapter}"
    if model_spec.reward and REWARD_HEAD in stored and (labels := len(stored[REWARD_HEAD])) != 1:
        raise Refused(f"{start} is a classifier of {labels} labels, and a reward model has one.")
    for name, value in stored.items():
        if name not in shapes and ".lora_" not in name:
            raise Refused(f"{start} holds a whole {name}, which this job cannot continue. Merge it first.")
        if value.shape != shapes.get(name):
            raise Refused(f"{start} does not fit {model_spec.source}: its tensor {name} has no place of that shape.")
    if missing := [name for target in model_spec.targets for name in (target.a, target.b) if name not in stored]:
        raise Refused(f"{start} does not fit {model_spec.source}: it lacks {missing[0]}.")


def save_adapter(model_spec: ModelSpec, flat: Tensor, folder: Path) -> None:
    """With only the keys that every supported PEFT knows, whichever one is installed."""
    layout = {key: getattr(model_spec.lora, key) for key in (*LAYOUT_KEYS, "lora_dropout")}
    by_table = {table.rpartition(".")[2]: model_spec.tokens for table in model_spec.tables}
    tokens = by_table if len(by_table) > 1 else model_spec.tokens
    config = {key: sorted(value) if isinstance(value, set) else value for key, value in layout.items()} | {
        "peft_type": "LORA",
        "task_type": model_spec.task_type,
        "base_model_name_or_path": model_spec.source,
        "inference_mode": True,
        "bias": "none",
        "modules_to_save": ["score"] if model_spec.reward else None,
        "trainable_token_indices": tokens if model_spec.tokens else None,
    }
    write_json(folder / ADAPTER_CONFIG, config)
    save_tensors(model_spec, flat, folder / ADAPTER_WEIGHTS)


def save_tensors(model_spec: ModelSpec, flat: Tensor, path: Path) -> None:
    named = {name: value.clone() for name, value in unflatten(model_spec.trainable(), flat).items()}
    save_file(named, path, {"format": "pt"})


def untrained_tokens(model_spec: ModelSpec, weights: Weights, in_use: list[int], special: list[int]) -> list[int]:
    """Special tokens in use whose rows are near zero, or all but equal to another special token's."""
    suspects, found = [token for token in in_use if token not in model_spec.tokens], set()
    for table in model_spec.tables if suspects else ():
        rows = weights.read(f"{table}.weight", torch.float32, np.array(suspects))
        others = weights.read(f"{table}.weight", torch.float32, np.array(special))
        typical = _sample_rows(weights, table).norm(dim=1).median()
        twins = (torch.cdist(rows, others) < 0.02 * typical).sum(1) > 1
        found |= {suspects[place] for place in torch.nonzero(twins | (rows.norm(dim=1) < 0.1 * typical))}
    return sorted(found)
