"""Axolotl's configs."""

from neuron_po.job.documents import Document
from neuron_po.job.importers import axolotl_data, trainer, trl
from neuron_po.job.importers.conversion import Conversion, Switch, Tool, apply_tables, same_names

# rl: (the job's type, its loss)
_METHODS = {
    "dpo": ("dpo", None),
    "ipo": ("dpo", "ipo"),
    "orpo": ("dpo", "orpo"),
    "simpo": ("dpo", "simpo"),
    "kto": ("kto", None),
}
_HARMLESS_PLUGINS = ("CutCrossEntropy", "Liger", "Kernels", "ExpertParallel", "SwanLab", "LMEval")
_TRACKERS = {
    "wandb": ("use_wandb", "wandb_project"),
    "mlflow": ("use_mlflow", "mlflow_experiment_name"),
    "tensorboard": ("use_tensorboard",),
}

RENAMED = {
    "output_dir": "output_dir",
    "num_epochs": "train.num_train_epochs",
    "lr_scheduler": "train.lr_scheduler_type",
    **same_names("train", "learning_rate lr_scheduler_kwargs weight_decay adam_beta1 adam_beta2 adam_epsilon seed"),
    **same_names("train", "max_grad_norm logging_steps save_total_limit load_best_model_at_end"),
    **same_names("train", "early_stopping_patience"),
    "lora_r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "peft_trainable_token_indices": "lora.trainable_tokens",
    **dict.fromkeys(("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha"), "loss.beta"),
    **{f"dpo_{name}": f"loss.{name}" for name in ("loss_weights", "label_smoothing", "use_weighting")},
    "dpo_loss_type": "loss.type",
    "kto_desirable_weight": "loss.desirable_weight",
    "kto_undesirable_weight": "loss.undesirable_weight",
    **same_names("loss", "simpo_gamma cpo_alpha center_rewards_coefficient"),
    **dict.fromkeys(("dataset_num_proc", "dataset_processes"), "dataset.num_proc"),
    "default_system_message": "dataset.system",
    "chat_template_kwargs": "dataset.chat_template_kwargs",
}
SWITCHES = {
    **trainer.QUANTIZATIONS,
    "gradient_checkpointing": Switch("train.gradient_checkpointing", True, off=False),
    "curriculum_sampling": Switch("train.shuffle", False),
}
DEFAULTS = {
    "output_dir": "model-out",
    "num_epochs": 1,
    "lr_scheduler": "cosine",
    "seed": 42,
    "logging_steps": 0.005,
    "save_total_limit": 4,
    "sequence_len": 512,
    "excess_length_strategy": "drop",
    "bf16": "auto",
    "num_labels": 1,
    "revision_of_model": "main",
    "model_revision": "main",
    "peft_init_lora_weights": True,
    "bnb_config_kwargs.bnb_4bit_quant_type": "nf4",
    **axolotl_data.DEFAULTS,
}
UNSUPPORTED = [
    *trainer.UNSUPPORTED,
    *axolotl_data.UNSUPPORTED,
    (
        """lora_*_pattern peft peft_use_* peft_layer* peft_init_lora_weights relora relora_steps
        loraplus_lr_ratio lisa_n_layers qat nvfp4_merge_aware""",
        trainer.LORA_ONLY,
    ),
    ("unfrozen_parameters", "is not supported: no whole layer trains"),
    ("revision_of_model", trainer.ONE_REVISION),
    ("gptq bnb_config_kwargs.bnb_4bit_quant_type", "is not supported: weights are quantized as nf4 or int8"),
    ("processor_type image_size", trainer.TEXT_ONLY),
    (
        """lr_quadratic_warmup cosine_constant_lr_ratio jagged_restart_steps lr_groups embedding_lr*
        model_config.* overrides_of_model_* model_kwargs rope_scaling reinit_weights trainer_cls num_labels
        process_reward_model use_eaft use_dynamic_finetuning dpo_norm_loss use_pose scaling_softmax s2_attention""",
        trainer.NOT_SUPPORTED,
    ),
]
IGNORED = [
    *trainer.IGNORED,
    *axolotl_data.IGNORED,
    (
        """*_attention flash_attn_* flex_attn_* sdpa_varlen flash_optimum *_attn_impl *_kernel use_*kernels use_*moe
        experts_implementation quantize_moe_experts llama4_linearized_experts dsv4_* expert_parallel_* tiled_mlp*
        *cross_entropy* *_offloading selective_checkpointing deepcompile dp_* heads_k_stride ring_attn_func fp8*
        *_parallel_size sequence_parallel_degree device device_map max_memory gpu_memory_limit gc_* lora_on_cpu
        qlora_sharded_model_loading experimental_skip_move_to_device bnb_config_kwargs.* gptq_* eval_batch_size
        resize_token_embeddings_to_32x embeddings_skip_upcast use_ray ray_* resources_per_worker batch_flattening
        dpo_use_liger_kernel dpo_padding_free dpo_use_logits_to_keep""",
        trainer.SPEED,
    ),
    (
        """wandb_* mlflow_* hf_mlflow_* comet_* use_comet swanlab_* use_swanlab use_trackio otel_* use_otel_metrics
        profiler_* gradio_* lm_eval_* loss_watchdog_* save_first_step dynamic_checkpoint eval_table_size
        eval_max_new_tokens *causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_* generate_samples
        num_generation_samples generation_* dpo_generate_during_eval""",
        trainer.RECORDS,
    ),
    ("model_type type_of_model is_*_derived_model lora_fan_in_fan_out torch_dtype", "follows from the model"),
    ("base_model_config tokenizer_config", "the model's own"),
    ("adapter", "every run trains a LoRA"),
    ("plugins", "these steer only speed, or what is logged"),
    ("float32", "follows from bf16 and fp16"),
    ("batch_size micro_batch_size world_size", "counted in train.batch_size"),
    ("use_wandb use_mlflow use_tensorboard", "off"),
    ("strict hf_use_auth_token merge_lora merge_method", "not needed"),
    ("relora_* jagged_restart_* loraplus_lr_embedding lisa_* eaft_* ebft vllm trl.*", trainer.IDLE),
    ("cosine_min_lr_ratio", trainer.IDLE),
]


