"""The self-test's cases: tiny jobs that together meet all the code that runs on a device."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from neuron_po.backends.eager import head_block
from neuron_po.backends.selection import Choice

Settings = dict[str, Any]

VOCABULARY, PAIRS, LONG_ROW = 61, 16, 512
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_SOFT_CAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
_MODELS: dict[str, Settings] = {
    "llama": {"model_type": "llama"},
    "wide": {"model_type": "llama"},
    "gemma": {"model_type": "gemma2", "head_dim": 16, "sliding_window": 8} | _SOFT_CAPS,
    "mixture": {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
_JOB = {
    "type": "dpo",
    "shape": [1, 128],
    "precision": "float32",
    "train": {"batch_size": 8, "max_steps": 4, "learning_rate": 1e-3, "logging_steps": 1},
}


@dataclass(frozen=True)
class Case:
    name: str
    on_device: Settings
    """Overrides that must not change the result, and so are left out on the CPU."""
    on_both: Settings = field(default_factory=dict)
    model: str = "llama"
    under_torchrun: bool = False
    equals: str | None = None
    """An earlier case that gives the expected result, in place of the CPU."""


def layout_cases(choice: Choice) -> list[Case]:
    """The quick form: one job on each layout of one chip's ranks."""
    layouts: list[Settings] = [
        {"backend": choice.name, "precision": "float32", "world_size": ranks, "tensor_parallel_size": ranks}
        for ranks in sorted({1, _ranks(choice)})
    ]
    if choice.name == "xla":
        layouts = [layout | {"replay": replay} for replay in (False, True) for layout in layouts]
    if choice.precision == "bfloat16":
        layouts.append(layouts[-1] | {"precision": "bfloat16"})
    if _ranks(choice) > 1:
        layouts.append(layouts[-1] | {"tensor_parallel_size": 1})
    # The last runs as the smaller job in launch/ does.
    return [
        Case(_named(layout), layout, under_torchrun=layout is layouts[-1] and _ranks(choice) > 1) for layout in layouts
    ]


def feature_cases(choice: Choice) -> list[Case]:
    """In float32, where a wrong result stands out from rounding, and with the model sharded."""
    device = {"backend": choice.name, "world_size": _ranks(choice), "tensor_parallel_size": _ranks(choice)}
    long_row, checkpointing = {"shape": [1, LONG_ROW]}, {"train.gradient_checkpointing": True}
    dropout = {"lora.dropout": 0.1}
    sft = {"type": "sft", "dataset.columns": {"response": "chosen"}}
    vocabulary_lora = {"lora.target_modules": ["embed_tokens", "v_proj", "lm_head"]}
    return [
        Case("KTO", device, {"type": "kto"}),
        Case("reward head", device, {"type": "reward"}),
        Case("SFT with trained token rows", device, sft | {"lora.trainable_tokens": [3, 40]}),
        Case("sliding window and soft caps", device, model="gemma"),
        Case("experts, their LoRA and the router loss", device, {"loss.router_aux_loss_coef": 0.1}, "mixture"),
        Case("nf4", device, {"quantization": "nf4"}),
        Case("int8", device, {"quantization": "int8"}),
        Case("context", device | {"shape": [1, 32], "context": 96, "compile": False}),
        Case("causal blocks", device | long_row),
        Case(
            "several head blocks, with LoRA on the embedding and the head", device | long_row, vocabulary_lora, "wide"
        ),
        Case("gradient checkpointing", device | checkpointing),
        Case("dropout", device | dropout),
        Case("dropout with gradient checkpointing", device | dropout | checkpointing, equals="dropout"),
        Case("sampling", device, {"rollout": {"max_new_tokens": 8, "slots": 4, "temperature": 0.8, "top_p": 0.9}}),
    ]


def _ranks(choice: Choice) -> int:
    if choice.chip:
        return choice.chip.workers_per_device
    return 2 if choice.name == "cpu" else min(choice.devices or 1, 2)


def _named(settings: Settings) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def base_job(model: str, choice: Choice, folder: Path) -> Settings:
    """Writes the model and its data into `folder`, unless they are there."""
    # More than two of the head's blocks on each rank.
    wide = _ranks(choice) * (2 * head_block(choice) // LONG_ROW + 100)
    if not (folder / model).exists():
        words = ["</s>", *(f"w{number}" for number in range(1, wide if model == "wide" else VOCABULARY))]
        _write_model(_MODELS[model], words, folder / model)
        _write_pairs(words[1:], folder / f"{model}.json")
    paths = {"model": str(folder / model), "dataset": {"train": str(folder / f"{model}.json")}}
    return _JOB | paths | {"cache_dir": str(folder / "cache")}


def _write_model(settings: Settings, words: list[str], folder: Path) -> None:
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0]).save_pretrained(folder)
    tokens = {"vocab_size": len(words), "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(num_hidden_layers=2, initializer_range=0.1, **tokens, **_SIZES, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _write_pairs(words: list[str], path: Path) -> None:
    draw = random.Random(0)
    records = [
        {role: " " + " ".join(draw.choices(words, k=draw.randint(4, 24))) for role in ("prompt", "chosen", "rejected")}
        for _ in range(PAIRS)
    ]
    path.write_text(json.dumps(records))
