"""What carries over to the chip, on the XLA stack: `python -m benchmarks.xla work DATA | host`."""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import neuron_po
from benchmarks import sets
from benchmarks.common import LLAMAS, MIB, STEP, show, tokenizer, write_config
from benchmarks.dry_run import DryRun
from benchmarks.least import least_flops
from neuron_po.data.schedule import Schedule
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.engine import Engine
from neuron_po.learner.launch import claim_process
from neuron_po.learner.passes import Passes
from neuron_po.planning.advice import advice
from neuron_po.planning.setup import Setup, prepare

MOST_PAIRS = 512
# Tracing costs the same at any width, and a narrow model keeps the plugin's own work out of the way.
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_key_value_heads": 8, "vocab_size": 49152}
BATCHES = 20


class Planner:
    """A job in launch/, on a model of its size."""

    def __init__(self, name: str, scratch: Path, overrides: list[str]) -> None:
        write_config(LLAMAS[name], scratch / name)
        self.path, self.rows = Path(__file__).parents[1] / f"launch/{name}.yaml", scratch / "rows.json"
        self.overrides = [f"model={scratch / name}", f"dataset.train={self.rows}", *overrides]
        self.shipped = prepare(neuron_po.load_job(self.path, self.overrides), planning=True)
        self.batch = STEP * self.shipped.layout.data

    def take(self, rows: list[sets.Row]) -> None:
        """As many as make whole steps."""
        if len(rows) < self.batch:
            sys.exit(f"A step takes {self.batch} pairs, and there are {len(rows)}.")
        self.rows.write_text(json.dumps(rows[len(rows) % self.batch :]))

    def setup(self, *overrides: str) -> Setup:
        job = neuron_po.load_job(self.path, [*self.overrides, f"train.batch_size={self.batch}", *overrides])
        return prepare(job, planning=True, renderer=self.shipped.renderer)

    def advised_shape(self) -> list[str]:
        """The job's row, doubled until it cuts no example; then `plan`'s advice, if that is a shape."""
        row = self.shipped.job.shape[1]
        while (examples := (setup := self.setup(f"shape=[1,{row}]")).load_examples()).was_cut.any():
            row *= 2
        advised = re.findall(r"(?:shape|context)=\S+", advice(setup, Schedule(examples)) or "")
        return advised or [f"shape=[1,{row}]"]


def device_work(run: DryRun, setup: Setup) -> dict[str, Any]:
    schedule, layout = Schedule(setup.load_examples()), setup.layout
    examples, graphs = schedule.examples, run.train(schedule)
    real, least = Counter[str](), Counter[str]()
    for graph in graphs:
        real += {kind: flops * graph.calls.total() * layout.world for kind, flops in graph.cost.flops.items()}
    for number in range(schedule.steps):
        step = [examples[member] for member in schedule[number].examples]
        least += least_flops(step, setup.model_spec.config, setup.job.lora.rank)
    # The frozen matmuls cost the same for every slot, so they tell how many slots hold a distinct token.
    useful = least["frozen"] / real["frozen"]
    parts = {kind: real[kind] * useful for kind in least} | {"padding": real.total() * (1 - useful)}
    return {
        "pairs": len(examples.train),
        "GFLOP_a_pair": round(real.total() / len(examples.train) / 1e9, 1),
        "least_GFLOP_a_pair": round(least.total() / len(examples.train) / 1e9, 1),
        "times_the_least": round(real.total() / least.total(), 3),
        "parts": {kind: round(flops / least.total(), 3) for kind, flops in parts.items()},
        "parts_of_the_least": {kind: round(flops / least.total(), 3) for kind, flops in least.items()},
        "graphs": [
            {
                "calls": dict(graph.calls),
                "GFLOP": round(graph.cost.flops.total() / 1e9),
                "instructions": graph.cost.instructions,
                "MiB_all_reduced": round(graph.cost.reduced_bytes / MIB, 1),
            }
            for graph in graphs
        ],
    }


def work(options: argparse.Namespace, scratch: Path) -> None:
    loaded = {name: sets.load(name, options.data, tokenizer(), options.pairs) for name in options.sets}
    for name in options.jobs:
        planner, runs = Planner(name, scratch, options.overrides), {}
        for set_name, rows in loaded.items():
            planner.take(rows)
            shape = options.overrides or planner.advised_shape()
            setup = planner.setup(*shape)
            if setup.format not in runs:
                runs[setup.format] = DryRun(setup)
            show({"job": name, "set": set_name, "with": shape} | device_work(runs[setup.format], setup))


def host(options: argparse.Namespace, scratch: Path) -> None:
    import torch_xla.core.xla_model as xm

    from neuron_po.backends.xla import XlaBackend
    from neuron_po.data.examples import Example

    write_config(LLAMAS["llama-3.2-1b"] | NARROW, scratch)
    for replay in (False, True):
        job = {"type": "dpo", "model": scratch, "backend": "xla", "shape": [1, 32], "replay": replay}
        setup = prepare(neuron_po.load_job(job))
        engine = Engine(setup.spec(setup.model_spec, trains=True), XlaBackend(setup.choice, replay), None, None)
        ids, seconds = np.arange(4), []
        (chain,) = Passes(engine, setup.job.objective, True, Ranks()).prepare([Example(ids, [ids, ids + 1])]).chains
        for _ in range(BATCHES):
            started = time.thread_time()
            engine.accumulate(chain, np.ones((1, 2, 2)))
            seconds.append(time.thread_time() - started)
            xm.wait_device_ops()
        show({"replay": replay, "host_ms_a_batch": round(1000 * statistics.median(seconds[1:]), 1)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("host", help="the host's time for a batch, traced and replayed").set_defaults(run=host)
    counting = commands.add_parser("work", help="the real graphs' matmul FLOPs, against the least possible")
    counting.set_defaults(run=work)
    counting.add_argument("data", type=Path)
    counting.add_argument("--jobs", nargs="+", choices=LLAMAS, default=list(LLAMAS))
    pair_sets = [name for name in sets.SETS if name != "ranked"]
    counting.add_argument("--sets", nargs="+", choices=pair_sets, default=pair_sets)
    counting.add_argument("--pairs", type=int, default=MOST_PAIRS, help="the most of a set; whole steps are taken")
    counting.add_argument("--overrides", nargs="+", default=[], help="in place of the advice: 'shape=[1,2048]'")
    options = parser.parse_args()
    claim_process()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NEURON_PO_HOME"] = scratch
        options.run(options, Path(scratch))


if __name__ == "__main__":
    main()
