"""LLaMA-Factory's configs."""

from neuron_po.job.documents import Document
from neuron_po.job.importers import llama_factory_data, trainer
from neuron_po.job.importers.conversion import Conversion, Switch, Tool, apply_tables

_MARKS = {"stage", "finetuning_type", "template", "cutoff_len", "dataset_dir", "lora_rank", "lora_target"}
_STAGES = {"sft": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_QUANTIZATIONS = {"4": "nf4", "8": "int8"}

LOSS_OPTIONS = {
    "pref_beta": "loss.beta",
    "dpo_label_smoothing": "loss.label_smoothing",
    "simpo_gamma": "loss.simpo_gamma",
}
RENAMED = {
    **trainer.RENAMED,
    **LOSS_OPTIONS,
    "lora_rank": "lora.rank",
    "lora_dropout": "lora.dropout",
    "kto_chosen_weight": "loss.desirable_weight",
    "kto_rejected_weight": "loss.undesirable_weight",
    "moe_aux_loss_coef": "loss.router_aux_loss_coef",
    "early_stopping_steps": "train.early_stopping_patience",
    "preprocessing_num_workers": "dataset.num_proc",
}
SWITCHES = {
    "disable_gradient_checkpointing": Switch("train.gradient_checkpointing", False, off=True),
    "disable_shuffling": Switch("train.shuffle", False),
}
DEFAULTS = {
    **trainer.DEFAULTS,
    **llama_factory_data.DEFAULTS,
    "stage": "sft",
    "finetuning_type": "lora",
    "lora_rank": 8,
    "lora_target": "all",
    "moe_aux_loss_coef": 0.0,
    "quantization_type": "nf4",
    "mixed_precision": "bf16_mixed",
    "freeze_vision_tower": True,
    "freeze_multi_modal_projector": True,
}
UNSUPPORTED = [
    *trainer.UNSUPPORTED,
    *llama_factory_data.UNSUPPORTED,
    ("loraplus_lr_ratio pissa_init use_llama_pro", trainer.LORA_ONLY),
    ("use_galore use_apollo use_badam use_adam_mini use_muon", "is not supported: the optimizer is plain AdamW"),
    ("quantization_type", trainer.NF4_ONLY),
    ("freeze_vision_tower freeze_multi_modal_projector freeze_language_model", trainer.TEXT_ONLY),
    ("ld_alpha", "is not supported: LLaMA-Factory leaves the reference unweighted, and loss.ld_alpha weighs it too"),
    ("export_dir do_predict", "is not supported: it is no part of training"),
    (
        """pref_bco_weight use_asft_loss use_eaft_loss rope_scaling shift_attn mixture_of_depths train_from_scratch
        adapter_folder kt_use_lora_experts kt_*weight_path mixed_precision""",
        trainer.NOT_SUPPORTED,
    ),
]
IGNORED = [
    *trainer.IGNORED,
    *llama_factory_data.IGNORED,
    (
        """flash_attn use_unsloth* enable_liger_kernel use_v1_kernels use_reentrant_gc gradient_checkpointing upcast_*
        double_quantization quantization_device_map offload_folder use_kv_cache fp8* use_kt kt_* ray_* master_*
        resources_per_worker placement_strategy use_mca use_megatron_bridge use_hyper_parallel hyper_parallel_*
        *_parallel_size sequence_parallel use_distributed_optimizer overlap_* cache_dir""",
        trainer.SPEED,
    ),
    (
        """plot_loss compute_accuracy print_param_status use_swanlab swanlab_* enable_torch_profiler profile*
        predict_with_generate eval_num_beams do_sample temperature top_? num_beams max_length max_new_tokens
        repetition_penalty length_penalty skip_special_tokens export_*""",
        trainer.RECORDS,
    ),
    ("finetuning_type", "every run trains a LoRA"),
    ("use_dft_loss pref_loss quantization_method create_new_adapter ref_model ref_model_*", trainer.IDLE),
    ("*_hub_token", "log in to the Hub instead"),
    ("pissa_* loraplus_* galore_* apollo_* badam_* freeze_* oft_* ppo_* ?sft_alpha eaft_alpha infer_*", trainer.IDLE),
]


def recognises(config: Document) -> bool:
    return not _MARKS.isdisjoint(config) or ("model_name_or_path" in config and isinstance(config.get("dataset"), str))


def _stage(config: Conversion) -> None:
    kind = config.choice("stage", _STAGES) or "sft"
    if config.has("do_train") and not config.is_on("do_train"):
        config.refuse("do_train", "is off, so this config trains nothing")
    config.set("type", kind, "stage")
    set_pair_loss(config)
    if kind == "sft" and config.is_on("use_dft_loss"):
        config.set("loss.type", "dft", "use_dft_loss")
    trainer.set_dropout(config, disabled=kind in ("dpo", "kto"))


def set_pair_loss(config: Conversion) -> None:
    if config.result("type") == "dpo" and config.has("pref_loss"):
        config.set("loss.type", config["pref_loss"], "pref_loss")
    trainer.add_sft_term(config, "pref_ftx")
    if config.result("type") == "dpo" and not {"orpo", "sft"}.isdisjoint(trainer.losses(config)):
        config.set("loss.sft_per_answer", True)


def _model(config: Conversion) -> None:
    trainer.set_precision(config, ["bf16", "pure_bf16"], ["fp16"], "auto")
    if config.has("quantization_bit"):
        set_quantization(config, "quantization_bit", "quantization_method")


def set_quantization(config: Conversion, bits: str, method: str) -> None:
    kind = config.choice(bits, _QUANTIZATIONS, unless="quantization")
    if config.text(method) not in ("", "auto", "bnb", "bitsandbytes"):
        config.refuse(method, f"{config.text(method)} is not supported; use bnb", unless="quantization")
    elif kind:
        config.set("quantization", kind, bits, method)


def set_targets(config: Conversion, key: str) -> None:
    names = trainer.comma_separated(config[key])
    trainer.set_targets(config, ["linear-names"] if names == ["all"] else names, key)


def _adapter(config: Conversion) -> None:
    if config.text("finetuning_type") != "lora":
        config.refuse("finetuning_type", f"{config.text('finetuning_type')} {trainer.LORA_ONLY}")
    set_targets(config, "lora_target")
    config.set("lora.alpha", config["lora_alpha"] or 2 * (config.count("lora_rank") or 1), "lora_alpha")
    trainer.fold_rslora(config, "use_rslora")

    key = "adapter_name_or_path"
    if "," in config.text(key) or (config.has(key) and config.is_on("create_new_adapter")):
        config.refuse(key, "would be merged into the model: merge it first, and give the result as the model")
    else:
        config.set_path("adapter", key)


def _reference(config: Conversion) -> None:
    """With no ref_model it is the base model, without the adapter that training goes on from."""
    uses_one = config.result("type") in ("dpo", "kto") and {"orpo", "simpo"}.isdisjoint(trainer.losses(config))
    if uses_one and config.has("ref_model"):
        config.set_path("reference.model", "ref_model")
        config.set_path("reference.adapter", "ref_model_adapters")
        if config.text("ref_model_quantization_bit") != config.text("quantization_bit"):
            why = "must equal quantization_bit: the reference is quantized as the model is"
            config.refuse("ref_model_quantization_bit", why, unless="quantization")
    elif uses_one and "adapter" in config.origins:
        config.set("reference.model", config.result("model"), remark="the base model, without the adapter")


def _steps(config: Conversion) -> None:
    devices = config.count("num_processes") or config.count("ray_num_workers")
    trainer.set_batch_size(config, "per_device_train_batch_size", "gradient_accumulation_steps", devices)
    trainer.set_packed_batch(config, "packing", "neat_packing", "use_packed_sequences")
    trainer.check_optimizer(config, "optim")


TOOL = Tool(
    name="LLaMA-Factory config",
    recognises=recognises,
    renamed=RENAMED,
    defaults=DEFAULTS,
    unsupported=UNSUPPORTED,
    replaceable=[("additional_target resize_vocab", trainer.LORA_ON_WHOLE_LAYERS)],
    ignored=IGNORED,
    paths={"model_name_or_path": "model"},
    switches=SWITCHES,
    claims=lambda key, value: key == "dataset" and isinstance(value, str),
    steps=(
        *(apply_tables, _stage, _model, _adapter, _reference, llama_factory_data.convert, _steps),
        *trainer.LAST_STEPS,
    ),
)