def recognises(config: Document) -> bool:
    return "base_model" in config


def _method(config: Conversion) -> None:
    kind, loss = "reward" if config.is_on("reward_model") else "sft", None
    if config.is_on("rl"):
        kind, loss = config.choice("rl", _METHODS) or (kind, loss)
    config.set("type", kind, "rl", "reward_model")
    if config.text("rl").lower() != "dpo":
        for ours in ("loss.type", "loss.loss_weights"):
            config.unset(ours, "only `rl: dpo` reads it")
    if loss:
        config.set("loss.type", loss, "rl")
    if loss == "simpo" and not config.has("cpo_alpha"):
        config.set("loss.cpo_alpha", 1.0)
    trainer.add_sft_term(config, "rpo_alpha")
    trainer.set_dropout(config, disabled=kind != "sft")

    for plugin in map(str, trainer.as_list(config["plugins"])):
        if plugin.rpartition(".")[2].removesuffix("Plugin") not in _HARMLESS_PLUGINS:
            config.refuse("plugins", f"names {plugin}, which is not supported")


def _model(config: Conversion) -> None:
    for key in ("base_model_config", "tokenizer_config"):
        if config.has(key) and config[key] != config["base_model"]:
            config.refuse(key, "is not supported: put those files in the model's folder")

    if config["model_quantization_config_kwargs"] == {"dequantize": True}:
        config.leave_out(trainer.SPEED, "model_quantization_config", "model_quantization_config_kwargs")
    if config.text("bf16").lower() == "auto" and not config.is_on("fp16"):
        config.set("precision", "auto", "bf16", "bfloat16", "fp16", "float16", "float32")
    else:
        trainer.set_precision(config, ["bf16", "bfloat16"], ["fp16", "float16"], "float32")

    key = "model_config.output_router_logits"
    if not config.is_on(key) and config.result("type") == "sft":
        config.set("loss.router_aux_loss_coef", 0.0, key)
    config.leave_out("a router's auxiliary loss is on by default", key)


def _adapter(config: Conversion) -> None:
    if not config.is_on("adapter"):
        config.refuse("adapter", "is not set, and full fine-tuning is not supported: add adapter=lora to train a LoRA")
    elif config.text("adapter") not in ("lora", "qlora"):
        config.refuse("adapter", f"{config.text('adapter')} {trainer.LORA_ONLY}")
    trainer.fold_rslora(config, "peft_use_rslora")

    keys = "lora_target_modules", "lora_target_parameters"
    names = [name for key in keys for name in trainer.as_list(config[key])]
    trainer.set_targets(
        config, ["linear-names"] * config.is_on("lora_target_linear") + names, "lora_target_linear", *keys
    )


