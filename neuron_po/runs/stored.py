"""A run, or one of its checkpoints, opened to use what it trained."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from neuron_po import console
from neuron_po.backends.hardware import neuron_instance
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.errors import Refused, first_line
from neuron_po.job import Job, Overrides, load_job
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.describe.peft_files import ADAPTER_WEIGHTS
from neuron_po.model.weights.adapter_files import flatten
from neuron_po.model.weights.weights import Weights
from neuron_po.runs import checkpoints, exports, migrate, own_tokenizer
from neuron_po.runs.exports import Progress
from neuron_po.runs.folder import ADAPTER, RUN, START_ADAPTER, START_TOKENIZER, RunFolder, run_folder_of
from neuron_po.runs.identity import MACHINE_KEYS, differences, dotted, model_digests, settings
from neuron_po.runs.record import RunRecord
from neuron_po.runs.view import JOB, RunView
from neuron_po.storage.bucket import is_url

# Overrides that every use of a run takes. `model` is for one that has moved, and is checked by its contents.
_ALWAYS_HONOURED = {*MACHINE_KEYS, "model", "precision"}
_ANY_MACHINE = (
    *("backend=auto", "target=auto", "world_size=auto", "tensor_parallel_size=auto"),
    *("compile=auto", "replay=auto", "compiler_flags=[]"),
)
_HINTS = {
    "adapter": " To use a checkpoint, give its folder in place of the run's.",
    "output_dir": " To put an export elsewhere, use --to.",
    "dataset.chat_template": " The run holds its own copy of the template.",
}


@dataclass(frozen=True)
class Trained:
    """Where an adapter's values are stored, and when the run had them."""

    file: Path
    progress: Progress


@dataclass
class StoredRun:
    path: Path
    """The folder that was asked for: the run's, or a checkpoint's."""
    folder: RunFolder
    record: RunRecord
    job: Job
    """With the overrides, and the run's own copy of its start adapter."""

    @cached_property
    def trained(self) -> Trained:
        if self.path != self.folder.path:
            if fault := checkpoints.fault(self.path):
                raise Refused(f"{self.path} cannot be used: {fault}.")
            step = checkpoints.read_history(self.path).step
            return Trained(self.path / ADAPTER_WEIGHTS, Progress(step, step, finished=False))
        if self.record.finished:
            return self._final()
        if (newest := checkpoints.newest(self.folder)) is None:
            raise Refused(f"{self.path} has no whole checkpoint.")
        console.warn(f"the run is not finished; using {newest.name}.")
        return _result_in(newest, finished=False)

    def _final(self) -> Trained:
        """From the last checkpoint or, where that is gone, from an export that is known to be of the last step."""
        state = RunView.read(self.path).state
        steps = state["global_step"]
        last = checkpoints.path_of(self.folder, steps)
        if not (fault := checkpoints.fault(last)):
            return _result_in(last, finished=True)
        export, name = self.path / ADAPTER, f"{ADAPTER}/{ADAPTER_WEIGHTS}"
        held = exports.trained_steps(export)
        is_final = held == steps or (held is None and ADAPTER in exports.PACKAGES[self.own_job.packaging])
        if not is_final or self.folder.is_altered(name) or not (self.path / name).is_file():
            raise Refused(
                f"The result of {self.path} is gone: {last.name} cannot be used ({fault}), and {ADAPTER}/ does not "
                f"hold step {steps} as the run wrote it. Restore either, or give an earlier checkpoint's folder."
            )
        best = state["best_global_step"] if self.job.train.load_best_model_at_end else None
        return Trained(self.path / name, Progress(best or steps, steps, finished=True))

    @property
    def step(self) -> int:
        return self.trained.progress.step

    def renderer(self) -> Renderer | None:
        """The tokenizer and template that it trained with. None if it has no copy, so that the job's must do."""
        return self._renderer

    @cached_property
    def _renderer(self) -> Renderer | None:
        if copy := own_tokenizer.find(self.folder):
            return own_tokenizer.load(copy, self.job, self.record, self.trained.file.parent)
        if migrate.may_use_jobs_tokenizer(self.record.format_1, self.folder.path):
            return None
        is_remote = is_url(self.job.model) or is_url(self.job.dataset.chat_template)
        if is_remote or differences(self.record.inputs, own_tokenizer.digests_of_originals(self.job)):
            raise Refused(
                f"{self.folder.path / START_TOKENIZER} is gone, and the job's tokenizer and template are not known to "
                "be those that the run trained with. Restore it."
            )
        return None

    @cached_property
    def own_job(self) -> Job:
        """As it was trained, whatever the overrides say."""
        return load_job(self.folder.path / JOB)

    def adapter(self, model_spec: ModelSpec, weights: Weights) -> Tensor:
        """The trained values, in the order of the blueprint's flat buffer."""
        digests = model_digests(model_spec, weights)
        for key, source in (("model", model_spec.source), ("adapter", model_spec.adapter)):
            if digests[key] != self.record.identity[key]:
                raise Refused(f"{key}: {source} is not the {key} that {self.folder.path} was trained on.")
        migrate.warn_if_rope_was_misread(self.record.format_1, weights.source, weights.settings)
        try:
            stored = load_file(self.trained.file)
        except SafetensorError as error:
            raise Refused(f"{self.trained.file} is damaged or cut off ({first_line(error)}).") from None
        return flatten(model_spec, stored)

    def adapter_folder(self) -> Path | None:
        """A folder that holds its result as a PEFT adapter, to train on from. None if it must be exported first."""
        export, file, progress = self.path / ADAPTER, self.trained.file, self.trained.progress
        is_whole = (export / ADAPTER_WEIGHTS).is_file() and not self.folder.is_altered(f"{ADAPTER}/{ADAPTER_WEIGHTS}")
        if is_whole and exports.trained_steps(export) == progress.trained_steps:
            return export
        # A checkpoint has no tokenizer, so it would lose a template or tokens that the run brought.
        has_own_tokenizer = self.own_job.adapter or self.own_job.dataset.chat_template not in ("auto", "model", "none")
        if file.name != ADAPTER_WEIGHTS or has_own_tokenizer or self.record.added_tokens:
            return None
        return file.parent

    def view(self) -> RunView:
        """The log as it was when the run had this adapter."""
        view, progress = RunView.read(self.folder.path), self.trained.progress
        if progress.finished:
            return view
        log = checkpoints.read_history(self.trained.file.parent).log
        then = {"global_step": progress.trained_steps, "best_global_step": progress.step, "log_history": log}
        return replace(view, state=view.state | then)

    def __str__(self) -> str:
        return f"{self.job.model} with the adapter of {self.folder.path} at step {self.step}"


