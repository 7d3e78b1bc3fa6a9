"""`doctor --self-test`: train a tiny model on this machine's device as launch/ does, and compare it with the CPU."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, TypedDict

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from neuron_po.backends.selection import Choice, choose_backend
from neuron_po.errors import NeuronPoError, RunFailed
from neuron_po.files import write_json
from neuron_po.job import load_job
from neuron_po.learner.launch import launch_apart
from neuron_po.learner.precompile import fill_cache
from neuron_po.runs.view import RunView
from neuron_po.training.fit import fit

WORDS = [f"w{number}" for number in range(60)]
PAIRS = 16
TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}

Settings = dict[str, Any]


class Outcome(TypedDict):
    case: str
    passed: bool
    found: str


def self_test(backend: str) -> list[Outcome]:
    """For each case, its largest relative difference from the CPU in loss and gradient norm over four steps."""
    with tempfile.TemporaryDirectory(prefix="neuron-po-") as name:
        folder = Path(name)
        job = _write_job(folder)
        choice = choose_backend(load_job(job | {"backend": backend}))
        expected = _curve(job | {"backend": "cpu", "world_size": 1}, folder / "expected", precompiles=False)
        return [_compare(job, case, folder / str(number), expected) for number, case in enumerate(_cases(choice))]


def _cases(choice: Choice) -> list[Settings]:
    if choice.chip:
        most_ranks = choice.chip.workers_per_device
    else:
        most_ranks = 2 if choice.name == "cpu" else min(choice.devices or 1, 2)
    cases: list[Settings] = [
        {"backend": choice.name, "precision": "float32", "world_size": ranks, "tensor_parallel_size": ranks}
        for ranks in sorted({1, most_ranks})
    ]
    if choice.name == "xla":
        cases = [case | {"replay": replay} for replay in (False, True) for case in cases]
    if choice.precision == "bfloat16":
        cases.append(cases[-1] | {"precision": "bfloat16"})
    if choice.chip:
        # As the smaller job in launch/ runs.
        cases.append(cases[-1] | {"tensor_parallel_size": 1})
    return cases


def _compare(job: Settings, case: Settings, folder: Path, expected: torch.Tensor) -> Outcome:
    name = " ".join(f"{key}={str(value).lower()}" for key, value in case.items())
    try:
        curve = _curve(job | case, folder, precompiles=case["backend"] != "cpu")
    except NeuronPoError as error:
        return Outcome(case=name, passed=False, found=str(error))
    difference = float((curve / expected - 1).abs().max())
    return Outcome(case=name, passed=difference <= TOLERANCE[case["precision"]], found=f"differs by {difference:.1e}")


def _curve(settings: Settings, folder: Path, precompiles: bool) -> torch.Tensor:
    settings = settings | {"output_dir": str(folder / "run")}
    # A home of its own, so that no case reuses another's reference scores.
    variables = {"NEURON_PO_HOME": str(folder / "home")}
    ranks = settings["world_size"]
    if ranks > 1:
        write_json(job_file := folder / "job.json", settings)
        torchrun(ranks, ["precompile", str(job_file)], variables)
        torchrun(ranks, ["train", str(job_file), "--require-cache"], variables)
    else:
        if precompiles:
            launch_apart(fill_cache, load_job(settings), {}, ranks, variables)
        launch_apart(fit, load_job(settings), {"require_cache": True}, ranks, variables)
    run = RunView.read(folder / "run")
    return torch.tensor(run.values("loss") + run.values("grad_norm"))


def torchrun(ranks: int, words: list[str], variables: dict[str, str]) -> None:
    options = ["--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "neuron_po", *words]
    if subprocess.run(command, env=os.environ | variables, stdout=2).returncode:
        raise RunFailed(f"`{words[0]}` failed under torchrun. Its error is above; add it to the report.")


def _write_job(folder: Path) -> Settings:
    words = Tokenizer(
        models.WordLevel({word: number for number, word in enumerate(["</s>", *WORDS])}, unk_token="</s>")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder / "model")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = LlamaConfig(vocab_size=len(WORDS) + 1, num_hidden_layers=2, initializer_range=0.1, **sizes)
        LlamaForCausalLM(config).save_pretrained(folder / "model")
    draw = random.Random(0)
    rows = [
        {role: " " + " ".join(draw.choices(WORDS, k=draw.randint(4, 24))) for role in ("prompt", "chosen", "rejected")}
        for _ in range(PAIRS)
    ]
    (folder / "pairs.json").write_text(json.dumps(rows))
    return {
        "type": "dpo",
        "model": str(folder / "model"),
        "dataset": {"train": str(folder / "pairs.json")},
        "shape": [1, 128],
        "precision": "float32",
        "cache_dir": str(folder / "cache"),
        "train": {"batch_size": 8, "max_steps": 4, "learning_rate": 1e-3, "warmup_ratio": 0, "logging_steps": 1},
    }
