"""The model card. It is made to be published, so it holds no training text and no local path."""

import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.exporting.files import BASE_CONFIG, base_is_misread, exported_vocabulary
from neuron_po.exporting.serving import serving_warnings, vllm_commands
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.describe.versions import loading_needs
from neuron_po.reports.findings import findings
from neuron_po.runs.view import RunView

_TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent), trim_blocks=True, lstrip_blocks=True)
_ROUNDING = {"nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4"', "int8": "load_in_8bit=True"}
RESULTS = (
    "train_loss",
    "eval_loss",
    "reward",
    "eval_reward",
    "eval_rewards/accuracies",
    "eval_rewards/margins",
    "eval_accuracy",
    "eval_mean_token_accuracy",
)


def _plain(text: str) -> str:
    """As character references, which neither Markdown nor HTML acts on. An underscore inside a word is harmless."""
    return re.sub(r"\W|\b_+|_+\b", lambda found: "".join(f"&#{ord(one)};" for one in found[0]), text)


_TEMPLATES.filters["plain"] = _plain


def render(
    run: RunView, model_spec: ModelSpec, renderer: Renderer, merged: bool, precision: str, finished: bool
) -> str:
    job, latest = run.job, run.latest()
    on_hub = not Path(job.model).is_absolute() and "://" not in job.model
    settings = {
        "loss": " + ".join(job.losses),
        **job.objective.reported_options(),
        "LoRA rank": model_spec.lora and model_spec.lora.r,
        "LoRA alpha": model_spec.lora and model_spec.lora.lora_alpha,
        "examples": run.insights["data"]["examples"],
        "steps": run.state["global_step"],
        **job.train.model_dump(include={"batch_size", "learning_rate", "lr_scheduler_type", "seed"}),
        "precision": job.precision,
    }
    if quantized := model_spec.quantization:
        settings["frozen weights"] = quantized.kind
    if ranks := [target.rank for target in model_spec.targets if target.experts]:
        settings["LoRA rank of the experts"] = max(ranks)
    vocabulary = exported_vocabulary(model_spec, renderer)
    return _TEMPLATES.get_template("card.md.jinja").render(
        job=job,
        base=job.model if on_hub else None,
        method=job.objective.description,
        writes_text=not job.objective.is_reward_model,
        finished=finished,
        damage=[finding for finding in findings(run) if finding.is_damage],
        steps=run.state["global_step"],
        planned_steps=run.state["max_steps"],
        merged=merged,
        settings=settings,
        results={name: latest[name] for name in RESULTS if name in latest},
        auto_class=model_spec.auto_class.__name__,
        vocabulary=vocabulary if vocabulary != model_spec.stored_vocabulary else None,
        base_config=BASE_CONFIG if not merged and base_is_misread(model_spec) else None,
        precision=precision,
        rounding=_ROUNDING[quantized.kind] if quantized and not quantized.saved and not merged else None,
        pad_id=renderer.reward_pad_id,
        pad_ends_answers=renderer.reward_pad_id in renderer.stop_ids,
        commands=vllm_commands(model_spec, merged, precision, "THIS_MODEL", job.model if on_hub else "BASE_MODEL"),
        cautions=serving_warnings(model_spec, merged),
        needs=loading_needs(model_spec),
    )
