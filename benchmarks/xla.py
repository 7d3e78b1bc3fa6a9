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
import torch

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
from neuron_po.planning.cost import Cost
from neuron_po.planning.demand import Demand
from neuron_po.planning.setup import Setup, prepare
from neuron_po.planning.work import count_work

MOST_PAIRS = 512
SHAPE_OVERRIDE = r"(?:shape|context|scored_tokens|train.gradient_checkpointing)=[^ ]*[\w\]]"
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

    def advised(self) -> list[str]:
        """The overrides that `plan` asks for where an example is too long, and then those that it advises."""
        setup, overrides = self.setup(), []
        try:
            setup.with_room_for(setup.load_examples())
        except neuron_po.Refused as refusal:
            overrides = re.findall(SHAPE_OVERRIDE, str(refusal))
        setup = self.setup(*overrides)
        overrides += re.findall(SHAPE_OVERRIDE, advice(setup, Schedule(setup.load_examples())) or "")
        return list({override.partition("=")[0]: override for override in overrides}.values())


def device_work(run: DryRun, setup: Setup) -> dict[str, Any]:
    schedule, world = Schedule(setup.load_examples()), setup.layout.world
    examples, graphs = schedule.examples, run.train(schedule)
    flops, least, total = Counter[str](), Counter[str](), Cost()
    for graph in graphs:
        cost, calls = graph.cost, graph.calls.total() * world
        flops += {kind: count * calls for kind, count in cost.flops.items()}
        total += calls * Cost(cost.flops.total(), cost.elementwise, cost.bytes)
    for number in range(schedule.steps):
        step = [examples[member] for member in schedule[number].examples]
        least += least_flops(step, setup.model_spec.config, setup.job.lora.rank)
    assert setup.rates is not None
    pairs, seconds = len(examples.train), setup.rates.seconds(total)
    counted = setup.rates.seconds(sum(count_work(setup, Demand.of_data(schedule)).values(), Cost()))
    return {
        "pairs": pairs,
        "GFLOP_a_pair": round(total.flops / pairs / 1e9, 1),
        "times_the_least": round(total.flops / least.total(), 3),
        "parts": {kind: round(count / least.total(), 3) for kind, count in flops.items()},
        "parts_of_the_least": {kind: round(count / least.total(), 3) for kind, count in least.items()},
        "billion_elementwise_a_pair": round(total.elementwise / pairs / 1e9, 2),
        "core_ms_a_pair": {engine: round(1000 * world * time / pairs, 2) for engine, time in seconds.items()},
        "estimate_over_counted": {engine: round(counted[engine] / seconds[engine], 3) for engine in seconds},
        "graphs": [
            {
                "calls": dict(graph.calls),
                "GFLOP": round(graph.cost.flops.total() / 1e9),
                "million_elementwise": round(graph.cost.elementwise / 1e6),
                "MiB_moved": round(graph.cost.bytes / MIB),
                "MiB_all_reduced": round(graph.cost.reduced_bytes / MIB, 1),
                "instructions": graph.cost.instructions,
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
            shape = options.overrides or planner.advised()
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
        engine = Engine(setup.spec(setup.model_spec, trains=True), XlaBackend(setup.choice, replay), None)
        ids, seconds, state = np.arange(4), [], engine.load(torch.zeros(setup.model_spec.trainable_count))
        (chain,) = Passes(engine, setup.job.objective, True, Ranks()).prepare([Example(ids, [ids, ids + 1])]).chains
        for _ in range(BATCHES):
            started = time.thread_time()
            engine.accumulate(state, chain, np.ones((1, 2, 2)))
            seconds.append(time.thread_time() - started)
            xm.wait_device_ops()
        show({"replay": replay, "host_ms_a_batch": round(1000 * statistics.median(seconds[1:]), 1)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("host", help="the host's time for a batch, traced and replayed").set_defaults(run=host)
    counting = commands.add_parser(
        "work", help="the real graphs' work on each engine, and their FLOPs against the least"
    )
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
