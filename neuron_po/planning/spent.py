"""How fast a run has gone and what it has cost, from the work and the seconds that it recorded."""

from dataclasses import dataclass
from typing import Any

from neuron_po.planning.prices import price_list

# The work that an optimizer step's time covers.
STEP_PHASES = ("steps", "sampling")


@dataclass(frozen=True)
class Spent:
    work: dict[str, Any]
    """As `describe_work` recorded it."""
    step_seconds: float
    """That all of its optimizer steps take, at the speed so far."""
    hours: float
    """Up to the last checkpoint, with loading and compiling."""

    @classmethod
    def of(cls, insights: dict[str, Any], state: dict[str, Any]) -> "Spent | None":
        """None for a run that has taken no step, or has no count of its work."""
        work, seconds = insights.get("data", {}).get("work"), insights.get("seconds", {})
        if not work or not seconds.get("steps"):
            return None
        return cls(work, seconds["steps"] * state["max_steps"] / state["global_step"], sum(seconds.values()) / 3600)

    @property
    def rate(self) -> float:
        """FLOP/s in the optimizer steps, over all ranks."""
        return _of_steps(self.work["flops"]) / self.step_seconds

    @property
    def share_of_peak(self) -> float | None:
        return self.rate / self.work["peak"] if self.work["peak"] else None

    @property
    def share_of_rates(self) -> float | None:
        """Of its busiest engine's. Where only FLOPs were counted, that is the share of the peak."""
        least = self.work.get("least_seconds")
        return _of_steps(least) / self.step_seconds if least else self.share_of_peak

    @property
    def dollars(self) -> float | None:
        price = price_list().prices.get(self.work["instance"])
        return self.hours * self.work["nodes"] * price.dollars if price else None


def _of_steps(by_phase: dict[str, float]) -> float:
    return sum(by_phase.get(phase, 0.0) for phase in STEP_PHASES)
