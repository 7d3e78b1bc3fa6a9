"""Whether GRPO and online DPO raise demo-grpo's reward on unseen prompts, and how bfloat16 parts sampler and trainer.

make sweep-on_policy OPTIONS="FOLDER --seeds 0 1 2"
"""

import argparse
import json
from pathlib import Path

import numpy as np

import neuron_po
from neuron_po.learner.launch import claim_process


def gain(folder, type, seed):
    overrides = {"type": type, "train.seed": seed, "output_dir": str(folder / f"{type}-{seed}")}
    run = neuron_po.train("demo-grpo", overrides=overrides)
    (found,) = neuron_po.evaluate(run)["runs"][0]["sets"].values()
    figures = {key: found[key] for key in ("verdict", "judged", "win_rate", "reward_before", "reward_after")}
    return {"type": type, "seed": seed} | figures


def gap(precision):
    """Between the log-probabilities of drawn tokens and those that scoring gives them."""
    from neuron_po.data.examples import Example
    from neuron_po.engine.programs import COLUMNS

    with neuron_po.Learner("demo-grpo", overrides={"precision": precision}) as learner:
        examples = learner.model.setup.load_examples()
        prompts = [examples[number].prompt for number in examples.eval[:16]]
        answers = learner.complete(prompts, range(len(prompts)), learner.job.sampling)
        listed = [Example(prompt, [np.array(one.token_ids)]) for prompt, one in zip(prompts, answers, strict=True)]
        scored = learner.passes.score_all(learner.state, listed, "Scoring", learner.job.sampling.max_new_tokens).sums
    gaps = np.concatenate(
        [one.logprobs - own[0, COLUMNS:][: len(one.logprobs)] for one, own in zip(answers, scored, strict=True)]
    )
    return {
        "precision": precision,
        "tokens": len(gaps),
        "rms": float(np.sqrt((gaps**2).mean())),
        "most": float(np.abs(gaps).max()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--types", nargs="*", default=["grpo", "dpo"])
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--precisions", nargs="*", default=["float32", "bfloat16"])
    options = parser.parse_args()
    claim_process()
    for precision in options.precisions:
        print(json.dumps(gap(precision)), flush=True)
    for seed in options.seeds:
        for type in options.types:
            print(json.dumps(gain(options.folder, type, seed)), flush=True)
