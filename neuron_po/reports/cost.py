"""How fast a run has gone and what it has cost, from the work and the seconds that it recorded."""

from neuron_po.planning.prices import price_list
from neuron_po.planning.spent import Spent
from neuron_po.runs.view import RunView

_ENGINES = {"matmul": "matmuls", "elementwise": "elementwise work", "memory": "memory bandwidth"}


def bounding_engine(seconds: dict[str, float]) -> str:
    return _ENGINES[max(seconds, key=seconds.__getitem__)]


def cost_lines(run: RunView) -> dict[str, str]:
    """For a report: a label and a text for each of the two figures. Empty where the chip is not known."""
    spent, lines = Spent.of(run.insights, run.state), {}
    if spent and spent.share_of_peak is not None:
        lines["Share of the peak"] = f"{spent.share_of_peak:.1%} ({spent.rate / 1e12:,.1f} TFLOP/s, padding included)"
    if spent and spent.dollars is not None:
        machine = f"{spent.work['nodes']} x {spent.work['instance']}"
        lines["Cost so far"] = (
            f"${spent.dollars:,.2f} for {spent.hours:.2f} h on {machine}, at prices of {price_list().prices_date}"
        )
    return lines
