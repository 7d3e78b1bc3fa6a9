"""What `train` finds in its folder: a run to resume, something in the way, or nothing."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused
from neuron_po.job import Job, load_job, overridden_keys
from neuron_po.runs import checkpoints, exports, own_tokenizer
from neuron_po.runs.folder import (
    ADAPTER,
    CARD,
    MERGED,
    ROLLOUTS,
    RUN,
    START_ADAPTER,
    START_TOKENIZER,
    RunFolder,
    is_bookkeeping,
    is_output,
)
from neuron_po.runs.identity import MACHINE_KEYS, differences, dotted, settings
from neuron_po.runs.record import RunRecord
from neuron_po.runs.view import JOB

_INPUTS = ("model", "adapter", "reference", "dataset.train", "dataset.eval")
# Where it runs and lies is each command's own choice, and a run holds to its precision by itself.
_NEVER_STORED = {*MACHINE_KEYS, "format_version", "output_dir", "precision"}


@dataclass
class Start:
    job: Job
    """As it was given, and with the run's values for the keys that it leaves out."""
    left_out: list[str]
    previous: RunRecord | None = None
    has_results: bool = False
    """Whether `previous` has anything to lose."""
    left_to_run: list[str] = field(default_factory=list)
    """The keys for which the run's values hold."""

    def job_to_open(self, folder: RunFolder) -> Job:
        job = _with_kept_inputs(self.job, folder) if self.previous else self.job
        return job.model_copy(update={"output_dir": str(folder.path)})


def find_start(job: Job, folder: RunFolder, overwrite: bool, ranks: Ranks) -> Start:
    """On every rank. Only the first need see the folder, and the others' `folder` is given its path."""
    given = {".".join(key.split(".")[:depth]) for key in overridden_keys(job.given()) for depth in (1, 2)}
    left_out = [key for key in dotted(job) if key not in given]
    found = _find_on_first_rank(job, folder, left_out) if ranks.is_main and not overwrite else None
    path, found = ranks.share([str(folder.path), found])
    folder.path = Path(path)
    if found is None:
        return Start(job, left_out)
    record, has_any, left_to_run, values = found
    return Start(_with_values(job, values), left_out, RunRecord.from_dict(record), has_any, left_to_run)


def _find_on_first_rank(job: Job, folder: RunFolder, left_out: list[str]) -> list[Any] | None:
    if (record := _run_to_resume(job, folder)) is None:
        return None
    # A finished run answers only for its own job: a key that it was given, and that is gone now, makes another.
    keys = [key for key in left_out if key in record.left_out or not record.finished]
    keys += ["dataset.train"] * (job.dataset.train is None)
    stored = stored_job(folder)
    # Without job.yaml, the identity still has each value that decides the result.
    values = (
        dotted(stored) if stored else {key: record.identity[key] for key in differences(record.identity, settings(job))}
    )
    now = dotted(job)
    values = {key: values[key] for key in keys if key not in _NEVER_STORED and values.get(key, now[key]) != now[key]}
    return [asdict(record), record.finished or has_results(folder), keys, values]


def _with_values(job: Job, values: dict[str, Any]) -> Job:
    try:
        job = load_job(job, values) if values else job
    except Refused:
        # The job gives a key that excludes one of the run's. If that changes the result, it is refused by its name.
        for key, value in values.items():
            with suppress(Refused):
                job = load_job(job, {key: value})
    if taken := [f"{key}={json.dumps(value)}" for key, value in values.items() if dotted(job)[key] == value]:
        console.say(f"For keys that the job leaves out, the run keeps its own: {' '.join(taken)}")
    return job


def has_results(folder: RunFolder) -> bool:
    return bool(checkpoints.steps(folder) or exports.held_packages(folder))


def _run_to_resume(job: Job, folder: RunFolder) -> RunRecord | None:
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


def stored_job(folder: RunFolder) -> Job | None:
    try:
        return load_job(folder.path / JOB)
    except Refused:
        return None


def _is_unchanged(job: Job, folder: RunFolder) -> bool:
    """Whether the job is the one that the run began with, wherever the folder lies."""
    if (stored := stored_job(folder)) is None:
        return False
    moved = {"output_dir": stored.output_dir} | ({"precision": stored.precision} if job.precision == "auto" else {})
    return job.model_dump() | moved == stored.model_dump()


def _with_kept_inputs(job: Job, folder: RunFolder) -> Job:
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
    if job.reward:
        folder.require_unchanged(list(filter(is_output, folder.names_in(ROLLOUTS))))
    if not fresh:
        own_tokenizer.find(folder)
        exports.require_unedited(folder)
    if folder.changed([JOB]) and not _describes(folder, job, fresh):
        raise folder.refusal(JOB, "output_dir")


def _describes(folder: RunFolder, job: Job, fresh: bool) -> bool:
    """Whether a job.yaml that a user has edited can stay as the record of this run."""
    if (edited := stored_job(folder)) is None or settings(edited) != settings(job):
        return False
    if fresh:
        return all(dotted(edited)[key] == dotted(job)[key] for key in _INPUTS)
    if not _is_unchanged(job, folder):
        console.warn(f"{folder.path / JOB} was edited, so it stays as it is.")
    return True
