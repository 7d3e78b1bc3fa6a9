"""`evaluate --judge`: each run and its start answer the same prompts, and a reward model scores the answers."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuron_po import console
from neuron_po.data.prompts import Prompt, read_prompts
from neuron_po.errors import Refused
from neuron_po.evaluation.intervals import Tally
from neuron_po.evaluation.sets import DataSet, EvaluatedRun
from neuron_po.evaluation.verdicts import Measured, wins
from neuron_po.generation.answers import Policy, write_here
from neuron_po.generation.sampling import Completion, Sampling

Scorer = Callable[[list[dict[str, Any]]], list[list[float | None]]]
"""From rows of `prompt` and `responses` to each one's rewards."""
BEFORE, AFTER = 0, 1


@dataclass
class Judging:
    scorer: Scorer
    sampling: Sampling
    most_prompts: int
    batch: int


@dataclass
class Generations:
    """One set's prompts, and what each run made of them."""

    prompts: list[list[Prompt]]
    """[runs][prompts]: the same rows, each under its run's template."""
    written: list[list[list[Completion]]]
    """[runs][before, after][prompts]"""

    def rewards(self, scorer: Scorer) -> np.ndarray:
        """[prompts, runs, 2], with NaN for no score. Equal answers are scored once, so that no rounding parts a tie."""
        prompts = self.prompts[0]
        texts = [[side[place].text for run in self.written for side in run] for place in range(len(prompts))]
        distinct = [list(dict.fromkeys(answers)) for answers in texts]
        rows = [prompt.output | {"responses": answers} for prompt, answers in zip(prompts, distinct, strict=True)]
        rewards = [
            [scores[scored.index(text)] for text in answers]
            for answers, scored, scores in zip(texts, distinct, scorer(rows), strict=True)
        ]
        return np.array(rewards, float).reshape(len(prompts), len(self.written), 2)


def pose(entrants: list[EvaluatedRun], writers: list[Policy], data: DataSet, most: int) -> Generations:
    """Each distinct prompt once. Of more than `most`, a fixed random choice, as a file may be sorted by topic."""

    def read(entrant: EvaluatedRun, writer: Policy) -> Any:
        job = data.given.as_data_of(entrant.job, entrant.columns_for(data.given))
        return (prompt for prompt in read_prompts(job, writer.renderer, data.given.reader) if prompt.ids)

    members = None if data.rows is None else set(data.rows.tolist())
    first_rows: dict[int, int] = {}
    for prompt in read(entrants[0], writers[0]):
        if members is None or prompt.row in members:
            first_rows.setdefault(prompt.hash, prompt.row)
    chosen = set(np.random.RandomState(0).permutation(sorted(first_rows.values()))[:most].tolist())
    by_row = [
        {one.row: one for one in read(*pair) if one.row in chosen} for pair in zip(entrants, writers, strict=True)
    ]
    if not (rows := sorted(chosen.intersection(*by_row))):
        raise Refused(f"{data.given.key}: there is no prompt in it for the judge.")
    data.note_prompts(rows, [by_row[0][row].hash for row in rows])
    return Generations([[prompts[row] for row in rows] for prompts in by_row], [[] for _ in writers])


def answer(entrants: list[EvaluatedRun], writers: list[Policy], contests: list[Generations], judging: Judging) -> None:
    """One model is in memory at a time, and a start that runs share answers once."""
    known: dict[str, list[list[Completion]]] = {}
    for place, (entrant, writer) in enumerate(zip(entrants, writers, strict=True)):
        sets = [contest.prompts[place] for contest in contests]
        for trained in (False, True):
            key = json.dumps([writer.identity(trained), [prompt.ids for prompts in sets for prompt in prompts]])
            if key not in known:
                label = f"Sampling from {entrant.name}" if trained else f"Sampling from the start of {entrant.name}"
                known[key] = _sample(writer, trained, sets, judging, label)
            for contest, written in zip(contests, known[key], strict=True):
                contest.written[place].append(written)


def _sample(
    writer: Policy, trained: bool, sets: list[list[Prompt]], judging: Judging, label: str
) -> list[list[Completion]]:
    sampler, found = writer.sampler(trained), [list[Completion]() for _ in sets]
    with console.progress(label, sum(map(len, sets))) as advance:
        for prompts, written in zip(sets, found, strict=True):
            for _, answers in write_here(sampler, prompts, 1, judging.sampling, judging.batch):
                written.append(answers[0] if answers else Completion("", "length"))
                advance(1)
    return found


def judge(contest: Generations, measured: list[Measured], judging: Judging, key: str) -> list[dict[str, Any]]:
    """Add the judge's figures to each run's. Returns the prompts with their answers and rewards."""
    rewards = contest.rewards(judging.scorer)
    kept = np.flatnonzero(np.isfinite(rewards).all((1, 2)))
    if not len(kept):
        raise Refused(f"{key}: every prompt and its answers are too long for the judge. Give a larger `shape`.")
    rows = np.array([contest.prompts[0][place].row for place in kept])
    for place, (one, written) in enumerate(zip(measured, contest.written, strict=True)):
        before, after = rewards[kept, place].T
        lengths = np.array([[answer.tokens for answer in side] for side in written])[:, kept]
        cut_off = np.array([answer.finish_reason == "length" for answer in written[AFTER]])[kept]
        one.rewards = Tally.mean(rows, after)
        one.figures.tallies["win_rate"] = wins(rows, after, before)
        one.figures.changes["reward_change"] = one.rewards, Tally.mean(rows, before)
        one.figures.before_and_after("length", Tally.mean(rows, lengths[BEFORE]), Tally.mean(rows, lengths[AFTER]))
        one.figures.tallies["cut_off"] = Tally.mean(rows, cut_off, is_share=True)
    return [_side_by_side(contest, int(place), rewards[place]) for place in kept]


def _side_by_side(contest: Generations, place: int, rewards: np.ndarray) -> dict[str, Any]:
    def shown(written: Completion, reward: float) -> dict[str, Any]:
        return {"text": written.text, "finish_reason": written.finish_reason, "reward": reward}

    prompt = contest.prompts[0][place]
    answers = [
        {"before": shown(run[BEFORE][place], own[BEFORE]), "after": shown(run[AFTER][place], own[AFTER])}
        for run, own in zip(contest.written, rewards.tolist(), strict=True)
    ]
    return {"row": prompt.row, "prompt": prompt.output["prompt"], "runs": answers}
