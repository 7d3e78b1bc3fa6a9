"""Which settings differ between runs, and which of their figures then cannot be compared."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from neuron_po.job import Job
from neuron_po.job.documents import lookup
from neuron_po.job.keys import job_keys
from neuron_po.runs.folder import ADAPTER
from neuron_po.runs.view import RunView

_NOT_SHOWN = ("format_version", "output_dir", "cache_dir", "cache_remote")
_STARTING_POINT = ("model", "adapter", "quantization", "reference.")
_HOW_DATA_IS_READ = ("dataset.", "context")
_NO_EFFECT_ON_EXAMPLES = ("dataset.num_proc", "dataset.on_error")


def distinct_names(places: Sequence[str]) -> list[str]:
    """A URL, a folder's own name or, where two are alike, as much of their paths as tells them apart."""
    folders = {place: Path(place) for place in places if "://" not in place}
    short = {place: f"{path.parent.name}/" * (path.name == ADAPTER) + path.name for place, path in folders.items()}
    if len(set(short.values())) < len(short):
        short = {place: os.path.relpath(place, os.path.commonpath(list(folders))) for place in folders}
    names = [short.get(place, place.rstrip("/")) for place in places]
    times = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name if time == 1 else f"{name} ({time})" for name, time in zip(names, times, strict=True)]


def _settings(job: Job) -> dict[str, object]:
    """With the loss's defaults filled in, so that leaving a key out does not differ from writing its default."""
    values, objective = job.model_dump(mode="json"), job.objective
    keys = [key for key in job_keys() if not any(other.startswith(f"{key}.") for other in job_keys())]
    settings = {key: lookup(values, key) for key in keys if key not in _NOT_SHOWN}
    options = {f"loss.{name}": objective.option(name) if objective.reads(name) else None for name in objective.options}
    return settings | options | {"loss.type": " + ".join(objective.losses)}


def differing_settings(jobs: Sequence[Job | None]) -> dict[str, list[str]]:
    """For each key on which the jobs disagree, its value in each. None stands for a job that is not known."""
    settings = [_settings(job) if job else {} for job in jobs]
    first, *others = [one for one in settings if one] or [{}]
    differing = [key for key in first if any(other.get(key) != first[key] for other in others)]
    return {key: [_shown(one.get(key)) if one else "unknown" for one in settings] for key in differing}


def _shown(value: object) -> str:
    return "not set" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def changes_scale(key: str) -> bool:
    """Whether losses, rewards and margins are in other units when this setting differs."""
    return key == "type" or key.startswith("loss.")


def cautions(runs: Sequence[RunView]) -> list[str]:
    """What an overlay of these runs must not be read as saying."""
    differing = differing_settings([run.job for run in runs])
    found = []
    if keys := ["type"] if "type" in differing else [key for key in differing if changes_scale(key)]:
        found.append(
            f"Losses, rewards and margins cannot be compared: their scale depends on {', '.join(keys)}. "
            + ("Nor can accuracies." if "type" in differing else "A lower loss does not mean a better model.")
        )
    starts = [key for key in differing if key.startswith(_STARTING_POINT)]
    if starts and any(run.job.objective.needs_reference for run in runs):
        found.append(
            "Losses, rewards, margins and accuracies cannot be compared: each run is measured against its own "
            f"reference, and they differ in {', '.join(starts)}."
        )
    if keys := _held_out_differences(runs, differing):
        found.append(f"Held-out figures cannot be compared: the examples differ, by {', '.join(keys)}.")
    return found


def _held_out_differences(runs: Sequence[RunView], differing: dict[str, list[str]]) -> list[str]:
    sizes = {run.insights["data"]["eval_examples"] for run in runs}
    if sizes == {0}:
        return []
    is_split_off = any(isinstance(run.job.dataset.eval, float) for run in runs)
    harmless = _NO_EFFECT_ON_EXAMPLES if is_split_off else (*_NO_EFFECT_ON_EXAMPLES, "dataset.train")
    keys = [key for key in differing if key.startswith(_HOW_DATA_IS_READ) and key not in harmless]
    return keys or (["their number"] if len(sizes) > 1 else [])
