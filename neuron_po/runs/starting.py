"""What `train` finds in its folder: a run to resume, something in the way, or nothing."""

import os

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.job import Job, load_job
from neuron_po.runs import checkpoints, exports, own_tokenizer
from neuron_po.runs.folder import (
    ADAPTER,
    CARD,
    MERGED,
    RUN,
    START_ADAPTER,
    START_TOKENIZER,
    RunFolder,
    is_bookkeeping,
    is_output,
)
from neuron_po.runs.identity import dotted, settings
from neuron_po.runs.record import RunRecord
from neuron_po.runs.view import JOB

_INPUTS = ("model", "adapter", "reference", "dataset.train", "dataset.eval")


def has_results(folder: RunFolder) -> bool:
    return bool(checkpoints.steps(folder) or exports.held_packages(folder))


def run_to_resume(job: Job, folder: RunFolder) -> RunRecord | None:
    record = RunRecord.read(folder.path)
    if record is None and has_results(folder):
        folder.require_unchanged([name for name in folder.present() if name not in (CARD, JOB)])
        raise Refused(
            f"output_dir: {job.output_dir} holds the results of a run, but no {RUN} to tell which. "
            "Restore it, choose another output_dir, or start again with --overwrite."
        )
    if record is None or record.finished or has_results(folder):
        return record
    # A run that failed before its first checkpoint has nothing to lose, and its remedy is a changed job.
    return record if _is_unchanged(job, folder) else None


def _stored_job(folder: RunFolder) -> Job | None:
    try:
        return load_job(folder.path / JOB)
    except Refused:
        return None


def _is_unchanged(job: Job, folder: RunFolder) -> bool:
    """Whether the job is the one that the run began with, wherever the folder lies."""
    if (stored := _stored_job(folder)) is None:
        return False
    moved = {"output_dir": stored.output_dir} | ({"precision": stored.precision} if job.precision == "auto" else {})
    return job.model_dump() | moved == stored.model_dump()


def with_kept_inputs(job: Job, folder: RunFolder) -> Job:
    """The run's own copies stand in for a start adapter or a template that is no longer where the job says."""

    def is_gone(path: str | None) -> bool:
        return path is not None and os.path.isabs(path) and not os.path.exists(path)

    if is_gone(job.adapter) and (folder.path / START_ADAPTER).is_dir():
        job = job.model_copy(update={"adapter": str(folder.path / START_ADAPTER)})
    template = folder.path / START_TOKENIZER / own_tokenizer.TEMPLATE
    if is_gone(job.dataset.chat_template) and template.is_file():
        job = job.model_copy(update={"dataset": job.dataset.model_copy(update={"chat_template": str(template)})})
    return job


def require_nothing_in_the_way(job: Job, folder: RunFolder, fresh: bool) -> None:
    """Refuse now whatever would stop the run from writing later."""
    packages = {*exports.PACKAGES[job.packaging], *exports.held_packages(folder)}
    taken = [name for name in os.listdir(folder.path) if is_output(name)]
    folder.require_free([name for name in taken if fresh or name in packages or name not in (ADAPTER, MERGED)])
    exports.require_replaceable(folder, sorted(packages))
    replaced = [name for name in folder.present() if name not in (CARD, JOB) and (fresh or is_bookkeeping(name))]
    folder.require_unchanged(replaced)
    if not fresh:
        own_tokenizer.find(folder)
        exports.require_unedited(folder)
    if folder.changed([JOB]) and not _describes(folder, job, fresh):
        raise folder.refusal(JOB, "output_dir")


def _describes(folder: RunFolder, job: Job, fresh: bool) -> bool:
    """Whether a job.yaml that a user has edited can stay as the record of this run."""
    if (edited := _stored_job(folder)) is None or settings(edited) != settings(job):
        return False
    if fresh:
        return all(dotted(edited)[key] == dotted(job)[key] for key in _INPUTS)
    if not _is_unchanged(job, folder):
        console.warn(f"{folder.path / JOB} was edited, so it stays as it is.")
    return True
