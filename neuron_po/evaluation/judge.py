"""`--judge`: each run and its start answer the same prompts, and a reward scores the answers."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.evaluation.intervals import Tally
from neuron_po.evaluation.runs import START, TRAINED, EvaluatedRun
from neuron_po.evaluation.scores import Store, stored_as
from neuron_po.evaluation.sets import Reading
from neuron_po.evaluation.verdicts import Judged, Measured
from neuron_po.files import digest_json
from neuron_po.job.on_policy import Rollout
from neuron_po.learner.learner import Learner
from neuron_po.learner.sampling import FINISH_REASONS, RESPONSES, TOKEN_IDS, Completion, seed_of
from neuron_po.rewards import Reward, open_reward
from neuron_po.rewards.functions import Bridge

Answer = dict[str, Any]
"""`text`, `tokens`, `finish_reason` and `reward`, which is None where the judge gave none."""


@dataclass
class Judging:
    rollout: Rollout
    seed: int
    most_prompts: int


class Judge:
    """A reward that is opened when it is first needed, since a reward model loads beside the policy."""

    def __init__(self, sources: list[Any], bridge: Bridge | None) -> None:
        self._sources, self._bridge, self._stack = sources, bridge, ExitStack()
        self._reward: Reward | None = None

    def beside(self, learner: Learner, questions: "Questions") -> Reward:
        if self._reward is None:
            columns = {name for record in questions.records for name in record}
            opened = open_reward(self._sources, learner.ranks, bridge=self._bridge, columns=columns, policy=learner)
            self._reward = self._stack.enter_context(opened)
        return self._reward

    def close(self) -> None:
        self._stack.close()


@dataclass
class Questions:
    """The prompts that one run answers. All of it is JSON, and each list has an item for each prompt."""

    numbers: list[int]
    hashes: list[int]
    records: list[dict[str, Any]]
    """As a reward takes them, but for the answers."""
    ids: list[list[int]]
    is_plain: list[bool]
    source: str
    rollout: dict[str, Any]
    seed: int

    def key(self, run: EvaluatedRun, place: int) -> str:
        return stored_as(run, run.lineage[place], self.source, self.numbers, self.ids, self.rollout, self.seed)


def pose(runs: list[EvaluatedRun], readings: list[Reading], name: str, judging: Judging) -> list[Questions]:
    """Each distinct prompt once, those that the fewest runs have seen first, and then in the order of their hashes."""
    first = readings[0]
    is_shared = np.all([np.isin(first.records, reading.records) for reading in readings], 0)
    hashes, places = np.unique(first.prompts[is_shared], return_index=True)
    seen_by = np.sum([run.has_seen(hashes) for run in runs], 0)
    order = np.argsort(seen_by, kind="stable")[: min(judging.most_prompts, int((seen_by < len(runs)).sum()))]
    posed = np.sort(first.members[is_shared][places[order]])
    numbers = first.examples.rows[posed]
    # The first run's records serve all, so that the judge sees one prompt whatever their templates.
    shared = numbers.tolist(), first.examples.text_hashes[posed].tolist(), list(map(first.examples.record, posed))
    found = []
    for reading in readings:
        examples, own = reading.examples, reading.members[np.searchsorted(reading.records, numbers)]
        ids, is_plain = [examples[number].prompt.tolist() for number in own], list(map(examples.is_plain, own))
        found.append(Questions(*shared, ids, is_plain, name, judging.rollout.model_dump(mode="json"), judging.seed))
    return found


def answer(run: EvaluatedRun, place: int, learner: Learner, questions: Questions, reward: Reward, store: Store) -> None:
    """From the model at `place` in its lineage. A start that several runs share answers once."""
    if (key := questions.key(run, place)) in store:
        return
    console.say(f"Sampling from {'the start of ' * (place == START)}{run.name}.")
    seeds = [seed_of(questions.seed, number, 0) for number in questions.numbers]
    state = learner.engine.load(run.adapter(place))
    completions = learner.complete(questions.ids, seeds, Rollout(**questions.rollout), state, questions.is_plain)
    store[key] = [
        {"text": one.text, "tokens": len(one.token_ids), "finish_reason": one.finish_reason, "reward": value}
        for one, value in zip(completions, _rewards(questions, completions, reward, store), strict=True)
    ]


def _rewards(questions: Questions, completions: list[Completion], reward: Reward, store: Store) -> list[float | None]:
    """An answer that another model gave too keeps its reward, so that no rounding parts a tie."""
    known = store.setdefault("rewards", {})
    keys = [
        digest_json([questions.source, number, one.token_ids, one.text])
        for number, one in zip(questions.numbers, completions, strict=True)
    ]
    new = [place for place, key in enumerate(keys) if key not in known]
    records = [
        questions.records[place]
        | {RESPONSES: [one.text], TOKEN_IDS: [one.token_ids], FINISH_REASONS: [one.finish_reason]}
        for place in new
        if (one := completions[place])
    ]
    scores = reward(records, [f"{questions.source}, record {questions.numbers[place]} (from 0)" for place in new])
    known |= {keys[place]: value for place, (value,) in zip(new, scores.values, strict=True)}
    return [known[key] for key in keys]


def answers_of(run: EvaluatedRun, questions: Questions, store: Store) -> list[dict[str, Answer]]:
    """For each prompt."""
    before, after = (store.get(questions.key(run, place), []) for place in (START, TRAINED))
    return [{"before": old, "after": new} for old, new in zip(before, after, strict=True)]


def add_judged(measured: Measured, questions: Questions, answers: list[dict[str, Answer]]) -> None:
    """A prompt is left out if either of its answers has no reward."""
    rewards = [[one["reward"] for one in pair.values()] for pair in answers]
    kept = [place for place, pair in enumerate(rewards) if None not in pair]
    if answers and not kept:
        raise Refused(f"--judge gave no reward to the answers to {questions.source}. They may be too long for it.")
    units = np.array(questions.numbers, int)[kept], np.array(questions.hashes, np.uint64)[kept]

    def column(side: str, name: str) -> np.ndarray:
        return np.array([answers[place][side][name] for place in kept])

    measured.judged = Judged(*units, column("before", "reward"), column("after", "reward"))
    for figure, name in (("reward", "reward"), ("length", "tokens")):
        measured.figures.before_and_after(
            figure, *(Tally.of(*units, column(side, name)) for side in ("before", "after"))
        )
    cut_off = [answers[place]["after"]["finish_reason"] == "length" for place in kept]
    measured.figures.tallies["cut_off"] = Tally.of(*units, np.array(cut_off), is_share=True)
