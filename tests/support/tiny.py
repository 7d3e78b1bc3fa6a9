"""Tiny random models, two kinds of tokenizer, and data to go with them."""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = "the a cat dog sat ran on under red blue it is now yes no what why good bad very small big sun rain".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_BOS = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
WINDOW = 6
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"head_dim": 16},
    "granite": {
        "logits_scaling": 4.0,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
    },
    "phi3": {"sliding_window": WINDOW},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 8,
    },
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MIXED_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
MORE_FAMILIES = {
    "gemma3_text": {"head_dim": 8, "query_pre_attn_scalar": 8, "final_logit_softcapping": 2.0, **_MIXED_WINDOWS},
    "smollm3": {"no_rope_layers": [1, 0]},
    "olmo2": {},
    "olmo3": _MIXED_WINDOWS,
    "ministral": {"head_dim": 8, **_MIXED_WINDOWS},
    "ministral3": {"head_dim": 8},
    "mixtral": _EXPERTS,
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
    "gpt_oss": {"head_dim": 8, "intermediate_size": 12, **_EXPERTS, **_MIXED_WINDOWS},
}
NINE_HEADS = {
    "hidden_size": 36,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": 50,
    "vocab_size": 331,
}


def make_tokenizer(kind):
    """`bpe` is byte-level, with ChatML and no BOS; `base` has no template; `pieces` adds a BOS, like SentencePiece."""
    corpus = [" ".join(WORDS), " ".join(reversed(WORDS))] * 4
    if kind == "pieces":
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.Metaspace(prepend_scheme="first"),
            decoders.Metaspace(prepend_scheme="first"),
        )
        alphabet = [chr(code) for code in (10, *range(33, 127))]
        core.train_from_iterator(
            corpus,
            trainers.BpeTrainer(
                special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
            ),
        )
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        return PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=WITH_BOS
        )
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|endoftext|>"] + ["<|im_start|>", "<|im_end|>"] * (kind == "bpe")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        corpus,
        trainers.BpeTrainer(vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=special[-1], chat_template=CHATML if kind == "bpe" else None
    )


class Zoo:
    def __init__(self, folder):
        self.folder, self.made = folder, 0
        self.tokenizer, self.model, self.adapter = cache(make_tokenizer), cache(self._model), cache(self._adapter)

    def _place(self, name):
        self.made += 1
        return self.folder / f"{name}-{self.made}"

    def _model(self, family="llama", tokenizer="bpe", seed=0, shard_size="1GB", **changes):
        tokenizer, path = self.tokenizer(tokenizer), self._place(family)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
        tokens = {
            "vocab_size": len(tokenizer),
            "eos_token_id": tokenizer.eos_token_id,
            "bos_token_id": None,
            "pad_token_id": None,
        }
        config = AutoConfig.for_model(
            family, **{"num_hidden_layers": 2} | sizes | tokens | (FAMILIES | MORE_FAMILIES).get(family, {}) | changes
        )
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            # Biases and norms too: at their usual zeros and ones, a wrong slice would not show.
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.1)
        model.save_pretrained(path, max_shard_size=shard_size)
        tokenizer.save_pretrained(path)
        return str(path)

    def _adapter(self, model, seed=1, **changes):
        torch.manual_seed(seed)
        config = LoraConfig(
            **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | changes
        )
        path = self._place("adapter")
        get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(path)
        return str(path)


def rows(kind="dpo", count=14, seed=0):
    draw = random.Random(seed)

    def text(least, most):
        return "".join(f" {word}" for word in draw.choices(WORDS, k=draw.randint(least, most)))

    made = [
        {"prompt": f"{number}{text(3, 12)}", "chosen": f" yes{text(1, 9)}", "rejected": f" no{text(1, 9)}"}
        for number in range(count)
    ]
    if kind in ("dpo", "reward"):
        return made
    labels = [draw.random() < 0.6 for _ in made]
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if label else "rejected"]}
        | ({"label": label} if kind == "kto" else {})
        for row, label in zip(made, labels, strict=True)
    ]


def write_rows(path, content):
    path.write_text("".join(json.dumps(row) + "\n" for row in content), encoding="utf-8")
    return str(path)


# Plain strings stay plain, so that a reference can tokenize them in one line, and sizes are exact.
PINNED = {"literal": True, "exact_split": True, "cut_to_row": True}


def job(zoo, folder, type, todays_defaults=False, **changes):
    made = {
        "type": type,
        "model": zoo.model(),
        "output_dir": str(folder / "run"),
        "cache_dir": str(folder / "cache"),
        "backend": "cpu",
        "precision": "float32",
        "shape": [1, 64],
        "dataset": {"train": write_rows(folder / f"{type}.jsonl", rows(type))},
        "lora": {} if changes.get("adapter") else {"rank": 4, "alpha": 8},
        "train": {
            "batch_size": 4,
            "learning_rate": 2e-3,
            "warmup_ratio": 0,
            "lr_scheduler_type": "linear",
            "shuffle": False,
            "logging_steps": 1,
        },
    }
    for key, value in changes.items():
        section, _, name = key.rpartition("__")
        if section == "dataset" and isinstance(value, list) and isinstance(value[0], dict) and "path" not in value[0]:
            value = write_rows(folder / f"{name}-{len(list(folder.glob('*.jsonl')))}.jsonl", value)
        (made.setdefault(section, {}) if section else made)[name] = value
    if not todays_defaults and isinstance(made["dataset"], dict):
        made["dataset"] = PINNED | made["dataset"]
    return made


def rewind(folder, step):
    """Leave a finished run as if it had been killed after the checkpoint of `step`."""
    record = json.loads((Path(folder) / "run.json").read_text())
    (Path(folder) / "run.json").write_text(json.dumps(record | {"finished": False}))
    shutil.rmtree(Path(folder) / "adapter")
    for checkpoint in Path(folder).glob("checkpoint-*"):
        if int(checkpoint.name.partition("-")[2]) > step:
            shutil.rmtree(checkpoint)
    names = json.loads((Path(folder) / ".neuron_po.files").read_text())
    (Path(folder) / ".neuron_po.files").write_text(
        json.dumps([name for name in names if (Path(folder) / name).exists()])
    )
