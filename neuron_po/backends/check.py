"""Known answers from the devices, since a dropped all-reduce or a miscompiled operation raises no error.

The check is one small program, so it is traced, replayed and cached as the engine's are. numpy gives the answers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid

from neuron_po.backends.eager import Backend, Scope
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import DeviceFault

SIZE = 128
# Neuron computes exp, log and the like from tables, and bfloat16 has 8 bits. A faulty result is off by far more.
TOLERANCE = {"float32": 2e-3, "bfloat16": 2e-2}
SKETCH_SIZE, DRIFT_TOLERANCE = 4096, 1e-3
_REMEDY = "Run `neuron-po doctor --self-test`, and report the file that it writes."

# What the head, the losses and the optimizer are made of: each on the device, and in numpy.
# x is [SIZE, SIZE] in [-2, 2], y the same in [0.5, 2], and i a permutation of the rows.
_Operation = Callable[[Any, Any, Any], Any]
_OPERATIONS: dict[str, tuple[_Operation, _Operation]] = {
    "arithmetic": (lambda x, y, i: (x + y) * x - x / y, lambda x, y, i: (x + y) * x - x / y),
    "exp": (lambda x, y, i: torch.exp(x), lambda x, y, i: np.exp(x)),
    "log": (lambda x, y, i: torch.log(y), lambda x, y, i: np.log(y)),
    "sqrt": (lambda x, y, i: y.sqrt(), lambda x, y, i: np.sqrt(y)),
    "tanh": (lambda x, y, i: torch.tanh(x), lambda x, y, i: np.tanh(x)),
    "sigmoid": (lambda x, y, i: torch.sigmoid(x), lambda x, y, i: 1 / (1 + np.exp(-x))),
    "logsigmoid": (lambda x, y, i: logsigmoid(x), lambda x, y, i: -np.log1p(np.exp(-x))),
    "sum": (lambda x, y, i: x.sum(1), lambda x, y, i: x.sum(1)),
    "amax": (lambda x, y, i: (x * y).amax(1), lambda x, y, i: (x * y).max(1)),
    "maximum": (lambda x, y, i: torch.maximum(x, y), lambda x, y, i: np.maximum(x, y)),
    "clamp": (lambda x, y, i: x.clamp(max=1), lambda x, y, i: np.minimum(x, 1)),
    "where": (lambda x, y, i: torch.where(x < y, x, y + y), lambda x, y, i: np.where(x < y, x, y + y)),
    "cat": (lambda x, y, i: torch.cat([x[:, :1], y], 1), lambda x, y, i: np.concatenate([x[:, :1], y], 1)),
    "gather": (lambda x, y, i: x.gather(1, i[:, None])[:, 0], lambda x, y, i: x[np.arange(SIZE), i]),
    "index_select": (lambda x, y, i: x.index_select(0, i), lambda x, y, i: x[i]),
    "index_add": (lambda x, y, i: x.index_add(0, i, y), lambda x, y, i: x + y[np.argsort(i)]),
}
_ALL_REDUCES: dict[str, tuple[Scope, Any]] = {
    "the sum over a tensor-parallel group": ("tensor", "sum"),
    "the maximum over a tensor-parallel group": ("tensor", "max"),
    "the sum over all ranks": ("world", "sum"),
}
_NAMES = (*_OPERATIONS, "matmul", *_ALL_REDUCES)


def needs_check(backend: Backend) -> bool:
    return backend.choice.name != "cpu" or backend.mesh.world_size > 1


def run_check(backend: Backend) -> dict[str, str]:
    """What this rank got wrong, and how. Two rounds, so that a replayed graph must take up new inputs."""
    program = backend.program(partial(_compute, backend))
    faults: dict[str, str] = {}
    for seed in range(2):
        inputs = _inputs(seed, backend.mesh.rank)
        outputs = program(*(backend.put(torch.from_numpy(array)) for array in inputs))
        for name, output, expected in zip(_NAMES, outputs, _expected(backend, seed), strict=True):
            if fault := _fault(name, output.cpu().numpy(), expected, inputs[-1], backend.choice.precision):
                faults.setdefault(name, fault)
    return faults


def require_no_faults(faults: dict[str, str], ranks: Ranks) -> None:
    """Every rank raises, with the faults of the first rank that has any."""
    failed = np.flatnonzero(ranks.gather(bool(faults)))
    if len(failed):
        found = ranks.share([f"{name} {fault}" for name, fault in faults.items()], int(failed[0]))
        raise DeviceFault(f"The device check failed on rank {failed[0]}: {'; '.join(found)}. {_REMEDY}")


def require_same_adapter(ranks: Ranks, adapter: Tensor, start: Tensor) -> None:
    """Call on every rank, with its flat adapter and the one that training began from.

    Sums over segments stand in for the whole update. They may differ in their last bits where nodes' CPUs differ.
    """
    if ranks.world == 1:
        return
    update = (adapter.cpu() - start.cpu()).numpy()
    edges = np.arange(0, len(update), max(len(update) // SKETCH_SIZE, 1))
    sketch = np.add.reduceat(update, edges)
    first = ranks.share_array(sketch)
    agrees = np.linalg.norm(sketch - first) <= DRIFT_TOLERANCE * np.linalg.norm(first)
    if len(drifted := np.flatnonzero(ranks.gather(not agrees))):
        raise DeviceFault(
            f"The adapter on rank {drifted[0]} differs from rank 0's, so the ranks have trained apart, and this step "
            f"was not saved. {_REMEDY}"
        )


def _inputs(seed: int, rank: int) -> tuple[np.ndarray, ...]:
    """x, y and i, which all ranks share, and this rank's part of the all-reduces."""
    random = np.random.default_rng(seed)
    # Multiples of 1/32, which bfloat16 holds exactly.
    x, y = (random.integers(low, 65, (SIZE, SIZE)).astype(np.float32) / 32 for low in (-64, 16))
    return x, y, random.permutation(SIZE), _rank_values(seed, rank)


