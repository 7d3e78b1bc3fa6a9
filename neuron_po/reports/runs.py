"""A run as the reports see it: its job, its log and what was noted beside the log."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuron_po.errors import Refused
from neuron_po.files import check_version, read_json
from neuron_po.job import Job, load_job

JOB, TRAINER_STATE, INSIGHTS = "job.yaml", "trainer_state.json", "insights.json"


@dataclass
class RunView:
    name: str
    job: Job
    state: dict[str, Any]
    insights: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "RunView":
        try:
            state, insights = read_json(folder / TRAINER_STATE), read_json(folder / INSIGHTS)
        except (OSError, ValueError):
            raise Refused(
                f"{folder} has no {TRAINER_STATE} and {INSIGHTS}; a run writes them at each checkpoint."
            ) from None
        check_version(insights, folder / INSIGHTS)
        return cls(folder.name, load_job(folder / JOB), state, insights)

    def series(self, metric: str) -> tuple[list[int], list[float]]:
        points = [(entry["step"], entry[metric]) for entry in self.state["log_history"] if metric in entry]
        points = self.insights.get("throughput", []) if metric == "throughput" else points
        return [step for step, _ in points], [value for _, value in points]

    def values(self, metric: str) -> list[float]:
        return self.series(metric)[1]

    def latest(self) -> dict[str, float]:
        """Each metric's last value; for evaluation, that of the adapter that was exported."""
        best = self.state["best_global_step"] if self.job.train.load_best_model_at_end else None
        entries = [
            entry for entry in self.state["log_history"] if "eval_loss" not in entry or best in (None, entry["step"])
        ]
        return {name: value for entry in entries for name, value in entry.items()}

    def held_out_accuracy(self) -> float | None:
        latest = self.latest()
        return latest.get("eval_rewards/accuracies", latest.get("eval_accuracy"))
