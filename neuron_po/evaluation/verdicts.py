"""The one figure that decides whether a model is better than another, be that its start or another run."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from neuron_po.evaluation.figures import Figures, PolicyScores, RewardScores, Scores
from neuron_po.evaluation.intervals import RISK, Interval, Tally, deciding_interval
from neuron_po.evaluation.pairs import answer_pairs, matched_accuracy, matched_reward_accuracy, wins

BETTER, WORSE, MIXED, TOO_CLOSE = "better", "worse", "mixed", "too close to tell"
ROUNDING = 1e-6
LOWER_IS_BETTER = ("loss_change", "squared_error_change")


@dataclass
class Judged:
    """A judge's rewards for a run's own answers. Each field is [prompts]."""

    records: np.ndarray
    prompts: np.ndarray
    before: np.ndarray
    after: np.ndarray

    def only(self, records: np.ndarray) -> "Judged":
        kept = np.isin(self.records, records)
        return Judged(self.records[kept], self.prompts[kept], self.before[kept], self.after[kept])

    def win_rate(self, rivals: np.ndarray) -> Tally:
        return Tally.of(self.records, self.prompts, wins(self.after - rivals, least=0), is_share=True)


@dataclass
class Measured:
    """One run on one set."""

    unseen: np.ndarray
    """The records whose prompts it was neither trained nor chosen on."""
    scores: Scores | None = None
    judged: Judged | None = None
    examples: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The record of each example that was scored."""
    figures: Figures = field(default_factory=Figures)
    damage: list[str] = field(default_factory=list)
    """Each harm that the run did, on this set or elsewhere, as a sentence."""
    _accuracies: dict[tuple[bytes, str | None], Tally] = field(default_factory=dict)

    def accuracy(self, records: np.ndarray, ancestor: str | None = None) -> Tally:
        """At matched length, by the log-ratio to `ancestor`. With none, by the log-probability or the reward."""
        scores, key = self.scores, (records.tobytes(), ancestor)
        assert scores is not None
        if key not in self._accuracies:
            pairs = answer_pairs(scores.table, records)
            if isinstance(scores, RewardScores):
                self._accuracies[key] = matched_reward_accuracy(pairs, scores.rewards)
            else:
                gains = scores.after - (scores.token_logps[ancestor] if ancestor else 0)
                self._accuracies[key] = matched_accuracy(pairs, gains)
        return self._accuracies[key]


@dataclass
class Evidence:
    """`tally`, or its difference from `minus`, is `even` where two models are alike."""

    name: str
    tally: Tally
    minus: Tally | None = None
    even: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.tally) and (self.minus is None or bool(self.minus))

    @property
    def gain(self) -> float:
        """Above 0 where the first model is ahead."""
        difference = self.tally.value - (self.minus.value if self.minus else 0) - self.even
        return -difference if self.name in LOWER_IS_BETTER else difference


@dataclass
class Decision:
    verdict: str | None = None
    """None where there is nothing to rest it on."""
    decided_by: str | None = None
    figure: Interval | None = None
    records: int = 0
    lead: float | None = None
    """The figure's distance from even: above 0 where the first model is ahead."""
    reasons: list[str] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "decided_by": self.decided_by, "reasons": self.reasons}


def common_ancestor(lineage: list[str], other: list[str]) -> str | None:
    """The latest model that both descend from, or are."""
    return next((key for key in lineage if key in other), None)


def evidence_against_start(run: Measured, records: np.ndarray) -> Evidence | None:
    """A reward model's start is chance or, for scores, the set's mean."""
    records, scores = np.intersect1d(records, run.unseen), run.scores
    if run.judged:
        return Evidence("win_rate", run.judged.win_rate(run.judged.before).only(records), even=0.5)
    if scores is None:
        return None
    if scores.kind == "preferences":
        start = scores.lineage[1] if isinstance(scores, PolicyScores) else None
        return Evidence("matched_accuracy", run.accuracy(records, start), even=0.5)
    if isinstance(scores, PolicyScores):
        after, before = (scores.per_token(-logps).only(records) for logps in (scores.after, scores.before))
        return Evidence("loss_change", after, before)
    if not (targets := scores.mean(scores.targets).only(records)):
        return None
    ours, constant = (scores.mean((guess - scores.targets) ** 2) for guess in (scores.rewards, targets.value))
    return Evidence("squared_error_change", ours.only(records), constant.only(records))


