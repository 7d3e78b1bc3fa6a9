"""`evaluate`: runs on sets, each figure with its interval, and the runs compared in pairs."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from neuron_po import console
from neuron_po.data.examples import unmarked
from neuron_po.engine.loss import LossContext, StepLoss
from neuron_po.engine.programs import LOGP, SCORE
from neuron_po.errors import Refused, first_line
from neuron_po.evaluation import judge
from neuron_po.evaluation.figures import Scored, figures_of
from neuron_po.evaluation.judge import Judging
from neuron_po.evaluation.scores import evaluate_scores
from neuron_po.evaluation.sets import DataSet, EvaluatedRun, Reading
from neuron_po.evaluation.verdicts import Measured, Report, compare, favoured_length, summarise
from neuron_po.generation.answers import Policy
from neuron_po.reports.differences import differing_settings

WORST_SHOWN, SHOWN_TOKENS, ROWS_NAMED = 5, 300, 10

Launch = Callable[..., dict[str, Any]]


@dataclass
class _Cell:
    """One run on one set."""

    entrant: EvaluatedRun
    data: DataSet
    reading: Reading | None
    """None where the set has no answers that the run can score, and is only judged."""
    measured: Measured
    prompt_hashes: dict[int, int] = field(default_factory=dict)
    """For each row, under this run's template."""
    worst: list[Report] = field(default_factory=list)


def evaluate(
    entrants: list[EvaluatedRun], sets: list[DataSet], by: str | None, judging: Judging | None, launch: Launch
) -> Report:
    # All that can be refused is read before any weights are.
    writers = [Policy.of(entrant.job, entrant.run) for entrant in entrants] if judging else []
    cells = [[_cell(entrant, data, judging is not None) for data in sets] for entrant in entrants]
    groups = [data.groups(by, entrants[0].job) if by else {} for data in sets]
    if by and not any(groups):
        raise Refused(f"--by: no row has a column {by!r}.")
    contests = [judge.pose(entrants, writers, data, judging.most_prompts) for data in sets] if judging else []

    for entrant, own in zip(entrants, cells, strict=True):
        _score(entrant, own, launch)
    by_set = [list(column) for column in zip(*cells, strict=True)]
    answers = {}
    if judging:
        judge.answer(entrants, writers, contests, judging)
        for data, contest, column in zip(sets, contests, by_set, strict=True):
            measured = [cell.measured for cell in column]
            answers[data.name] = judge.judge(contest, measured, judging, data.given.key)
            for cell, prompts in zip(column, contest.prompts, strict=True):
                cell.prompt_hashes = {prompt.row: prompt.hash for prompt in prompts} | cell.prompt_hashes

    warnings = [
        f"{data.name} has no column {by!r}." for data, found in zip(sets, groups, strict=True) if by and not found
    ]
    runs = [
        {"name": entrant.name, "path": str(entrant.run.path), "step": entrant.run.step, "type": entrant.job.type}
        | {"sets": {cell.data.name: _report(cell, found, warnings) for cell, found in zip(own, groups, strict=True)}}
        for entrant, own in zip(entrants, cells, strict=True)
    ]
    comparisons = [
        {"set": data.name, "run": later.entrant.name, "other": earlier.entrant.name}
        | compare(later.measured, earlier.measured, data.prompt_of())
        for data, column in zip(sets, by_set, strict=True)
        for earlier, later in combinations(column, 2)
    ]
    for warning in warnings:
        console.warn(warning)
    settings = differing_settings([entrant.job for entrant in entrants])
    return {"runs": runs, "comparisons": comparisons, "settings": settings, "answers": answers, "warnings": warnings}


def _cell(entrant: EvaluatedRun, data: DataSet, is_judged: bool) -> _Cell:
    cell = _Cell(entrant, data, None, Measured(entrant.baseline_key))
    try:
        cell.reading = entrant.read(data)
    except Refused as error:
        if not is_judged or _can_read_first_row(entrant, data):
            raise
        console.say(
            f"{data.name} has no answers that {entrant.name} can score, so it is only judged ({first_line(error)})"
        )
        return cell
    examples, numbers = cell.reading.examples, cell.reading.numbers
    rows, hashes = examples.rows[numbers].tolist(), examples.entries["prompt_hash"][numbers].tolist()
    cell.prompt_hashes = dict(zip(rows, hashes, strict=True))
    data.note_prompts(rows, hashes)
    return cell


