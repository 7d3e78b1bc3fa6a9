"""LLaMA-Factory's data sets, which dataset_info.json describes, and its templates."""

import os
from pathlib import Path

from neuron_po.job import documents
from neuron_po.job.documents import Document
from neuron_po.job.importers import datasets, trainer
from neuron_po.job.importers.conversion import Conversion
from neuron_po.job.importers.datasets import DataSet

INFO = "dataset_info.json"
# template: (ours, its default system prompt). Most others are a model's own.
_TEMPLATES = {
    **dict.fromkeys(("chatml", "qwen3_nothink", "qwen3_5_nothink", "smollm", "yi"), ("chatml", None)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), ("gemma", None)),
    "qwen": ("chatml", "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "smollm2": ("chatml", "You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
    "zephyr": ("zephyr", "You are Zephyr, a helpful assistant."),
    "llama3": ("llama_3", None),
    "phi": ("phi_3", None),
    "empty": ("none", None),
}
_TEMPLATES_OF_NO_MODEL = ("default", "alpaca", "vicuna", "fewshot")
# their name for a column's role: ours
_ROLES = {
    **{role: role for role in ("prompt", "response", "messages", "system", "history", "tools", "chosen", "rejected")},
    "query": "context",
    "kto_tag": "label",
}
_EPOCHS = {"concat": None, "interleave_under": "first_exhausted", "interleave_over": "all_exhausted"}
_TAGS = {f"{name}_tag": name for name in ("role", "content", "user", "assistant", "system", "function")}
_TAGS["observation_tag"] = "tool"

DEFAULTS = {
    "dataset_dir": "data",
    "cutoff_len": 2048,
    "mix_strategy": "concat",
    "ignore_pad_token_for_loss": True,
    f"{INFO}:*.split": "train",
}
UNSUPPORTED = [
    ("mask_history ignore_pad_token_for_loss", trainer.ANSWERS_ONLY),
    ("add_tokens add_special_tokens new_special_tokens*", trainer.NEW_TOKENS),
    (f"{INFO}:*.columns.images {INFO}:*.columns.videos {INFO}:*.columns.audios", trainer.TEXT_ONLY),
    (
        f"tool_format split_special_tokens preserve_thinking {INFO}:*.folder",
        trainer.NOT_SUPPORTED,
    ),
]
IGNORED = [
    (
        "overwrite_cache preprocessing_batch_size streaming buffer_size tokenized_path data_shared_file_system",
        trainer.SPEED,
    ),
    ("use_fast_tokenizer init_special_tokens", "follows from the model and the template"),
    (
        "dataset_dir max_samples default_system enable_thinking mix_strategy interleave_probs train_on_prompt",
        trainer.IDLE,
    ),
    ("eval_on_each_dataset", trainer.RECORDS),
    ("media_dir image_* video_* audio_* crop_to_patches use_audio_in_video", "only text is trained"),
    (f"{INFO}:*.??_hub_url {INFO}:*.file_sha1", "not needed"),
]


def convert(config: Conversion) -> None:
    if not config.has("dataset") and not config.has("do_train"):
        config.refuse("dataset", "is missing, so this config trains nothing", unless="dataset.train")
    found = {key: _data_sets(config, key, ours) for key, ours in (("dataset", "train"), ("eval_dataset", "eval"))}
    data_sets = [*found["dataset"], *found["eval_dataset"]]
    datasets.set_layout(config, "dataset", data_sets)
    _mix(config, found["dataset"])
    datasets.set_sources(config, "dataset.train", found["dataset"], "dataset", "dataset_dir", "max_samples")
    datasets.set_sources(config, "dataset.eval", found["eval_dataset"], "eval_dataset", "dataset_dir", "max_samples")
    datasets.set_held_out_share(config, "val_size")
    if config.has("max_samples") and "dataset.train" in config.overrides:
        config.left_out["max_samples"] = "it limits the data sets that dataset.train replaces"

    _template(config, has_tools=any("tools" in data_set.columns for data_set in data_sets))
    trainer.set_length(config, "cutoff_len")
    config.set("dataset.overlong", "refuse", remark="it cuts a prompt and its answer in proportion, which a job cannot")
    if config.is_on("train_on_prompt") and config.result("type") == "sft":
        config.set("dataset.score_prompts", "always", "train_on_prompt")


