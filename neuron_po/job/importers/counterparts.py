"""What to write in place of another tool's key, for a user who put one in a job of ours."""

from fnmatch import fnmatchcase

from neuron_po.job.importers import axolotl, llama_factory, trl

_BATCH = "train.batch_size? It is a whole step: the size on a device x the accumulation x the devices"
# The keys that the importers' steps handle; the others are found in their tables.
_COUNTERPARTS = {
    "ref_model": "reference.model?",
    "dataset_name datasets train_dataset dataset_config dataset_train_split": "dataset.train?",
    "eval_dataset dataset_test_split test_split_size val_set_size val_size": "dataset.eval?",
    "dataset_text_field": "dataset.columns?",
    "chat_template_path template": "dataset.chat_template?",
    "eos_token bos_token": "dataset.special_tokens?",
    "assistant_only_loss completion_only_loss train_on_inputs train_on_prompt": "dataset.score_prompts?",
    "max_seq_length sequence_len cutoff_len": "dataset.max_length?",
    "per_device_train_batch_size gradient_accumulation_steps micro_batch_size": _BATCH,
    "per_device_eval_batch_size pad_to_multiple_of": "shape? It sets what the device sees at once",
    "bf16 fp16 dtype torch_dtype": "precision? It is bfloat16, float32 or auto",
    "load_in_4bit load_in_8bit quantization_bit": "quantization? It is nf4 or int8",
    "torch_compile": "compile?",
    "num_processes": "world_size?",
    "deepspeed fsdp": "tensor_parallel_size? It shards the model",
    "eval_strategy evaluation_strategy": "train.eval_steps? It takes steps, a share of the run or epoch",
    "save_strategy": "train.save_steps? It takes steps, a share of the run or epoch",
    "logging_strategy": "train.logging_steps? It takes steps, a share of the run or epoch",
    "train_sampling_strategy shuffle_dataset": "train.shuffle?",
    "data_seed": "train.seed?",
    "lora_target_modules lora_target target_parameters lora_target_parameters": "lora.target_modules?",
    "modules_to_save lora_modules_to_save": "lora.target_modules? No layer trains whole, but lm_head takes a LoRA",
    "rpo_alpha": "loss.loss_weights? It weighs the terms of loss.type: [sigmoid, sft]",
    "use_rslora": "lora.alpha? Multiply it by the square root of the rank",
    "r": "lora.rank?",
    "lr": "train.learning_rate?",
    "epochs": "train.num_train_epochs?",
    "reward_funcs reward_model reward_model_name_or_path reward_weights": "reward?",
    "num_generations": "rollout.n?",
}
_NEEDLESS = {
    "use_peft task_type bias": "every run trains a plain LoRA",
    "optim optimizer": "the optimizer is AdamW",
    "sample_packing": "rows are packed by default",
    "precompute_ref_log_probs": "the reference is always scored ahead",
}


def advice(name: str) -> str | None:
    """What to say of a key that a job lacks. None if no tool has it either."""
    for names, ours in _COUNTERPARTS.items():
        if name in names.split():
            return f"did you mean {ours}"
    for tool in (trl.TOOL, axolotl.TOOL, llama_factory.TOOL):
        if ours := {**tool.renamed, **tool.paths}.get(name, ""):
            return f"did you mean {ours}?"
    for patterns, why in trl.TOOL.unsupported:
        if name in patterns.split() and name not in " ".join(_NEEDLESS).split():
            return f"TRL's {name} {why}"
    for patterns, reason in (*_NEEDLESS.items(), *trl.TOOL.ignored):
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f"remove it ({reason})"
    return None