def _can_read_first_row(entrant: EvaluatedRun, data: DataSet) -> bool:
    """If so, the set has answers, and what was refused is a fault in it."""
    first = [row.content for row, _ in zip(data.given.rows(entrant.job), range(1), strict=False)]
    try:
        entrant.read(DataSet(data.name, data.given), first)
    except Refused:
        return False
    return True


def _score(entrant: EvaluatedRun, cells: list[_Cell], launch: Launch) -> None:
    readings = [(cell, cell.reading) for cell in cells if cell.reading]
    if not readings:
        return
    console.say(f"Evaluating {entrant.run}.")
    sets = [
        {
            "source": asdict(cell.data.given),
            "columns": one.examples.job.dataset.columns,
            "numbers": one.numbers.tolist(),
        }
        for cell, one in readings
    ]
    result = launch(evaluate_scores, entrant.job, run=str(entrant.run.path), sets=sets)
    objective = entrant.job.objective
    for place, (cell, reading) in enumerate(readings):
        by_model = {model: _as_arrays(of_sets[place]) for model, of_sets in result.items()}
        scored = _scored(entrant, reading, by_model)
        cell.measured.figures, cell.measured.rows = figures_of(objective, scored), scored.rows
        cell.worst = _worst(entrant, reading, objective.margins(scored.answers, scored.hyper).numpy())


def _as_arrays(lists: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(values) for name, values in lists.items()}


def _scored(entrant: EvaluatedRun, reading: Reading, by_model: dict[str, dict[str, np.ndarray]]) -> Scored:
    objective, trained = entrant.job.objective, by_model["trained"]
    start = by_model.get("start", trained)
    reference = by_model.get("reference", start)
    scores = reference["sums"][..., SCORE] * objective.needs_reference
    baseline = trained["mismatched"] - reference["mismatched"]
    examples, numbers, tokens = reading.examples, reading.numbers, np.maximum(trained["tokens"], 1)
    per_example = examples.values[numbers, None], examples.weights[numbers, None], baseline[:, None]
    loss = StepLoss(objective, LossContext(scores, tokens, examples.ranks[numbers, : tokens.shape[1]], *per_example))
    rows = reading.examples.rows[reading.numbers]
    return Scored(
        rows, loss.answers(trained["sums"]), loss.hyper, start["sums"][..., LOGP], reference["sums"][..., LOGP]
    )


def _worst(entrant: EvaluatedRun, reading: Reading, margins: np.ndarray) -> list[Report]:
    examples, decode, found = reading.examples, entrant.renderer.tokenizer.decode, []
    for place in np.argsort(margins, kind="stable")[:WORST_SHOWN]:
        number = reading.numbers[place]
        example = examples[number]
        names = entrant.job.objective.answer_names(examples.values[number], len(example.answers))
        texts = [decode(unmarked(ids)[:SHOWN_TOKENS]) for ids in example.answers]
        about = {"row": int(examples.rows[number]), "margin": float(margins[place])}
        found.append(
            about | {"prompt": decode(example.prompt[-SHOWN_TOKENS:]), "answers": dict(zip(names, texts, strict=True))}
        )
    return found


def _report(cell: _Cell, groups: dict[str, np.ndarray], warnings: list[str]) -> Report:
    name, run, prompt_of = cell.data.name, cell.entrant.name, cell.data.prompt_of()
    report = summarise(cell.measured, prompt_of, np.arange(len(prompt_of)))
    if reading := cell.reading:
        cut = int(reading.examples.was_cut[reading.numbers].sum())
        report |= {"dropped": reading.dropped, "truncated": cut, "worst": cell.worst}
    if groups:
        report["by"] = {value: summarise(cell.measured, prompt_of, rows) for value, rows in groups.items()}

    trained = cell.entrant.trained_prompts
    hashes = np.array(list(cell.prompt_hashes.values()), np.uint64)
    seen = [] if trained is None else sorted(np.array(list(cell.prompt_hashes))[np.isin(hashes, trained)].tolist())
    report["trained_on"] = None if trained is None else len(seen)
    if seen:
        listed = ", ".join(map(str, seen[:ROWS_NAMED])) + " ..." * (len(seen) > ROWS_NAMED)
        warnings.append(
            f"{len(seen)} of the {len(hashes)} rows of {name} have a prompt that {run} was trained on, which flatters "
            f"it. Counted from 0: {listed}"
        )
    if favoured := favoured_length(report):
        warnings.append(f"On {name}, {run} is mostly right only where the preferred answer is the {favoured} one.")
    return report
