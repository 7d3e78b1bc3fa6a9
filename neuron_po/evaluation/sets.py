"""The sets that `evaluate` reads, and their examples as each run reads them."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from neuron_po import console
from neuron_po.data.examples import Examples
from neuron_po.data.formats.columns import column_value
from neuron_po.data.sources.raw import is_blank
from neuron_po.errors import Refused, first_line
from neuron_po.evaluation.figures import Kind
from neuron_po.evaluation.runs import EvaluatedRun
from neuron_po.files import digest_json
from neuron_po.job import Job
from neuron_po.job.loss import Loss
from neuron_po.job.on_policy import Rollout
from neuron_po.learner.data import DataSource
from neuron_po.learner.open import Model
from neuron_po.runs.examples import examples_of

HELD_OUT = "held_out"
MOST_GROUPS, BLANK = 50, "(blank)"
# The objectives whose data `evaluate` can measure any run on, in the order in which they are tried.
PREFERENCES, TEXT = ("dpo", "kto"), ("sft",)


class NothingToScore(Refused):
    """No record of a set has answers of a kind that was asked for."""


@dataclass
class DataSet:
    name: str
    source: DataSource | None
    """None for held-out examples that only the runs themselves still have."""
    prompts: np.ndarray | None = None
    """The hashes of its prompts, where it is a part of its source."""

    def holds(self, prompts: np.ndarray) -> np.ndarray:
        return np.ones(len(prompts), bool) if self.prompts is None else np.isin(prompts, self.prompts)

    def groups(self, column: str, job: Job, members: np.ndarray) -> dict[str, np.ndarray]:
        """Of the records in `members`, those with each value of a column."""
        groups, wanted = defaultdict(list), set(members.tolist())
        for number, record in enumerate(self.source.rows(job) if self.source else ()):
            if number in wanted and isinstance(record.content, dict):
                groups[_spelled(column_value(record, column))].append(number)
            if len(groups) > MOST_GROUPS:
                raise Refused(f"--by: {column!r} has over {MOST_GROUPS} values in {self.name}. Name a coarser column.")
        return {value: np.array(groups[value]) for value in sorted(groups)} if set(groups) - {BLANK} else {}


def _spelled(value: Any) -> str:
    if is_blank(value):
        return BLANK
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


@dataclass
class Reading:
    """A set's examples under one run's tokenizer, template and limits."""

    examples: Examples
    members: np.ndarray
    """The numbers of those that belong to the set."""
    dropped: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.numbers = self.members
        """Those that are scored."""

    @property
    def kind(self) -> Kind:
        takes = self.examples.job.objective.takes
        return "text" if takes.every_turn else "scores" if takes.value == "score" else "preferences"

    @property
    def records(self) -> np.ndarray:
        return self.examples.rows[self.members]

    @property
    def prompts(self) -> np.ndarray:
        return self.examples.text_hashes[self.members]

    @cached_property
    def _digest(self) -> str:
        return self.examples.digest()

    @property
    def key(self) -> str:
        return digest_json([self._digest, self.numbers.tolist()])


def job_as(job: Job, objective: str) -> Job:
    """For reading data as another objective does."""
    if objective == job.type and not job.reward:
        return job
    return job.model_copy(update={"type": objective, "loss": Loss(), "reward": None, "reference": None})


def objectives_for(run: EvaluatedRun) -> list[str]:
    own = run.model.job.type
    if run.is_reward_model:
        return [own]
    return list(dict.fromkeys([own] * (own in PREFERENCES + TEXT and not run.model.job.reward) + [*PREFERENCES, *TEXT]))


def read(run: EvaluatedRun, data: DataSet, objectives: list[str] | tuple[str, ...]) -> Reading:
    """As the first of `objectives` that finds an example in it."""
    if data.source is None:
        if (examples := own_examples(run)).prompts_only:
            raise NothingToScore(f"{run.name} holds out prompts alone.")
        return Reading(examples, examples.eval)
    problems = []
    for objective in objectives:
        try:
            examples = _reader(run.model, objective).read(data.source)
        except Refused as error:
            if _has_examples(_reader(run.model, objective, on_error="skip"), data.source):
                raise
            problems.append(str(error))
            continue
        members = examples.train[data.holds(examples.text_hashes[examples.train])]
        if len(members):
            return Reading(examples, members, _dropped(examples, data))
        why = ", ".join(f"{count} {reason}" for reason, count in examples.dropped_counts().items())
        problems.append(f"{data.source.key}: no example is left for {run.name} ({why or 'it has no records'}).")
    raise NothingToScore(problems[0])


def read_prompts(run: EvaluatedRun, data: DataSet) -> Reading:
    """As on-policy training reads them, so that a reward is called as it is there."""
    if data.source is None:
        if not (examples := own_examples(run)).prompts_only:
            raise Refused(f"--judge needs the prompts' text, and {run.name} holds only tokens. Give --data.")
        return Reading(examples, examples.eval)
    # Where a job limits an example's length, only an on-policy one has planned for its answers.
    reader = run.model if run.model.job.reward else _with(run.model, rollout=Rollout(max_new_tokens=1))
    examples = reader.read(data.source, prompts_only=True)
    if not len(members := examples.train[data.holds(examples.text_hashes[examples.train])]):
        raise Refused(f"{data.source.key}: there is no prompt in it for the judge.")
    return Reading(examples, members)


def _with(model: Model, /, **changes: Any) -> Model:
    """To read data under other job keys. The copy shares what the model has opened so far."""
    _ = model.setup, model.renderer
    reader = copy.copy(model)
    reader.job = model.job.model_copy(update=changes)
    return reader


def _reader(model: Model, objective: str, **dataset: Any) -> Model:
    job = job_as(model.job, objective)
    if model.run and model.run.own_job.dataset.answers == job.dataset.answers:
        # That limit was for training. Every answer can be scored.
        dataset["answers"] = None
    return _with(model, **dict(job) | {"dataset": job.dataset.model_copy(update=dataset)})


def _has_examples(reader: Model, source: DataSource) -> bool:
    """If so, the set is of this objective's kind, and what was refused is a fault in it."""
    with suppress(Refused):
        return len(reader.read(source).train) > 0
    return False


