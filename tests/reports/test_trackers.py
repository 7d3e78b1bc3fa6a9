"""Each tracker's own reader gets the metrics back, offline."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import neuron_po


def from_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.value for event in EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")]


def from_wandb():
    """Offline, each start has a file of its own, and `wandb sync` joins those of one id."""
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", "train/loss"]
    return [
        row["train/loss"] for file in files for row in json.loads(subprocess.check_output([*command, file]))["rows"]
    ]


def from_mlflow():
    import mlflow

    return [
        metric.value
        for metric in mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "train/loss")
    ]


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_the_trackers_reader_gets_the_loss_and_a_resumed_run_stays_one_run(job, tmp_path, monkeypatch, name):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    made = job(train__report_to=name, train__lr_scheduler_type="constant")
    neuron_po.train(made, overrides=["train.max_steps=2"])
    losses = [entry["loss"] for entry in neuron_po.train(made, overrides=["train.max_steps=4"]).log_history[:-1]]
    assert globals()[f"from_{name}"]() == pytest.approx(losses)


def test_a_trackers_failure_does_not_end_the_run(job, capsys):
    Path("run").mkdir()
    Path("run/tensorboard").write_text("in the way")
    assert neuron_po.train(job(train__report_to="tensorboard")).steps == 4
    assert capsys.readouterr().err.count("tensorboard failed") == 1
