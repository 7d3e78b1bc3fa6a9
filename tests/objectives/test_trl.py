"""The losses and their options follow TRL's own trainers."""

import inspect
import re
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset

import neuron_po
from neuron_po.objectives import OBJECTIVES
from tests.support import plain, tiny
from tests.support.on_policy import EPSILON, REWARD, on_policy_job, recorded

QUIET = {
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
}
# Small weights for the squared losses, so that none hides the others.
EVERY_OTHER = {"hinge": 1, "ipo": 0.03, "nca_pair": 0.9, "bco_pair": 0.8, "sppo_hard": 0.02, "apo_zero": 1.1}
EVERY_OTHER |= {"apo_down": 1.2, "discopop": 0.7, "sigmoid_norm": 1.3, "sigmoid": 0.6, "sft": 0.1}
# TRL ignores label_smoothing on sigmoid, so it is compared only where TRL reads it.
SMOOTHED = ["robust", "exo_pair", "udpo", "aot", "aot_unpaired"]
CASES = {
    "plain": {"type": list(EVERY_OTHER), "loss_weights": list(EVERY_OTHER.values()), "ld_alpha": 0.5},
    "smoothed": {"type": SMOOTHED, "loss_weights": [1, 0.9, 0.8, 0.7, 0.6], "label_smoothing": 0.1},
    "forward_kl": {"type": ["sigmoid", "ipo", "sft"], "f_divergence_type": "forward_kl"},
    "js_divergence": {"type": ["sigmoid_norm", "hinge"], "f_divergence_type": "js_divergence"},
    "alpha": {"type": ["discopop"], "f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.3},
    "weighting": {"type": ["sigmoid", "apo_zero"], "use_weighting": True},
    "dft": {"type": "dft"},
}


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_norm_follow_trl(job, zoo, name):
    kind, loss = "sft" if name == "dft" else "dpo", CASES[name]
    made = job(kind, adapter=zoo.adapter(zoo.model()), loss=loss)
    ours = neuron_po.train(made).log_history[:4]
    options = {"loss_type" if key == "type" else key: value for key, value in loss.items()}
    config, trainer_class = (trl.SFTConfig, trl.SFTTrainer) if kind == "sft" else (trl.DPOConfig, trl.DPOTrainer)
    settings = config(
        "trl",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=2e-3,
        logging_steps=1,
        **QUIET,
        **options,
    )
    trainer = trainer_class(
        plain.load(made["model"], made["adapter"], trainable=True),
        args=settings,
        train_dataset=Dataset.from_list(tiny.rows(kind)),
        processing_class=plain.tokenizer_of(made["model"]),
    )
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(range(14))
    trainer.train()
    for metric in ("loss", "grad_norm"):
        expected = [entry[metric] for entry in trainer.state.log_history[:4]]
        assert [entry[metric] for entry in ours] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["dpo", "kto", "sft"])
def test_every_loss_that_trls_trainer_branches_on_is_one_of_ours(kind):
    source = Path(inspect.getfile(getattr(trl, f"{kind.upper()}Trainer"))).read_text()
    theirs = set(re.findall(r'loss_type == "(\w+)"', source))
    assert len(theirs) >= 2 and theirs <= set(OBJECTIVES[kind].loss_names)


@pytest.mark.parametrize(
    "loss", [{"beta": 0.5, "num_iterations": 2, "epsilon": 0.01}, {"type": "rloo", "num_iterations": 2}], ids=str
)
def test_given_the_same_answers_trl_follows_the_same_curve(job, zoo, loss):
    made = on_policy_job(job, zoo, loss=loss)
    ours, options = neuron_po.train(made).log_history[:4], {key: loss[key] for key in loss.keys() - {"type"}}
    config, base = (trl.RLOOConfig, trl.RLOOTrainer) if "type" in loss else (trl.GRPOConfig, trl.GRPOTrainer)

    class Replaying(base):
        def _generate_single_turn(self, *_, **__):
            groups = recorded(made, self.state.global_step + 1)
            answers = [ids for group in groups for ids in group["token_ids"]]
            return answers if base is trl.RLOOTrainer else (answers, None, None)

    namespace, rollout = {}, made["rollout"]
    exec(REWARD, namespace)
    sampling = {"num_generations": 4, "max_completion_length": 6, "temperature": rollout["temperature"]}
    steps = {"per_device_train_batch_size": 12, "max_steps": 4, "learning_rate": 2e-3, "logging_steps": 1}
    steps["adam_epsilon"] = EPSILON
    # TRL's reference is a copy of the start adapter.
    trainer = Replaying(
        plain.load(made["model"], made["adapter"], trainable=True),
        namespace["reward"],
        config("trl", shuffle_dataset=False, **sampling, **steps, **QUIET, **options),
        Dataset.from_json(made["dataset"]["train"], cache_dir="cache"),
        processing_class=plain.tokenizer_of(made["model"]),
    )
    trainer.train()
    for metric in ("loss", "grad_norm"):
        expected = [entry[metric] for entry in trainer.state.log_history[:4]]
        assert [entry[metric] for entry in ours] == pytest.approx(expected, rel=1e-3, abs=1e-6)