def _dropped(examples: Examples, data: DataSet) -> dict[str, int]:
    own = examples.rows[data.holds(examples.text_hashes)]
    counts = {
        reason: len(records) if data.prompts is None else int(np.isin(records, own).sum())
        for reason, records in examples.dropped[0].items()
    }
    return {reason: count for reason, count in counts.items() if count}


def own_examples(run: EvaluatedRun) -> Examples:
    assert run.model.run is not None
    return examples_of(run.model.run)


def default_set(runs: list[EvaluatedRun], scratch: Path) -> DataSet:
    """Runs are compared on the same records, so all get the held-out data of the first that has some."""
    holders = [(run, held_out) for run, held_out in _held_out_of_each(runs) if len(held_out)]
    if not holders:
        raise Refused(f"{runs[0].name} has no held-out data. Give some: --data NAME=SOURCE.")
    first, held_out = holders[0]
    are_alike = all(np.array_equal(held_out, other) for _, other in holders)
    if not are_alike:
        console.say(f"The runs hold out different data. All are evaluated on that of {first.name}.")
    dataset = first.model.job.dataset.model_dump(mode="json")
    is_split = own_examples(first).is_split
    key = "train" if is_split else "eval"
    try:
        if dataset[key] is None:
            raise Refused("it came from Python")
        source = DataSource.of(dataset[key], f"dataset.{key}", scratch)
        _ = source.reader
    except Refused as error:
        if are_alike and len(holders) == len(runs):
            return DataSet(HELD_OUT, None)
        problem = first_line(error).rstrip(".")
        raise Refused(f"The held-out data of {first.name} cannot be read ({problem}). Give --data.") from None
    return DataSet(HELD_OUT, source, held_out[:, 1] if is_split else None)


def _held_out_of_each(runs: list[EvaluatedRun]) -> Iterator[tuple[EvaluatedRun, np.ndarray]]:
    """[records, 2]: each held-out record's number, and its prompt's hash."""
    for run in runs:
        if run.model.run:
            examples = own_examples(run)
            columns = examples.rows[examples.eval].astype(np.uint64), examples.text_hashes[examples.eval]
            yield run, np.unique(np.stack(columns, 1), axis=0)
