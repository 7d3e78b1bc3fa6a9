"""The part of `evaluate` that runs on the device: one run's scores of each set, from the `score` graph alone."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neuron_po.data.examples import Examples, load_examples
from neuron_po.data.schedule import Schedule
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused, RunFailed
from neuron_po.job import Job
from neuron_po.learner.data import DataSource, asking_as_trained, limits_of
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.loading import Model
from neuron_po.learner.minibatch import Minibatch
from neuron_po.learner.passes import Passes
from neuron_po.learner.trained import for_device
from neuron_po.planning.setup import Setup
from neuron_po.runs.identity import model_digests
from neuron_po.runs.stored import StoredRun, open_run

ROWS_NAMED = 20


def evaluate_scores(job: Job, ranks: Ranks, run: str, sets: list[dict[str, Any]]) -> dict[str, Any]:
    """Each of `sets` has a `source`, its `columns`, and the `numbers` of the examples to score.

    For `trained`, `start` and `reference`, where the run has such a model, returns a list with each set's scores.
    """
    stored = replace(open_run(Path(run)), job=DataSource("no data").as_data_of(job))
    setup, start, trained = for_device(stored, ranks)
    renderer = asking_as_trained(setup.renderer, stored)
    loaded = [_load(setup, renderer, **one) for one in sets]
    scores = {}
    with Graphs(setup, ranks).device() as backend:
        if setup.reference:
            reference = _reference(stored, setup, ranks)
            passes = reference.load(setup, backend, ranks, trains=False)
            scores["reference"] = [_score(passes, reference.start, examples, "the reference") for examples in loaded]
            del passes
            gc.collect()
        passes = trained.load(setup, backend, ranks, trains=False)
        scores["trained"] = [_score(passes, trained.start, examples, "the run") for examples in loaded]
        if not job.objective.is_reward_model:
            scores["start"] = [_score(passes, start.start, examples, "its start") for examples in loaded]
    return scores


def _load(
    setup: Setup, renderer: Renderer, source: dict[str, Any], columns: dict[str, Any], numbers: list[int]
) -> Examples:
    given, limits = DataSource(**source), limits_of(setup.job, setup.model_spec, setup.format.example_tokens)
    examples = load_examples(given.as_data_of(setup.job, columns), renderer, limits, given.reader)
    examples.eval = np.array(numbers)
    return examples


def _reference(run: StoredRun, setup: Setup, ranks: Ranks) -> Model:
    assert setup.reference is not None
    model = Model.open(setup, setup.reference, ranks)
    if model_digests(model.model_spec, model.weights) != run.record.identity["reference"]:
        raise Refused(
            f"reference: {model.model_spec.source} is not the one that {run.folder.path} was trained against."
        )
    return model


def _score(passes: Passes, adapter: Any, examples: Examples, whose: str) -> dict[str, Any]:
    state, listed = passes.engine.load(adapter), [examples[number] for number in examples.eval.tolist()]
    scored, tokens = passes.score_all(state, listed, f"Scoring under {whose}"), passes.scored_tokens(listed)
    if len(broken := examples.rows[examples.eval[~np.isfinite(scored.sums).all((1, 2))]]):
        raise RunFailed(
            f"Under {whose}, the scores of rows {sorted(set(broken.tolist()))[:ROWS_NAMED]} are not finite. "
            "Check the model's and the adapter's weights, or set precision=float32."
        )
    return {"sums": scored.sums.tolist(), "tokens": tokens.tolist(), "mismatched": _mismatched(passes, state, examples)}


def _mismatched(passes: Passes, state: Any, examples: Examples) -> list[float]:
    """For each example, the mean score of its step's prompts with one another's answers, as training takes it."""
    means = []
    for step in Schedule(examples).evaluation():
        mean = 0.0
        for mismatched in Minibatch.of(examples, [step]).mismatched:
            mean = float(passes.score(state, passes.prepare(mismatched)).sums[:, 0, 0].mean())
        means += [mean] * len(step.examples)
    return means
