"""`score`: each input row's log-probabilities or rewards."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from neuron_po import console
from neuron_po.data.examples import Examples
from neuron_po.distributed.ranks import Ranks
from neuron_po.job import Job
from neuron_po.job.data import Source
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.loading import Model
from neuron_po.learner.trained import for_device
from neuron_po.model.describe.model_spec import REWARD_HEAD
from neuron_po.model.weights.adapter import new_reward_head, unflatten
from neuron_po.planning.setup import Setup, prepare
from neuron_po.runs.folder import RUN
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.stored import open_run

Line = dict[str, Any]
"""One input row's JSON object."""


class Scored(NamedTuple):
    place: int
    """Where the answer stands among its row's."""
    value: float | None
    tokens: int


def score(job: Job, ranks: Ranks, run: str | None = None, train_dataset: Any = None) -> dict[str, Any]:
    """`run` is the folder of the run or checkpoint whose adapter to use, instead of the one that `job` starts from."""
    data = "the data given from Python" if train_dataset is not None else _names(job.dataset.train)
    job = job.model_copy(update={"dataset": job.dataset.model_copy(update={"eval": None}), "reference": None})
    if run:
        stored = replace(open_run(Path(run)), job=job)
        setup, _, model = for_device(stored, ranks)
        scored = {"model": job.model, "step": stored.step, "data": data}
        console.say(f"Scoring {data} under {stored}.")
    else:
        setup = prepare(local_inputs(job))
        model = Model.open(setup, setup.model_spec, ranks)
        scored = {"model": job.model, "adapter": job.adapter, "step": 0, "data": data}
        adapter = f"the adapter {job.adapter}" if job.adapter else "no adapter"
        console.say(f"Scoring {data} under {job.model} with {adapter}: the model before training, at step 0.")
        _warn_if_a_run_was_meant(setup, model)
    examples = setup.load_examples(train_dataset)
    _warn_of_unscored(examples)
    with Graphs(setup, ranks).device() as backend:
        scores, tokens = model.load(setup, backend, ranks, trains=False).logps(examples, examples.train)
    return scored | {"lines": _lines(examples, scores, tokens, not job.objective.is_reward_model)}


def _names(sources: Any) -> str:
    listed = sources if isinstance(sources, list) else [sources]
    return ", ".join(source.path if isinstance(source, Source) else source for source in listed)


def _warn_if_a_run_was_meant(setup: Setup, model: Model) -> None:
    job = setup.job
    if (Path(job.output_dir) / RUN).is_file():
        console.warn(f"this is the untrained model. To score what the job trained, give its folder: {job.output_dir}")
    if job.objective.is_reward_model and _has_a_new_head(model, job.train.seed):
        console.warn("the reward head is untrained, so these rewards are random. Score a run's folder instead.")


def _has_a_new_head(model: Model, seed: int) -> bool:
    head = unflatten(model.model_spec.trainable(), model.start)[REWARD_HEAD]
    return torch.equal(head, new_reward_head(model.model_spec, seed))


def _warn_of_unscored(examples: Examples) -> None:
    tally = examples.stores[0].tally
    for name, remedy in tally.remedies.items():
        console.warn(f"{name} is not scored, in {tally.unused[name]} row(s). {remedy}.")
    if tally.answers_left_out:
        console.warn(
            f"{tally.answers_left_out} answer(s) are not scored, as a row keeps {examples.job.answers}. "
            "`places` says which it kept. Raise dataset.answers to score all."
        )


def _lines(examples: Examples, scores: np.ndarray, tokens: np.ndarray, writes_text: bool) -> list[Line]:
    """`scores` and `tokens` are [kept examples, answers]. One row may have given several examples."""
    dropped = {row: reason for reason, rows in examples.dropped[0].items() for row in rows}
    answers: dict[int, list[Scored]] = defaultdict(list)
    for kept, number in enumerate(examples.train):
        for slot in np.flatnonzero(examples.ranks[number] >= 0):
            value = float(scores[kept, slot])
            one = Scored(
                int(examples.places[number, slot]), value if math.isfinite(value) else None, int(tokens[kept, slot])
            )
            answers[int(examples.rows[number])].append(one)
    for listed in answers.values():
        listed.sort(key=lambda one: one.place)
    has_gaps = any(one.place > index for listed in answers.values() for index, one in enumerate(listed))
    has_gaps |= examples.stores[0].tally.answers_left_out > 0 or any(row in answers for row in dropped)
    cut = set(examples.rows[examples.train][examples.was_cut[examples.train]].tolist())

    def line(row: int) -> Line:
        fields: Line = {"row": row}
        if row in answers:
            places, values, counts = map(list, zip(*answers[row], strict=True))
            fields |= {"logps": values, "tokens": counts} if writes_text else {"rewards": values}
            if has_gaps:
                fields["places"] = places
        if row in cut:
            fields["truncated"] = True
        if row in dropped:
            fields["dropped"] = dropped[row]
        return fields

    return [line(row) for row in range(examples.stores[0].rows)]
