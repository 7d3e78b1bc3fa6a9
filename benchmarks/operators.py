"""Where a run's time goes on the CPU: `python -m benchmarks.operators DATA SET [PAIRS]`."""

import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import sets
from benchmarks.common import MODEL, STEP, show, tokenizer
from neuron_po.data.schedule import Schedule
from neuron_po.distributed.ranks import Ranks
from neuron_po.learner.device import open_device
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.launch import claim_process
from neuron_po.learner.learner import Learner
from neuron_po.learner.open import open_model
from neuron_po.planning.setup import Setup
from neuron_po.training.reference import ReferenceScores
from neuron_po.training.steps import Steps

LISTED = 14


class Stopwatch(TorchDispatchMode):
    """Each operator's time on the calling thread, with matmuls told apart by their sizes."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.rank = setup.job.lora.rank
        self.frozen = {frozenset((target.inputs, target.outputs)) for target in setup.model_spec.targets}
        self.seconds, self.calls, self.flops = Counter[str](), Counter[str](), Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.thread_time()
        result = func(*args, **kwargs or {})
        seconds, name = time.thread_time() - started, func.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "addmm", "bmm"):
            name = self._product(*args[-2:])
            self.flops[name] += 2 * result.numel() * args[-2].shape[-1]
        self.seconds[name] += seconds
        self.calls[name] += 1
        return result

    def _product(self, left: torch.Tensor, right: torch.Tensor) -> str:
        if left.dim() == 3:
            return "attention's matmuls"
        if frozenset(right.shape) in self.frozen:
            return "frozen matmuls"
        return "LoRA's matmuls" if self.rank in (*left.shape, *right.shape) else "the head's matmuls"


def main(scratch: Path) -> None:
    rows = sets.load(sys.argv[2], Path(sys.argv[1]), tokenizer(), int(sys.argv[3]) if sys.argv[3:] else STEP)
    (scratch / "rows.json").write_text(json.dumps(rows))
    job = {"type": "dpo", "model": MODEL, "backend": "cpu", "dataset": {"train": scratch / "rows.json"}}
    model = open_model(job)
    schedule = Schedule(model.setup.load_examples())
    reference = ReferenceScores(schedule)
    with open_device(Graphs(model.setup, Ranks())) as device:
        learner = Learner.on(model, device, trains=True)
        with Stopwatch(model.setup) as watch:
            reference.compute(learner, "profile", lambda: None)
            steps = Steps(schedule, learner, reference)
            for number in range(schedule.steps):
                steps.train(number)
    show({"seconds_in_operators": round(watch.seconds.total(), 2), "calls": watch.calls.total()})
    for name, seconds in watch.seconds.most_common(LISTED):
        rate = {"GFLOP_s": round(watch.flops[name] / seconds / 1e9)} if name in watch.flops else {}
        show({"operator": name, "share": round(seconds / watch.seconds.total(), 3), "calls": watch.calls[name]} | rate)


if __name__ == "__main__":
    claim_process()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NEURON_PO_HOME"] = folder
        main(Path(folder))
