"""The tables and steps of transformers' Trainer, on which TRL, Axolotl and LLaMA-Factory are all built."""

import math
import re
from contextlib import suppress
from typing import Any

from neuron_po.job.data import NAMED_TEMPLATES
from neuron_po.job.documents import lookup
from neuron_po.job.importers.conversion import Conversion, Switch, same_names
from neuron_po.job.loss import OPTIONS
from neuron_po.job.schema import ADAPTER_LAYOUT
from neuron_po.objectives import OBJECTIVES, Objective

SPEED = "steers only speed or memory"
RECORDS = "steers only what is logged or kept"
IDLE = "has no effect with these settings"
NOT_SUPPORTED = "is not supported"
LORA_ONLY = "is not supported: only plain LoRA is"
TEXT_ONLY = "is not supported: only text is trained"
ANSWERS_ONLY = "is not supported: every assistant turn is scored, and nothing else"
LORA_ON_WHOLE_LAYERS = "lora.target_modules=[auto,embed_tokens,lm_head]"
ONE_REVISION = "is not supported: download that revision, and give its folder as the model"
NF4_ONLY = "is not supported: 4-bit weights are nf4"
NEW_TOKENS = "is not supported: add the tokens to the model first, then list them in lora.trainable_tokens"

# Past this a row is slow to compile, so an example gets several rows as its `context`.
LONGEST_ROW = 4096
ROW_MULTIPLE = 128
# What PEFT picks for Llama, Mistral, Qwen and Gemma.
PEFT_DEFAULT_TARGETS = ["q_proj", "v_proj"]
TRACKERS = ("tensorboard", "wandb", "mlflow")
_TEMPLATE_FAMILY = re.compile(r"([a-z]*)(?:_?v?(\d+(?:_\d)?))?")
_BEST = "the best model has the lowest eval_loss"
_ADAMW = re.compile(r"(paged_|ao_)?adamw(_(hf|torch|bnb|apex|npu|xla|fused|anyprecision|\d+bit|fp8))*")

RENAMED = {
    "output_dir": "output_dir",
    **same_names("train", "learning_rate num_train_epochs lr_scheduler_type lr_scheduler_kwargs weight_decay seed"),
    **same_names("train", "adam_beta1 adam_beta2 adam_epsilon max_grad_norm load_best_model_at_end"),
    **same_names("train", "logging_steps eval_steps save_steps save_total_limit"),
}
QUANTIZATIONS = {"load_in_4bit": Switch("quantization", "nf4"), "load_in_8bit": Switch("quantization", "int8")}
DEFAULTS = {
    "per_device_train_batch_size": 8,
    "learning_rate": 5e-5,
    "num_train_epochs": 3,
    "lr_scheduler_type": "linear",
    "logging_steps": 500,
    "save_steps": 500,
    "seed": 42,
    "model_revision": "main",
}
UNSUPPORTED = [
    ("neftune_noise_alpha label_smoothing_factor dataloader_drop_last eval_delay", NOT_SUPPORTED),
    ("optim_args optim_target_modules adafactor", "is not supported: the optimizer is plain AdamW"),
    ("use_dora", LORA_ONLY),
    ("model_revision", ONE_REVISION),
]
IGNORED = [
    (
        """deepspeed fsdp fsdp_* ddp ddp_* accelerator_config parallelism_config local_rank dataloader_* tf32
        torch_compile* torchdynamo torch_empty_cache_steps use_liger* liger_* attn_implementation use_cache
        *_checkpointing_kwargs activation_offloading auto_find_batch_size group_by_length length_column_name
        pad_to_multiple_of per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches
        eval_use_gather_object batch_eval_metrics *_full_eval half_precision_backend fp16_* use_cpu no_cuda
        precompute_ref_* padding_free low_cpu_mem_usage""",
        SPEED,
    ),
    (
        """run_name project logging_dir logging_first_step logging_nan_inf_filter log_level* log_on_each_node debug
        disable_tqdm trackio_* include_* skip_memory_metrics eval_on_start prediction_loss_only save_only_model
        save_safetensors save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint do_eval""",
        RECORDS,
    ),
    ("do_train full_determinism average_tokens_across_devices remove_unused_columns label_names", "not needed"),
    ("data_seed ignore_data_skip", "train.seed alone decides the order"),
    ("push_to_hub* hub_*", "upload with `neuron-po export RUN --to hf://owner/repo`"),
    ("metric_for_best_model greater_is_better", _BEST),
    ("resume_from_checkpoint auto_resume_from_checkpoints", "the same command resumes a run"),
    ("overwrite_output_dir", "pass --overwrite"),
    ("trust_remote_code", "a model's own code is never run"),
]