def _rank_values(seed: int, rank: int) -> np.ndarray:
    """Zeros and ones, so that every sum is exact, and no two groups of ranks have the same."""
    return np.random.default_rng([seed, rank + 1]).integers(0, 2, SIZE).astype(np.float32)


def _compute(backend: Backend, x: Tensor, y: Tensor, i: Tensor, own: Tensor) -> tuple[Tensor, ...]:
    results = [on_device(x, y, i) for on_device, _ in _OPERATIONS.values()]
    results.append(linear(x.to(backend.dtype), y.to(backend.dtype)).float())
    for scope, op in _ALL_REDUCES.values():
        dtype = backend.dtype if (scope, op) == ("tensor", "sum") else torch.float32
        # Doubled, so that no output is an input itself.
        results.append(backend.all_reduce((own + own).to(dtype), scope, op).float() / 2)
    return tuple(results)


def _expected(backend: Backend, seed: int) -> list[np.ndarray]:
    mesh = backend.mesh
    x, y, i, _ = _inputs(seed, mesh.rank)
    results = [on_host(x, y, i) for _, on_host in _OPERATIONS.values()]
    results.append(x @ y.T)
    for scope, op in _ALL_REDUCES.values():
        group = mesh.tensor_group if scope == "tensor" else range(mesh.world_size)
        values = np.stack([_rank_values(seed, rank) for rank in group])
        results.append(values.sum(0) if op == "sum" else values.max(0))
    return results


def _fault(name: str, found: np.ndarray, expected: np.ndarray, own: np.ndarray, precision: str) -> str | None:
    if found.shape != expected.shape:
        return f"has the shape {list(found.shape)}, not {list(expected.shape)}"
    tolerance = 0 if name in _ALL_REDUCES else TOLERANCE[precision if name == "matmul" else "float32"]
    error = np.abs(found - expected)
    if (error <= tolerance * (np.abs(expected) + np.abs(expected).mean())).all():
        return None
    if name in _ALL_REDUCES and np.array_equal(found, own):
        return "is the rank's own value, so all-reduces do nothing"
    return f"is wrong by {error.max():.2g}"
