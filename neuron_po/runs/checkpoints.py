"""Checkpoints that are whole or absent. Each is also a PEFT adapter, and fits any layout or backend."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from neuron_po import console
from neuron_po.distributed.ranks import Ranks
from neuron_po.files import FORMAT_VERSION, check_version, digest_files, files_under, read_json, write_json
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.describe.peft_files import ADAPTER_WEIGHTS
from neuron_po.model.weights.adapter_files import flatten, save_adapter, save_tensors
from neuron_po.runs.folder import CHECKPOINT, CHECKPOINT_MARKER, RunFolder
from neuron_po.runs.history import History

HISTORY = "history.json"
MEAN, SQUARE, BEST = "exp_avg.safetensors", "exp_avg_sq.safetensors", "best.safetensors"
REFERENCE = "reference_adapter.safetensors"


@dataclass
class Checkpoint:
    history: History
    adapter: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    best: Tensor | None
    """The adapter with the lowest evaluation loss, if the job asks for it."""
    reference: Tensor | None = None
    """The reference's adapter, if it moves."""


def path_of(folder: RunFolder, step: int) -> Path:
    return folder.path / f"checkpoint-{step}"


def save(folder: RunFolder, model_spec: ModelSpec, checkpoint: Checkpoint, limit: int | None) -> None:
    step = checkpoint.history.step
    name = path_of(folder, step).name
    _remove(folder, step)
    with folder.writing(last=[f"{name}/{CHECKPOINT_MARKER}"]) as scratch:
        target = scratch / name
        save_adapter(model_spec, checkpoint.adapter, target)
        state = {
            MEAN: checkpoint.exp_avg,
            SQUARE: checkpoint.exp_avg_sq,
            BEST: checkpoint.best,
            REFERENCE: checkpoint.reference,
        }
        for file, flat in state.items():
            if flat is not None:
                save_tensors(model_spec, flat, target / file)
        (target / HISTORY).write_text(json.dumps(asdict(checkpoint.history)), encoding="utf-8")
        files = {path.name: digest_files([path]) for path in files_under(target)}
        write_json(target / CHECKPOINT_MARKER, {"format_version": FORMAT_VERSION, "files": files})
    # Any from a later step was passed over as damaged.
    held = steps(folder)
    sound = [other for other in held if other <= step and (path_of(folder, other) / CHECKPOINT_MARKER).exists()]
    for other in set(held) - set(sound[:limit]):
        _remove(folder, other)


def _remove(folder: RunFolder, step: int) -> None:
    prefix = f"{path_of(folder, step).name}/"
    folder.remove([name for name in folder.ledger() if name.startswith(prefix)], first=[prefix + CHECKPOINT_MARKER])


def steps(folder: RunFolder) -> list[int]:
    """Of the checkpoints that the run began to write, newest first."""
    matches = (CHECKPOINT.fullmatch(name.partition("/")[0]) for name in folder.present("checkpoint-"))
    return sorted({int(match[1]) for match in matches if match}, reverse=True)


def newest(folder: RunFolder) -> Path | None:
    for step in steps(folder):
        path = path_of(folder, step)
        if not (found := fault(path)):
            return path
        console.warn(f"{path} is skipped: {found}.")
    return None


def fault(path: Path) -> str | None:
    """Why the checkpoint cannot be used, if so."""
    if not path.is_dir():
        return "there is no such folder"
    try:
        marker = read_json(path / CHECKPOINT_MARKER)
        int(marker["format_version"])
        files = dict(marker.get("files", {}))
    except (OSError, ValueError, KeyError, TypeError):
        return f"it has no sound {CHECKPOINT_MARKER}, so it was never finished or is damaged"
    check_version(marker, path / CHECKPOINT_MARKER)
    if RunFolder(path.parent).is_altered(f"{path.name}/{CHECKPOINT_MARKER}"):
        return f"its {CHECKPOINT_MARKER} is not the one that this run wrote"
    for name in sorted({*files, HISTORY, ADAPTER_WEIGHTS, MEAN, SQUARE}):
        if not (path / name).is_file() or digest_files([path / name]) != files.get(name):
            return f"{name} is damaged or missing"
    return None


def read_history(path: Path) -> History:
    return History(**read_json(path / HISTORY))


def restore(folder: RunFolder, model_spec: ModelSpec, ranks: Ranks) -> Checkpoint | None:
    """The first rank reads the newest whole checkpoint and sends it, as other nodes may not see the folder."""
    path = newest(folder) if ranks.is_main else None
    if not (history := ranks.share(path and read_json(path / HISTORY))):
        return None
    console.say(f"Resuming after step {history['step']}.")

    def shared(name: str) -> Tensor:
        own = flatten(model_spec, load_file(path / name)).numpy() if path and (path / name).is_file() else None
        return torch.tensor(ranks.share_array(own))

    adapter, exp_avg, exp_avg_sq, best, reference = map(shared, (ADAPTER_WEIGHTS, MEAN, SQUARE, BEST, REFERENCE))
    optional = (flat if len(flat) else None for flat in (best, reference))
    return Checkpoint(History(**history), adapter, exp_avg, exp_avg_sq, *optional)
