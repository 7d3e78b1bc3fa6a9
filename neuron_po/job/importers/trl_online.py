"""The keys of TRL's GRPO, RLOO and online DPO trainers."""

import os
from typing import Any

from neuron_po.job.documents import lookup
from neuron_po.job.importers import trainer
from neuron_po.job.importers.conversion import Conversion

# trainer: {its key: (ours, its default)}
_SAMPLING: dict[str, dict[str, tuple[str, Any]]] = {
    name: {
        "num_generations": ("rollout.n", answers),
        length: ("rollout.max_new_tokens", tokens),
        "temperature": ("rollout.temperature", temperature),
        "top_p": ("rollout.top_p", 1.0),
        "beta": ("loss.beta", beta),
    }
    for name, answers, length, tokens, temperature, beta in (
        ("grpo", 8, "max_completion_length", 512, 1.0, 0.0),
        ("rloo", 2, "max_completion_length", 512, 1.0, 0.05),
        ("online_dpo", 2, "max_new_tokens", 64, 0.9, 0.1),
    )
}
_GRPO_OPTIONS = ("epsilon", "epsilon_high", "num_iterations", "importance_sampling_level", "mask_truncated_completions")
_BUILT_IN_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_REWARD_MODELS = ("reward_model_name_or_path", "reward_model_path")
_ONLINE_DPO_LENGTH = 512

DEFAULTS = {
    "repetition_penalty": 1.0,
    "multi_objective_aggregation": "sum_then_normalize",
    "top_entropy_quantile": 1.0,
    "use_bias_correction_kl": True,
}
UNSUPPORTED = [
    (
        "tools environment* rollout_func max_tool_calling_iterations",
        "is not supported: an answer is one turn, with no tools or environment",
    ),
    (
        "top_k min_p repetition_penalty generation_kwargs.* vllm_structured_outputs_regex vllm_guided_decoding_regex",
        "is not supported: answers are drawn by temperature and top_p alone",
    ),
    (
        """delta multi_objective_aggregation top_entropy_quantile entropy_coef use_adaptive_entropy judge
        off_policy_mask_threshold use_bias_correction_kl normalize_advantages reward_clip_range missing_eos_penalty""",
        trainer.NOT_SUPPORTED,
    ),
    (
        "reward_funcs reward_weights reward_model_* num_generations",
        "belongs to an online trainer: add type=grpo, rloo or online_dpo",
    ),
]
IGNORED = [
    ("use_vllm vllm_*", "answers are sampled from the weights in training"),
    (
        "use_transformers_* transformers_continuous_batching_config cache_implementation ds3_* cast_lm_head_to_fp32",
        trainer.SPEED,
    ),
    (
        "log_completions* log_multimodal log_unique_prompts num_completions_to_print num_generations_eval",
        trainer.RECORDS,
    ),
    ("sapo_* vespo_* entropy_coef_* entropy_target", trainer.IDLE),
]


def trainer_name(config: Conversion) -> str:
    return config.text("type").lower().replace("-", "_")


def is_online(config: Conversion) -> bool:
    return trainer_name(config) in _SAMPLING


def convert(config: Conversion) -> None:
    if not is_online(config):
        return
    name = trainer_name(config)
    config.unset("dataset.max_completion_length", "")
    config.left_out.pop("max_completion_length", None)
    for key, (ours, default) in _SAMPLING[name].items():
        values = trainer.as_list(config[key]) or [default]
        if len(values) > 1:
            config.refuse(key, "is not supported as a list", unless=ours)
        config.set(ours, values[0], key)
    if config.text("top_k") == "-1":
        config.leave_out("off", "top_k")
    _rewards(config)
    if name == "online_dpo":
        _online_dpo(config)
    else:
        _grpo(config, name)


def _online_dpo(config: Conversion) -> None:
    """Past `max_length`, TRL cuts the start of the prompt."""
    room = (config.count("max_length") if config.has("max_length") else _ONLINE_DPO_LENGTH) or 0
    room -= config.count("max_new_tokens") or lookup(config.job, "rollout.max_new_tokens")
    config.set("dataset.max_prompt_length", room, "max_length", remark="max_length less max_new_tokens")


def _grpo(config: Conversion, name: str) -> None:
    if name == "rloo":
        config.set("loss.type", "rloo", "type")
    for key in filter(config.has, _GRPO_OPTIONS):
        config.set(f"loss.{key}", config[key], key)
    if config.has(key := "scale_rewards"):
        config.set(f"loss.{key}", {"true": "group", "false": "none"}.get(config.text(key).lower(), config[key]), key)
    if config.is_on("sync_ref_model"):
        config.refuse("sync_ref_model", f"is not supported for {name}")
    if config.has("shuffle_dataset"):
        config.set("train.shuffle", config.is_on("shuffle_dataset"), "shuffle_dataset")
    _batch(config)


def _batch(config: Conversion) -> None:
    """TRL counts a step in answers, and a job in prompts."""
    answers, each = lookup(config.job, "train.batch_size"), config.result("rollout.n")
    one_step = {
        "generation_batch_size": answers,
        "steps_per_generation": config.count("gradient_accumulation_steps") or 1,
    }
    for key, value in one_step.items():
        if config.has(key) and config.count(key) != value:
            config.refuse(key, f"must be {value}, which samples for one step at a time", unless="train.batch_size")
        config.leave_out("one step at a time", key)
    if not isinstance(each, int) or each < 1:
        return
    if answers % each:
        why = f"must divide a step's {answers} answers; for more devices, add num_processes=N"
        config.refuse("num_generations", why, unless="train.batch_size")
    remark = f"in prompts of {each} answers, where the answers are {config.remarks['train.batch_size']}"
    config.set("train.batch_size", max(answers // each, 1), *config.origins["train.batch_size"], remark=remark)


def _rewards(config: Conversion) -> None:
    """In the order of TRL's script, which `reward_weights` follows: the model, then the functions."""
    keys = *_REWARD_MODELS, "reward_funcs", "reward_weights"
    if "reward" in config.overrides:
        weighs = config.has("reward_weights") and isinstance(config.overrides["reward"], list)
        if weighs and not all(isinstance(entry, dict) for entry in config.overrides["reward"]):
            config.refuse("reward_weights", "does not weigh an override: give each reward as {source, weight}")
        config.leave_out("replaced by reward", *keys)
        return
    sources = [config.locate(config.text(key)) for key in _REWARD_MODELS if config.has(key)]
    sources += [_function(config, str(name)) for name in trainer.as_list(config["reward_funcs"])]
    weights = trainer.as_list(config["reward_weights"])
    if not sources:
        config.refuse("reward_funcs", "is missing: add reward=FILE.py:NAME")
    elif weights and len(weights) != len(sources):
        config.refuse("reward_weights", f"needs {len(sources)} values, one for each reward")
    weighted = [{"source": source, "weight": weight} for source, weight in zip(sources, weights, strict=False)]
    config.set("reward", weighted or sources or "any", *keys)


def _function(config: Conversion, name: str) -> str:
    if name in _BUILT_IN_REWARDS:
        return f"trl.rewards:{name}"
    module, _, function = name.rpartition(".")
    if not module:
        config.refuse("reward_funcs", f"names {name}: define it in a file, and add reward=FILE.py:NAME")
    file = config.locate(f"{module}.py")
    return f"{file if os.path.isfile(file) else module or 'any'}:{function}"
