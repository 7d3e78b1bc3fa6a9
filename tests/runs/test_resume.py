"""Running the same command again gives the result of an unbroken run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import neuron_po
from neuron_po import Refused
from neuron_po.cache.manifest import Manifest
from neuron_po.engine.engine import Engine
from neuron_po.files import files_under, move_synced
from neuron_po.runs import checkpoints
from neuron_po.runs.folder import RunFolder
from tests.runs.helpers import assert_identical, broken, edit_json
from tests.support import plain, soak, tiny
from tests.support.plain import Curve
from tests.support.processes import cli

FIXTURES = Path(__file__).parents[1] / "stored"


@pytest.fixture
def long_job(job, zoo):
    def make(objective="kto", **changes):
        settings = {
            "train__num_train_epochs": 2,
            "train__shuffle": True,
            "train__save_steps": 3,
            "dataset__eval": 0.2,
            "dataset__train": tiny.rows(objective, count=10),
            "train__batch_size": 2,
        }
        return job(objective, **{"adapter": zoo.adapter(zoo.model())} | settings | changes)

    return make


@pytest.mark.parametrize("objective", ["dpo", pytest.param("kto", marks=pytest.mark.both_stacks), "reward"])
def test_a_resumed_run_is_bit_identical_and_saving_changes_nothing(long_job, objective):
    made = long_job(objective, lora__dropout=0.2, train__logging_steps=2, train__eval_steps=4)
    neuron_po.train(made, overrides=["output_dir=unbroken", "train.save_steps=null"])
    broken(made, 4)
    steps = []
    neuron_po.train(made, on_log=lambda entry: steps.append(entry["step"]))
    assert steps[0] == 4 and sorted(path.name for path in Path("run").glob("checkpoint-*")) == [
        "checkpoint-6",
        "checkpoint-8",
    ]
    assert_identical("run", "unbroken")


def test_a_moved_run_needs_neither_its_home_nor_its_start_adapter(job, zoo, monkeypatch):
    made = job(adapter=str(Path(shutil.copytree(zoo.adapter(zoo.model()), "start")).absolute()), train__save_steps=3)
    neuron_po.train(made | {"output_dir": "unbroken"})
    shutil.copytree("unbroken", "moved")
    tiny.rewind("moved", 3)
    shutil.rmtree("home"), shutil.rmtree("start")
    monkeypatch.setattr(Engine, "score", lambda *_: pytest.fail("the reference was scored again"))
    neuron_po.train(made | {"output_dir": "moved"})
    assert_identical("moved", "unbroken")


def test_a_run_from_two_ranks_finishes_on_one_at_another_shape_and_keeps_its_cuts(long_job):
    made = long_job("dpo", shape=[1, 24])
    cli("train", made, "tensor_parallel_size=2", ranks=2)
    expected = Curve.of_run("run")
    tiny.rewind("run", 6)
    neuron_po.train(made | {"shape": [1, 16]})
    Curve.of_run("run").assert_close(expected)
    tiny.rewind("run", 6)
    neuron_po.train(made | {"shape": [2, 100]})
    Curve.of_run("run").assert_close(expected)
    tiny.rewind("run", 6)
    cli("train", made, ranks=3)
    Curve.of_run("run").assert_close(expected)


def damage(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-3] + b"000")


@pytest.mark.parametrize("name", ["checkpoint.json", "exp_avg.safetensors", "history.json"])
def test_a_damaged_checkpoint_is_named_and_passed_over(finished, capsys, name):
    damage(f"run/checkpoint-4/{name}")
    assert checkpoints.newest(RunFolder("run")) == Path("run/checkpoint-2")
    assert "checkpoint-4 is skipped" in capsys.readouterr().err


def test_a_run_resumes_past_a_damaged_checkpoint_and_damaged_reference_scores(finished):
    shutil.copytree("run", "unbroken")
    tiny.rewind("run", 4)
    damage("run/checkpoint-4/exp_avg.safetensors"), damage("run/reference.safetensors")
    steps = []
    neuron_po.train(finished, on_log=lambda entry: steps.append(entry["step"]))
    assert steps[0] == 3
    assert_identical("run", "unbroken")


def test_a_reference_pass_resumes(job, monkeypatch, capsys):
    made, calls, score = job(dataset__train=tiny.rows(count=40), train__batch_size=40), [], Engine.score
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(
            Engine,
            "score",
            lambda *arguments: calls.append(1) or (score(*arguments) if len(calls) < 10 else next(iter(()))),
        )
        neuron_po.train(made)
    neuron_po.train(made)
    assert " of 40 were stored already" in capsys.readouterr().err


def test_a_run_that_saved_nothing_does_not_bind_the_next(job):
    broken(job(), 1)
    assert neuron_po.train(job(train__max_steps=1, shape=[1, 16])).steps == 1


def test_checkpoints_by_minutes(job):
    neuron_po.train(job(train__save_minutes=1e-9, train__save_total_limit=None))
    assert len(list(Path("run").glob("checkpoint-*"))) == 4


def test_a_finished_run_says_so_and_another_job_is_refused_by_its_difference(finished, zoo, capsys):
    made = finished
    before = {path: path.stat().st_mtime_ns for path in files_under(Path("run")) if "lock" not in path.name}
    neuron_po.train(made, overrides=["train.logging_steps=3", "shape=[2,64]"])
    assert "already finished" in capsys.readouterr().err
    changes = {
        "train.learning_rate=1e-3": "train.learning_rate was 0.002, and is now 0.001",
        "loss.beta=0.2": "loss.beta was 0.1",
        "precision=bfloat16": "precision was float32",
        f"model={zoo.model(seed=2)}": "model has other contents",
        f"dataset.train={tiny.write_rows(Path('other.jsonl'), tiny.rows(seed=1))}": "dataset.train has other contents",
    }
    with pytest.raises(Refused) as refusal:
        neuron_po.train(made, overrides=list(changes))
    assert [message for message in changes.values() if message not in str(refusal.value)] == []
    with pytest.raises(Refused):
        neuron_po.train(made, overrides=["dataset.train=absent.jsonl"], overwrite=True)
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_overwrite_removes_only_what_a_run_wrote(job, zoo):
    start = shutil.copytree(zoo.adapter(zoo.model()), "run/start")
    Path("run/README.md").write_text("mine")
    neuron_po.train(job(adapter=start, packaging="model_and_adapter", train__max_steps=2))
    for name in ("adapter/notes.txt", "checkpoint-2/notes.txt"):
        (Path("run") / name).write_text("mine")
    with pytest.raises(Refused, match=r"adapter: .* is an output in output_dir"):
        neuron_po.train(job(adapter="run/adapter"), overwrite=True)
    assert neuron_po.train(job(adapter=start, train__max_steps=1), overwrite=True).merged is None
    assert [
        (Path("run") / name).read_text() for name in ("adapter/notes.txt", "checkpoint-2/notes.txt", "README.md")
    ] == ["mine"] * 3
    assert [path.name for path in Path("run/checkpoint-2").iterdir()] == ["notes.txt"]


def test_a_strangers_output_is_never_replaced(job, zoo):
    shutil.copytree(zoo.adapter(zoo.model()), "run/adapter")
    with pytest.raises(Refused, match="adapter was not written by a run"):
        neuron_po.train(job(), overwrite=True)


def test_the_best_adapter_is_exported_and_patience_ends_the_run_on_all_ranks(job):
    rows = tiny.rows()
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    choosing = {
        "train__eval_steps": 1,
        "train__load_best_model_at_end": True,
        "train__early_stopping_patience": 2,
        "train__save_steps": 1,
    }
    made = job(dataset__eval=swapped, train__num_train_epochs=5, train__save_total_limit=None, **choosing)
    broken(made, 2)
    assert "stopped early" in cli("train", made, ranks=2).out
    state = json.loads(Path("run/trainer_state.json").read_text())
    assert (state["global_step"], state["best_global_step"]) == (3, 1)
    torch.testing.assert_close(
        Curve.of_run("run").adapter, plain.load_file("run/checkpoint-1/adapter_model.safetensors"), atol=0, rtol=0
    )


@pytest.mark.parametrize("name", ["run.json", "checkpoint-2/checkpoint.json"])
def test_a_newer_format_is_refused_by_name(stopped, name):
    edit_json(f"stopped/{name}", format_version=3)
    with pytest.raises(Refused, match=f"{name} has format_version 3"):
        neuron_po.train(stopped)


@pytest.mark.both_stacks
@pytest.mark.parametrize("version", ["format-1"])
def test_a_run_stored_by_an_earlier_release_resumes(version, monkeypatch):
    """Never remake these folders: they stand for what users have on disk."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, version))
    steps = []
    result = neuron_po.train("run/job.yaml", on_log=lambda entry: steps.append(entry["step"]))
    expected = json.loads(Path("unbroken_log.json").read_text())
    assert steps[0] == 4 and result.log_history[:-1] == [pytest.approx(entry, abs=1e-4) for entry in expected]
    assert not Path("../home/scores").exists()
    assert len(Manifest.read(Path("manifest.json"), "manifest").graphs) == 3


