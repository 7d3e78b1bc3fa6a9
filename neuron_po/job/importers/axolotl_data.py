"""Axolotl's data sets, each with a `type` that names its columns and the format of its prompts."""

from neuron_po.job.importers import datasets, trainer
from neuron_po.job.importers.conversion import Conversion
from neuron_po.job.importers.datasets import DataSet

# Axolotl's other templates are copies of a model's own.
_TEMPLATES = {"chatml": "chatml", "llama3": "llama_3", "gemma": "gemma", "phi_3": "phi_3", "alpaca": "alpaca"}
_OVERLONG = {"drop": "drop", "truncate": "cut_end", "raise": "refuse"}
_PAIR = {"chosen": "chosen", "rejected": "rejected"}
# Types that use the chat template. type: {role: (the key that names its column, the default)}
_CHAT_TYPES: dict[str, dict[str, tuple[str, str]]] = {
    "chat_template": {"messages": ("field_messages", "messages")},
    "chat_template.default": {"prompt": ("field_messages", "messages")}
    | {role: (f"field_{role}", role) for role in _PAIR},
    "chat_template.argilla_chat": {role: (f"field_{role}", role) for role in _PAIR},
    "chat_template.argilla": {},
    "bradley_terry.chat_template": {"prompt": ("", "input")},
}
# Types such as chatml.intel: a template, then a layout. layout: its prompt column, if that must be named.
_LAYOUT_PROMPTS = {
    **dict.fromkeys(("default", "argilla_chat")),
    **dict.fromkeys(("prompt_pairs", "ultra"), "prompt"),
    "argilla": "instruction",
    "intel": "question",
    "icr": "input",
}
_TURN_FIELDS = {
    "message_field_role": "role",
    "message_field_content": "content",
    "message_field_training": "weight",
    "field_thinking": "reasoning",
}
_CUSTOM_FIELDS = {
    **{role: role for role in ("system", "prompt", "chosen", "rejected", "label")},
    "instruction": "prompt",
    "input": "context",
    "output": "response",
    "completion": "response",
}

DEFAULTS = {
    "*datasets.*.roles_to_train": ["assistant"],
    "*datasets.*.train_on_eo?": "turn",
    "*datasets.*.field_tools": "tools",
    "*datasets.*.field_system": "system",
}
UNSUPPORTED = [
    ("*datasets.*.roles_to_train *datasets.*.train_on_eo?", trainer.ANSWERS_ONLY),
    ("*datasets.*.message_field_training_detail", "is not supported: a turn is scored whole, or not at all"),
    ("tokens special_tokens.additional_special_tokens added_tokens_overrides", trainer.NEW_TOKENS),
    ("*datasets.*.field_tools *datasets.*.field_system", "is not supported: rename the field"),
    (
        """pretraining_dataset dataset_shard_* min_sample_len fix_untrained_tokens
        *datasets.*.shards* *datasets.*.drop_system_message *datasets.*.input_transform *datasets.*.conversation
        *datasets.*.split_thinking""",
        trainer.NOT_SUPPORTED,
    ),
]
REPLACEABLE = [
    ("tokenizer_use_mistral_common", "dataset.chat_template=model"),
    ("dataset_exact_deduplication", "dataset.drop=duplicates"),
]
IGNORED = [
    (
        """dataset_prepared_path dataset_keep_in_memory skip_prepare_dataset num_dataset_shards_to_save streaming*
        push_dataset_to_hub *datasets.*.preprocess_shards pad_to_sequence_len eval_sample_packing sample_packing_*
        multipack_real_batches""",
        trainer.SPEED,
    ),
    ("tokenizer_type tokenizer_use_fast tokenizer_legacy tokenizer_save_jinja_files", "follows from the model"),
    ("*datasets.*.ds_type", "follows from the file's name"),
    ("*datasets.*.trust_remote_code", "a data set's own code is never run"),
    ("special_tokens.pad_token special_tokens.unk_token", "padding is never scored"),
    ("eot_tokens", "the end of a turn follows from the template"),
    ("shuffle_merged_datasets shuffle_before_merging_datasets", "train.shuffle decides the order"),
    ("chat_template chat_template_jinja", "each data set's type sets its own format"),
    ("*datasets.*.message_field_* *datasets.*.message_property_mappings *datasets.*.roles", "recognised without it"),
    ("*datasets.*.field_thinking *datasets.*.template_thinking_key", "reasoning goes where the template reads it"),
    ("max_prompt_len", trainer.IDLE),
]


def convert(config: Conversion) -> None:
    train = [_data_set(config, item) for item in config.open_list("datasets")]
    test = [_data_set(config, item) for item in config.open_list("test_datasets")]
    datasets.set_layout(config, "datasets", train + test)
    datasets.set_sources(config, "dataset.train", train, "datasets")
    datasets.set_sources(config, "dataset.eval", test, "test_datasets")
    datasets.set_held_out_share(config, "val_set_size")
    if not train:
        config.set("dataset.chat_template", _chat_template(config, ""), "chat_template")

    trainer.set_length(config, "sequence_len")
    if overlong := config.choice("excess_length_strategy", _OVERLONG, unless="dataset.overlong"):
        # Axolotl splits a long `completion` text into pieces, which a job cannot.
        splits = any("text" in data_set.columns for data_set in train + test)
        config.set("dataset.overlong", "refuse" if splits else overlong, "excess_length_strategy")
    for name in ("bos_token", "eos_token"):
        if config.has(key := f"special_tokens.{name}"):
            config.set(f"dataset.special_tokens.{name}", config[key], key)
    if config.is_on("train_on_inputs") and config.result("type") == "sft":
        config.set("dataset.score_prompts", "always", "train_on_inputs")
    config.leave_out(trainer.IDLE, "train_on_inputs")


