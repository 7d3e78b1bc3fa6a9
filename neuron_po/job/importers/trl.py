"""Configs for TRL's command line, with the defaults of TRL 1.20 and the keys of older releases too."""

from neuron_po.job.documents import Document
from neuron_po.job.importers import datasets, trainer, trl_online
from neuron_po.job.importers.conversion import Conversion, Tool, apply_tables, same_names
from neuron_po.job.importers.datasets import DataSet

_MARKS = {"model_name_or_path", "dataset_name", "datasets", "use_peft", "per_device_train_batch_size"}
# trainer: (the job's type, the default learning rate)
_TRAINERS = {
    "dpo": ("dpo", 1e-6),
    "kto": ("kto", 1e-6),
    "reward": ("reward", 1e-4),
    "sft": ("sft", 2e-5),
    "orpo": ("dpo", 1e-6),
    "cpo": ("dpo", 1e-6),
    "grpo": ("grpo", 1e-6),
    "rloo": ("grpo", 1e-6),
    "online_dpo": ("dpo", 5e-7),
}
# role: the column that TRL reads it from
_COLUMNS = {role: role for role in ("prompt", "chosen", "rejected", "messages", "label", "margin", "tools")}
_COLUMNS["response"] = "completion"
_SMOOTHED_ONLY_HERE = "sigmoid"
_SMOOTHED_BY_BOTH = {"robust", "exo_pair", "aot", "aot_unpaired", "udpo", "cpo", "simpo"}

RENAMED = {
    **trainer.RENAMED,
    "lora_r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "loss_type": "loss.type",
    **same_names("loss", "beta loss_weights label_smoothing ld_alpha discopop_tau simpo_gamma cpo_alpha"),
    **same_names("loss", "f_divergence_type f_alpha_divergence_coef use_weighting router_aux_loss_coef"),
    **same_names("loss", "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps"),
    **same_names("loss", "desirable_weight undesirable_weight center_rewards_coefficient"),
    **same_names("dataset", "max_prompt_length max_completion_length"),
    "dataset_num_proc": "dataset.num_proc",
    "chat_template_kwargs": "dataset.chat_template_kwargs",
    "activation_checkpointing": "train.gradient_checkpointing",
    **same_names("train", "gradient_checkpointing generate_during_eval"),
}
DEFAULTS = {
    **trainer.DEFAULTS,
    "logging_steps": 10,
    "gradient_checkpointing": True,
    "bf16": True,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "bnb_4bit_quant_type": "nf4",
    "max_length": 1024,
    "truncation_mode": "keep_start",
    "dataset_train_split": "train",
    "dataset_test_split": "test",
    "datasets.*.split": "train",
    **trl_online.DEFAULTS,
}
UNSUPPORTED = [
    *trainer.UNSUPPORTED,
    *trl_online.UNSUPPORTED,
    ("bnb_4bit_quant_type", trainer.NF4_ONLY),
    ("chat_template", "is not supported: save it as a file, and give that as chat_template_path"),
    ("model_init_kwargs.* dataset_kwargs.* datasets.*.data_dir", trainer.NOT_SUPPORTED),
    ("reference_free alpha", trainer.NOT_SUPPORTED),
]
IGNORED = [
    *trainer.IGNORED,
    *trl_online.IGNORED,
    (
        """accelerate_config num_machines machine_rank main_process_* env streaming dataset_streaming eval_packing
        packing_strategy ignore_bias_buffers use_bnb_nested_quant bnb_4bit_quant_storage use_logits_to_keep""",
        trainer.SPEED,
    ),
    ("lora_task_type is_encoder_decoder", "follows from the type and the model"),
    ("pad_token padding_value label_pad_token_id", "padding is never scored"),
    ("shuffle_dataset", "train.shuffle decides the order"),
    ("use_peft", "every run trains a LoRA"),
    ("assistant_only_loss completion_only_loss", "only the assistant's turns are scored"),
    ("dataset_name dataset_config dataset_t*_split test_split_size dataset_text_field truncation_mode", trainer.IDLE),
]


def recognises(config: Document) -> bool:
    return not _MARKS.isdisjoint(config)