def _mix(config: Conversion, data_sets: list[DataSet]) -> None:
    if len(data_sets) > 1 and (epoch := config.choice("mix_strategy", _EPOCHS, unless="dataset.train")):
        # Without probabilities, the data sets take turns.
        weights = trainer.comma_separated(config["interleave_probs"]) or ["1"] * len(data_sets)
        config.settled.add("mix_strategy")
        datasets.set_weights(config, "interleave_probs", data_sets, weights, epoch)
        config.origins.get("dataset.epoch", []).append("mix_strategy")


def _template(config: Conversion, has_tools: bool) -> None:
    name = config.text("template")
    ours, system = _TEMPLATES.get(name, ("model", None))
    if has_tools:
        ours, system = "model", None  # The named templates write no tools.
    if name in _TEMPLATES_OF_NO_MODEL or "dataset.chat_template" in config.overrides:
        why = f"{name} is not supported: add dataset.chat_template=chatml, or another name, or a Jinja file"
        config.refuse("template", why, unless="dataset.chat_template")
        system = None
    else:
        config.set("dataset.chat_template", ours, "template")
        if name and ours == "model":
            trainer.use_own_template(config, "template", name)

    if config.is_on("default_system"):
        config.set("dataset.system", config["default_system"], "default_system")
    elif system and not config.has("default_system"):
        config.set("dataset.system", system, "template")

    if ours == "model" and config.has("enable_thinking"):
        options = {"enable_thinking": config.is_on("enable_thinking")}
        config.set("dataset.chat_template_kwargs", options, "enable_thinking")


def _data_sets(config: Conversion, key: str, ours: str) -> list[DataSet]:
    names = trainer.comma_separated(config[key])
    if not names:
        return []
    if config["dataset_dir"] == "ONLINE":
        return [_data_set(config, name, {"hf_hub_url": name}, config.folder) for name in names]
    info = os.path.join(config.text("dataset_dir"), INFO)
    if (path := config.find_above(info)) is None:
        why = f"needs {info}, which is not here: add dataset_dir=FOLDER"
        config.refuse(key, f"{why}, or dataset.{ours}=FILE", unless=f"dataset.{ours}")
        return []
    entries = documents.read(path)
    if missing := [name for name in names if not isinstance(entries.get(name), dict)]:
        config.refuse(key, f"names {', '.join(missing)}, which {path} does not describe", unless=f"dataset.{ours}")
        return []
    return [_data_set(config, name, entries[name], path.parent) for name in names]


def _data_set(config: Conversion, name: str, entry: Document, folder: Path) -> DataSet:
    item = f"{INFO}:{name}"
    config.open_entry(item, entry, "columns", "tags")
    for tag, meaning in _TAGS.items():
        datasets.check_spelling(config, f"{item}.tags.{tag}", meaning, config[f"{item}.tags.{tag}"])
    used = ["hf_hub_url", "file_name", "subset", "split", "formatting", "ranking"]
    used += [*(f"tags.{tag}" for tag in _TAGS), *(f"columns.{role}" for role in _ROLES)]
    config.settled.update(f"{item}.{key}" for key in used)

    path = config.text(f"{item}.hf_hub_url")
    if not path and config.has(f"{item}.file_name"):
        path = str(folder / config.text(f"{item}.file_name"))
    datasets.refuse_random_draw(config, f"{item}.num_samples")
    options = {"name": config[f"{item}.subset"], "split": config[f"{item}.split"]}
    found = datasets.sources(config, item, path, **options, max_rows=config.count("max_samples"))
    return DataSet(found, _columns(config, item))


def _columns(config: Conversion, item: str) -> dict[str, str | None]:
    named = {role: config.text(f"{item}.columns.{theirs}") for theirs, role in _ROLES.items()}
    columns: dict[str, str | None] = {role: name for role, name in named.items() if name}
    if config.text(f"{item}.formatting") in ("sharegpt", "openai"):
        return {"messages": "conversations"} | columns
    columns = {"prompt": "instruction"} | columns
    if (columns["prompt"], columns.get("context")) == ("instruction", "input"):
        del columns["context"]  # joined to an instruction anyway
    elif "context" in columns and columns["prompt"] != "instruction":
        why = "would go before the prompt, and not after it: rename the two columns to instruction and input"
        config.refuse(f"{item}.columns.query", why, unless="dataset.columns")
    response = columns.pop("response", "output")
    if not config.is_on(f"{item}.ranking"):
        return columns | {"response": response}
    # Older releases list the answers in one column, best first.
    return columns if "chosen" in columns else columns | {"responses": response}
