"""Load a random Llama-3.2-1B by shard on two ranks, and take a step: `python -m benchmarks.shard_memory`."""

import json
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import neuron_po
from benchmarks.common import LLAMAS, MIB, memory_field, run_command, write_config
from neuron_po.data.examples import Example
from neuron_po.distributed.mesh import is_a_rank
from neuron_po.distributed.ranks import Ranks
from neuron_po.learner.device import open_device
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.learner import Learner
from neuron_po.learner.open import Model
from neuron_po.planning.setup import describe_model

TOKENS = 512


def job_for(folder: str) -> neuron_po.Job:
    layout = {"backend": "cpu", "tensor_parallel_size": 2, "precision": "bfloat16", "shape": [1, TOKENS]}
    return neuron_po.load_job({"type": "dpo", "model": folder} | layout)


@contextmanager
def peak_anonymous() -> Iterator[list[int]]:
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], memory_field("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


def one_rank(folder: str) -> None:
    model = Model(job_for(folder))
    setup, ids = model.setup, np.random.RandomState(0).randint(1000, size=TOKENS // 4)
    with open_device(Graphs(setup, Ranks())) as device:
        before = memory_field("RssAnon")
        with peak_anonymous() as loading:
            learner = Learner.on(model, device, trains=True)
        (chain,) = learner.passes.prepare([Example(np.tile(ids, 2), [ids, ids[::-1]])]).chains
        with peak_anonymous() as stepping:
            learner.engine.accumulate(learner.state, chain, np.ones((1, 2, 2)))
            norm = learner.update(1e-4)
    size = (Path(folder) / "model.safetensors").stat().st_size
    sizes = {
        "checkpoint": size,
        "loading": loading[0] - before,
        "step": stepping[0] - before,
        "estimate": setup.memory.total,
    }
    print(
        json.dumps(
            {f"{name}_MiB": value // MIB for name, value in sizes.items()}
            | {"loading_share": sizes["loading"] / size, "norm": norm}
        )
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_config(LLAMAS["llama-3.2-1b"], Path(folder))
        shapes = describe_model(job_for(folder), "2026-01-01")[1].stored_shapes()
        weights = {
            name: torch.empty(shape).uniform_(-0.03, 0.03).add_(len(shape) == 1).bfloat16()
            for name, shape in shapes.items()
        }
        save_file(weights, Path(folder) / "model.safetensors")
        del weights
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
        print(run_command(*torchrun, "-m", __spec__.name, folder)[0])


if __name__ == "__main__":
    one_rank(sys.argv[1]) if is_a_rank() else main()
