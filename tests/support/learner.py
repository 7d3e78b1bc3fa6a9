"""A user's own loop, on whatever backend and ranks this process has."""

import json
from pathlib import Path

from safetensors.torch import load_file

import neuron_po
from tests.support import plain


def check_loop(*jobs):
    for job in jobs:
        records = [json.loads(line) for line in Path(job["dataset"]["train"]).read_text().splitlines()]
        size, rate, log = job["train"]["batch_size"], job["train"]["learning_rate"], []
        batches = [records[start : start + size] for start in range(0, len(records), size)]
        with neuron_po.Learner(job) as learner:
            for step, batch in enumerate(batches):
                metrics = learner.forward_backward(batch)
                log.append(metrics | learner.optim_step(learning_rate=rate * (1 - step / len(batches))))
            learner.save("saved")
        losses, norms = ([entry[name] for entry in log] for name in ("loss", "grad_norm"))
        plain.Curve(losses, norms, load_file("saved/adapter_model.safetensors")).assert_close(plain.train(job), 1e-5)
