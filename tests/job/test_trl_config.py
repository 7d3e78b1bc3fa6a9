"""One config, run by TRL's own script and by us."""

from pathlib import Path

import pytest
import trl
import yaml
from trl.scripts import dpo, sft

import neuron_po
from tests.support import tiny
from tests.support.data import assistant, user


def test_a_config_gives_the_curve_that_trl_gives(zoo, monkeypatch):
    Path("pairs").mkdir()
    tiny.write_rows(Path("pairs/train.jsonl"), tiny.rows(count=16))
    tiny.write_rows(Path("pairs/test.jsonl"), tiny.rows(count=4, seed=1))
    config = {
        "model_name_or_path": zoo.model(),
        "dataset_name": "pairs",
        "output_dir": "theirs",
        "use_peft": True,
        "use_cpu": True,
        "bf16": False,
        "max_length": 18,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 5e-3,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr": 1e-3},
        "warmup_steps": 0.15,
        "label_smoothing": 0.2,
        "logging_steps": 0.1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
    }
    Path("dpo.yaml").write_text(yaml.safe_dump(config))

    trainers = []

    class KeepsItsStart(trl.DPOTrainer):
        """A new adapter's weights are random, so both runs must start from the same draw."""

        def train(self, **options):
            self.model.save_pretrained("start")
            trainers.append(self)
            super().train(**options)

    monkeypatch.setattr(trl, "DPOTrainer", KeepsItsStart)
    dpo.main(*dpo.make_parser().parse_args_and_config(["--config", "dpo.yaml"]))
    (trainer,) = trainers

    lora, theirs = neuron_po.load_job("dpo.yaml", ["type=dpo"]).lora, trainer.model.peft_config["default"]
    assert (lora.rank, lora.alpha, set(lora.target_modules)) == (theirs.r, theirs.lora_alpha, theirs.target_modules)
    ours = neuron_po.train("dpo.yaml", overrides=["type=dpo", "adapter=start", "output_dir=ours", "backend=cpu"])
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        expected = {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}
        assert len(expected) >= 3
        assert {entry["step"]: entry[name] for entry in ours.log_history if name in entry} == pytest.approx(
            expected, rel=1e-3
        )


def test_an_sft_config_scores_the_turns_that_trl_scores(zoo, monkeypatch):
    Path("chats").mkdir()
    chats = [{"messages": [user(row["prompt"]), assistant(row["chosen"])]} for row in tiny.rows(count=4)]
    tiny.write_rows(Path("chats/train.jsonl"), chats)
    config = {"model_name_or_path": zoo.model(), "dataset_name": "chats", "output_dir": "theirs", "use_peft": True}
    config |= {"use_cpu": True, "bf16": False, "max_steps": 1, "logging_steps": 1, "save_strategy": "no"}
    Path("sft.yaml").write_text(yaml.safe_dump(config))
    losses = []
    monkeypatch.setattr(trl.SFTTrainer, "log", lambda _, logs, *rest: losses.append(logs.get("loss")))
    sft.main(*sft.make_parser().parse_args_and_config(["--config", "sft.yaml"]))
    ours = neuron_po.train("sft.yaml", overrides=["type=sft", "output_dir=ours", "backend=cpu"])
    assert ours.log_history[0]["loss"] == pytest.approx(losses[0], rel=1e-4)
