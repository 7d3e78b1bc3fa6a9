"""A job made ready for other machines: checked against them, and free of this machine's paths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from neuron_po.backends.hardware import find_chip, instance_workers
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.job.overrides import assignments
from neuron_po.sweeping.grid import grid_of, trial_jobs

# A lost node sends no signal, so the run has only its last checkpoint.
SAVE_MINUTES = 5
_PATH_KEYS = (
    *("model", "adapter", "reference.model", "reference.adapter", "reward", "loss.function", "cache_dir"),
    *("cache_remote", "dataset.train", "dataset.eval", "dataset.chat_template"),
)
_CARRIED = re.compile(r"(?P<file>.*\.(py|jinja2?|j2))(?P<name>:[\w.]+)?")


@dataclass
class Bundle:
    settings: dict[str, Any]
    """The job, by dotted keys."""
    files: dict[str, str] = field(default_factory=dict)
    """The text of each reward, loss or template file, by the relative path that `settings` names."""


def bundle_job(job: Job, instance: str, nodes: int, vary: Sequence[str], mounts: Sequence[str] = ()) -> Bundle:
    """`mounts` are folders that the machines have. Refuses now what they would refuse once they are paid for."""
    if not job.output_dir.startswith("s3://"):
        raise Refused("output_dir: must be s3://bucket/prefix, so that the run outlives its machines.")
    if job.dataset.train is None:
        raise Refused("dataset.train: is required")
    _require_suitable(job, instance, nodes)
    if vary:
        trial_jobs(job, grid_of(vary))
        if not job.dataset.eval:
            raise Refused("dataset.eval: a sweep chooses on held-out prompts. Hold some out, as with dataset.eval=0.2.")
    bundle = Bundle(dict(assignments(job.given())))
    if nodes > 1:
        bundle.settings.pop("world_size", None)
    for key in _PATH_KEYS:
        if key in bundle.settings:
            bundle.settings[key] = _portable(key, bundle.settings[key], bundle.files, mounts)
    return bundle


def _require_suitable(job: Job, instance: str, nodes: int) -> None:
    kind = instance.removeprefix("ml.")
    chip, workers = find_chip(kind), instance_workers(kind)
    is_other_size = instance_workers(job.target) not in (None, workers)
    if job.target != "auto" and (find_chip(job.target) != chip or is_other_size):
        raise Refused(f"--instance: {instance} is not the job's target, {job.target}. Change either.")
    if not chip or not workers:
        return
    if job.backend not in ("auto", "cpu", chip.backend):
        raise Refused(f"--instance: {instance} cannot run the job's backend, {job.backend}. Change either.")
    if nodes > 1 and workers < max(chip.instances) and job.backend != "cpu":
        raise Refused(f"--instance: {instance} has no EFA. Several nodes need {chip.instances[max(chip.instances)]}.")
    for key in ("world_size", "tensor_parallel_size"):
        if (ranks := getattr(job, key)) != "auto" and ranks > workers * nodes:
            raise Refused(
                f"--instance: {nodes} x {instance} has {workers * nodes} workers, and the job's {key} is {ranks}. "
                "Change either, or add nodes."
            )


def _portable(key: str, value: Any, files: dict[str, str], mounts: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_portable(key, item, files, mounts) for item in value]
    if isinstance(value, dict):
        paths = value.keys() & {"path", "source"}
        return value | {name: _portable(key, value[name], files, mounts) for name in paths}
    if not isinstance(value, str) or not value.startswith("/") or any(map(PurePosixPath(value).is_relative_to, mounts)):
        return value
    if not (carried := _CARRIED.fullmatch(value)):
        raise Refused(f"{key}: {value} is on this machine, where the job cannot read it. Copy it to S3.")
    path = Path(carried["file"])
    name = f"files/{len(files)}/{path.name}"
    try:
        files[name] = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise Refused(f"{key}: {path} cannot be read: {error}") from None
    return name + (carried["name"] or "")
