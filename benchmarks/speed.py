"""neuron-po beside TRL, in turns: `python -m benchmarks.speed DATA`. Prints a JSON line for each run and each set."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import neuron_po
from benchmarks import sets
from benchmarks.common import MIB, MODEL, STEP, run_command, show, tokenizer, train
from benchmarks.least import least_flops
from neuron_po.data.schedule import Schedule
from neuron_po.learner.launch import claim_process
from neuron_po.model.weights.adapter import start_values
from neuron_po.model.weights.adapter_files import save_tensors
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import Setup, prepare

OURS, LEARNING_RATE = "neuron-po", 5e-4
PARTS = [*sets.SETS, "kto"]
# Examples a step: fewer where they are long, so that `make bench` takes half an hour on two cores.
BATCH = {"short": STEP, "dialogue": 16, "long": 8, "system": 4, "ranked": 4, "kto": STEP}
PEER_MICRO_BATCH = {"short": 4, "dialogue": 1, "long": 1, "system": 1, "ranked": 4, "kto": 8}
# The micro-batches that a peer tries with --search. Larger ones need over 12 GiB.
MICRO_BATCHES = {"short": (1, 2, 4, 8, 16), "dialogue": (1, 2, 4), "long": (1, 2, 4), "system": (1,)}
MICRO_BATCHES |= {"ranked": MICRO_BATCHES["short"], "kto": MICRO_BATCHES["short"][1:]}
JOB_KEYS: dict[str, dict[str, Any]] = {
    "system": {"shape": [1, 2048]},
    "ranked": {"dataset": {"answers": 4}},
    "kto": {"type": "kto"},
}
Result = dict[str, Any]


def matmul_peak(dtype: torch.dtype) -> float:
    """FLOP/s of the model's largest product, again and again in a warm cache."""
    left, right = torch.randn(1024, 576, dtype=dtype), torch.randn(576, 1536, dtype=dtype)
    out, count, started = left @ right, 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < 1.5:
        torch.mm(left, right, out=out)
        count += 1
    return 2 * 1024 * 576 * 1536 * count / seconds


def useful_flops(setup: Setup) -> float:
    """Three passes through the frozen matmuls for each distinct token of a step, and the head for scored ones."""
    schedule = Schedule(setup.load_examples())
    steps = [[schedule.examples[member] for member in schedule[number].examples] for number in range(schedule.steps)]
    counts = [least_flops(step, setup.model_spec.config, setup.job.lora.rank) for step in steps]
    return sum(count["frozen"] + count["head"] for count in counts)


def rows_of(part: str, count: int, options: argparse.Namespace) -> list[sets.Row]:
    rows = sets.load("short" if part == "kto" else part, options.data, tokenizer(), count, options.first)
    if len(rows) < count:
        sys.exit(f"The {part} set has {len(rows)} rows, and {count} are needed. Lower --steps or --batch.")
    if part != "kto":
        return rows
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if place % 2 else "chosen"], "label": place % 2 == 0}
        for place, row in enumerate(rows)
    ]


