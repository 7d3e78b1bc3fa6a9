"""Train with the TRL of this interpreter: `python trl_peer.py REQUEST`. Imports nothing of neuron-po."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def run(request: dict[str, Any], rows: list[dict], step: int, micro: int) -> dict[str, Any]:
    config, trainer_class = (
        (trl.KTOConfig, trl.KTOTrainer) if request["type"] == "kto" else (trl.DPOConfig, trl.DPOTrainer)
    )
    settings = config(
        output_dir=request["scratch"],
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=step // micro,
        num_train_epochs=1,
        learning_rate=request["learning_rate"],
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        bf16=request["precision"] == "bfloat16",
        use_cpu=True,
        max_length=1024,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **({"pad_to_multiple_of": request["pad_to"]} if request.get("pad_to") else {}),
    )
    trainer = trainer_class(
        model=AutoModelForCausalLM.from_pretrained(request["model"], dtype=getattr(torch, request["precision"])),
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(request["model"]),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    # The same start and the same order as ours, so that the curves can be compared.
    set_peft_model_state_dict(trainer.model, load_file(request["start"]))
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    started = time.perf_counter()
    trainer.train()
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "seconds": time.perf_counter() - started,
        "losses": [one["loss"] for one in log],
        "norms": [one["grad_norm"] for one in log],
    }


def main() -> None:
    path = Path(sys.argv[1])
    request = json.loads(path.read_text())
    if probe := request.get("probe"):
        rows = request["rows"][: probe["pairs"]]
        # Not timed: the first run in a process is slow.
        run(request, request["rows"][-2:], 2, 2)
        seconds = {micro: run(request, rows, len(rows), micro)["seconds"] for micro in probe["sizes"]}
        result: dict[str, Any] = {"micro": min(seconds, key=lambda micro: seconds[micro]), "tried": seconds}
    else:
        result = run(request, request["rows"], min(request["step"], len(request["rows"])), request["micro"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    path.write_text(json.dumps(result | {"version": trl.__version__, "peak": peak}))


if __name__ == "__main__":
    main()
