"""The part of `evaluate` that needs a device. Runs with the same graphs take turns on one loaded model."""

from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from neuron_po.data.saved import open_examples, save_examples
from neuron_po.distributed.ranks import Ranks
from neuron_po.evaluation import scores
from neuron_po.evaluation.judge import Judge, Questions, answer
from neuron_po.evaluation.runs import BASE, TRAINED, EvaluatedRun
from neuron_po.evaluation.scores import Store
from neuron_po.evaluation.sets import Reading, job_as
from neuron_po.files import digest_json
from neuron_po.job import load_job
from neuron_po.job.on_policy import RewardSource
from neuron_po.learner.device import Device, open_device
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.launch import launch_on
from neuron_po.learner.learner import Learner
from neuron_po.learner.open import Model
from neuron_po.rewards import python_bridge


@dataclass
class Task:
    """All that one run is to score and to answer."""

    run: EvaluatedRun
    places: list[int]
    """In its lineage: the models that score and answer. The trained one is last, as its figures need its start's."""
    readings: list[Reading] = field(default_factory=list)
    questions: list[Questions] = field(default_factory=list)
    with_training_figures: bool = True


def run_on_device(tasks: list[Task], device: Device, store: Store, judge: Judge) -> None:
    """Every rank ends with the same `store`."""
    for task in tasks:
        if task.with_training_figures and (separate := task.run.model.reference):
            for reading in task.readings:
                if not scores.has_reference(task.run, reading, store):
                    scores.score_reference(task.run, Learner.on(separate, device), reading, store)
    for task in tasks:
        for place in task.places:
            _run(task, place, Learner.on(task.run.model_at(place), device), store, judge)


def _run(task: Task, place: int, learner: Learner, store: Store, judge: Judge) -> None:
    for questions in task.questions if place != BASE else ():
        answer(task.run, place, learner, questions, judge.beside(learner, questions), store)
    for reading in task.readings:
        scores.score_run(task.run, place, learner, reading, store)
        if place == TRAINED and task.with_training_figures:
            scores.score_objective(task.run, learner, reading, store)


def run_tasks(tasks: list[Task], sources: list[RewardSource], scratch: Path) -> Store:
    """Ranks are started once for each set of graphs. Their results come back through `scratch`."""
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        setup = task.run.model.setup
        where = [setup.record(), setup.choice.name, setup.choice.precision, asdict(setup.layout)]
        groups.setdefault(digest_json(where), []).append(task)
    (scratch / "store").mkdir()
    for group in groups.values():
        launch_on(
            group[0].run.model,
            _run_on_ranks,
            tasks=[_written(task, scratch) for task in group],
            folder=str(scratch / "store"),
            sources=[source.model_dump(mode="json") for source in sources],
            bridge=python_bridge(sources),
        )
    return Store.read(scratch / "store")


def _written(task: Task, scratch: Path) -> dict[str, Any]:
    readings = []
    for reading in task.readings:
        if not (folder := scratch / reading.key).exists():
            save_examples(reading.examples, folder)
            np.save(folder / "numbers.npy", reading.numbers)
        readings.append({"folder": str(folder), "objective": reading.examples.job.type})
    model = task.run.model
    about = {"name": task.run.name, "job": model.job.given(), "model": model.arguments(), "places": task.places}
    return about | {"readings": readings, "questions": [asdict(questions) for questions in task.questions]}


def _read(written: dict[str, Any], model: Model) -> Task:
    readings = [
        Reading(
            open_examples(Path(one["folder"]), job_as(model.job, one["objective"])),
            np.load(Path(one["folder"], "numbers.npy")),
        )
        for one in written["readings"]
    ]
    questions = [Questions(**one) for one in written["questions"]]
    return Task(EvaluatedRun(written["name"], model), written["places"], readings, questions)


def _run_on_ranks(
    first: Model, ranks: Ranks, tasks: list[dict[str, Any]], folder: str, sources: list[Any], bridge: Any
) -> dict[str, Any]:
    models = [first, *(Model.reopened(load_job(task["job"]), **task["model"]) for task in tasks[1:])]
    store = Store.read(Path(folder))
    with open_device(Graphs(first.setup, ranks)) as device, closing(Judge(sources, bridge)) as judge:
        run_on_device(list(map(_read, tasks, models)), device, store, judge)
    ranks.barrier()
    if ranks.is_main:
        store.write(Path(folder))
    return {}