@dataclass
class Comparison:
    """One set, on which all train from the same adapter and in the same order."""

    part: str
    options: argparse.Namespace
    scratch: Path

    def __post_init__(self) -> None:
        batch = self.options.batch or BATCH[self.part]
        self.rows, path = rows_of(self.part, self.options.steps * batch, self.options), self.scratch / "rows.json"
        path.write_text(json.dumps(self.rows))
        settings = {"batch_size": batch, "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant"}
        self.job: dict[str, Any] = {"type": "dpo", "model": MODEL, "backend": "cpu"} | JOB_KEYS.get(self.part, {})
        self.job["dataset"] = self.job.get("dataset", {}) | {"train": str(path)}
        self.job["train"] = settings | {"shuffle": False, "logging_steps": 1}
        self.setup = prepare(neuron_po.load_job(self.job))
        start = start_values(self.setup.model_spec, Weights(MODEL), seed=0)
        save_tensors(self.setup.model_spec, start, self.scratch / "start.safetensors")

    def _ask_peer(self, python: str, **request: Any) -> Result:
        # TRL takes a ranking as all of its pairs.
        rows = sets.as_pairs(self.rows) if self.part == "ranked" else self.rows
        request |= {"type": self.job["type"], "model": MODEL, "precision": self.setup.choice.precision}
        request |= {"rows": rows, "step": len(rows) // self.options.steps, "learning_rate": LEARNING_RATE}
        path = self.scratch / "request.json"
        path.write_text(json.dumps(request))
        _, peak = run_command(python, "-P", Path(__file__).with_name("trl_peer.py"), path)
        return json.loads(path.read_text()) | {"peak": peak}

    def _peer(self, python: str) -> Callable[[], Result]:
        micro = PEER_MICRO_BATCH[self.part]
        if self.options.search:
            tried = self._ask_peer(python, tried=MICRO_BATCHES[self.part])
            show({"set": self.part} | tried)
            micro = tried["micro"]
        return partial(self._ask_peer, python, micro=micro)

    def _ours(self, who: str, source: Path | None = None) -> Callable[[], Result]:
        return lambda: {"who": who} | train(self.job, self.scratch, source)

    def run(self) -> None:
        contestants = [self._ours(OURS), *map(self._peer, self.options.trl)]
        if self.options.before and self.part != "ranked":
            contestants.append(self._ours("neuron-po, before", self.options.before.absolute()))
        results: dict[str, list[Result]] = {}
        peaks = []
        for number in range(self.options.rounds):
            peaks.append(matmul_peak(getattr(torch, self.setup.choice.precision)))
            # Each goes first in turn, so that a machine that drifts favours none.
            first = number % len(contestants)
            for contestant in contestants[first:] + contestants[:first]:
                result = contestant()
                results.setdefault(result["who"], []).append(result)
                show({"set": self.part, "round": number + 1} | result)
        show(self._summary(results, statistics.median(peaks)))

    def _summary(self, results: dict[str, list[Result]], peak: float) -> Result:
        speeds = {who: _spread([len(self.rows) / one["seconds"] for one in runs]) for who, runs in results.items()}
        memory = {who: _spread([one["peak"] // MIB for one in runs]) for who, runs in results.items()}
        summary = {"set": self.part, "precision": self.setup.choice.precision, "examples": len(self.rows)}
        summary |= {"per_second": speeds, "peak_MiB": memory, "matmul_peak_GFLOP_s": round(peak / 1e9)}
        if self.job["type"] == "dpo":
            rate = useful_flops(self.setup) * speeds[OURS]["median"] / len(self.rows)
            summary["share_of_the_matmul_peak"] = round(rate / peak, 3)
        if peers := [who for who in results if who.startswith("TRL")]:
            fastest = max(peers, key=lambda who: speeds[who]["median"])
            summary["times_the_fastest_trl"] = round(speeds[OURS]["median"] / speeds[fastest]["median"], 2)
            summary["share_of_its_memory"] = round(memory[OURS]["median"] / memory[fastest]["median"], 2)
        return summary


def _spread(values: list[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that `python -m benchmarks.sets` filled")
    parser.add_argument("--trl", nargs="*", default=[sys.executable], metavar="PYTHON", help="one for each TRL version")
    parser.add_argument("--before", type=Path, metavar="CHECKOUT", help="also time another version of neuron-po")
    parser.add_argument("--sets", nargs="+", default=["short", "dialogue", "long"], choices=PARTS)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--batch", type=int, help="examples a step")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--search", action="store_true", help="search for each TRL's best micro-batch")
    parser.add_argument("--first", action="store_true", help="take each set's first rows, and not its last")
    options = parser.parse_args()
    claim_process()
    for part in options.sets:
        with tempfile.TemporaryDirectory() as scratch:
            Comparison(part, options, Path(scratch)).run()


if __name__ == "__main__":
    main()
