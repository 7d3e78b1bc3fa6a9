"""Draw the lines that `make bench` printed: `python -m benchmarks.plot RESULTS docs/speed.png`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

results = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines() if line.startswith("{")]
pairs = [result for result in results if result.get("type") == "dpo"]
sets = list(dict.fromkeys(result["set"] for result in pairs))
figure = Figure(figsize=(3.4 * len(sets), 2), layout="constrained")
for axes, name in zip(figure.subplots(1, len(sets), squeeze=False)[0], sets, strict=True):
    own = [result for result in pairs if result["set"] == name and "padded" not in result["who"]]
    bars = axes.barh([one["who"] for one in own], [one["per_second"] for one in own], color=["#0072b2", "#999", "#999"])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set(title=f"{name} pairs", xlabel="pairs a second, on two CPU cores")
    axes.margins(x=0.25)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[2], dpi=100)
