"""`rank`: a reward model's score for each of a row's answers."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from neuron_po import console
from neuron_po.data.examples import Examples, load_examples
from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.rankings import listed_column
from neuron_po.data.formats.values import decoded
from neuron_po.data.sources.rows import Row, column_key
from neuron_po.data.tokenize.encoding import EMPTY, MALFORMED
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.programs import SCORE
from neuron_po.errors import Refused, RunFailed
from neuron_po.files import digest_files
from neuron_po.generation.resumable import Line, resuming
from neuron_po.job import Job
from neuron_po.learner.data import DataSource, asking_as_trained, limits_of, reading_settings, warn_of_another_format
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.passes import Passes
from neuron_po.learner.trained import for_device
from neuron_po.runs.stored import open_run

SCORES = "scores"
# Training would order the answers by these, in place of the new scores or before them.
_EARLIER_ORDER = (SCORES, "ranks", "rank")
# For each rank. Rows are written after each window, so a stop loses no more.
WINDOW_ROWS = 64


def rank(
    job: Job, ranks: Ranks, run: str, source: dict[str, Any], columns: dict[str, Any], output: str, overwrite: bool
) -> dict[str, Any]:
    stored, given = replace(open_run(Path(run)), job=job), DataSource(**source)
    setup, _, model = for_device(replace(stored, job=given.as_data_of(job)), ranks)
    data_job = given.as_data_of(setup.job, columns)
    limits = limits_of(job, setup.model_spec, setup.format.example_tokens)
    _require_listed(given, data_job)
    examples = load_examples(
        data_job, asking_as_trained(setup.renderer, stored), limits, given.reader, each_answer=True
    )
    warn_of_another_format(stored, examples, given.key)

    settings = {"model": digest_files([stored.trained.file]), "room": asdict(limits)} | reading_settings(data_job)
    tally = Counter(rows=0, answers=0, unscored=0)

    def note(line: Line) -> None:
        tally.update(rows=1, answers=len(line[SCORES]), unscored=line[SCORES].count(None))

    with ExitStack() as stack:
        if ranks.leads:
            file = stack.enter_context(resuming(Path(output), settings, overwrite))
            for line in file.written((line for _, line in _rows(given, data_job, examples)), (SCORES,)):
                note(line)
        resumed, total = ranks.share(tally["rows"]), examples.stores[0].rows - len(_unread(examples))
        if resumed:
            console.say(f"{output} has {resumed} of {total} rows already.")
        if resumed < total:
            console.say(f"Scoring answers with {stored}.")
            passes = model.load(setup, stack.enter_context(Graphs(setup, ranks).device()), ranks, trains=False)
            state = passes.engine.load(model.start)
            advance = stack.enter_context(console.progress("Ranking", total, resumed))
            rows = islice(_rows(given, data_job, examples), resumed, None)
            while window := dict(islice(rows, WINDOW_ROWS * passes.mesh.data_size)):
                _score(window, examples, passes, state, keeps_cut=job.dataset.overlong == "truncate")
                if ranks.leads:
                    file.add(window.values())
                for line in window.values():
                    note(line)
                advance(len(window))
    if tally["unscored"]:
        console.warn(
            f"{tally['unscored']} answer(s) are too long for the reward model's {limits.sequence} tokens, and have no "
            "score. A larger `shape` or `context` makes room."
        )
    return {"output": output, "resumed": resumed, "skipped": len(_unread(examples)), **tally}


def _require_listed(given: DataSource, job: Job) -> None:
    readable = (row for row in given.rows(job) if isinstance(row.content, dict) and not row.is_empty)
    if (first := next(readable, None)) is None or _answer_count(first, job) is None:
        raise Refused(
            f"{given.key}: needs rows with a list of answers under `responses`, as `neuron-po generate` writes them. "
            "If another column holds it, set dataset.columns: {responses: NAME}. For pairs, use `neuron-po score`."
        )


def _answer_count(row: Row, job: Job) -> int | None:
    columns = Columns(row, job.dataset.columns)
    name = listed_column(columns)
    return len(decoded(columns.get(name))) if name else None


def _unread(examples: Examples) -> set[int]:
    return {row for reason in (EMPTY, MALFORMED) for row in examples.dropped[0].get(reason, ())}


def _rows(given: DataSource, job: Job, examples: Examples) -> Iterator[tuple[int, Line]]:
    """Each row's number, and what is written for it, with its scores still null."""
    unread = _unread(examples)
    for number, row in enumerate(given.rows(job)):
        if number in unread or not isinstance(row.content, dict):
            continue
        if (count := _answer_count(row, job)) is None:
            raise Refused(f"{row.where}: has no list of answers, as the rows before it have.")
        kept = {
            f"earlier_{name}" if column_key(name) in _EARLIER_ORDER else name: value
            for name, value in row.content.items()
        }
        yield number, kept | {SCORES: [None] * count}


def _score(window: dict[int, Line], examples: Examples, passes: Passes, state: Any, keeps_cut: bool) -> None:
    """Fill in the scores. The packer lays a prompt down once for all of its answers."""
    start, end = np.searchsorted(examples.rows, [min(window), max(window) + 1])
    numbers = examples.train[slice(*np.searchsorted(examples.train, [start, end]))]
    numbers = numbers if keeps_cut else numbers[~examples.was_cut[numbers]]
    if not len(numbers):
        return
    rewards = passes.score(state, passes.prepare([examples[number] for number in numbers])).sums[:, 0, SCORE]
    for number, reward in zip(numbers, rewards.tolist(), strict=True):
        row = int(examples.rows[number])
        if not math.isfinite(reward):
            raise RunFailed(f"A reward of row {row} is not finite. Check the run's weights, or set precision=float32.")
        window[row][SCORES][examples.places[number][0]] = reward
