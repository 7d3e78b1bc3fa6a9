"""What a case of the self-test does on its ranks."""

import random
from pathlib import Path
from typing import Any

import torch

from neuron_po.backends.eager import Backend
from neuron_po.diagnostics.cases import VOCABULARY
from neuron_po.distributed.ranks import Ranks
from neuron_po.job import Job, load_job
from neuron_po.learner.device import open_device
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.learner import Learner
from neuron_po.learner.open import open_model
from neuron_po.runs.view import RunView
from neuron_po.training.fit import fit

Measurement = dict[str, Any]
PROMPTS = 12


def measure(job: Job, ranks: Ranks) -> Measurement:
    """A job with `rollout` samples, and any other trains. Both rely on `precompile`."""
    if job.rollout:
        return _sample(job, ranks)
    fit(job, ranks, require_cache=True)
    return read_curve(Path(job.output_dir)) if ranks.is_main else {}


def measure_each(_: Job, ranks: Ranks, jobs: dict[str, Any]) -> dict[str, Measurement]:
    return {name: measure(load_job(job), ranks) for name, job in jobs.items()}


def read_curve(folder: Path) -> Measurement:
    run = RunView.read(folder)
    return {"curve": run.values("loss") + run.values("grad_norm")}


def _sample(job: Job, ranks: Ranks) -> Measurement:
    draw, model = random.Random(0), open_model(job)
    prompts = [[1, 2, 3, *draw.choices(range(1, VOCABULARY), k=draw.randint(1, 20))] for _ in range(PROMPTS)]
    with open_device(Graphs(model.setup, ranks)) as device:
        answers = Learner.on(model, device).complete(prompts, range(PROMPTS), job.sampling)
        return {
            "token_ids": [answer.token_ids for answer in answers],
            "logprobs": [answer.logprobs for answer in answers],
            "cache_in_place": _writes_in_place(device.backend),
        }


def _writes_in_place(backend: Backend) -> bool | None:
    """Whether a donated buffer is reused, or copied at every token. None where the runtime does not tell."""
    write = backend.program(lambda cache, index, values: (backend.scatter(cache, 1, index, values),))
    cache = backend.donated(torch.zeros(4, 128))
    before = backend.address(cache)
    (after,) = write(cache, backend.put(torch.zeros(4, 1, dtype=torch.int64)), backend.put(torch.ones(4, 1)))
    after.cpu()
    return None if before is None else backend.address(after) == before
