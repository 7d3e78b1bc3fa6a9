"""`--fail-unless`: whether every candidate meets the bar on every set."""

from neuron_po.evaluation.verdicts import BETTER, TOO_CLOSE
from neuron_po.reports.figure_text import Report

PASSING = {"better": (BETTER,), "not-worse": (BETTER, TOO_CLOSE)}


def gate(result: Report, requires: str) -> Report:
    """Against the baseline where there is one, or else each run's start. Damage fails, and so does no verdict."""
    baseline, failures = result["against"], []
    for run in result["runs"]:
        if run["name"] == baseline:
            continue
        verdicts = {name: found["verdict"] for name, found in run["sets"].items()}
        if baseline is not None:
            verdicts = {one["set"]: one["verdict"] for one in result["comparisons"] if one["run"] == run["name"]}
        missed = [
            f"{verdict or 'no verdict'} on {name}"
            for name, verdict in verdicts.items()
            if verdict not in PASSING[requires]
        ]
        if faults := ["damaged"] * bool(run["damage"]) + missed:
            failures.append(f"{run['name']} fails the gate: {', '.join(faults)}.")
    return {"requires": requires, "passed": not failures, "failures": failures}