def evidence_between(run: Measured, other: Measured) -> Evidence | None:
    """On the records that both have, and neither has seen."""
    records = np.intersect1d(run.unseen, other.unseen)
    if run.judged and other.judged:
        records = np.intersect1d(records, np.intersect1d(run.judged.records, other.judged.records))
        return Evidence("win_rate", run.judged.only(records).win_rate(other.judged.only(records).after), even=0.5)
    ours, theirs = run.scores, other.scores
    if ours is None or theirs is None or (type(ours), ours.kind) != (type(theirs), theirs.kind):
        return None
    records = np.intersect1d(records, np.intersect1d(ours.table.records, theirs.table.records))
    if isinstance(ours, RewardScores) and isinstance(theirs, RewardScores):
        if ours.kind == "preferences":
            return Evidence("matched_accuracy", run.accuracy(records), other.accuracy(records))
        errors = [one.mean((one.rewards - one.targets) ** 2).only(records) for one in (ours, theirs)]
        return Evidence("squared_error_change", errors[0], errors[1])
    assert isinstance(ours, PolicyScores) and isinstance(theirs, PolicyScores)
    if ours.kind == "preferences":
        ancestor = common_ancestor(ours.lineage, theirs.lineage)
        return Evidence("matched_accuracy", run.accuracy(records, ancestor), other.accuracy(records, ancestor))
    losses, rival = ours.per_token(-ours.after).only(records), theirs.per_token(-theirs.after).only(records)
    # Both over the same count, so that a tokenizer does not win by cutting the text finer.
    scale = losses.counts.sum() / max(rival.counts.sum(), 1)
    return Evidence("loss_change", losses, replace(rival, counts=rival.counts * scale))


def decide(evidence: Evidence | None, among: int = 1) -> Decision:
    """`among` verdicts share one risk of being false, by Bonferroni's rule."""
    if not evidence:
        return Decision()
    found = deciding_interval(evidence.tally, evidence.minus, evidence.even, RISK / among)
    low, high = found["low"], found["high"]
    is_clear = low is not None and high is not None and not low - ROUNDING <= evidence.even <= high + ROUNDING
    verdict = TOO_CLOSE if not is_clear else BETTER if evidence.gain > 0 else WORSE
    return Decision(verdict, evidence.name, found, len(np.unique(evidence.tally.records)), evidence.gain)


def against_start(run: Measured, records: np.ndarray, among: int = 1) -> Decision:
    """Damage makes a gain `mixed`, and anything less `worse`."""
    decision = decide(evidence_against_start(run, records), among)
    decision.reasons = list(run.damage)
    if run.damage and decision.verdict:
        decision.verdict = MIXED if decision.verdict == BETTER else WORSE
    return decision


def between(run: Measured, other: Measured, start_verdicts: tuple[str | None, str | None], among: int = 1) -> Decision:
    """`start_verdicts` are the two runs' own. A winner that is damaged makes the verdict `mixed`."""
    decision = decide(evidence_between(run, other), among)
    if decision.verdict not in (BETTER, WORSE):
        return decision
    winner, of_winner_and_loser = (run, start_verdicts) if decision.verdict == BETTER else (other, start_verdicts[::-1])
    if winner.damage:
        decision.verdict, decision.reasons = MIXED, list(winner.damage)
    elif of_winner_and_loser == (WORSE, BETTER) and _share_a_start(run, other):
        # On the same pairs this cannot happen. It can where the runs left out other prompts, or under a judge.
        decision.verdict = TOO_CLOSE
        decision.reasons = ["The run that leads here is worse than a start that the other is better than."]
    return decision


def _share_a_start(run: Measured, other: Measured) -> bool:
    if run.judged and other.judged:
        shared = np.intersect1d(run.judged.records, other.judged.records)
        return np.array_equal(run.judged.only(shared).before, other.judged.only(shared).before)
    if isinstance(run.scores, PolicyScores) and isinstance(other.scores, PolicyScores):
        return run.scores.lineage[1] == other.scores.lineage[1]
    return True
