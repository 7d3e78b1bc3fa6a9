"""Azure AI Foundry's training jobs, in snake_case or camelCase."""

from pydantic.alias_generators import to_snake

from neuron_po.errors import Refused
from neuron_po.job.documents import Document, lookup
from neuron_po.job.importers import trainer
from neuron_po.job.importers.conversion import Conversion, Switch, Tool, apply_tables
from neuron_po.job.loss import Loss
from neuron_po.job.train import Train

_TYPES = {"sft": "sft", "preference": "dpo", "kto": "kto", "reward_model": "reward"}
_ALGORITHMS = {"dpo": "sigmoid", "orpo": "orpo", "cpo": "cpo", "simpo": "simpo"}
_RUNTIME_SECTIONS = ("hyperparameters", "lora", "eval", "packaging", "reference")
_LORA_DEFAULTS = {"rank": None, "alpha": 16, "dropout": 0.05, "target_modules": "auto"}
_ASSET_KEYS = ("model", "adapter", "reference.model", "dataset.train", "dataset.eval", "dataset.chat_template")
_HYPERPARAMETERS = {
    **{name: f"train.{name}" for name in Train.model_fields},
    **{name: f"loss.{name}" for name in Loss.model_fields if name not in ("type", "function")},
    **{name: f"dataset.{name}" for name in ("max_length", "max_prompt_length", "max_completion_length")},
    "truncation_mode": "dataset.truncation_mode",
    "max_seq_length": "dataset.max_length",
}

RENAMED = {
    **{f"runtime.hyperparameters.{name}": ours for name, ours in _HYPERPARAMETERS.items()},
    **{key: key for key in ("model", "dataset.train", "dataset.columns")},
    **dict.fromkeys(("runtime.eval.dataset", "dataset.eval"), "dataset.eval"),
    "dataset.data_format.chat_template_path": "dataset.chat_template",
    "runtime.desirable_weight": "loss.desirable_weight",
    "runtime.undesirable_weight": "loss.undesirable_weight",
    "runtime.eval.every_n_steps": "train.eval_steps",
}
DEFAULTS = {
    "runtime.hyperparameters.per_device_train_batch_size": 8,
    "runtime.packaging.mode": "merged_model",
}
IGNORED = [("compute tags name version description runtime.framework", "has no meaning here")]


def recognises(config: Document) -> bool:
    dataset = config.get("dataset")
    return (
        any(isinstance(config.get(key), dict) for key in ("parameters", "job", "runtime"))
        or ("type" in config and not {"compute", "algorithm"}.isdisjoint(config))
        or config.get("type") in ("preference", "reward_model", "rewardModel", "policy_gradient")
        or (isinstance(dataset, dict) and not {"data_format", "dataFormat"}.isdisjoint(dataset))
    )


def _snake_case(name: str) -> str:
    # to_snake would part a name from its digits, as in adam_beta1.
    return name if name.islower() else to_snake(name)


def _word(config: Conversion, key: str) -> str:
    return to_snake(config.text(key))


def _open_sections(config: Conversion) -> None:
    """The job may lie inside a request, whose other keys are not the job's."""
    for wrapper in ("parameters", "job"):
        if isinstance(body := config[wrapper], dict):
            config.given.clear()
            config.add(body)
    for key in ("dataset", "dataset.data_format", "runtime", *(f"runtime.{name}" for name in _RUNTIME_SECTIONS)):
        config.open(key)


def _type_and_loss(config: Conversion) -> None:
    kind = _word(config, "type")
    if kind in _TYPES:
        config.set("type", _TYPES[kind], "type")
    else:
        config.refuse("type", f"{kind!r} is not supported; {', '.join(_TYPES)} are")

    if kind == "preference" and _word(config, "algorithm") in _ALGORITHMS:
        config.set("loss.type", _ALGORITHMS[_word(config, "algorithm")], "algorithm")
    elif kind == "preference":
        config.refuse("algorithm", f"must be one of {', '.join(_ALGORITHMS)}")
    elif kind == "reward_model":
        config.set("loss.type", "regression" if _word(config, "dataset.kind") == "scored" else None, "dataset.kind")
    if config.has("runtime.loss"):
        config.set("loss.type", _word(config, "runtime.loss"), "runtime.loss")
    if config.has(key := "runtime.hyperparameters.loss_type"):
        config.set("loss.type", config[key], key)


def _model(config: Conversion) -> None:
    if any(config.has(f"runtime.lora.{name}") for name in _LORA_DEFAULTS):
        for name, default in _LORA_DEFAULTS.items():
            key = f"runtime.lora.{name}"
            config.set(f"lora.{name}", config[key] if config.has(key) else default, key)
    config.set("packaging", _word(config, "runtime.packaging.mode"), "runtime.packaging.mode")

    key = "dataset.data_format.chat_template"
    if config.has(key) and "dataset.chat_template" not in config.origins:
        config.set("dataset.chat_template", _word(config, key), key)
    config.leave_out("chat_template_path wins", key)


def _reference(config: Conversion) -> None:
    key = "runtime.reference.kind"
    kind = _word(config, key)
    goes_without = kind == "none" and config.result("loss.type") not in (None, "sigmoid")
    if kind == "model":
        config.set("reference.model", config["runtime.reference.model"], key, "runtime.reference.model")
    elif kind in ("", "base_model") or goes_without:
        config.settled.add(key)
    else:
        config.refuse(key, f"{kind} is not supported; only orpo, simpo and cpo go without")


def _nulls(config: Conversion) -> None:
    """A null hyperparameter has a meaning, such as no clipping."""
    for name, ours in _HYPERPARAMETERS.items():
        if config.given.get(key := f"runtime.hyperparameters.{name}", "") is None and ours not in config.origins:
            config.set(ours, None, key)


def _batch(config: Conversion) -> None:
    keys = [
        f"runtime.hyperparameters.{name}" for name in ("per_device_train_batch_size", "gradient_accumulation_steps")
    ]
    if "train.batch_size" in config.origins:
        config.leave_out("batch_size wins", *keys)
    elif any(map(config.has, keys)):
        if isinstance(config["compute"], dict):
            config.add(config["compute"], "compute.")
            config.settled.update(key for key in config.given if key.startswith("compute."))
        trainer.set_batch_size(config, keys[0], keys[1], config.count("compute.gpu_count") or 1)


def refuse_assets(job: Document) -> None:
    """Checked after the overrides, which are how a user replaces such a reference."""
    assets = [
        f"{key}={'HUB_ID_OR_FOLDER' if key.endswith('model') else 'FILE'}"
        for key in _ASSET_KEYS
        if str(lookup(job, key)).startswith("azureai://")
    ]
    if assets:
        raise Refused(f"azureai:// references cannot be read here. Replace them with overrides: {' '.join(assets)}")


TOOL = Tool(
    name="Foundry job",
    recognises=recognises,
    renamed=RENAMED,
    defaults=DEFAULTS,
    ignored=IGNORED,
    switches={"runtime.lora.quantize": Switch("quantization", "nf4")},
    steps=(_open_sections, apply_tables, _nulls, _type_and_loss, _model, _reference, _batch),
    spelling=_snake_case,
    paths_follow_the_file=True,
)
