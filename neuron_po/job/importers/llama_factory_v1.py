"""The configs of LLaMA-Factory's second engine, which it calls v1."""

import os

from neuron_po.job import documents
from neuron_po.job.documents import Document
from neuron_po.job.importers import datasets, llama_factory, trainer
from neuron_po.job.importers.conversion import Conversion, Tool, apply_tables, same_names
from neuron_po.job.importers.datasets import DataSet

_TYPES = ("sft", "dpo", "reward")

RENAMED = {
    "output_dir": "output_dir",
    **same_names("train", "learning_rate num_train_epochs max_steps max_grad_norm seed"),
    **same_names("train", "logging_steps save_steps save_total_limit"),
    **llama_factory.LOSS_OPTIONS,
    "enable_activation_checkpointing": "train.gradient_checkpointing",
    "peft_config.r": "lora.rank",
    "peft_config.lora_alpha": "lora.alpha",
    "peft_config.lora_dropout": "lora.dropout",
}
DEFAULTS = {
    "learning_rate": 1e-4,
    "num_train_epochs": 3,
    "seed": 42,
    "logging_steps": 1,
    "enable_activation_checkpointing": True,
    "bf16": True,
    "cutoff_len": 2048,
    "batching_strategy": "normal",
    "quant_config.quantization_bit": 4,
    "quant_config.quantization_type": "nf4",
    "peft_config.r": 8,
    "peft_config.lora_alpha": 16,
    "peft_config.lora_dropout": 0.05,
    "peft_config.target_modules": "all",
}
UNSUPPORTED = [
    ("peft_config.use_*", trainer.LORA_ONLY),
    ("quant_config.quantization_type", trainer.NF4_ONLY),
    (
        """optim_config lr_scheduler_config batching_strategy custom_chat_template ld_alpha resume_from_checkpoint
        peft_config.adapter_name_or_path peft_config.export_*""",
        trainer.NOT_SUPPORTED,
    ),
]
IGNORED = [
    ("kernel_config dist_* init_config flash_attn batching_workers cp_* mp_* *:*.streaming", trainer.SPEED),
    ("quant_config.double_quantization quant_config.compute_dtype", trainer.SPEED),
    ("peft_config.name", "every run trains a LoRA"),
    ("micro_batch_size dp_size num_processes", "counted in train.batch_size"),
    ("pref_loss quant_config.name", trainer.IDLE),
    ("sample_backend max_new_tokens save_epochs save_ckpt_as_hf", trainer.RECORDS),
    ("model_class trust_remote_code full_determinism *:*.source *:*.converter", "not needed"),
]


def recognises(config: Document) -> bool:
    return "train_dataset" in config and not {"peft_config", "model_class", "dist_config"}.isdisjoint(config)


def _model(config: Conversion) -> None:
    if config.text("type") in _TYPES:
        config.set("type", config["type"], "type")
    else:
        config.refuse("type", "is missing, as this config does not name its trainer: add type=sft, or dpo or reward")
    llama_factory.set_pair_loss(config)
    trainer.set_precision(config, ["bf16"], [], "float32")
    trainer.set_dropout(config, disabled=False)
    if config["quant_config.name"] == "bnb" or config.has("quant_config.quantization_bit"):
        llama_factory.set_quantization(config, "quant_config.quantization_bit", "quant_config.name")
    if config["peft_config.name"] != "lora":
        config.refuse("peft_config.name", "must be lora, as full fine-tuning is not supported")
    llama_factory.set_targets(config, "peft_config.target_modules")
    trainer.fold_rslora(config, "peft_config.use_rslora")


def _steps(config: Conversion) -> None:
    if config.has("global_batch_size"):
        config.set("train.batch_size", config["global_batch_size"], "global_batch_size")
    else:
        trainer.set_batch_size(config, "micro_batch_size", "gradient_accumulation_steps", config.count("dp_size"))
    # Its optimizer is torch's AdamW as it comes.
    config.set("train.lr_scheduler_type", "constant")
    config.set("train.weight_decay", 0.01)


def _data(config: Conversion) -> None:
    for key, ours in (("train_dataset", "dataset.train"), ("eval_dataset", "dataset.eval")):
        if ours in config.overrides:
            config.leave_out(f"replaced by {ours}", key)
        elif config.has(key):
            datasets.set_sources(config, ours, _data_sets(config, key), key)
    config.set("dataset.chat_template", "model")
    trainer.set_length(config, "cutoff_len")
    config.set("dataset.overlong", "cut_end")


def _data_sets(config: Conversion, key: str) -> list[DataSet]:
    """The key names data, or a YAML file that lists some."""
    if not config.text(key).endswith(".yaml"):
        return [DataSet(datasets.sources(config, key, config.text(key)))]
    if (path := config.find_above(config.text(key))) is None:
        config.refuse(key, f"names {config.text(key)}, which is not here")
        return []
    found = []
    for name, entry in documents.read(path).items():
        item = f"{os.path.basename(path)}:{name}"
        config.open_entry(item, entry)
        config.settled.update((f"{item}.path", f"{item}.split"))
        datasets.refuse_random_draw(config, f"{item}.size")
        datasets.refuse_random_draw(config, f"{item}.weight")
        data = config.text(f"{item}.path")
        if config[f"{item}.source"] == "local":
            data = str(config.find_above(data) or data)
        found.append(DataSet(datasets.sources(config, item, data, split=config[f"{item}.split"] or "train")))
    return found


TOOL = Tool(
    name="LLaMA-Factory config",
    recognises=recognises,
    renamed=RENAMED,
    defaults=DEFAULTS,
    unsupported=UNSUPPORTED,
    replaceable=[("peft_config.modules_to_save", trainer.LORA_ON_WHOLE_LAYERS)],
    ignored=IGNORED,
    paths={"model": "model"},
    sections=("peft_config", "quant_config"),
    steps=(apply_tables, _model, _steps, _data, trainer.keep_the_tools_defaults, trainer.drop_idle_loss_options),
    claims=lambda key, value: key == "type",
)
