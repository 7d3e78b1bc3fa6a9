"""The sets that `evaluate` reads: their examples under each run, their groups, and which of them were trained on."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from neuron_po import console
from neuron_po.data.examples import Examples, load_examples
from neuron_po.data.formats.columns import column_value
from neuron_po.data.sources.rows import is_blank
from neuron_po.errors import Refused, first_line
from neuron_po.job import Job, load_job
from neuron_po.learner.data import DataSource, asking_as_trained, limits_of, warn_of_another_format
from neuron_po.planning.setup import batch_format, describe_model
from neuron_po.runs.folder import RUN
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.stored import StoredRun, open_run
from neuron_po.runs.view import JOB

HELD_OUT = "held_out"
MOST_GROUPS, BLANK = 50, "(blank)"


@dataclass
class DataSet:
    name: str
    given: DataSource
    rows: np.ndarray | None = None
    """Those that belong to the set, where it is a part of its source."""
    prompt_hashes: dict[int, int] = field(default_factory=dict)
    """For each row, from the first run that read it."""

    def holds(self, rows: Any) -> np.ndarray:
        return np.ones(len(rows), bool) if self.rows is None else np.isin(rows, self.rows)

    def note_prompts(self, rows: list[int], hashes: list[int]) -> None:
        self.prompt_hashes = dict(zip(rows, hashes, strict=True)) | self.prompt_hashes

    def prompt_of(self) -> np.ndarray:
        """Indexed by row."""
        hashes = np.zeros(max(self.prompt_hashes) + 1, np.uint64)
        hashes[list(self.prompt_hashes)] = np.array(list(self.prompt_hashes.values()), np.uint64)
        return hashes

    def groups(self, column: str, job: Job) -> dict[str, np.ndarray]:
        """The rows with each value of a column."""
        groups = defaultdict(list)
        members = None if self.rows is None else set(self.rows.tolist())
        for number, row in enumerate(self.given.rows(job)):
            if isinstance(row.content, dict) and not row.is_empty and (members is None or number in members):
                groups[_spelled(column_value(row, column))].append(number)
            if len(groups) > MOST_GROUPS:
                raise Refused(f"--by: {column!r} has over {MOST_GROUPS} values in {self.name}. Name a coarser column.")
        return {value: np.array(groups[value]) for value in sorted(groups)} if set(groups) - {BLANK} else {}


def _spelled(value: Any) -> str:
    if is_blank(value):
        return BLANK
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


@dataclass
class Reading:
    """A set's examples as one run reads them."""

    examples: Examples
    numbers: np.ndarray
    dropped: dict[str, int]