def set_batch_size(config: Conversion, per_device: str, accumulation: str, devices: int | None = None) -> None:
    """The step that the tool would take. `num_processes`, accelerate's word, states the devices for any tool."""
    stated = devices or config.count("num_processes")
    size, batches = config.count(per_device) or 1, config.count(accumulation) or 1
    remark = f"{size} a device x {batches} accumulated x {stated or 1} device(s)"
    if not stated:
        remark += "; for more devices, add num_processes=N"
    keys = per_device, accumulation, "num_processes"
    config.set("train.batch_size", size * batches * (stated or 1), *keys, remark=remark)


def check_optimizer(config: Conversion, key: str) -> None:
    name = config.text(key).lower()
    if name and not _ADAMW.fullmatch(name):
        config.refuse(key, f"{name} is not supported: the optimizer is AdamW")
    elif name.endswith(("8bit", "4bit", "fp8")):
        config.leave_out("saves only memory; AdamW's state is float32 here", key)
    else:
        config.leave_out("the optimizer is AdamW", key)


def set_schedule(config: Conversion) -> None:
    if config.text("max_steps") in ("", "-1", "0"):
        config.leave_out("off", "max_steps")
    else:
        config.set("train.max_steps", config["max_steps"], "max_steps")

    warmup = "warmup_steps", "warmup_ratio"
    if config.result("train.lr_scheduler_type") == "constant":
        config.leave_out("a constant schedule does not warm up", *warmup)
    elif {f"train.{key}" for key in warmup} & set(config.overrides):
        config.leave_out("replaced by an override", *warmup)
    elif config.number("warmup_steps"):
        config.set("train.warmup_steps", config["warmup_steps"], "warmup_steps")
        config.leave_out("warmup_steps wins", "warmup_ratio")
    else:
        config.set("train.warmup_ratio", config.number("warmup_ratio"), *warmup)


def evaluation_key(config: Conversion) -> str:
    return "evaluation_strategy" if config.has("evaluation_strategy") else "eval_strategy"


def set_intervals(config: Conversion) -> None:
    """A strategy decides whether the `*_steps` key beside it counts."""
    strategies = {"logging": "logging_strategy", "eval": evaluation_key(config), "save": "save_strategy"}
    for what, key in strategies.items():
        ours, theirs = f"train.{what}_steps", f"{what}_steps"
        strategy = config.text(key).lower() if config.is_on(key) else "no"
        if strategy == "steps" or (what != "eval" and not config.has(key)):
            config.set(ours, config[theirs] or config.result("train.logging_steps"), theirs, key)
        elif strategy in ("epoch", "best"):
            config.unset(ours, f"{key} is {strategy}")
            config.set(ours, "epoch", key)
        elif strategy != "no":
            config.refuse(key, f"{strategy} is not one of no, steps and epoch")
        elif what == "logging":
            config.leave_out("a run always keeps a log", key)
        else:
            config.unset(ours, f"{key} is no")
            config.set(ours, None, key)


def keep_nulls(config: Conversion) -> None:
    """Null is the default of save_total_limit, which keeps all, and in max_grad_norm it turns clipping off."""
    if not config.has("save_total_limit"):
        config.set("train.save_total_limit", None)
    if "max_grad_norm" in config.given and not config.has("max_grad_norm"):
        config.set("train.max_grad_norm", None)


