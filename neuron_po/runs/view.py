"""A run as the reports see it: its job, its log and what was noted beside the log."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuron_po.errors import Refused
from neuron_po.files import check_version, read_json
from neuron_po.job import Job, load_job
from neuron_po.runs import migrate

JOB, TRAINER_STATE, INSIGHTS = "job.yaml", "trainer_state.json", "insights.json"
# TRL's names for them, which differ between its trainers.
ACCURACIES = ("rewards/accuracies", "accuracy")

Entry = dict[str, float]


@dataclass
class RunView:
    name: str
    job: Job
    state: dict[str, Any]
    insights: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "RunView":
        state = _read(folder / TRAINER_STATE, {"global_step", "max_steps", "best_global_step", "log_history"})
        insights = _read(folder / INSIGHTS, {"format_version", "seconds", "data"})
        check_version(insights, folder / INSIGHTS)
        return cls(folder.name, load_job(folder / JOB), state, migrate.upgrade_insights(insights))

    @property
    def start(self) -> Entry:
        """The evaluation before the first step. Empty where there was none."""
        return without_tied_accuracy(self.insights.get("start", {}), self.job)

    def series(self, metric: str) -> tuple[list[int], list[float]]:
        if metric == "throughput":
            points = self.insights.get("throughput", [])
        else:
            entries = [self.start, *self.state["log_history"]]
            points = [(entry["step"], entry[metric]) for entry in entries if metric in entry]
        return [step for step, _ in points], [value for _, value in points]

    def values(self, *metrics: str) -> list[float]:
        """Those of the first of `metrics` that was logged."""
        return next(filter(None, (self.series(metric)[1] for metric in metrics)), [])

    @property
    def best_step(self) -> int | None:
        """The step whose adapter is exported, where the job chooses one."""
        return self.state["best_global_step"] if self.job.train.load_best_model_at_end else None

    def latest(self) -> Entry:
        """Each metric's last value; for evaluation, that of the adapter that was exported."""
        log = self.state["log_history"]
        entries = [entry for entry in log if "eval_loss" not in entry or self.best_step in (None, entry["step"])]
        return {name: value for entry in entries for name, value in entry.items()}

    def held_out_accuracy(self) -> float | None:
        return eval_accuracy(self.latest())


def _read(path: Path, keys: set[str]) -> dict[str, Any]:
    if not path.is_file():
        raise Refused(f"{path.parent} has no {path.name}; a run writes it at each checkpoint.")
    with suppress(ValueError):
        if isinstance(stored := read_json(path), dict) and keys <= stored.keys():
            return stored
    raise Refused(f"{path} is damaged. Restore it.")


def eval_accuracy(entry: Entry) -> float | None:
    return next((entry[f"eval_{name}"] for name in ACCURACIES if f"eval_{name}" in entry), None)


def without_tied_accuracy(start: Entry, job: Job) -> Entry:
    """A policy that starts as its own reference ties on every example, and only rounding decides its accuracy."""
    if job.reference or not job.needs_reference:
        return start
    return {name: value for name, value in start.items() if name.removeprefix("eval_") not in ACCURACIES}
