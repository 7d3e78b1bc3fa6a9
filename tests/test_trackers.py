"""Each tracker's own reader gets the metrics back, offline."""

import json
from pathlib import Path

import pytest

import neuron_po


def from_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.value for event in EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")]


def from_wandb():
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    store = DataStore()
    store.open_for_scan(str(next(Path("run/wandb").glob("offline-*/*.wandb"))))
    items = [item for data in iter(store.scan_data, None) for item in Record.FromString(data).history.item]
    return [json.loads(item.value_json) for item in items if "train/loss" in (item.key, *item.nested_key)]


def from_mlflow():
    import mlflow

    return [metric.value for metric in mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "train/loss")]


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_the_trackers_reader_gets_the_loss(job, tmp_path, monkeypatch, name):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    losses = [entry["loss"] for entry in neuron_po.train(job(train__report_to=name)).log_history[:-1]]
    assert globals()[f"from_{name}"]() == pytest.approx(losses)


def test_a_trackers_failure_does_not_end_the_run(job, capsys):
    Path("run").mkdir()
    Path("run/tensorboard").write_text("in the way")
    assert neuron_po.train(job(train__report_to="tensorboard")).steps == 4
    assert capsys.readouterr().err.count("tensorboard failed") == 1
