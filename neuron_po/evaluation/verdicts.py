"""A set's figures with their intervals, and what they show: better, worse, or too close to tell."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neuron_po.evaluation.figures import Figures
from neuron_po.evaluation.intervals import Interval, Tally, interval

BETTER, WORSE, TOO_CLOSE = "better", "worse", "too close to tell"
ROUNDING = 1e-6
LOWER_IS_BETTER = ("loss_change", "loss_after", "squared_error", "brier_score")
# A run against its start: the first of these that it has, with the value that means no change.
_EVEN = {"win_rate": 0.5, "pairs_improved": 0.5, "loss_change": 0.0, "drift_gap": 0.0, "accuracy": 0.5}
# One run against another: the first of these that can be compared decides.
_BY_OBJECTIVE = ("accuracy", "accuracy_shorter", "accuracy_longer")
_COMPARED = (*_BY_OBJECTIVE, "likelihood_accuracy_after", "loss_after", "brier_score", "squared_error")

Report = dict[str, Any]


@dataclass
class Measured:
    """One run on one set."""

    baseline_key: Any
    """All that the objective's accuracy is relative to. Two runs' accuracies can be compared where it is equal."""
    figures: Figures = field(default_factory=Figures)
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """Of each example that was scored."""
    rewards: Tally | None = None
    """The judge's, for the run's own answers."""


def wins(rows: np.ndarray, rewards: np.ndarray, rivals: np.ndarray) -> Tally:
    """A tie is half a win."""
    return Tally.mean(rows, (np.sign(rewards - rivals) + 1) / 2, is_share=True)


def verdict(metric: str, found: Interval, even: float) -> str:
    if found["low"] is None or found["high"] is None or found["low"] - ROUNDING <= even <= found["high"] + ROUNDING:
        return TOO_CLOSE
    return BETTER if (found["value"] > even) != (metric in LOWER_IS_BETTER) else WORSE


def summarise(measured: Measured, prompt_of: np.ndarray, rows: np.ndarray) -> Report:
    """Of `rows`. A figure that has nothing to rest on among them is left out."""
    figures = measured.figures
    scored = measured.rows[np.isin(measured.rows, rows)]
    report: Report = {"examples": len(scored), "prompts": len(np.unique(prompt_of[scored]))}
    if measured.rewards is not None:
        report["judged"] = len(measured.rewards.grad_rows(rows))
    for name, tally in figures.tallies.items():
        if part := tally.grad_rows(rows):
            report[name] = interval(part, prompt_of)
    for name, (tally, minus) in figures.changes.items():
        if (part := tally.grad_rows(rows)) and (other := minus.grad_rows(rows)):
            report[name] = interval(part, prompt_of, other)
    for (low, high), (confidence, accuracy) in figures.calibration.items():
        if part := accuracy.grad_rows(rows):
            about = {"from": low, "to": high, "pairs": len(part), "confidence": confidence.grad_rows(rows).value}
            report.setdefault("calibration", []).append(about | {"accuracy": interval(part, prompt_of)})
    # An accuracy of single labels is no evidence, for calling all of them desirable may score well.
    telling = [name for name in _EVEN if name in report and (name != "accuracy" or "calibration" in report)]
    if telling:
        report |= {"verdict": verdict(telling[0], report[telling[0]], _EVEN[telling[0]]), "decided_by": telling[0]}
    return report


def compare(one: Measured, other: Measured, prompt_of: np.ndarray) -> Report:
    """On the rows that both have. Each figure is `one` minus `other`, but for the win rate, which is head to head."""
    compared: Report = {}
    if one.rewards and other.rewards:
        won = wins(one.rewards.rows, one.rewards.amounts, other.rewards.amounts)
        compared["win_rate"] = _judged("win_rate", interval(won, prompt_of), won, even=0.5)
    for name in _COMPARED:
        if name not in one.figures.tallies or name not in other.figures.tallies:
            continue
        ours = one.figures.tallies[name].grad_rows(other.figures.tallies[name].rows)
        theirs = other.figures.tallies[name].grad_rows(ours.rows)
        has_other_yardstick = name in _BY_OBJECTIVE and one.baseline_key != other.baseline_key
        has_other_tokens = name == "loss_after" and not np.array_equal(ours.counts, theirs.counts)
        if ours and not has_other_yardstick and not has_other_tokens:
            compared[name] = _judged(name, interval(ours, prompt_of, theirs), ours, even=0.0)
    deciding = next(iter(compared), None)
    return {"verdict": deciding and compared[deciding]["verdict"], "decided_by": deciding, "metrics": compared}


def _judged(metric: str, found: Interval, tally: Tally, even: float) -> Report:
    return {**found, "rows": len(np.unique(tally.rows)), "verdict": verdict(metric, found, even)}


def favoured_length(report: Report) -> str | None:
    """`longer` or `shorter`, where the run is surely right only when the preferred answer is that one."""
    if "accuracy_shorter" not in report or "accuracy_longer" not in report:
        return None
    for favoured, other in (("longer", "shorter"), ("shorter", "longer")):
        if report[f"accuracy_{favoured}"]["low"] > 0.5 > report[f"accuracy_{other}"]["high"]:
            return favoured
    return None