def test_a_kill_before_any_kind_of_file_is_in_place_changes_no_result(finished, monkeypatch):
    moments = ["run.json", "reference.safetensors", "checkpoint-4/checkpoint.json", "adapter/export.json"]
    killed = []

    def move(source, target):
        if moments and target == Path("watched", moments[0]).absolute():
            killed.append(shutil.copytree("watched", f"killed-{len(killed)}"))
            del moments[0]
        move_synced(source, target)

    monkeypatch.setattr("neuron_po.runs.folder.move_synced", move)
    neuron_po.train(finished | {"output_dir": "watched"})
    assert not moments
    for folder in killed:
        neuron_po.train(finished | {"output_dir": folder})
        assert_identical(folder, "run")


def test_ranks_killed_at_a_random_moment_end_bit_identical(zoo, tmp_path):
    assert sum(soak.run(zoo, tmp_path, kills=1, seed=0).values()) == 1


def test_marker_files_that_come_and_go_are_no_part_of_a_checkpoint(finished, monkeypatch):
    """SageMaker's agent puts an empty file beside each file that it uploads."""

    def save_and_mark(tensors, path, *about):
        save_file(tensors, path, *about)
        Path(f"{path}.sagemaker-uploading").touch()

    def move_and_mark(source, target):
        move_synced(source, target)
        Path(f"{target}.sagemaker-uploaded").touch()

    with monkeypatch.context() as patch:
        patch.setattr("neuron_po.model.weights.adapter_files.save_file", save_and_mark)
        patch.setattr("neuron_po.runs.folder.move_synced", move_and_mark)
        broken(finished | {"output_dir": "watched"}, 3)
    assert list(Path("watched/checkpoint-2").glob("*.sagemaker-uploaded"))
    for marker in Path("watched").rglob("*.sagemaker-*"):
        marker.unlink()
    steps = []
    neuron_po.train(finished | {"output_dir": "watched"}, on_log=lambda entry: steps.append(entry["step"]))
    assert steps[0] == 3
    assert_identical("watched", "run")
