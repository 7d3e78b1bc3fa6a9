"""From the scores of a set's answers to what `evaluate` tallies."""

from dataclasses import dataclass, field, fields, replace
from itertools import pairwise, permutations

import numpy as np
import torch

from neuron_po.evaluation.intervals import Tally
from neuron_po.objectives.answers import Answers, Hyperparameters, Pairs
from neuron_po.objectives.base import Objective

CONFIDENCE_EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


@dataclass
class Scored:
    """A set's examples under one run."""

    rows: np.ndarray
    """[examples], in order."""
    answers: Answers
    hyper: Hyperparameters
    start: np.ndarray
    """[examples, answers]: the plain log-probabilities under the model that the run began with."""
    reference: np.ndarray
    """The same under its reference, which is most often that model."""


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
class _RowPairs:
    """Every pair of a row's answers of which one is preferred, as places among all answers. Rows count alike."""

    preferred: np.ndarray
    other: np.ndarray
    rows: np.ndarray

    def __post_init__(self) -> None:
        self.weights = 1 / np.bincount(self.rows)[self.rows]

    def gap(self, values: np.ndarray) -> np.ndarray:
        return values.ravel()[self.preferred] - values.ravel()[self.other]

    def mean(self, values: np.ndarray) -> Tally:
        return Tally.mean(self.rows, values, self.weights)

    def share(self, values: np.ndarray) -> Tally:
        return Tally.mean(self.rows, values, self.weights, is_share=True)


def figures_of(objective: Objective, scored: Scored) -> Figures:
    figures, answers = Figures(), scored.answers
    pairs = _row_pairs(objective, scored)
    if (accuracies := objective.accuracies(answers, scored.hyper)) is not None:
        figures.tallies["accuracy"] = Tally.mean(scored.rows, accuracies.numpy(), is_share=True)
        _add_margin(figures, objective, scored)
        by_pair = pairs.share(_pair_accuracies(objective, scored, pairs, accuracies.numpy()))
        longer_by = pairs.gap(answers.tokens.numpy())
        figures.tallies["accuracy_shorter"] = by_pair.where(longer_by < 0)
        figures.tallies["accuracy_longer"] = by_pair.where(longer_by > 0)
    if not objective.is_reward_model:
        _add_likelihoods(figures, objective, scored, pairs)
    elif accuracies is not None:
        _add_calibration(figures, pairs, pairs.gap(answers.score.numpy()))
    else:
        errors = (answers.score[:, 0] - answers.labels).numpy()
        figures.tallies |= {
            "squared_error": Tally.mean(scored.rows, errors**2),
            "bias": Tally.mean(scored.rows, errors),
        }
    return figures


def _add_margin(figures: Figures, objective: Objective, scored: Scored) -> None:
    """As training logs it. For single labels, that is the mean reward of one class minus that of the other."""
    if objective.answers > 1:
        figures.tallies["margin"] = Tally.mean(scored.rows, objective.margins(scored.answers, scored.hyper).numpy())
        return
    rewards = Tally.mean(scored.rows, objective.rewards(scored.answers, scored.hyper)[:, 0].numpy())
    is_desirable = scored.answers.labels.numpy() == 1
    figures.changes["margin"] = rewards.where(is_desirable), rewards.where(~is_desirable)


def _row_pairs(objective: Objective, scored: Scored) -> _RowPairs:
    if objective.answers > 1:
        example, better, worse = Pairs(scored.answers.ranks).ordered.numpy().nonzero()
        first = example * objective.answers
        return _RowPairs(first + better, first + worse, scored.rows[example])
    # A pair that was read as two labelled examples is still a pair.
    labels = scored.answers.labels.numpy()
    of_each_row = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(scored.rows)) + 1)
    found = [pair for members in of_each_row for pair in permutations(members, 2) if labels[pair[0]] > labels[pair[1]]]
    preferred, other = np.array(found, int).reshape(-1, 2).T
    return _RowPairs(preferred, other, scored.rows[preferred])


def _pair_accuracies(objective: Objective, scored: Scored, pairs: _RowPairs, by_example: np.ndarray) -> np.ndarray:
    """The objective's own accuracy, of each pair alone."""
    if objective.answers == 1:
        return (by_example[pairs.preferred] + by_example[pairs.other]) / 2
    places = torch.from_numpy(np.stack([pairs.preferred, pairs.other], 1))
    values = {one.name: getattr(scored.answers, one.name) for one in fields(Answers)}
    picked = {
        name: value.flatten()[places] if value.dim() == 2 else value[places[:, 0] // objective.answers]
        for name, value in values.items()
    }
    accuracies = objective.accuracies(replace(scored.answers, **picked), scored.hyper)
    assert accuracies is not None
    return accuracies.numpy()


def _add_likelihoods(figures: Figures, objective: Objective, scored: Scored, pairs: _RowPairs) -> None:
    answers = scored.answers
    logp, present = answers.logp.numpy(), answers.present.numpy()

    def per_token(values: np.ndarray, chosen: np.ndarray) -> Tally:
        return Tally(scored.rows[chosen.nonzero()[0]], values[chosen], answers.tokens.numpy()[chosen])

    before, after = pairs.gap(scored.start), pairs.gap(logp)
    figures.tallies["pairs_improved"] = pairs.share((np.sign(after - before) + 1) / 2)
    figures.before_and_after("likelihood_accuracy", pairs.share(before > 0), pairs.share(after > 0))
    drift = logp - scored.reference
    figures.tallies["drift"] = per_token(drift, present)
    if objective.answers > 1:
        is_best = answers.ranks.numpy() == 0
    elif objective.takes.value:
        is_best = answers.labels.numpy()[:, None] == 1
    else:
        figures.before_and_after("loss", per_token(-scored.start, present), per_token(-logp, present))
        return
    preferred, others = per_token(drift, is_best), per_token(drift, present & ~is_best)
    figures.tallies |= {"drift_preferred": preferred, "drift_others": others}
    figures.changes["drift_gap"] = preferred, others


def _add_calibration(figures: Figures, pairs: _RowPairs, gaps: np.ndarray) -> None:
    """Bradley and Terry: a reward model says that it is sigmoid(gap) sure of the preferred answer."""
    chance = torch.from_numpy(gaps).sigmoid().numpy()
    confidence, is_right = np.maximum(chance, 1 - chance), gaps > 0
    figures.tallies["brier_score"] = pairs.mean((1 - chance) ** 2)
    figures.tallies["confidence"] = pairs.mean(confidence)
    # As a difference of shares, so that a small set with no mistake in it gets no narrow interval.
    figures.changes["overconfidence"] = pairs.share(confidence), pairs.share(is_right)
    ranges = np.digitize(confidence, CONFIDENCE_EDGES[1:-1])
    for place, edges in enumerate(pairwise(CONFIDENCE_EDGES)):
        inside = ranges == place
        figures.calibration[edges] = pairs.mean(confidence).where(inside), pairs.share(is_right).where(inside)
