"""`evaluate`'s figures and verdicts in words, for the terminal and the page alike."""

from dataclasses import dataclass
from typing import Any

Report = dict[str, Any]


@dataclass(frozen=True)
class Figure:
    label: str
    is_share: bool = False
    even: float | None = None
    """The value that means chance, or no change."""
    digits: int = 3


FIGURES = {
    "win_rate": Figure("Win rate over its start", True, 0.5),
    "reward_before": Figure("Reward, before"),
    "reward_after": Figure("Reward, after"),
    "reward_change": Figure("Reward, change", even=0),
    "length_before": Figure("Tokens written, before", digits=1),
    "length_after": Figure("Tokens written, after", digits=1),
    "length_change": Figure("Tokens written, change", even=0, digits=1),
    "cut_off": Figure("Answers cut off", True),
    "matched_accuracy": Figure("Accuracy at matched length", True, 0.5),
    "accuracy": Figure("Accuracy", True, 0.5),
    "accuracy_shorter": Figure("Accuracy, preferred is shorter", True, 0.5),
    "accuracy_longer": Figure("Accuracy, preferred is longer", True, 0.5),
    "best_of_n_accuracy": Figure("Best-of-n accuracy", True),
    "margin": Figure("Margin", even=0),
    "pairs_improved": Figure("Pairs that improved", True, 0.5),
    "likelihood_accuracy_before": Figure("Likelihood accuracy, before", True, 0.5),
    "likelihood_accuracy_after": Figure("Likelihood accuracy, after", True, 0.5),
    "likelihood_accuracy_change": Figure("Likelihood accuracy, change", True, 0),
    "loss_before": Figure("Loss per token, before"),
    "loss_after": Figure("Loss per token, after"),
    "loss_change": Figure("Loss per token, change", even=0),
    "drift": Figure("Log-ratio per token", even=0),
    "drift_preferred": Figure("Log-ratio, preferred answers", even=0),
    "drift_others": Figure("Log-ratio, other answers", even=0),
    "drift_gap": Figure("Log-ratio, preferred minus other", even=0),
    "confidence": Figure("Confidence", True),
    "overconfidence": Figure("Confidence minus accuracy", True, 0),
    "brier_score": Figure("Brier score", even=0.25),
    "squared_error": Figure("Squared error"),
    "squared_error_change": Figure("Squared error, change", even=0),
    "bias": Figure("Reward minus score", even=0),
}


def number_format(name: str, is_difference: bool = False) -> str:
    figure = FIGURES[name]
    sign = "+" if is_difference or figure.even == 0 else ""
    return f"{sign}z.1%" if figure.is_share else f"{sign}z.{figure.digits}f"


def spelled(name: str, found: Report | None, is_difference: bool = False) -> str:
    if found is None:
        return ""
    form = number_format(name, is_difference)
    ends = "one prompt" if found["low"] is None else f"{found['low']:{form}} to {found['high']:{form}}"
    return f"{found['value']:{form}} ({ends})"


def present(reports: list[Report]) -> list[str]:
    return [name for name in FIGURES if any(name in found for found in reports)]


def size(found: Report) -> str:
    parts = [f"{found['examples']} scored, of {found['prompts']} prompts"] if found["examples"] else []
    counted = {"judged": "judged", "truncated": "cut", "left_out": "left out as seen"}
    parts += [f"{found[key]} {words}" for key, words in counted.items() if found.get(key)]
    parts += [f"{count} dropped as {reason}" for reason, count in found.get("dropped", {}).items()]
    return "; ".join(parts) or "none"


def parts_of(result: Report, found: Report) -> dict[str, Report]:
    """A set's groups and sources, by their titles."""
    groups = {f"{result['by']}: {value}": part for value, part in found.get("by", {}).items()}
    return groups | {f"source: {name}": part for name, part in found.get("sources", {}).items()}


def _claim(run: str, verdict: str | None, rival: str, winner: str | None = None) -> str:
    return {
        None: f"There is no verdict on {run} against {rival}.",
        "better": f"{run} is better than {rival}.",
        "worse": f"{run} is worse than {rival}.",
        "mixed": f"{run} against {rival} is mixed: {winner or 'it'} wins, but is damaged.",
    }.get(verdict, f"{run} and {rival} are too close to tell at this size.")


def against_start(run: Report, found: Report) -> str:
    name = found["decided_by"]
    evidence = [f"{FIGURES[name].label}: {spelled(name, found[name])}."] if name else []
    rival = "its start" if not run["is_reward_model"] else "a constant" if "bias" in found else "chance"
    return " ".join([_claim(run["name"], found["verdict"], rival), *evidence, *found["reasons"]])


def between(comparison: Report) -> str:
    run, other = comparison["run"], comparison["other"]
    sentences = [_claim(run, comparison["verdict"], other, winner=run if (comparison["lead"] or 0) > 0 else other)]
    if name := comparison["decided_by"]:
        found, is_win_rate = comparison["metrics"][name], name == "win_rate"
        label = FIGURES[name].label.removesuffix(", change")
        label = "Win rate, head to head" if is_win_rate else f"{label}, the first minus the second"
        sentences.append(f"{label}: {spelled(name, found, not is_win_rate)}.")
    return " ".join([*sentences, *comparison["reasons"]])