def _batch(config: Conversion) -> None:
    """Devices that share one batch, by tensor or context parallelism, count once."""
    devices = config.count("num_processes") or config.count("world_size")
    if config.is_on("use_ray"):
        devices = devices or config.count("ray_num_workers")
    if devices:
        sharing = (config.count("tensor_parallel_size") or 1) * (config.count("context_parallel_size") or 1)
        devices = max(devices // sharing, 1)
    elif config.has("dp_shard_size") or config.has("dp_replicate_size"):
        devices = (config.count("dp_shard_size") or 1) * (config.count("dp_replicate_size") or 1)

    if config.has("batch_size") and not config.has("gradient_accumulation_steps"):
        trainer.set_batch_size(config, "batch_size", "gradient_accumulation_steps", devices)
    else:
        trainer.set_batch_size(config, "micro_batch_size", "gradient_accumulation_steps", devices)
    trainer.set_packed_batch(config, "sample_packing")


def _schedule(config: Conversion) -> None:
    trainer.check_optimizer(config, "optimizer")
    if config.number("cosine_min_lr_ratio") and config.result("train.lr_scheduler_type") == "cosine":
        config.set("train.lr_scheduler_type", "cosine_with_min_lr", "lr_scheduler", "cosine_min_lr_ratio")
        config.set("train.lr_scheduler_kwargs", {"min_lr_rate": config["cosine_min_lr_ratio"]}, "cosine_min_lr_ratio")

    trainer.set_schedule(config)
    if "train.warmup_ratio" in config.origins:
        if config.has("warmup_steps"):
            config.set("train.warmup_ratio", 0.0, "warmup_steps", "warmup_ratio")
        else:
            config.set(
                "train.warmup_ratio", config["warmup_ratio"] if config.has("warmup_ratio") else "auto", "warmup_ratio"
            )
            config.set("train.warmup_rule", "axolotl")
    elif config["warmup_steps"] == 1 and "train.warmup_steps" in config.origins:
        config.set("train.warmup_steps", 2, "warmup_steps", remark="Axolotl turns 1 into 2")


def _intervals(config: Conversion) -> None:
    evaluation = trainer.evaluation_key(config)
    for what, strategy, default in (("eval", evaluation, None), ("save", "save_strategy", "epoch")):
        keys = f"{what}s_per_epoch", f"{what}_steps", strategy
        times = config.number(keys[0]) * config.number("num_epochs")
        if what == "eval" and not config.result("dataset.eval"):
            config.leave_out("there is nothing to evaluate on", *keys)
        elif times:
            config.set(f"train.{what}_steps", 1 / times if times > 1 else "epoch", *keys)
        elif config.has(strategy) and not config.is_on(keys[1]):
            config.set(f"train.{what}_steps", "epoch" if config.is_on(strategy) else None, *keys)
        else:
            config.set(f"train.{what}_steps", config[keys[1]] or default, *keys)

    if config.is_on("early_stopping_patience"):
        config.set("train.load_best_model_at_end", True, "early_stopping_patience", "load_best_model_at_end")
    if not config.result("dataset.eval"):
        for ours in ("train.load_best_model_at_end", "train.early_stopping_patience"):
            config.unset(ours, "there is nothing to evaluate on")


def _trackers(config: Conversion) -> None:
    asking = {name: [key for key in keys if config.is_on(key)] for name, keys in _TRACKERS.items()}
    if named := [name for name, keys in asking.items() if keys]:
        config.set("train.report_to", named, *(asking[name][0] for name in named))


TOOL = Tool(
    name="Axolotl config",
    recognises=recognises,
    renamed=RENAMED,
    defaults=DEFAULTS,
    unsupported=UNSUPPORTED,
    replaceable=[("lora_modules_to_save", trainer.LORA_ON_WHOLE_LAYERS), *axolotl_data.REPLACEABLE],
    ignored=IGNORED,
    paths={"base_model": "model", "lora_model_dir": "adapter"},
    switches=SWITCHES,
    sections=("trl", "special_tokens", "model_config", "bnb_config_kwargs"),
    claims=lambda key, value: key == "adapter" and value in ("lora", "qlora"),
    steps=(
        *(
            apply_tables,
            _method,
            _model,
            _adapter,
            axolotl_data.convert,
            _batch,
            _schedule,
            trainer.keep_the_tools_defaults,
        ),
        *(_intervals, _trackers, trainer.check_checkpoints, trl.drop_unread_smoothing, trainer.drop_idle_loss_options),
    ),
)
