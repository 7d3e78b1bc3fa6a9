"""From the scores of a set's answers to the figures that describe a run. None of these decides a verdict."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from neuron_po.evaluation.intervals import Tally
from neuron_po.evaluation.pairs import LEAST_GAP, AnswerPairs, AnswerTable, answer_pairs, wins

CONFIDENCE_EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)

Kind = Literal["preferences", "text", "scores"]
"""What a set holds: pairs, rankings or votes; answers to imitate; or a score for each answer."""


@dataclass
class Figures:
    tallies: dict[str, Tally] = field(default_factory=dict)
    changes: dict[str, tuple[Tally, Tally]] = field(default_factory=dict)
    """Figures that are one tally minus another."""
    calibration: dict[tuple[float, float], tuple[Tally, Tally]] = field(default_factory=dict)
    """For each range of confidence: the confidence, and the accuracy."""

    def before_and_after(self, name: str, before: Tally, after: Tally) -> None:
        self.tallies |= {f"{name}_before": before, f"{name}_after": after}
        self.changes[f"{name}_change"] = after, before


@dataclass
class PolicyScores:
    """A set's answers under a run that writes text."""

    kind: Kind
    table: AnswerTable
    lineage: list[str]
    """Keys of the trained model, its start, and the bare base model."""
    token_logps: dict[str, np.ndarray]
    """By a model's key: each answer's scored tokens, end to end. The base is there only if a comparison needs it."""
    reference: str

    @property
    def after(self) -> np.ndarray:
        return self.token_logps[self.lineage[0]]

    @property
    def before(self) -> np.ndarray:
        return self.token_logps[self.lineage[1]]

    def per_token(self, token_values: np.ndarray, answers: Any = slice(None)) -> Tally:
        table = self.table
        records, first, places = np.unique(table.records[answers], return_index=True, return_inverse=True)
        sums, tokens = (np.bincount(places, one) for one in (table.sums(token_values, answers), table.tokens[answers]))
        return Tally.of(records, table.prompts[answers][first], sums, tokens)


@dataclass
class RewardScores:
    """A set's answers under a reward model."""

    kind: Kind
    table: AnswerTable
    rewards: np.ndarray
    """[answers]"""
    targets: np.ndarray
    """[answers]: the given scores, where the set has them."""

    def mean(self, values: np.ndarray) -> Tally:
        return Tally.of(self.table.records, self.table.prompts, values)


Scores = PolicyScores | RewardScores


def add_figures(figures: Figures, scores: Scores) -> None:
    if isinstance(scores, RewardScores):
        (_add_errors if scores.kind == "scores" else _add_rankings)(figures, scores)
        return
    drift = scores.after - scores.token_logps[scores.reference]
    figures.tallies["drift"] = scores.per_token(drift)
    if scores.kind == "text":
        figures.before_and_after("loss", scores.per_token(-scores.before), scores.per_token(-scores.after))
        return
    table, is_best = scores.table, scores.table.ranks == 0
    pairs = answer_pairs(table, table.records, across_prompts=False)
    before, after = pairs.gap(table.sums(scores.before)), pairs.gap(table.sums(scores.after))
    _add_accuracies(figures, pairs, pairs.gap(table.sums(drift)) > LEAST_GAP)
    figures.tallies["pairs_improved"] = pairs.tally(wins(after - before))
    figures.before_and_after("likelihood_accuracy", pairs.tally(before > 0), pairs.tally(after > 0))
    figures.before_and_after(
        "loss", scores.per_token(-scores.before, is_best), scores.per_token(-scores.after, is_best)
    )
    preferred, others = scores.per_token(drift, is_best), scores.per_token(drift, ~is_best)
    figures.tallies |= {"drift_preferred": preferred, "drift_others": others}
    figures.changes["drift_gap"] = preferred, others


def _add_accuracies(figures: Figures, pairs: AnswerPairs, is_right: np.ndarray) -> None:
    """An objective's own accuracy, where there is one, is in `figures` already."""
    accuracy, longer_by = pairs.tally(is_right), pairs.gap(pairs.table.tokens)
    figures.tallies.setdefault("accuracy", accuracy)
    figures.tallies["accuracy_shorter"] = accuracy.where(longer_by < 0)
    figures.tallies["accuracy_longer"] = accuracy.where(longer_by > 0)


def _add_errors(figures: Figures, scores: RewardScores) -> None:
    errors = scores.rewards - scores.targets
    figures.tallies |= {"squared_error": scores.mean(errors**2), "bias": scores.mean(errors)}


def _add_rankings(figures: Figures, scores: RewardScores) -> None:
    """Bradley and Terry: a reward model says that it is sigmoid(gap) sure of the preferred answer."""
    pairs = answer_pairs(scores.table, scores.table.records, across_prompts=False)
    gaps = pairs.gap(scores.rewards)
    chance, is_right = expit(gaps), gaps > 0
    confidence = np.maximum(chance, 1 - chance)
    _add_accuracies(figures, pairs, is_right)
    figures.tallies["best_of_n_accuracy"] = _best_of_n(scores)
    figures.tallies["brier_score"] = pairs.tally((1 - chance) ** 2, is_share=False)
    figures.tallies["confidence"] = sure = pairs.tally(confidence, is_share=False)
    # As a difference of shares, so that a small set with no mistake in it gets no narrow interval.
    figures.changes["overconfidence"] = pairs.tally(confidence), pairs.tally(is_right)
    ranges = np.digitize(confidence, CONFIDENCE_EDGES[1:-1])
    for place, edges in enumerate(pairwise(CONFIDENCE_EDGES)):
        figures.calibration[edges] = sure.where(ranges == place), pairs.tally(is_right).where(ranges == place)


def _best_of_n(scores: RewardScores) -> Tally:
    """How often the answer with the highest reward is one of its record's best. Equal rewards share the pick."""
    table = scores.table
    places = np.unique(table.records, return_inverse=True)[1]
    highest = np.full(len(places), -np.inf)
    np.maximum.at(highest, places, scores.rewards)
    is_picked = (scores.rewards >= highest[places] - LEAST_GAP) & (np.bincount(places)[places] > 1)
    shares = 1 / np.maximum(np.bincount(places, is_picked)[places], 1)
    return Tally.of(table.records, table.prompts, table.ranks == 0, weights=shares, is_share=True).where(is_picked)
