"""How fast a run has gone and what it has cost, from the work and the seconds that it recorded."""

from dataclasses import dataclass
from typing import Any

from neuron_po.planning.prices import price_list
from neuron_po.runs.view import RunView


@dataclass(frozen=True)
class Spent:
    work: dict[str, Any]
    """As `describe_work` recorded it."""
    rate: float
    """FLOP/s in the optimizer steps, over all ranks."""
    hours: float
    """Up to the last checkpoint, with loading and compiling."""

    @classmethod
    def of(cls, run: RunView) -> "Spent | None":
        """None for a run that has taken no step, or is from a release that did not count its work."""
        work, seconds = run.insights.get("data", {}).get("work"), run.insights.get("seconds", {})
        if not work or not seconds.get("steps"):
            return None
        done = work["flops"]["steps"] * run.state["global_step"] / run.state["max_steps"]
        return cls(work, done / seconds["steps"], sum(seconds.values()) / 3600)

    @property
    def share_of_peak(self) -> float | None:
        return self.rate / self.work["peak"] if self.work["peak"] else None

    @property
    def dollars(self) -> float | None:
        price = price_list().prices.get(self.work["instance"])
        return self.hours * self.work["nodes"] * price.dollars if price else None


def cost_lines(run: RunView) -> dict[str, str]:
    """For a report: a label and a text for each of the two figures. Empty where the chip is not known."""
    spent, lines = Spent.of(run), {}
    if spent and spent.share_of_peak is not None:
        lines["Share of the peak"] = f"{spent.share_of_peak:.1%} ({spent.rate / 1e12:,.1f} TFLOP/s, padding included)"
    if spent and spent.dollars is not None:
        machine = f"{spent.work['nodes']} x {spent.work['instance']}"
        lines["Cost so far"] = (
            f"${spent.dollars:,.2f} for {spent.hours:.2f} h on {machine}, at prices of {price_list().prices_date}"
        )
    return lines
