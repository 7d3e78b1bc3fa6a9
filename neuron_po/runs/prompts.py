"""prompts.safetensors: hashes of the prompts that a run, and every round before it, was trained or chosen on.

A run takes over those of the runs that it starts from, so that these may then be moved or removed.
"""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from neuron_po.errors import NeuronPoError, Refused
from neuron_po.files import FORMAT_VERSION, check_version, digest_files
from neuron_po.job import Job
from neuron_po.model.describe.config import local_file
from neuron_po.model.describe.peft_files import ADAPTER_WEIGHTS
from neuron_po.model.weights.weights import Weights
from neuron_po.runs.examples import examples_of
from neuron_po.runs.folder import ADAPTER, EXPORT_MARKER, MERGED, PROMPTS, START_ADAPTER, RunFolder
from neuron_po.runs.identity import model_digest
from neuron_po.runs.record import RunRecord
from neuron_po.runs.s3.fetching import local_inputs, local_run
from neuron_po.runs.stored import StoredRun, open_run
from neuron_po.runs.view import RunView
from neuron_po.storage.bucket import Bucket, is_url

_ARRAYS = ("trained", "chosen_on", "held_out")


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class Seen:
    """Sorted hashes of prompts' own texts, as in `Examples.text_hashes`."""

    trained: np.ndarray = field(default_factory=_no_hashes)
    chosen_on: np.ndarray = field(default_factory=_no_hashes)
    """Those whose held-out figures picked a step or a trial."""
    complete: bool = True
    """False where some round's data is not known."""
    held_out: np.ndarray = field(default_factory=_no_hashes)
    """The last round's own."""

    def after(self, earlier: "Seen") -> "Seen":
        trained, chosen_on = np.union1d(self.trained, earlier.trained), np.union1d(self.chosen_on, earlier.chosen_on)
        return Seen(trained, chosen_on, self.complete and earlier.complete, self.held_out)

    def write(self, folder: Path) -> None:
        about = {"format_version": str(FORMAT_VERSION), "complete": str(int(self.complete))}
        save_file({name: getattr(self, name) for name in _ARRAYS}, folder / PROMPTS, about)


def _read(folder: RunFolder) -> Seen | None:
    """None if the file is absent or damaged."""
    try:
        with safe_open(folder.path / PROMPTS, "np") as file:
            check_version(about := file.metadata() or {}, folder.path / PROMPTS)
            seen = Seen(complete=about["complete"] == "1", **{name: file.get_tensor(name) for name in _ARRAYS})
    except (OSError, SafetensorError, KeyError):
        return None
    return None if folder.is_altered(PROMPTS) else seen


def of_new_run(job: Job, folder: RunFolder, trained: np.ndarray, held_out: np.ndarray, is_resumed: bool) -> Seen | None:
    """What to write as a run begins. None if it resumes with its own."""
    if is_resumed and _read(folder):
        return None
    return _own(trained, held_out).after(_earlier_rounds(job, folder if is_resumed else None, (folder.path,)))


def _own(trained: np.ndarray, held_out: np.ndarray) -> Seen:
    return Seen(np.unique(trained).astype(np.uint64), held_out=np.unique(held_out).astype(np.uint64))


def seen_prompts(run: StoredRun, later: tuple[Path, ...] = ()) -> Seen:
    """`later` are the runs that went on from it. Through reused folders, a run may be its own ancestor."""
    if (seen := _read(run.folder)) is None:
        try:
            examples = examples_of(run)
            seen = _own(examples.text_hashes[examples.train], examples.text_hashes[examples.eval])
        except NeuronPoError:
            seen = Seen(complete=False)
        seen = seen.after(_earlier_rounds(run.own_job, run.folder, (*later, run.folder.path)))
    return replace(seen, chosen_on=np.union1d(seen.chosen_on, seen.held_out)) if _was_chosen(run) else seen


def _was_chosen(run: StoredRun) -> bool:
    settings = run.own_job.train
    if not settings.eval_steps or not (settings.load_best_model_at_end or settings.early_stopping_patience):
        return False
    if run.path == run.folder.path or settings.early_stopping_patience:
        return True
    return run.step == RunView.read(run.folder.path).state["best_global_step"]


def note_chosen_on(folder: RunFolder, hashes: np.ndarray) -> None:
    """The run in `folder`, which the caller has locked, competes with others on these prompts."""
    seen = _read(folder) or seen_prompts(open_run(folder.path))
    with folder.writing() as scratch:
        seen.after(Seen(chosen_on=np.asarray(hashes, np.uint64))).write(scratch)


def _earlier_rounds(job: Job, begun: RunFolder | None, later: tuple[Path, ...]) -> Seen:
    """`begun` is the job's folder, where it began some time ago: what it started from may have changed since."""
    seen = Seen()
    for key, source in (("model", job.model), ("adapter", job.adapter)):
        try:
            if source and (run := _run_behind(source)):
                if run.folder.path in later or (begun and not _still_holds_start(run, key, job, begun)):
                    raise Refused(f"{run.folder.path} holds another run now.")
                seen = seen.after(seen_prompts(run, later))
            elif source and (key == "adapter" or _is_export(job)):
                seen = replace(seen, complete=False)
        except NeuronPoError:
            seen = replace(seen, complete=False)
    return seen


def _run_behind(source: str) -> StoredRun | None:
    """The run or checkpoint that `source` is, or that it is an export in."""
    if not (is_url(source) or Path(source).is_absolute()):
        return None
    place = source.rstrip("/") if is_url(source) else str(Path(source).resolve())
    parent, _, name = place.rpartition("/")
    if name in (ADAPTER, MERGED):
        place = re.sub(r"/export-\d+$", "", parent)
    try:
        return open_run(local_run(place) if is_url(place) else Path(place))
    except Refused:
        return None


def _still_holds_start(run: StoredRun, key: str, job: Job, begun: RunFolder) -> bool:
    if key == "model":
        record, weights = RunRecord.read(begun.path), Weights(local_inputs(job, data=False, template=False).model)
        return record is not None and record.identity["model"] in (
            model_digest(weights, rounding) for rounding in {None, job.quantization}
        )
    own = begun.path / START_ADAPTER / ADAPTER_WEIGHTS
    return own.is_file() and digest_files([own]) == digest_files([run.trained.file])


def _is_export(job: Job) -> bool:
    """Whether the model is a merged export, and so no base model."""
    if is_url(job.model):
        return EXPORT_MARKER in Bucket(job.model, "model").listing(EXPORT_MARKER)
    return local_file(job.model, EXPORT_MARKER, optional=True) is not None
