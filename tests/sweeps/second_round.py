"""Two rounds on a real model, with commands alone: a reward model, DPO, generate, rank, DPO again, evaluate.

    make sweep-second_round OPTIONS="PAIRS.json FOLDER"

PAIRS.json is a JSON list of preference pairs. Run it again with the same folder, and it goes on where it stopped.
"""

import argparse
import json
import os
import random
import shlex
from pathlib import Path

from neuron_po.cli import app
from neuron_po.learner.launch import claim_process


def run(command):
    print(f"\n$ neuron-po {command}", flush=True)
    app(shlex.split(command), prog_name="neuron-po", standalone_mode=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--train", type=int, default=40, help="Pairs for the reward model and the first round.")
    parser.add_argument("--prompts", type=int, default=16, help="Prompts for the second round.")
    parser.add_argument("--unseen", type=int, default=24, help="Pairs to evaluate on.")
    parser.add_argument("--tokens", type=int, default=24, help="The longest answer.")
    options = parser.parse_args()

    rows = [row for row in json.loads(options.pairs.read_text("utf-8")) if row["chosen"] != row["rejected"]]
    random.Random(0).shuffle(rows)
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    for name in ("train", "prompts", "unseen"):
        count = getattr(options, name)
        Path(f"{name}.json").write_text(json.dumps(rows[:count]))
        del rows[:count]
    job = {
        "type": "dpo",
        "model": options.model,
        "dataset": {"train": "train.json", "chat_template": "model"},
        "shape": [1, 512],
        "train": {"batch_size": 4, "learning_rate": 2e-4},
    }
    Path("job.json").write_text(json.dumps(job))

    claim_process()
    longest = f"--max-new-tokens {options.tokens}"
    run("train job.json type=reward output_dir=reward")
    run("train job.json output_dir=round-1")
    run(f"generate round-1 --prompts prompts.json -n 4 {longest} --output samples.jsonl")
    run("rank reward samples.jsonl --output ranked.jsonl")
    run("train job.json adapter=round-1/adapter dataset.train=ranked.jsonl dataset.answers=4 output_dir=round-2")
    run(f"evaluate round-1 round-2 --data unseen=unseen.json --judge reward {longest}")
    run("evaluate reward --data unseen=unseen.json --output reward.html")


if __name__ == "__main__":
    main()
