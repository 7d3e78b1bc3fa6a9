"""Which reward functions this user has asked to run. A run may be a stranger's, so its job alone runs no code."""

import os
from contextlib import suppress
from pathlib import Path

from neuron_po.files import digest_files, digest_json, home


def note_asked_for(source: str) -> None:
    # Without the note, `evaluate` only asks for --judge.
    with suppress(OSError):
        marker = _marker(source)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def was_asked_for(source: str) -> bool:
    return _marker(source).is_file()


def _marker(source: str) -> Path:
    """A file is known by its path and contents; a module, by its name and the folder where it is looked for."""
    holder = Path(source.rpartition(":")[0])
    return home() / "rewards" / digest_json([source, digest_files([holder]) if holder.is_file() else os.getcwd()])
