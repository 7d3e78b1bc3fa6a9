"""Every objective's curve against an earlier release's, under the job.yaml that the release resolved.

make sweep-releases OPTIONS="CHECKOUT_OF_THE_RELEASE [NAME ...]"
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

import neuron_po
from neuron_po import console
from neuron_po.objectives.pair_losses import PAIR_LOSSES
from tests.support import tiny
from tests.support.data import assistant, user

TOLERANCE = 1e-6
TRAIN_ALL = """
import json, sys, neuron_po
for job in json.load(sys.stdin):
    try:
        neuron_po.train(job)
    except neuron_po.Refused as error:
        print(job["output_dir"], "is refused by the release:", error)
"""


def cases():
    """Plain strings for a chat model, a held-out fraction, cuts and every default that the job leaves out."""
    pairs = tiny.rows(count=20)
    ranked = [
        {
            "prompt": row["prompt"],
            "responses": [row["chosen"], row["rejected"], " it is", " why"],
            "scores": [3, 0, 2, 1],
        }
        for row in pairs
    ]
    chats = [
        {"messages": [user(row["prompt"]), assistant(row["chosen"]), user("why"), assistant(row["rejected"])]}
        for row in pairs
    ]
    scored = [
        {"prompt": row["prompt"], "completion": row["chosen"], "score": place % 5} for place, row in enumerate(pairs)
    ]
    made = {f"dpo {name}": ("dpo", {"loss__type": name}) for name in PAIR_LOSSES}
    return made | {
        "dpo mixed": ("dpo", {"loss__type": ["sigmoid", "sft"], "loss__ld_alpha": 0.5}),
        "dpo moving reference": ("dpo", {"loss__sync_ref_model": True, "loss__ref_model_sync_steps": 2}),
        "dpo two of four": ("dpo", {"dataset__train": ranked}),
        "dpo three of four": ("dpo", {"dataset__train": ranked, "dataset__answers": 3}),
        "dpo template": ("dpo", {"dataset__chat_template": "model", "shape": [1, 40]}),
        "kto": ("kto", {}),
        "kto unpaired apo": ("kto", {"loss__type": "apo_zero_unpaired"}),
        "kto chats": (
            "kto",
            {"dataset__train": [row | {"label": n % 3 > 0} for n, row in enumerate(chats)], "shape": [1, 64]},
        ),
        "reward": ("reward", {"shape": [1, 32], "loss__center_rewards_coefficient": 0.1}),
        "reward regression": ("reward", {"dataset__train": scored, "dataset__columns": {"score": "score"}}),
        "sft": ("sft", {}),
        "sft chats": ("sft", {"dataset__train": chats, "shape": [1, 64]}),
    }


def job_of(zoo, folder, objective, changes):
    folder.mkdir()
    job = tiny.job(zoo, folder, objective, todays_defaults=True, **{"shape": [1, 24], "dataset__eval": 0.2} | changes)
    rate = {} if objective == "sft" else {"learning_rate": 2e-3}
    return job | {"train": {"batch_size": 4, "num_train_epochs": 2, "logging_steps": 1} | rate}


def distance(first, second):
    """The largest difference in a loss or a gradient's norm, relative where that is above 1, and in a weight."""
    logs = [json.loads((run / "trainer_state.json").read_text())["log_history"][:-1] for run in (first, second)]
    curve = max(
        abs(old[key] - new[key]) / max(abs(old[key]), 1)
        for old, new in zip(*logs, strict=True)
        for key in old.keys() & {"loss", "eval_loss", "grad_norm", "learning_rate"}
    )
    old, new = (load_file(run / "adapter/adapter_model.safetensors") for run in (first, second))
    return curve, max(float((old[name] - new[name]).abs().max()) for name in old)


def main(release, *names):
    console.err.quiet = True
    with tempfile.TemporaryDirectory() as scratch:
        root, worst = Path(scratch), 0.0
        os.environ["NEURON_PO_HOME"] = str(root / "home")
        zoo = tiny.Zoo(root)
        jobs = {name: job_of(zoo, root / name, *case) for name, case in cases().items() if not names or name in names}
        subprocess.run(
            [sys.executable, "-B", "-c", TRAIN_ALL],
            input=json.dumps(list(jobs.values())).encode(),
            env=os.environ | {"PYTHONPATH": os.path.abspath(release)},
            cwd=root,
            stderr=subprocess.DEVNULL,
            check=True,
        )
        for name in jobs:
            old, new = root / name / "run", root / name / "again"
            neuron_po.train(old / "job.yaml", overrides={"output_dir": str(new)})
            curve, weights = distance(old, new)
            print(f"{name:24} curve {curve:.1e}  weights {weights:.1e}")
            worst = max(worst, curve)
    return worst > TOLERANCE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
