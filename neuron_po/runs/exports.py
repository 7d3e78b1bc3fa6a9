"""adapter/ and merged/: a run's result as other programs load it, each with a marker that says which step it holds."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from neuron_po import console
from neuron_po.files import check_version, read_json
from neuron_po.runs import migrate
from neuron_po.runs.folder import ADAPTER, CARD, EXPORT_MARKER, GENERATION_CONFIG, MERGED, RunFolder
from neuron_po.runs.view import RunView

PACKAGES = {"adapter": [ADAPTER], "merged_model": [MERGED], "model_and_adapter": [ADAPTER, MERGED]}

# An edit to these can stay beside any weights. The other files say how the weights are read.
EDITABLE = (CARD, GENERATION_CONFIG)
MODEL_FILE = re.compile(
    r"(adapter_)?config\.json|adapter_model\.safetensors|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
"""A loader would prefer another model's file of such a name to an export's, or mix the two."""


@dataclass(frozen=True)
class Progress:
    step: int
    """The step after which the adapter had these values."""
    trained_steps: int
    """How far the run had come. More than `step` where it keeps its best adapter."""
    finished: bool


def progress_of(export: Path) -> Progress | None:
    """None if there is no telling."""
    try:
        stored = read_json(export / EXPORT_MARKER)
        version = {"format_version": int(stored["format_version"])}
        progress = Progress(int(stored["step"]), int(stored["trained_steps"]), stored["finished"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    check_version(version, export / EXPORT_MARKER)
    return progress


def trained_steps(export: Path) -> int | None:
    """How far the run had come when `export` was written."""
    progress = progress_of(export)
    return progress.trained_steps if progress else migrate.steps_of_unmarked_export(export)


def is_setting(name: str) -> bool:
    return posixpath.basename(name) not in EDITABLE and not name.endswith(".safetensors")


def require_unedited(folder: RunFolder) -> None:
    """Before training on, as there is no telling yet which files of the exports on the way will change."""
    held = [name for package in held_packages(folder) for name in folder.present(f"{package}/")]
    folder.require_unchanged(list(filter(is_setting, held)))


def require_replaceable(target: RunFolder, places: Sequence[str], key: str = "output_dir") -> None:
    """An edited card or setting can stay beside new weights. A user's own model or weights cannot."""
    target.require_free([place for place in places if place and "/" not in place], key)
    ledger = target.ledger()
    for name in (name for place in places for name in target.names_in(place)):
        is_model = MODEL_FILE.fullmatch(posixpath.basename(name))
        if is_model and (name not in ledger or name.endswith(".safetensors")):
            target.require_unchanged([name], key)


def held_packages(folder: RunFolder) -> list[str]:
    """Those that a run wrote into the folder, and that are still there."""
    return [package for package in (ADAPTER, MERGED) if folder.present(f"{package}/")]


def lacking(folder: RunFolder, packaging: str) -> list[str]:
    """Those that `packaging` asks for, or that the finished run holds, and that are not there whole and final."""
    steps = RunView.read(folder.path).state["global_step"]

    def is_final(package: str) -> bool:
        export = folder.path / package
        listed = [folder.path / name for name in folder.ledger() if name.startswith(f"{package}/")]
        is_whole = all(path.is_file() for path in listed if path.suffix == ".safetensors")
        return is_whole and any(export.glob("*.safetensors")) and trained_steps(export) in (None, steps)

    return [package for package in sorted({*PACKAGES[packaging], *held_packages(folder)}) if not is_final(package)]


def warn_of_older(folder: RunFolder, progress: Progress) -> None:
    for package in held_packages(folder):
        steps = trained_steps(folder.path / package)
        if steps is not None and steps != progress.trained_steps:
            console.warn(f"{folder.path / package} still holds step {steps}. Export it too, or remove it.")
