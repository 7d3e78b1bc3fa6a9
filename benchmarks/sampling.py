"""Sampling beside transformers' batched generation, and a GRPO step beside TRL's: `python -m benchmarks.sampling DATA`.

Each contestant runs in a process of its own. No time includes loading.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import sets
from benchmarks.common import MIB, MODEL, run_command, show, tokenizer

PROMPTS, ANSWERS, NEW_TOKENS, LEARNING_RATE = 8, 4, 64, 1e-4

Settings = dict[str, Any]


def shortness(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs within nearly every group, so that none is skipped."""
    return [-len(ids) + sum(ids) % 7 / 10 for ids in completion_ids]


def _timed(work: Callable[[], int]) -> Settings:
    """`work` returns how many tokens it sampled."""
    started, cpu_started = time.perf_counter(), time.process_time()
    tokens = work()
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "tokens": tokens,
    }


def _job(settings: Settings, type: str) -> Settings:
    rollout = {"n": ANSWERS, "max_new_tokens": NEW_TOKENS}
    job = {"type": type, "model": MODEL, "backend": "cpu", "precision": settings["precision"], "rollout": rollout}
    return job | ({"shape": [1, settings["row_tokens"]]} if settings["row_tokens"] else {})


def our_sampling(settings: Settings) -> Settings:
    import neuron_po

    with neuron_po.Learner(_job(settings, "sft")) as learner:

        def work() -> int:
            return sum(
                len(ids) for one in learner.sample(settings["prompts"], logprobs=True) for ids in one["token_ids"]
            )

        return _timed(work)


def our_slot_use(settings: Settings) -> Settings:
    """Answers of very different lengths, on fewer slots than there are answers."""
    import neuron_po

    with neuron_po.Learner(_job(settings, "sft")) as learner:
        found = learner.sample(settings["prompts"], max_new_tokens=4 * NEW_TOKENS, slots=PROMPTS, logprobs=True)
        lengths, use = [len(ids) for one in found for ids in one["token_ids"]], learner.engine.sampler.use
    return {"shortest": min(lengths), "longest": max(lengths), "working_share": use.working / use.total}


def _stock_model(settings: Settings) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, settings["precision"]))


def transformers_sampling(settings: Settings) -> Settings:
    model, chats = _stock_model(settings), [record["prompt"] for record in settings["prompts"]]
    texts = tokenizer().apply_chat_template(chats, tokenize=False, add_generation_prompt=True)

    def work() -> int:
        inputs = tokenizer()(texts, return_tensors="pt", padding=True, padding_side="left")
        drawing = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "num_return_sequences": ANSWERS}
        written = model.generate(**inputs, **drawing)[:, inputs.input_ids.shape[1] :]
        return int(((written != tokenizer().eos_token_id).sum(1) + 1).clamp(max=NEW_TOKENS).sum())

    return _timed(work)


def our_grpo(settings: Settings) -> Settings:
    import neuron_po

    train = {"batch_size": PROMPTS, "max_steps": settings["steps"], "learning_rate": LEARNING_RATE, "logging_steps": 1}
    with tempfile.TemporaryDirectory() as folder:
        job = _job(settings, "grpo") | {"train": train, "output_dir": folder}
        *log, closing = neuron_po.train(job, settings["prompts"], reward=shortness).log_history
    tokens = PROMPTS * ANSWERS * sum(entry["completions/mean_length"] for entry in log)
    return {"seconds": closing["train_runtime"], "tokens": round(tokens)}


def trl_grpo(settings: Settings) -> Settings:
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=settings["micro_batch"],
            gradient_accumulation_steps=PROMPTS * ANSWERS // settings["micro_batch"],
            num_generations=ANSWERS,
            max_completion_length=NEW_TOKENS,
            max_steps=settings["steps"],
            learning_rate=LEARNING_RATE,
            gradient_checkpointing=False,
            bf16=settings["precision"] == "bfloat16",
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        data = Dataset.from_list(settings["prompts"])
        trainer = trl.GRPOTrainer(_stock_model(settings), shortness, config, data, peft_config=lora)

        def work() -> int:
            trainer.train()
            lengths = [entry.get("completions/mean_length", 0) for entry in trainer.state.log_history]
            return round(PROMPTS * ANSWERS * sum(lengths))

        return _timed(work)


CONTESTS = {"sampling": (our_sampling, transformers_sampling), "grpo": (our_grpo, trl_grpo), "slots": (our_slot_use,)}
TRL_MICRO_BATCH = {"short": 8, "system": 1}


def _apart(contestant: Callable[[Settings], Settings], settings: Settings) -> Settings:
    with tempfile.NamedTemporaryFile("w+") as file:
        json.dump(settings, file)
        file.flush()
        _, peak = run_command(sys.executable, "-m", "benchmarks.sampling", file.name, "--only", contestant.__name__)
        return json.loads(Path(file.name).read_text()) | {"peak_MiB": peak // MIB}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that `python -m benchmarks.sets` filled")
    parser.add_argument("--contests", nargs="+", default=list(CONTESTS), choices=list(CONTESTS))
    parser.add_argument("--sets", nargs="+", default=list(TRL_MICRO_BATCH), choices=list(TRL_MICRO_BATCH))
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--micro-batch", type=int, help="TRL's")
    parser.add_argument("--row-tokens", type=int, help="ours, in place of the default shape")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        if options.only.startswith("our"):
            from neuron_po.learner.launch import claim_process

            claim_process()
        options.data.write_text(json.dumps(globals()[options.only](json.loads(options.data.read_text()))))
        return
    for name in options.sets:
        prompts = [{"prompt": record["prompt"]} for record in sets.load(name, options.data, tokenizer(), PROMPTS)]
        settings = {"prompts": prompts, "precision": options.precision, "steps": options.steps}
        settings["row_tokens"] = options.row_tokens
        settings["micro_batch"] = options.micro_batch or TRL_MICRO_BATCH[name]
        for contest in [one for one in options.contests if one != "slots" or name == "short"]:
            results = {one.__name__: _apart(one, settings) for one in CONTESTS[contest]}
            ours, *peers = results.values()
            ratios = {"times_as_fast": round(peers[0]["seconds"] / ours["seconds"], 2)} if peers else {}
            show({"set": name, "precision": options.precision} | results | ratios)


if __name__ == "__main__":
    main()