def _result_in(checkpoint: Path, finished: bool) -> Trained:
    history = checkpoints.read_history(checkpoint)
    if history.best_step and (checkpoint / checkpoints.BEST).is_file():
        return Trained(checkpoint / checkpoints.BEST, Progress(history.best_step, history.step, finished))
    return Trained(checkpoint / ADAPTER_WEIGHTS, Progress(history.step, history.step, finished))


def open_run(path: Path, overrides: Overrides = (), honoured: Collection[str] = ()) -> StoredRun:
    """Open a run's folder or a checkpoint's.

    `honoured` are the keys and sections that the caller lets overrides change; any other change is refused.
    Off a Neuron machine, whose cache it would want to hit, the job is freed of where it ran.
    """
    folder = RunFolder(run_folder_of(path))
    if path != folder.path and path.is_symlink():
        path = path.resolve()
    if (record := RunRecord.read(folder.path)) is None:
        hint = f" Did you mean {path.parent}?" if (path.parent / RUN).is_file() else ""
        raise Refused(f"{path} is not a run's folder, nor a checkpoint inside one: there is no {RUN}.{hint}")
    stored = _stored_job(folder.path / JOB)
    if changes := differences(record.identity, settings(stored)):
        raise Refused(
            f"{folder.path / JOB} is not the job that was trained: {'; '.join(changes.values())}. Restore it."
        )
    job = load_job(stored, overrides)
    _require_honoured(folder, stored, job, {*_ALWAYS_HONOURED, *honoured})
    own: dict[str, str] = {"output_dir": str(folder.path)}
    if job.adapter and (folder.path / START_ADAPTER).is_dir():
        own["adapter"] = str(folder.path / START_ADAPTER)
    return StoredRun(path, folder, record, job.model_copy(update=own))


def _stored_job(path: Path) -> Job:
    if not path.is_file():
        raise Refused(f"{path} is missing. Restore it, or run the same `train` command again.")
    try:
        return load_job(path, () if neuron_instance() else _ANY_MACHINE)
    except Refused as error:
        raise Refused(f"{path} cannot be read as the run's job:\n{error}") from None


def _require_honoured(folder: RunFolder, stored: Job, job: Job, honoured: set[str]) -> None:
    before = dotted(stored)
    for key, value in dotted(job).items():
        if value == before[key]:
            continue
        if key == "dataset.chat_template":
            is_honoured = _may_be_own_template(folder, Path(value))
        else:
            is_honoured = key in honoured or key.partition(".")[0] in honoured
        if not is_honoured:
            raise Refused(
                f"{key}: the run was made with {before[key]}, and this command cannot change that. "
                f"Remove the override.{_HINTS.get(key, '')}"
            )


def _may_be_own_template(folder: RunFolder, file: Path) -> bool:
    """For a Jinja file that has only moved."""
    if not (file.is_absolute() and file.is_file()):
        return False
    if (copy := own_tokenizer.find(folder)) is None:
        return True
    own = copy / own_tokenizer.TEMPLATE
    return own.is_file() and own.read_text("utf-8") == file.read_text("utf-8-sig", "replace")