def _trainer(config: Conversion) -> None:
    name = trl_online.trainer_name(config)
    if name not in _TRAINERS:
        problem = f"{name} is not supported" if name else "is missing, as a TRL config does not name its trainer"
        config.refuse("type", f"{problem}: add type=dpo, or {', '.join(list(_TRAINERS)[1:])}")
        return
    kind, learning_rate = _TRAINERS[name]
    config.set("type", kind, "type")
    if not config.has("learning_rate"):
        config.set("train.learning_rate", learning_rate)

    # CPOTrainer calls its own loss sigmoid, and keeps its SFT term under SimPO.
    if name == "orpo" or (name == "cpo" and trainer.losses(config) == ["sigmoid"]):
        config.set("loss.type", name, "type", "loss_type")
    elif name == "cpo" and trainer.losses(config) not in (["simpo"], ["cpo"]):
        config.refuse("loss_type", "is not supported for cpo: sigmoid and simpo are")
    elif config["loss_type"] == "chunked_nll":
        config.set("loss.type", "nll", "loss_type")
    if trainer.losses(config) == ["simpo"] and not config.has("cpo_alpha"):
        config.set("loss.cpo_alpha", 1.0)


def drop_unread_smoothing(config: Conversion) -> None:
    """TRL's sigmoid loss does not read label_smoothing, and ours does."""
    named, keys = trainer.losses(config), config.origins.get("loss.label_smoothing")
    if not keys or not config.number(keys[0]) or _SMOOTHED_ONLY_HERE not in named:
        return
    if _SMOOTHED_BY_BOTH.isdisjoint(named):
        config.unset("loss.label_smoothing", "TRL's sigmoid loss does not read it")
    else:
        config.refuse(keys[0], "would smooth sigmoid too, which it does not in TRL", unless="loss.label_smoothing")


def _drop_idle_suboptions(config: Conversion) -> None:
    if config.result("loss.f_divergence_type") != "alpha_divergence":
        config.unset("loss.f_alpha_divergence_coef", trainer.IDLE)
    if not config.overrides.get("loss.sync_ref_model", config.is_on("sync_ref_model")):
        config.unset("loss.ref_model_mixup_alpha", trainer.IDLE)
        config.unset("loss.ref_model_sync_steps", trainer.IDLE)


def _model(config: Conversion) -> None:
    if not config.is_on("use_peft"):
        config.refuse("use_peft", "is off, and full fine-tuning is not supported: add use_peft=true to train a LoRA")
    keys = "lora_target_modules", "lora_target_parameters"
    trainer.set_targets(config, [name for key in keys for name in trainer.as_list(config[key])], *keys)
    trainer.fold_rslora(config, "use_rslora")
    if config.result("type") == "reward" and trainer.as_list(config["lora_modules_to_save"]) == ["score"]:
        config.leave_out("a reward model's head always trains", "lora_modules_to_save")
    by_default = config.result("type") not in ("sft", "grpo")
    disabled = config.is_on("disable_dropout") if config.has("disable_dropout") else by_default
    trainer.set_dropout(config, disabled, "disable_dropout")

    config.leave_out(trainer.SPEED, *(f"model_init_kwargs.{key}" for key in ("attn_implementation", "use_cache")))
    dtypes = [prefix + name for prefix in ("", "model_init_kwargs.") for name in ("dtype", "torch_dtype")]
    asked = {config.text(key) for key in dtypes}
    without_flags = "bfloat16" if asked & {"bfloat16", "float16"} else "auto" if "auto" in asked else "float32"
    trainer.set_precision(config, ["bf16"], ["fp16"], without_flags)
    config.leave_out("`precision` covers the weights too", *dtypes)


def _steps(config: Conversion) -> None:
    trainer.set_batch_size(config, "per_device_train_batch_size", "gradient_accumulation_steps")
    trainer.set_packed_batch(config, "packing")
    trainer.check_optimizer(config, "optim")
    trainer.add_sft_term(config, "rpo_alpha")
    order = config.text("train_sampling_strategy") or ("sequential" if config.result("type") == "kto" else "random")
    config.set("train.shuffle", order != "sequential", "train_sampling_strategy")


