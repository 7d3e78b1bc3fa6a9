"""All that decides a run's result, so that the same job resumes it and another is refused."""

import json
import shlex
from typing import Any

from neuron_po.errors import Refused
from neuron_po.files import digest_files, digest_json
from neuron_po.job import Job
from neuron_po.job.data import NAMED_TEMPLATES
from neuron_po.job.loss import OPTIONS
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.describe.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from neuron_po.model.weights.weights import Weights
from neuron_po.runs.record import Identity, RunRecord

MACHINE_KEYS = {
    *("backend", "target", "world_size", "tensor_parallel_size", "compile", "replay", "compiler_flags"),
    *("cache_dir", "cache_remote", "train.gradient_checkpointing"),
}
# These change the speed or what is written, never the result. A key that is listed nowhere here decides the result.
FREE_KEYS = {
    *MACHINE_KEYS,
    *("format_version", "output_dir", "packaging", "merged_dtype", "shape", "context", "packing", "dataset.num_proc"),
    *("scored_tokens", "rollout.slots"),
    *("train.logging_steps", "train.eval_steps", "train.save_steps", "train.save_minutes", "train.save_total_limit"),
    *("train.report_to", "train.generate_during_eval"),
}
# These count by the examples that they lead to, so files may move and columns be renamed.
_DATA = ("dataset.train", "dataset.eval", "dataset.chat_template", "tokenizer")
READING_KEYS = (
    *("dataset.columns", "dataset.labels", "dataset.ignore", "dataset.speakers", "dataset.on_error"),
    "ignore_files",
)
_CONTENTS = ("model", "adapter", "reference", *_DATA)
_BY_OUTCOME = {*_CONTENTS, *READING_KEYS, "precision"}
_SECTIONS = ("dataset", "loss", "lora", "train", "rollout")


def dotted(job: Job) -> dict[str, Any]:
    """Every key of a job, with its value as JSON holds it."""
    values = job.model_dump(mode="json") | {"rollout": job.sampling.model_dump(mode="json")}
    inner = {f"{section}.{key}": value for section in _SECTIONS for key, value in values.pop(section).items()}
    return values | inner


def settings(job: Job) -> Identity:
    """The part of an identity that follows from the job alone, with defaults resolved."""
    values = {key: value for key, value in dotted(job).items() if key not in FREE_KEYS | _BY_OUTCOME}
    values |= {f"loss.{name}": job.loss_option(name) for name in OPTIONS}
    # A user's loss or reward is known by what it returns for stored inputs, so its file and name do not count.
    values |= {"loss.type": job.losses, "loss.function": None, "reward": "given" if job.reward else None}
    if job.train.load_best_model_at_end or job.train.early_stopping_patience:
        values["train.eval_steps"] = job.train.eval_steps
    if not job.lora.trainable_tokens and job.dataset.chat_template not in NAMED_TEMPLATES:
        # Only a named template brings tokens to train.
        values["lora.trainable_tokens"] = "auto"
    if not job.reward:
        values = {key: value for key, value in values.items() if not key.startswith("rollout.")}
    if job.adapter:
        for key in ("lora.rank", "lora.alpha", "lora.expert_rank", "lora.target_modules"):
            del values[key]
    return json.loads(json.dumps(values))


def model_digest(weights: Weights, quantization: str | None) -> str:
    return digest_json([weights.digest(), weights.settings, *filter(None, [quantization])])


def model_digests(model_spec: ModelSpec, weights: Weights) -> dict[str, str | None]:
    adapter, quantization = model_spec.adapter, model_spec.quantization
    rounding = quantization.kind if quantization and not quantization.saved else None
    return {
        "model": model_digest(weights, rounding),
        "adapter": digest_files([adapter / ADAPTER_CONFIG, adapter / ADAPTER_WEIGHTS]) if adapter else None,
    }


def differences(before: Identity, now: Identity) -> dict[str, str]:
    """For each key that both have and that differs, a phrase that says so."""
    return {
        key: f"{key} has other contents" if key in _CONTENTS else f"{key} was {was}, and is now {now[key]}"
        for key, was in before.items()
        if now.get(key, was) != was
    }


def changes_since(record: RunRecord, identity: Identity) -> dict[str, str]:
    # A key that is newer than the run had its default when the run began.
    defaults = settings(Job.model_construct(type=identity["type"], model="any", adapter=identity["adapter"]))
    unrecorded = {key: value for key, value in defaults.items() if key not in record.identity}
    return differences(record.identity | unrecorded, identity)


def refuse_changes(record: RunRecord, changes: dict[str, str], location: str) -> None:
    if not changes:
        return
    found = f"{location} holds a {'finished' if record.finished else 'stopped'} run of another job: "
    found += f"{'; '.join(changes.values())}."
    if changes.keys() - {*_DATA, *READING_KEYS}:
        raise Refused(f"{found}\nChoose another output_dir, or start again with --overwrite.")
    finish = "" if record.finished else "- add dataset.train=null, to finish on the examples that the run keeps;\n"
    raise Refused(
        f"{found}\nThe data now gives other tokens than the run began with. Restore what changed, or:\n{finish}"
        f"- train on from it in another output_dir, with adapter={shlex.quote(location)};\n"
        "- start again with --overwrite."
    )
