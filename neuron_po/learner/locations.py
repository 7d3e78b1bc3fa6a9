"""Where a run is, however a caller names it."""

import os
from pathlib import Path

from neuron_po.errors import Refused
from neuron_po.runs.s3.fetching import local_run
from neuron_po.storage.bucket import is_url

PathLike = str | os.PathLike[str]
RunLike = PathLike
"""A run's or a checkpoint's folder or URL, or what `train` returned."""


def location(place: RunLike, key: str = "run") -> str:
    """A URL as it is, or an absolute path."""
    if not isinstance(place, str | os.PathLike):
        raise Refused(f"{key}: needs a folder, a URL or what `train` returned, not a {type(place).__name__}.")
    name = getattr(place, "url", None) or os.fspath(place)
    return name if "://" in name else os.path.abspath(os.path.expanduser(name))


def is_run(given: object) -> bool:
    """For the commands that take a run or a job."""
    return isinstance(given, str | os.PathLike) and (is_url(found := location(given)) or os.path.isdir(found))


def run_path(run: RunLike) -> Path:
    """The folder of a run, or of a checkpoint or an export in it, to read from. One on S3 is downloaded."""
    found = location(run)
    if not is_url(found):
        return Path(found)
    holder, _, name = found.rstrip("/").rpartition("/")
    return local_run(holder) / name if name == "adapter" else local_run(found)