def _data(config: Conversion) -> None:
    named = "dataset_name", "dataset_config"
    splits = {"dataset.train": "dataset_train_split"}
    if config.is_on(trainer.evaluation_key(config)):
        splits["dataset.eval"] = "dataset_test_split"

    text = config.text("dataset_text_field")
    layout = DataSet([], {"text": text} if text not in ("", "text") else {}, also_reads=("tools",))
    datasets.set_layout(config, "dataset_text_field", [layout])

    if items := config.open_list("datasets"):
        mixed = [_mixed_in(config, item) for item in items]
        if fractions := [key for item in items if config.has(key := f"{item}.fraction")]:
            config.settled.update(fractions[1:])
            weights = [config[f"{item}.fraction"] for item in items]
            datasets.set_weights(config, fractions[0], mixed, weights, "first_exhausted")
        datasets.set_sources(config, "dataset.train", mixed, "datasets")
        datasets.set_held_out_share(config, "test_split_size")
    elif config.has("dataset_name"):
        path, name = map(config.text, named)
        for ours, split in splits.items():
            found = datasets.sources(config, split, path, name=name, split=config.text(split))
            datasets.set_sources(config, ours, [DataSet(found)], *named, split)


def _mixed_in(config: Conversion, item: str) -> DataSet:
    keys = [f"{item}.{name}" for name in ("path", "data_files", "name", "split")]
    config.settled.update(keys)
    path, files, name, split = (config[key] for key in keys)
    found = datasets.sources(config, item, str(path or ""), files, name=name, split=split)
    kept = trainer.as_list(config[f"{item}.columns"])
    config.settled.add(f"{item}.columns")
    text = config.text("dataset_text_field") or "text"
    hidden = {role: None for role, column in (_COLUMNS | {"text": text}).items() if kept and column not in kept}
    return DataSet([source | {"columns": hidden} if hidden else source for source in found])


def _tokens(config: Conversion) -> None:
    template = config.text("chat_template_path")
    if template.endswith((".jinja", ".j2")):
        config.set_path("dataset.chat_template", "chat_template_path")
    elif template:
        why = "names a tokenizer; give a Jinja file, or a template as dataset.chat_template=chatml"
        config.refuse("chat_template_path", why, unless="dataset.chat_template")
    if config.has("eos_token"):
        config.set("dataset.special_tokens.eos_token", config["eos_token"], "eos_token")
    if config.result("type") == "sft" and not config.is_on("assistant_only_loss"):
        scores_all = config.has("completion_only_loss") and not config.is_on("completion_only_loss")
        keys = "assistant_only_loss", "completion_only_loss"
        config.set("dataset.score_prompts", "always" if scores_all else "conversations", *keys)
    if trl_online.is_online(config):
        return

    key = "max_seq_length" if config.has("max_seq_length") else "max_length"
    if config.given.get(key, 0) is None:
        config.settled.add(key)
        config.left_out[key] = "null: nothing is cut"
    else:
        trainer.set_length(config, key)
        _truncation(config)


def _truncation(config: Conversion) -> None:
    key = "truncation_mode"
    if config.result("type") == "reward":
        config.set("dataset.overlong", "drop")
    elif config.has("max_prompt_length"):
        # Releases with that key cut the prompt first, as a job does, and kept its end by default.
        config.set("dataset.truncation_mode", config[key] if config.has(key) else "keep_end", key)
    elif config[key] == "keep_start":
        config.set("dataset.overlong", "cut_end", key)
    else:
        config.set("dataset.overlong", "refuse", key, remark="it cuts the start of each sequence, which a job cannot")


TOOL = Tool(
    name="TRL config",
    recognises=recognises,
    renamed=RENAMED,
    defaults=DEFAULTS,
    unsupported=UNSUPPORTED,
    replaceable=[("lora_modules_to_save", trainer.LORA_ON_WHOLE_LAYERS)],
    ignored=IGNORED,
    paths={"model_name_or_path": "model"},
    switches=trainer.QUANTIZATIONS,
    sections=("model_init_kwargs", "dataset_kwargs", "generation_kwargs"),
    claims=lambda key, value: key == "type",
    steps=(
        *(apply_tables, _trainer, _model, _data, _tokens, _steps, trl_online.convert),
        *(drop_unread_smoothing, _drop_idle_suboptions),
        *trainer.LAST_STEPS,
    ),
)
