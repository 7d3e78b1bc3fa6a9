"""A loss that the user wrote. It sees a whole step on the host, and the device gets its gradient as weights."""

import importlib.util
import math
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch

from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.loss import OwnLoss, answers_of
from neuron_po.errors import Refused, RunFailed
from neuron_po.job.loss import FROM_PYTHON

_RESERVED_NAMES = ("loss", "step", "epoch", "grad_norm", "learning_rate", "num_tokens")


class LossFailed(RunFailed):
    """Raised on every rank, before the step has changed anything."""


class Reply(TypedDict, total=False):
    gradient: list[Any]
    values: dict[str, float]
    error: str


PlainLoss = Callable[[list[Any], list[Any]], Reply]
"""Takes and returns only what JSON holds, so a rank can call it in the process that started it."""


def plain_loss(function: Callable[..., Any]) -> PlainLoss:
    if not callable(function):
        raise Refused(f"loss: needs a function of `neuron_po.Answers`, not a {type(function).__name__}.")
    name = getattr(function, "__name__", type(function).__name__)

    def call(sums: list[Any], context: list[Any]) -> Reply:
        try:
            return _differentiate(function, sums, context)
        except LossFailed as problem:
            return {"error": f"The loss {name} {problem}"}
        except Exception as error:  # the user's code can fail in any way
            return {"error": f"The loss {name} raised {_described(error)}"}

    return call


@torch.inference_mode(False)
@torch.enable_grad()
def _differentiate(function: Callable[..., Any], sums: list[Any], context: list[Any]) -> Reply:
    leaf = torch.tensor(sums, dtype=torch.float32, requires_grad=True)
    result = function(answers_of(leaf, torch.tensor(context, dtype=torch.float32)))
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise LossFailed(f"returned {found}. It must return a scalar tensor, or that and a dict of metrics")
    if not loss.isfinite().all():
        raise LossFailed(f"returned {loss.item()}, which is not finite")
    (gradient,) = torch.autograd.grad(loss.sum(), leaf, allow_unused=True) if loss.requires_grad else (None,)
    if gradient is None:
        raise LossFailed(
            "returned a tensor with no gradient. Compute it from `score`, `logp`, `log_ratio` or `token_logps`"
        )
    if not gradient.isfinite().all():
        raise LossFailed("has a gradient that is not finite")
    if not isinstance(metrics, dict):
        raise LossFailed(f"returned a {type(metrics).__name__} as its metrics, which must be a dict")
    values = {str(name): float(torch.as_tensor(value).detach()) for name, value in metrics.items()}
    for name, value in values.items():
        if name in _RESERVED_NAMES or name.startswith("eval_") or not math.isfinite(value):
            raise LossFailed(f"returned the metric {name}={value}. It must be finite, and have a name of its own")
    return {"gradient": gradient.tolist(), "values": values | {"loss": loss.item()}}


def _described(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if "importlib" not in frame.filename and "/torch/" not in frame.filename]
    where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def import_loss(source: str) -> PlainLoss:
    """`source` is `loss.function`. This runs the user's file."""
    if source == FROM_PYTHON:
        raise Refused("loss.function: this job's loss was given in Python. Pass it again, as train(job, loss=...).")
    path, _, name = source.rpartition(":")
    spec = importlib.util.spec_from_file_location("neuron_po_own_loss", path)
    if spec is None or not Path(path).is_file():
        raise Refused(f"loss.function: there is no file {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # From the source: cached bytecode would hide an edit made within the same second.
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    except Exception as error:  # the user's code can fail in any way
        raise Refused(f"loss.function: {path} cannot be imported: {_described(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise Refused(f"loss.function: {path} has no function {name}.")
    return plain_loss(function)


def on_first_rank(loss: PlainLoss | None, ranks: Ranks) -> OwnLoss:
    """One rank calls it and tells the others, so they agree even if it draws random numbers."""

    def call(sums: np.ndarray, context: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        reply = ranks.share(loss(sums.tolist(), context.tolist()) if loss and ranks.is_main else None)
        if "error" in reply:
            raise LossFailed(f"{reply['error']}. Mend it, and run the same job again to resume.")
        return np.array(reply["gradient"]), reply["values"]

    return call
