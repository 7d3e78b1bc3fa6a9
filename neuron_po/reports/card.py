"""The model card. It is made to be published, so it holds no training text and no local path."""

from pathlib import Path

from neuron_po.model.blueprint import Blueprint
from neuron_po.reports.page import templates
from neuron_po.reports.runs import RunView

METHODS = {
    "dpo": "preference pairs",
    "kto": "labelled answers (KTO)",
    "reward": "preferences, as a reward model",
    "sft": "demonstrations (SFT)",
}
RESULTS = (
    "train_loss",
    "eval_loss",
    "eval_rewards/accuracies",
    "eval_rewards/margins",
    "eval_accuracy",
    "eval_mean_token_accuracy",
)


def render(run: RunView, blueprint: Blueprint, merged: bool) -> str:
    job, latest, on_hub = run.job, run.latest(), not Path(run.job.model).is_absolute()
    settings = {
        "loss": " + ".join(job.losses),
        **({"beta": job.loss_option("beta")} if job.type in ("dpo", "kto") else {}),
        "LoRA rank": blueprint.lora and blueprint.lora.r,
        "LoRA alpha": blueprint.lora and blueprint.lora.lora_alpha,
        "examples": run.insights["data"]["examples"],
        "steps": run.state["global_step"],
        **job.train.model_dump(include={"batch_size", "learning_rate", "lr_scheduler_type", "seed"}),
        "precision": job.precision,
    }
    return templates.get_template("card.md.jinja").render(
        job=job,
        base=job.model if on_hub else None,
        method=METHODS[job.type],
        merged=merged,
        settings=settings,
        results={name: latest[name] for name in RESULTS if name in latest},
        auto_class="AutoModelForSequenceClassification" if blueprint.reward else "AutoModelForCausalLM",
        vocabulary=blueprint.config.vocab_size if blueprint.config.vocab_size > blueprint.stored_vocabulary else None,
        trains_head_rows=bool(blueprint.tokens) and len(blueprint.tables) > 1,
    )