def check_checkpoints(config: Conversion) -> None:
    chooses = config.result("train.load_best_model_at_end") or config.result("train.early_stopping_patience")
    if chooses and config.text("metric_for_best_model") not in ("", "loss", "eval_loss"):
        config.refuse("metric_for_best_model", f"is not supported: {_BEST}")
    elif chooses and config.is_on("greater_is_better"):
        config.refuse("greater_is_better", f"is not supported: {_BEST}")

    key = "resume_from_checkpoint"
    if config.is_on(key) and config.text(key).lower() != "true":
        config.refuse(key, "is not supported: to go on from its weights, give the folder as adapter=...", "adapter")


def set_trackers(config: Conversion) -> None:
    named = [str(name).lower() for name in as_list(config["report_to"])]
    if config.has("report_to"):
        others = ", ".join(name for name in named if name not in (*TRACKERS, "none"))
        kept = [name for name in named if name in TRACKERS]
        config.set("train.report_to", kept, "report_to", remark=others and f"without {others}")


def set_precision(config: Conversion, bfloat16: list[str], float16: list[str], otherwise: str) -> None:
    """The lists hold the tool's flags that ask for each."""
    half = any(map(config.is_on, float16))
    asked = half or any(map(config.is_on, bfloat16))
    remark = "bfloat16, since float16 is not offered" if half else ""
    config.set("precision", "bfloat16" if asked else otherwise, *bfloat16, *float16, remark=remark)


def set_dropout(config: Conversion, disabled: bool, *keys: str) -> None:
    """The tools zero every dropout layer of the wrapped model, LoRA's among them."""
    config.set("train.disable_dropout", disabled, *keys)
    if config.result("train.disable_dropout") and (origins := config.origins.get("lora.dropout")) is not None:
        config.set("lora.dropout", 0.0, *origins, remark="this trainer turns LoRA's dropout off with the model's")


def set_targets(config: Conversion, names: list[Any], *keys: str) -> None:
    """`names` are the modules and the experts' parameters that PEFT is given. It adapts experts at the full rank."""
    if not names:
        remark = "PEFT's choice for Llama, Mistral, Qwen and Gemma; for another family, name the layers"
        config.set("lora.target_modules", list(PEFT_DEFAULT_TARGETS), *keys, remark=remark)
    else:
        is_one_pattern = len(names) == 1 and not re.fullmatch(r"[\w.]+", str(names[0]))
        config.set("lora.target_modules", names[0] if is_one_pattern else names, *keys)
    if (rank := config.result("lora.rank")) is not None:
        config.set("lora.expert_rank", rank, remark="the same rank on any experts that are targets")


def fold_rslora(config: Conversion, key: str) -> None:
    """rsLoRA scales the update by alpha / sqrt(rank), which is plain LoRA with a larger alpha."""
    keys = [*config.origins.get("lora.alpha", ()), key]
    if config.is_on(key):
        with suppress(TypeError, ValueError):  # A rank or alpha that is no number is refused with the job.
            alpha = float(lookup(config.job, "lora.alpha")) * math.sqrt(float(config.result("lora.rank")))
            config.set("lora.alpha", alpha, *keys, remark="alpha x sqrt(rank), which gives rsLoRA's scale")
    else:
        config.leave_out("off", key)


def set_length(config: Conversion, key: str) -> None:
    """The tools limit a prompt with one answer, and a row holds it with both. So make room for the worst case."""
    length = config.count(key)
    config.set("dataset.max_length", length, key)
    if length and not {"shape", "context"} & set(config.overrides):
        answers = 2 if config.result("type") in ("dpo", "reward") else 1
        tokens = answers * length
        remark = f"room for {answers} sequence(s) of that length"
        config.set("shape", [1, min(_round_up(tokens, ROW_MULTIPLE), LONGEST_ROW)], key, remark=remark)
        if tokens > LONGEST_ROW:
            config.set("context", _round_up(tokens, LONGEST_ROW), key, remark=remark)


