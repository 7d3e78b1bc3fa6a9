"""Whether a user's loss or reward still is the one that a run was trained with.

No digest of code can tell, since a function reads helpers, arguments and data. So it is called on stored inputs.
"""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from neuron_po.data.schedule import Schedule
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.loss import OwnLoss
from neuron_po.errors import Refused
from neuron_po.rewards import Reward
from neuron_po.runs.folder import LOSS_CALLS, ROLLOUTS
from neuron_po.training.identity import Run

_FIELDS = ("sums", "context", "gradient", "loss")
# A reward model may now run on another device, or in another precision.
LOSS_TOLERANCE, REWARD_MODEL_TOLERANCE = 1e-5, 0.05
ROLLOUT_FILES_CHECKED = 3


class RecordedLoss:
    """A loss that keeps its calls number 1, 2, 4, 8 and so on, and the latest."""

    def __init__(self, loss: OwnLoss, folder: Path) -> None:
        self.loss, self.calls = loss, _stored_calls(folder)
        self._count = 2 ** len(self.calls) // 2

    def __call__(self, sums: np.ndarray, context: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        gradient, values = self.loss(sums, context)
        self._count += 1
        del self.calls[self._count.bit_length() - (self._count & (self._count - 1) == 0) :]
        self.calls.append([sums, context, gradient, np.array([values["loss"]])])
        return gradient, values

    def write(self, folder: Path) -> None:
        named = {
            f"{number}.{name}": np.ascontiguousarray(array, np.float32)
            for number, call in enumerate(self.calls)
            for name, array in zip(_FIELDS, call, strict=True)
        }
        save_file(named, folder / LOSS_CALLS)


def _stored_calls(folder: Path) -> list[list[np.ndarray]]:
    with contextlib.suppress(OSError, SafetensorError, KeyError):
        named = load_file(folder / LOSS_CALLS)
        return [[named[f"{number}.{name}"] for name in _FIELDS] for number in range(len(named) // len(_FIELDS))]
    return []


def require_same_loss(run: Run, loss: OwnLoss, ranks: Ranks) -> None:
    calls = _stored_calls(run.folder.path) if ranks.is_main else []
    count = ranks.share(len(calls))

    def results() -> np.ndarray:
        # Only the first rank's arguments reach the function.
        found = [loss(*(calls[number][:2] if ranks.is_main else [np.zeros(0)] * 2)) for number in range(count)]
        return np.concatenate([np.append(gradient, values["loss"]) for gradient, values in found])

    stored = [np.append(gradient, value) for _, _, gradient, value in calls]
    expected = ranks.share_array(np.concatenate(stored).astype(np.float32) if stored else None)
    _require_same(run, "loss function", results if count else None, expected, LOSS_TOLERANCE)


def require_same_reward(run: Run, reward: Reward, ranks: Ranks) -> None:
    steps = ranks.share(_stored_rollouts(run.folder.path) if ranks.is_main else None)

    def results() -> np.ndarray:
        found = []
        for step, groups in steps:
            records = [
                {key: value for key, value in group.items() if key not in ("scores", "prompt_ids")} for group in groups
            ]
            sampled_at = (step - 1) // run.schedule.iterations * run.schedule.iterations
            found += reward(records, state=trainer_state(run.schedule, sampled_at)).values
        return np.array([value for values in found for value in values], float)

    expected = np.array([score for _, groups in steps for group in groups for score in group["scores"]], float)
    has_model = any(not source.is_function for source in run.given.reward or ())
    _require_same(
        run, "reward", results if steps else None, expected, REWARD_MODEL_TOLERANCE if has_model else LOSS_TOLERANCE
    )


def trainer_state(schedule: Schedule, step: int) -> dict[str, Any]:
    """What a reward function sees of the run."""
    return {"global_step": step, "max_steps": schedule.steps, "epoch": schedule.epoch(step)}


def _stored_rollouts(folder: Path) -> list[tuple[int, list[dict[str, Any]]]]:
    """The first, the last and an even spread between."""
    files = sorted(
        (int(path.stem.removeprefix("step-")), path) for path in (folder / ROLLOUTS).glob("step-[0-9]*.jsonl")
    )
    places = sorted(set(np.linspace(0, len(files) - 1, min(len(files), ROLLOUT_FILES_CHECKED)).round().astype(int)))
    return [(files[at][0], [json.loads(line) for line in files[at][1].read_bytes().splitlines()]) for at in places]


def _require_same(
    run: Run, what: str, results: Callable[[], np.ndarray] | None, expected: np.ndarray, tolerance: float
) -> None:
    """A function that cannot be checked, such as a random one, may go on with a run, but vouches for no result."""

    def agree(one: np.ndarray, other: np.ndarray) -> bool:
        scale = np.abs(np.nan_to_num(other)).max(initial=0)
        return one.shape == other.shape and np.allclose(one, other, 0, tolerance * scale, equal_nan=True)

    assert run.previous is not None
    found = results() if results else None
    if found is not None and agree(found, expected):
        return
    folder = run.given.output_dir
    remedy = f"Start again with --overwrite, or train on from it with adapter={folder} in another output_dir."
    if results and found is not None and agree(results(), found):
        raise Refused(f"{folder} holds a run with another {what}: it gives other results on the same inputs. {remedy}")
    if run.previous.finished:
        raise Refused(f"{folder} holds a finished run, and nothing can tell whether it had this {what}. {remedy}")
