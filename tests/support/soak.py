"""Kill runs at seeded random moments, and compare each final result with an unbroken run's.

For a long soak: `python -m tests.support.soak [KILLS]`.
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests import conftest  # noqa: F401  (keeps every library on this machine)
from tests.support import plain, tiny
from tests.support.processes import cli, start, wait_until

# A kill follows the first sight of one of these in the run's folder, after a random delay.
LANDMARKS = {
    "reference pass": ("run.json", 0.08),
    "steps": ("reference.safetensors", 0.5),
    "saving": (".neuron_po.scratch/checkpoint-[246]", 0.02),
    "export": (".neuron_po.scratch/adapter", 0.08),
}


def outcome(folder):
    return plain.log_of(folder)[:-1], [
        (folder / name).read_bytes() for name in ("adapter/adapter_model.safetensors", "merged/model.safetensors")
    ]


def run(zoo, folder, kills, seed):
    """Return how many kills landed in each phase."""
    draw, landed, expected = random.Random(seed), Counter(), {}
    settings = {
        "train__num_train_epochs": 2,
        "train__shuffle": True,
        "train__save_steps": 2,
        "train__eval_steps": 4,
        "lora__dropout": 0.1,
    }
    for trial in range(3 * kills):
        if landed.total() == kills:
            break
        objective, ranks, tensor = case = draw.choice(
            [("dpo", 2, 2), ("kto", 2, 1), *[("dpo", 0, 1), ("kto", 0, 1)] * (kills > 4)]
        )
        made = tiny.job(
            zoo,
            folder,
            objective,
            **settings,
            dataset__eval=0.2,
            packaging="model_and_adapter",
            tensor_parallel_size=tensor,
        )
        if case not in expected:
            cli("train", made, f"output_dir={folder / 'unbroken'}", "--overwrite", ranks=ranks)
            expected[case] = outcome(folder / "unbroken")
        output, phase = folder / f"run-{trial}", list(LANDMARKS)[trial % len(LANDMARKS)]
        words, options = (
            ("train", made, f"output_dir={output}"),
            {"ranks": ranks, "env": {"NEURON_PO_HOME": folder / f"home-{trial}"}},
        )
        running, (landmark, delay) = start(*words, **options), LANDMARKS[phase]
        wait_until(lambda: seen(output, landmark) or not running.processes[0].is_alive())  # noqa: B023
        time.sleep(draw.uniform(0, delay))
        for process in running.processes if draw.random() < 0.5 else [draw.choice(running.processes)]:
            process.kill()
        landed[phase] += -9 in running.wait(None).statuses
        cli(*words, **options)
        assert outcome(output) == expected[case], (trial, case, phase)
    return landed


def seen(folder, pattern):
    try:
        return any(folder.glob(pattern))
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        os.environ["NEURON_PO_HOME"] = f"{name}/home"
        print(
            "All bit-identical after these kills:",
            dict(run(tiny.Zoo(Path(name)), Path(name), int(sys.argv[1]) if sys.argv[1:] else 100, seed=1)),
        )