def _data_set(config: Conversion, item: str) -> DataSet:
    keys = {name: f"{item}.{name}" for name in ("name", "split", "revision")}
    options = {name: config[key] for name, key in keys.items()}
    found = datasets.sources(config, item, config.text(f"{item}.path"), config[f"{item}.data_files"], **options)
    config.settled.update([*keys.values(), f"{item}.path", f"{item}.data_files"])
    _check_turns(config, item)
    layout = _custom_layout if isinstance(config[f"{item}.type"], dict) else _named_layout
    return DataSet(found, *layout(config, item), _also_read(config, config.text(f"{item}.type")))


def _also_read(config: Conversion, kind: str) -> tuple[str, ...]:
    """Which of the columns `system` and `tools` a type's prompt strategy reads."""
    family, _, layout = kind.partition(".")
    if kind == "chat_template" and config.result("type") == "sft":
        return "system", "tools"
    has_system = family in ("chatml", "llama3") and layout != "argilla_chat"
    return ("system",) if has_system or family == "bradley_terry" or kind == "chat_template.argilla" else ()


def _named_layout(config: Conversion, item: str) -> tuple[dict[str, str | None], str | None]:
    """The columns and the template that a data set's type stands for."""
    key = f"{item}.type"
    kind = config.text(key)
    config.settled.add(key)
    if kind == "chat_template" and config.result("type") == "dpo":
        kind = "chat_template.default"
    family, _, layout = kind.partition(".")

    if kind in _CHAT_TYPES:
        columns: dict[str, str | None] = {}
        for role, (field, default) in _CHAT_TYPES[kind].items():
            columns[role] = config.text(f"{item}.{field}") or default
            config.settled.add(f"{item}.{field}")
        config.leave_out(trainer.IDLE, *(f"{item}.field_{name}" for name in ("messages", *_PAIR)))
        return columns, _chat_template(config, f"{item}.")
    if family in ("chatml", "llama3") and layout in _LAYOUT_PROMPTS:
        prompt = _LAYOUT_PROMPTS[layout]
        return ({"prompt": prompt} if prompt else {}), _TEMPLATES[family]
    if kind == "alpaca":
        return {"prompt": "instruction", "response": "output"}, "alpaca"
    if kind == "completion":
        config.settled.add(f"{item}.field")
        return {"text": config.text(f"{item}.field") or "text"}, "none"
    if kind in ("", "passthrough.default") and config.is_on("rl"):
        return {}, "auto"
    why = f"{kind or 'for tokenized data'} is not supported; to read the data in another format"
    config.refuse(key, f"{why}, add dataset.chat_template=...", unless="dataset.chat_template")
    return {}, None


def _custom_layout(config: Conversion, item: str) -> tuple[dict[str, str | None], str | None]:
    config.open(f"{item}.type")
    columns: dict[str, str | None] = {}
    for field, role in _CUSTOM_FIELDS.items():
        if config.has(key := f"{item}.type.field_{field}"):
            columns[role] = config.text(key)
            config.settled.add(key)

    why = "is not supported: write the format as a Jinja file, and add dataset.chat_template=FILE"
    for name in ("format", "no_input_format", "system_format", "system_prompt"):
        if config.is_on(key := f"{item}.type.{name}"):
            config.refuse(key, why, unless="dataset.chat_template")
        config.leave_out("empty", key)
    if not config.is_on("rl") and not config.has(f"{item}.type.format"):
        config.refuse(f"{item}.type", f"with Axolotl's default format {why}", unless="dataset.chat_template")
    for name in ("prompt", "chosen", "rejected", "completion"):
        if config.text(key := f"{item}.type.{name}_format") and config[key] != f"{{{name}}}":
            config.refuse(key, why, unless="dataset.chat_template")
        config.leave_out("changes nothing", key)

    # The formats get the system column only if they ask for it, and those were refused.
    if config.is_on("rl") and "dataset.chat_template" not in config.overrides:
        columns.pop("system", None)
    return columns, "none"


def _chat_template(config: Conversion, prefix: str) -> str | None:
    """A data set's own keys, under `prefix`, win over the config's."""
    prefix = prefix if config.has(f"{prefix}chat_template") or config.has(f"{prefix}chat_template_jinja") else ""
    key, jinja = f"{prefix}chat_template", f"{prefix}chat_template_jinja"
    name = config.text(key)
    if config.has(jinja) and name in ("", "jinja"):
        if "{" in config.text(jinja):
            config.refuse(jinja, "is not supported inline: save it as a file, and give that", "dataset.chat_template")
        config.settled.update((key, jinja))
        return None if "{" in config.text(jinja) else config.locate(config.text(jinja))
    if name and name not in _TEMPLATES and name != "tokenizer_default" and key not in config.settled:
        trainer.use_own_template(config, key, name)
    config.settled.add(key)
    config.leave_out(trainer.IDLE, jinja)
    return _TEMPLATES.get(name, "model")


def _check_turns(config: Conversion, item: str) -> None:
    for name, meaning in _TURN_FIELDS.items():
        datasets.check_spelling(config, f"{item}.{name}", meaning, config[f"{item}.{name}"])
    trained = set(map(str, trainer.as_list(config[f"{item}.roles_to_train"])))
    if "assistant" in trained and trained <= set(datasets.TURN_SPELLINGS["assistant"]):
        config.leave_out("only the assistant's turns are ever scored", f"{item}.roles_to_train")
    for key in (f"{item}.message_property_mappings", f"{item}.roles"):
        if isinstance(config[key], dict):
            for meaning, spellings in config[key].items():
                if spellings != meaning:
                    datasets.check_spelling(config, key, meaning, spellings)
