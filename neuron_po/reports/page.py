"""report.html: one file that works offline, for one run or several overlaid."""

import html
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader
from plotly.offline import get_plotlyjs

from neuron_po.reports.cost import cost_lines
from neuron_po.reports.differences import cautions, differing_settings
from neuron_po.reports.findings import findings
from neuron_po.runs.view import RunView

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more for a sweep.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933", "#999999")
CHARTS = {
    "Reward": ("reward",),
    "Answer length (tokens)": ("completions/mean_length",),
    "Share of answers cut off": ("completions/clipped_ratio",),
    "Share of prompts with equal rewards": ("frac_reward_zero_std",),
    "Loss": ("loss",),
    "Rewards of the training answers": (
        "rewards/chosen",
        "rewards/rejected",
        "min_reward",
        "mean_reward",
        "max_reward",
    ),
    "Margin of chosen over rejected": ("rewards/margins", "margin"),
    "Accuracy": ("rewards/accuracies", "accuracy"),
    "Token accuracy": ("mean_token_accuracy",),
    "Log-probabilities": ("logps/chosen", "logps/rejected"),
    "Entropy per token": ("entropy",),
    "KL from the reference": ("kl", "kl_unclamped"),
    "Gradient norm": ("grad_norm",),
    "Examples per second": ("throughput",),
}
PHASES = {
    "load": "loading",
    "compile": "compiling",
    "reference": "reference pass",
    "closing": "first and last evaluation",
}
_DASHES = ("solid", "dash", "dot")
templates = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=lambda name: ".html" in str(name),
    trim_blocks=True,
    lstrip_blocks=True,
)


def _curves(runs: list[RunView], metrics: tuple[str, ...]) -> list[dict[str, Any]]:
    traces, is_overlay = [], len(runs) > 1
    for number, run in enumerate(runs):
        logged = [metric for metric in metrics if run.values(metric)]
        for place, metric in enumerate(logged):
            # Colour tells runs apart where there are several, and metrics where there is one.
            colour = COLOURS[(number if is_overlay else place) % len(COLOURS)]
            part = metric.rpartition("/")[2].replace("_", " ") if len(logged) > 1 else ""
            label = f"{html.escape(run.name) if is_overlay else ''} {part}".strip()

            steps, values = run.series(metric)
            line = {"color": colour, "dash": _DASHES[place if is_overlay else 0]}
            mode = "lines" if len(steps) > 1 else "markers"
            style: dict[str, Any] = {"mode": mode, "line": line, "marker": {"color": colour}}
            traces.append({"x": steps, "y": values, "name": label or "train"} | style)

            steps, values = run.series(f"eval_{metric}")
            diamond = {"color": colour, "symbol": "diamond-open", "size": 8}
            style = {"mode": "markers", "marker": diamond}
            if steps:
                traces.append({"x": steps, "y": values, "name": f"{label} held out".strip()} | style)
    return traces


def _charts(runs: list[RunView]) -> list[dict[str, Any]]:
    charts = [{"title": title, "axis": "step", "data": _curves(runs, metrics)} for title, metrics in CHARTS.items()]
    times, lengths = [], []
    for number, run in enumerate(runs):
        bar = {"type": "bar", "name": html.escape(run.name), "marker": {"color": COLOURS[number % len(COLOURS)]}}
        seconds, sizes = run.insights["seconds"], run.insights["data"]["lengths"]
        times.append(
            bar
            | {"orientation": "h", "y": [PHASES.get(phase, phase) for phase in seconds], "x": list(seconds.values())}
        )
        lengths.append(
            bar
            | {"x": [(place + 0.5) * sizes["bin_width"] for place in range(len(sizes["counts"]))], "y": sizes["counts"]}
        )
    charts += [
        {"title": "Where the time went", "axis": "seconds", "data": times},
        {"title": "Example lengths", "axis": "tokens", "data": lengths},
    ]
    return [chart for chart in charts if chart["data"]]


def render(runs: list[RunView], sweep: dict[str, Any] | None = None) -> str:
    """Of a `sweep`'s trials, all are drawn and only the best is described."""
    return templates.get_template("report.html.jinja").render(
        runs=runs,
        sweep=sweep,
        # A legend of many runs would fill each chart.
        has_one_key=len(runs) > 2,
        colours=COLOURS,
        described=[run for run in runs if not sweep or run.name == sweep["best"]],
        settings=differing_settings([run.job for run in runs]) if len(runs) > 1 else {},
        cautions=cautions(runs) if len(runs) > 1 else [],
        charts=_charts(runs),
        findings=findings,
        cost_lines=cost_lines,
        plotly=get_plotlyjs(),
    )
