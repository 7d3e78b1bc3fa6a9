"""One run on one set: what is read before the device works, and what is measured after."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from neuron_po import console
from neuron_po.errors import Refused, first_line
from neuron_po.evaluation import judge, scores
from neuron_po.evaluation.figures import add_figures
from neuron_po.evaluation.judge import Judging, Questions
from neuron_po.evaluation.runs import BASE, START, TRAINED, EvaluatedRun
from neuron_po.evaluation.scores import Store
from neuron_po.evaluation.sets import (
    PREFERENCES,
    TEXT,
    DataSet,
    NothingToScore,
    Reading,
    objectives_for,
    read,
    read_prompts,
)
from neuron_po.evaluation.tasks import Task
from neuron_po.evaluation.verdicts import Measured, common_ancestor


@dataclass
class Entry:
    run: EvaluatedRun
    data: DataSet
    reading: Reading | None
    """None where the set has no answers, and is only judged."""
    prompts_read: Reading | None = None
    questions: Questions | None = None
    """Both are there for a judge."""

    def __post_init__(self) -> None:
        self.readings = [reading for reading in (self.reading, self.prompts_read) if reading]
        self.records, first = np.unique(np.concatenate([one.records for one in self.readings]), return_index=True)
        """Those of the set that the run can use, seen or not."""
        self.prompts = np.concatenate([one.prompts for one in self.readings])[first]

    def measure(self, store: Store) -> Measured:
        run, reading = self.run, self.reading
        measured = Measured(self.records[~run.has_seen(self.prompts)])
        if reading and len(reading.numbers):
            measured.examples = reading.examples.rows[reading.numbers]
            measured.scores = scores.scores_of(run, reading, store)
            scores.add_training_figures(measured.figures, run, reading, store)
            add_figures(measured.figures, measured.scores)
        if self.questions:
            judge.add_judged(measured, self.questions, judge.answers_of(run, self.questions, store))
        return measured


def entries_for(runs: list[EvaluatedRun], data: DataSet, judging: Judging | None) -> list[Entry]:
    """None of this loads a model. Examples that every run has seen are not scored."""
    if judging and (models := [run.name for run in runs if run.is_reward_model]):
        raise Refused(f"--judge: {models[0]} is a reward model, and writes no answers to judge.")
    readings = [_read(run, data, objectives_for(run), judging is not None) for run in runs]
    if any(reading and reading.kind == "preferences" for reading in readings):
        # An SFT run can read some preference data as text, but then it could not be compared.
        readings = [
            read(run, data, PREFERENCES) if reading and reading.kind == "text" else reading
            for run, reading in zip(runs, readings, strict=True)
        ]
    for reading in filter(None, readings):
        reading.numbers = reading.members[~np.all([run.has_seen(reading.prompts) for run in runs], 0)]
    if judging is None:
        return [Entry(run, data, reading) for run, reading in zip(runs, readings, strict=True)]
    prompts = [read_prompts(run, data) for run in runs]
    posed = judge.pose(runs, prompts, data.name, judging)
    return [Entry(run, data, readings[place], prompts[place], posed[place]) for place, run in enumerate(runs)]


def _read(run: EvaluatedRun, data: DataSet, objectives: list[str], is_judged: bool) -> Reading | None:
    try:
        return read(run, data, objectives)
    except Refused as error:
        is_on_policy = is_judged and run.model.job.reward
        if not is_on_policy and not (is_judged and isinstance(error, NothingToScore)):
            raise
        if not is_on_policy:
            console.say(f"{data.name} has no answers to score, so {run.name} is only judged ({first_line(error)})")
        return None


def retained_entries(runs: list[EvaluatedRun], data: DataSet) -> list[Entry]:
    """Of preference data, the best answers are the text to retain."""
    if models := [run.name for run in runs if run.is_reward_model]:
        raise Refused(f"--retain: {models[0]} is a reward model, and has no loss on text.")
    readings = [read(run, data, (*PREFERENCES, *TEXT)) for run in runs]
    examples = readings[0].examples
    if examples.job.objective.takes.value == "label" and not examples.values[readings[0].members].any():
        raise Refused(f"--retain {data.name}: has no desirable answer to retain.")
    return [Entry(run, data, reading) for run, reading in zip(runs, readings, strict=True)]


def parts_of(entries: list[Entry], column: str | None) -> dict[str, dict[str, np.ndarray]]:
    """A set's records by the values of `column`, and by source where it has several."""
    first = entries[0]
    records = np.unique(np.concatenate([entry.records for entry in entries]))
    groups = first.data.groups(column, first.run.model.job, records) if column else {}
    reading = first.readings[-1]
    sources = {name: reading.records[places] for name, places in reading.examples.by_source(reading.members).items()}
    return {"by": groups, "sources": sources if len(sources) > 1 else {}}


def tasks_for(entries: list[Entry]) -> list[Task]:
    """One for each run."""
    runs = {entry.run.name: entry.run for entry in entries}
    meet_at_base = {
        run.name
        for run, other in permutations(runs.values(), 2)
        if (ancestor := common_ancestor(run.lineage, other.lineage)) and ancestor not in run.lineage[:BASE]
    }
    tasks = {
        name: Task(run, [TRAINED] if run.is_reward_model else [BASE] * (name in meet_at_base) + [START, TRAINED])
        for name, run in runs.items()
    }
    for entry in entries:
        task = tasks[entry.run.name]
        task.readings += [entry.reading] if entry.reading and len(entry.reading.numbers) else []
        task.questions += [entry.questions] if entry.questions and entry.questions.numbers else []
    return [task for task in tasks.values() if task.readings or task.questions]