class EvaluatedRun:
    """A run or a checkpoint that is being evaluated. None of this reads the model's weights."""

    def __init__(self, name: str, run: StoredRun, keeps_columns: bool = False) -> None:
        """`keeps_columns`: an override gave `dataset.columns`, so they are meant for the sets."""
        self.name, self.run, self.job, self.keeps_columns = name, run, run.job, keeps_columns
        own_renderer = run.renderer()
        job = local_inputs(run.job, weights=False, data=False, template=own_renderer is None)
        self.renderer, self._blueprint = describe_model(job, run.record.kept.date, own_renderer)
        self._lineage = {run.folder.path}
        """Its folder, and those of the runs that went on from it. A folder that was used again can close a loop."""

    def columns_for(self, given: DataSource) -> dict[Any, str | None]:
        own = self.job.dataset.columns
        # A reward model's `score` column is what makes it a regression.
        needed = {role: name for role, name in own.items() if role == "score" or self.keeps_columns}
        return given.fitting_columns(self.job) | needed

    def read(self, data: DataSet, source: Any = None) -> Reading:
        """`source` stands in for the set's own."""
        job = data.given.as_data_of(self.job, self.columns_for(data.given))
        # An override may have made the job's rows longer than the run's.
        limits = limits_of(job, self._blueprint, batch_format(job, self._blueprint).example_tokens)
        examples = load_examples(job, asking_as_trained(self.renderer, self.run), limits, source or data.given.reader)
        numbers = examples.train[data.holds(examples.rows[examples.train])]
        dropped = {reason: int(data.holds(rows).sum()) for reason, rows in examples.dropped[0].items()}
        dropped = {reason: count for reason, count in dropped.items() if count}
        if not len(numbers):
            why = ", ".join(f"{count} {reason}" for reason, count in dropped.items()) or "it has no rows"
            raise Refused(f"{data.given.key}: no example is left for {self.name} ({why}).")
        warn_of_another_format(self.run, examples, data.given.key)
        return Reading(examples, numbers, dropped)

    @cached_property
    def own_job(self) -> Job:
        """As it was trained, whatever the overrides say."""
        return load_job(self.run.folder.path / JOB)

    @cached_property
    def _own_examples(self) -> Examples:
        """Of `dataset.train`, with its held-out fraction."""
        dataset = self.own_job.dataset
        if dataset.train is None:
            raise Refused("its data came from Python")
        dataset = dataset.model_copy(update={"eval": dataset.eval if isinstance(dataset.eval, float) else None})
        job = local_inputs(self.job.model_copy(update={"dataset": dataset}), weights=False, template=False)
        examples = load_examples(job, self.renderer, limits_of(job, self._blueprint, self.run.record.kept.row))
        if examples.digests()["dataset.train"] != self.run.record.identity["dataset.train"]:
            console.warn(
                f"the data of {self.name} no longer gives the tokens that it was trained on, so which rows were held "
                "out or trained on may be told wrongly."
            )
        return examples

    def held_out(self, scratch: Path) -> DataSet:
        dataset = self.own_job.dataset.model_dump(mode="json")
        if dataset["eval"] is None or (isinstance(dataset["eval"], float) and dataset["train"] is None):
            raise Refused(f"{self.name} names no held-out data in its job. Give some: --data NAME=SOURCE.")
        if not isinstance(dataset["eval"], float):
            return DataSet(HELD_OUT, DataSource.of(dataset["eval"], "dataset.eval", scratch))
        rows = np.unique(self._own_examples.rows[self._own_examples.eval])
        return DataSet(HELD_OUT, DataSource.of(dataset["train"], "dataset.train", scratch), rows)

    @cached_property
    def trained_prompts(self) -> np.ndarray | None:
        """The hashes of the prompts that it trained on, and the runs that it went on from. None if that is unknown."""
        try:
            examples = self._own_examples
        except Refused as error:
            console.warn(f"nothing tells which prompts {self.name} was trained on: {first_line(error).rstrip('.')}.")
            return None
        known = [examples.entries["prompt_hash"][examples.train]]
        known += [prompts for earlier in self._earlier_runs() if (prompts := earlier.trained_prompts) is not None]
        return np.unique(np.concatenate(known))

    def _earlier_runs(self) -> Iterator["EvaluatedRun"]:
        for start in filter(None, (self.own_job.model, self.own_job.adapter)):
            folder = Path(start).parent
            if folder.is_absolute() and (folder / RUN).is_file() and folder not in self._lineage:
                try:
                    earlier = EvaluatedRun(folder.name, open_run(folder))
                except Refused as error:
                    console.warn(f"nothing tells which prompts {folder} was trained on: {first_line(error)}")
                    continue
                earlier._lineage |= self._lineage
                yield earlier

    @property
    def baseline_key(self) -> Any:
        """All that the objective's accuracy is relative to."""
        objective, identity = self.job.objective, self.run.record.identity
        if objective.needs_reference:
            reference = identity["reference"] or {key: identity[key] for key in ("model", "adapter")}
            return self.job.type, reference, objective.needs_baseline, objective.tail_weight, objective.answers
        return self.job.type, objective.losses if not objective.is_reward_model else None, objective.answers


def default_set(entrants: list[EvaluatedRun], scratch: Path) -> DataSet:
    """Runs are compared on the same rows, so all get the first one's."""
    first, *others = entrants
    data = first.held_out(scratch)

    def held_out_by(job: Job) -> list[Any]:
        dataset = job.dataset
        return [dataset.eval, dataset.train, dataset.split_by] if isinstance(dataset.eval, float) else [dataset.eval]

    if any(held_out_by(other.own_job) != held_out_by(first.own_job) for other in others):
        console.say(f"The runs hold out different data. All are evaluated on that of {first.name}.")
    return data
