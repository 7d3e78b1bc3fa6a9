"""The trained tensors: whole, in float32, in one flat buffer, and the values that they start from."""

import math

import numpy as np
import torch
from torch import Tensor

from neuron_po.errors import Refused
from neuron_po.model.describe.accounting import ignoring, not_ignored
from neuron_po.model.describe.model_spec import REWARD_HEAD, ModelSpec, rows_name
from neuron_po.model.describe.peft_files import (
    STORED_HEADS,
    opened_tensors,
)
from neuron_po.model.weights.adapted import FrozenWeights
from neuron_po.model.weights.factors import start_factors
from neuron_po.model.weights.weights import Weights

ROWS_SAMPLED = 4096


def unflatten(shapes: dict[str, tuple[int, ...]], flat: Tensor) -> dict[str, Tensor]:
    pieces = flat.split([math.prod(shape) for shape in shapes.values()]) if shapes else ()
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def joined(model_spec: ModelSpec, tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].float().flatten() for name in model_spec.trainable()] or [torch.zeros(1)])


def start_values(model_spec: ModelSpec, weights: Weights, seed: int) -> Tensor:
    """The adapter before its first update. What is new is drawn here, the same on every rank and backend."""
    _require_tensors_used(model_spec, weights)
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, Tensor] = {}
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
    return joined(model_spec, tensors)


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
