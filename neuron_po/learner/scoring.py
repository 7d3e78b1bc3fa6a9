"""Each record's log-probabilities or rewards."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from neuron_po import console
from neuron_po.data.examples import Examples
from neuron_po.engine.programs import LOGP
from neuron_po.engine.state import AdapterState
from neuron_po.errors import RunFailed
from neuron_po.learner.passes import Passes

RECORDS_NAMED = 20

Line = dict[str, Any]
"""The JSON object for one input record."""


class Scored(NamedTuple):
    place: int
    """Where the answer stands among its record's."""
    value: float | None
    tokens: int


def score_records(passes: Passes, state: AdapterState, examples: Examples) -> list[Line]:
    _warn_of_unscored(examples)
    listed = [examples[number] for number in examples.train.tolist()]
    scores = passes.score_all(state, listed, "Scoring").sums[..., LOGP]
    return _lines(examples, scores, passes.scored_tokens(listed), passes.objective.is_reward_model)


def sorted_by_margin(lines: list[Line], records: np.ndarray, margins: np.ndarray) -> list[Line]:
    """A record with several examples has the lowest of their margins, and one with none comes last."""
    for record, margin in zip(records.tolist(), margins.tolist(), strict=True):
        if math.isfinite(margin):
            lines[record]["margin"] = min(margin, lines[record].get("margin", margin))
    return sorted(lines, key=lambda line: line.get("margin", math.inf))


def require_finite(lines: list[Line], output: object = None) -> None:
    if broken := [line["row"] for line in lines if None in line.get("logps", []) + line.get("rewards", [])]:
        raise RunFailed(
            f"The scores of {len(broken)} record(s) are not finite: {', '.join(map(str, broken[:RECORDS_NAMED]))}. "
            + f"They are null in {output}. " * bool(output)
            + "Check the model's and the adapter's weights, or set precision=float32."
        )


def _warn_of_unscored(examples: Examples) -> None:
    tally = examples.stores[0].tally
    for name, remedy in tally.remedies.items():
        console.warn(f"{name} is not scored, in {tally.unused[name]} row(s). {remedy}.")
    if tally.answers_left_out:
        console.warn(
            f"{tally.answers_left_out} answer(s) are not scored, as a row keeps {examples.job.answers}. "
            "`places` says which it kept. Raise dataset.answers to score all."
        )


def _lines(examples: Examples, scores: np.ndarray, tokens: np.ndarray, is_reward_model: bool) -> list[Line]:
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
            fields |= {"rewards": values} if is_reward_model else {"logps": values, "tokens": counts}
            if has_gaps:
                fields["places"] = places
        if row in cut:
            fields["truncated"] = True
        if row in dropped:
            fields["dropped"] = dropped[row]
        return fields

    return [line(row) for row in range(examples.stores[0].rows)]