def set_packed_batch(config: Conversion, *keys: str) -> None:
    """With packing, the tools count an SFT step in full rows, each of the longest length."""
    size, length = lookup(config.job, "train.batch_size"), lookup(config.job, "dataset.max_length")
    is_replaced = not {"train.batch_size", "train.batch_tokens"}.isdisjoint(config.overrides)
    if any(map(config.is_on, keys)) and config.result("type") == "sft" and length and not is_replaced:
        theirs, rows = config.origins["train.batch_size"], config.remarks.pop("train.batch_size")
        config.unset("train.batch_size", "")
        config.left_out = {key: reason for key, reason in config.left_out.items() if key not in theirs}
        config.set("train.batch_tokens", size * length, *keys, *theirs, remark=f"{length} tokens x {rows}")
    config.leave_out("rows are always packed", *keys)


def keep_the_tools_defaults(config: Conversion) -> None:
    """They guess no column, leave plain strings raw unless told, hold out an exact share, and train no token rows."""
    config.set("dataset.literal", True)
    for name in ADAPTER_LAYOUT if config.result("adapter") else ():
        config.unset(f"lora.{name}", "the adapter's own layout holds")
    if isinstance(config.result("dataset.eval"), float):
        config.set("dataset.exact_split", True)
    if "lora.trainable_tokens" not in config.origins and lookup(config.job, "dataset.chat_template") in NAMED_TEMPLATES:
        config.set("lora.trainable_tokens", [])


def use_own_template(config: Conversion, key: str, name: str) -> None:
    """The tools keep a copy of each family's template. For a model of that family, it is the model's own."""
    family, version = _TEMPLATE_FAMILY.match(name).groups(default="")  # type: ignore[union-attr]
    pattern = family + (f"[-_]?v?{version.replace('_', '[._]')}(?![.]?\\d)" if version else "")
    if "nothink" in name or not family or not re.search(pattern, str(config.result("model")).lower()):
        why = f"{name} is not built in. If it is this model's own template, add dataset.chat_template=model"
        config.refuse(key, f"{why}; otherwise give a Jinja file there", unless="dataset.chat_template")
    config.settled.add(key)


def objective(config: Conversion) -> Objective:
    """The job's, so far. A type that is missing or wrong is refused elsewhere, so any will do for it."""
    kind = OBJECTIVES.get(str(config.result("type")).lower(), OBJECTIVES["dpo"])
    named = [str(name).lower() for name in as_list(config.result("loss.type"))]
    return kind({"type": named, "function": config.result("loss.function")})


def losses(config: Conversion) -> list[str]:
    return objective(config).losses


def add_sft_term(config: Conversion, key: str) -> None:
    weight, named = config.number(key), losses(config)
    if not weight or config.result("type") not in ("dpo", "kto"):
        config.leave_out(IDLE, key)
    elif config.result("type") == "kto" or "loss.type" in config.overrides:
        config.refuse(key, "is not supported with this loss")
    else:
        weights = as_list(config.result("loss.loss_weights")) or [1.0] * len(named)
        config.set("loss.type", [*named, "sft"], *config.origins.get("loss.type", ()), key)
        config.set("loss.loss_weights", [*weights, weight], *config.origins.get("loss.loss_weights", ()), key)


def drop_idle_loss_options(config: Conversion) -> None:
    """The tools pass over an option that the loss does not read, where a job is refused."""
    chosen = objective(config)
    for name in OPTIONS:
        if not chosen.reads(name):
            config.unset(f"loss.{name}", f"has no effect on the {' + '.join(chosen.losses)} loss")


# For a tool whose config holds TrainingArguments as they are.
LAST_STEPS = (
    keep_the_tools_defaults,
    set_schedule,
    set_intervals,
    keep_nulls,
    check_checkpoints,
    set_trackers,
    drop_idle_loss_options,
)


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def comma_separated(value: Any) -> list[str]:
    return [name.strip() for item in as_list(value) for name in str(item).split(",")]


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
