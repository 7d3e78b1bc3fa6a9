"""How time and memory grow: `python -m benchmarks.growth steps BACKEND | pairs | rows | head | context | packing`.

The models are small and random, so that what grows with the data or the row is not hidden by the matmuls.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import neuron_po
from benchmarks.common import MIB, memory_field, show, train, write_config
from neuron_po.data.examples import Example
from neuron_po.data.pack.batches import build_chain
from neuron_po.data.pack.format import BatchFormat
from neuron_po.data.pack.packing import Packer
from neuron_po.learner.launch import claim_process

SMALL = {
    "model_type": "llama",
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
TINY = SMALL | {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2}
# Its activations are large, and cheap to make.
DEEP = SMALL | {"hidden_size": 32, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 1}
WORDS = ["the", "a", "of", "to", "in", "is", "it", "on"]


def make_job(
    folder: Path, config: dict[str, Any], pairs: int, words: int, vocabulary: int = 512, **changes: Any
) -> dict[str, Any]:
    """Prompts and answers of about `words` tokens, all with ids under 512."""
    write_config(config | {"vocab_size": vocabulary, "max_position_embeddings": 8192}, folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    draw = random.Random(0)
    rows = [
        {
            role: "".join(f" {word}" for word in draw.choices(WORDS, k=words))
            for role in ("prompt", "chosen", "rejected")
        }
        for _ in range(pairs)
    ]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    places = {"model": str(folder), "output_dir": str(folder / "run"), "cache_dir": str(folder / "cache")}
    data = {"dataset": {"train": str(folder / "pairs.jsonl")}}
    return {"type": "dpo", "backend": "cpu", "precision": "float32"} | places | data | changes


def runtime(job: dict[str, Any]) -> float:
    return neuron_po.train(job, overwrite=True).metrics["train_runtime"]


def steps(folder: Path) -> None:
    marks: list[tuple[float, int]] = []
    settings = {"batch_size": 4, "max_steps": 2000, "logging_steps": 10}
    job = make_job(folder, TINY, 64, 8, backend=sys.argv[2], shape=[1, 128], train=settings)
    neuron_po.train(job, on_log=lambda _: marks.append((time.process_time(), psutil.Process().memory_info().rss)))
    for first in (10, 100, 180):
        times, sizes = np.array(marks[first : first + 20]).T
        each = round(100 * float(np.median(np.diff(times))), 1)
        show({"from_step": 10 * first, "cpu_ms_a_step": each, "MiB": sizes[-1] // MIB})


def pairs(folder: Path) -> None:
    # The first run in a process is slow.
    runtime(make_job(folder, SMALL, 4, 21))
    for count in (128, 1280):
        show({"pairs": count, "seconds": round(runtime(make_job(folder, SMALL, count, 20)), 2)})


def rows(folder: Path) -> None:
    runtime(make_job(folder, SMALL, 4, 21))
    for tokens in (512, 1024, 2048, 4096):
        same = runtime(make_job(folder, SMALL, 64, 41, shape=[1, tokens]))
        filling = runtime(make_job(folder, SMALL, 8192 // tokens, tokens // 3 - 2, shape=[1, tokens]))
        show({"row": tokens, "short_pairs_seconds": round(same, 2), "row_long_pairs_seconds": round(filling, 2)})


def head(folder: Path) -> None:
    for height in (1, 4):
        job = make_job(folder, TINY, 8 * height, 41, 128_258, shape=[height, 1024])
        Path("/proc/self/clear_refs").write_text("5")
        runtime(job)
        whole = 8 * height * 84 * 128_258 * 4
        show({"rows": height, "peak_MiB": memory_field("VmHWM") // MIB, "one_copy_of_the_logits_MiB": whole // MIB})


def context(folder: Path) -> None:
    """One pair of almost 8,192 tokens: in rows of 1,024, and in one row."""
    for keys in ({"shape": [1, 1024], "context": 8192}, {"shape": [1, 8192]}):
        result = train(make_job(folder, DEEP, 1, 2725, **keys), folder)
        show(keys | {"peak_MiB": result["peak"] // MIB, "loss": result["losses"][0], "norm": result["norms"][0]})


def packing(folder: Path) -> None:
    """From a step's examples to its batches."""
    draw, format = np.random.RandomState(0), BatchFormat(1, 2048)
    for opening in (0, 1000):
        system = draw.randint(50_000, size=opening)
        for count in (32, 320, 3200):
            texts = [[draw.randint(50_000, size=draw.randint(5, 150)) for _ in range(3)] for _ in range(count)]
            step = [Example(np.concatenate([system, prompt]), answers) for prompt, *answers in texts]
            seconds = min(_packing_seconds(step, format) for _ in range(3))
            each = 1e6 * seconds / sum(example.size for example in step)
            show({"opening": opening, "pairs": count, "cpu_ms": round(1000 * seconds, 1), "us_a_token": round(each, 2)})


def _packing_seconds(step: list[Example], format: BatchFormat) -> float:
    started = time.process_time()
    for one in Packer(format).rounds(step):
        build_chain(format, step, one.rows_of(0, 1))
    return time.process_time() - started


if __name__ == "__main__":
    claim_process()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NEURON_PO_HOME"] = scratch
        {one.__name__: one for one in (steps, pairs, rows, head, context, packing)}[sys.argv[1]](Path(scratch))
