"""What a run is used for is what it trained: its last step, with its own tokenizer."""

import json
import shutil
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused
from neuron_po.runs.s3.mirror import writable
from tests.runs.helpers import assert_identical, broken, contents, edit_json, logps, without_digests
from tests.support import tiny

WEIGHTS = "adapter_model.safetensors"
STORED = Path(__file__).parents[1] / "stored" / "format-1"


def test_an_export_made_on_the_way_is_renewed_at_the_end(finished, stopped):
    neuron_po.export("stopped")
    assert json.loads(Path("stopped/merged/export.json").read_text())["step"] == 2
    assert "step 2 of 4" in Path("stopped/adapter/README.md").read_text()
    neuron_po.train(stopped, overrides=["packaging=merged_model"])
    final = contents("stopped")
    assert final[f"adapter/{WEIGHTS}"] == final[f"checkpoint-4/{WEIGHTS}"]
    assert logps("stopped") == logps("run")
    neuron_po.export("stopped")
    assert contents("stopped") == final


def test_a_half_trained_export_of_the_first_release_is_never_taken_for_the_result(finished):
    expected = logps("run")
    (half,) = neuron_po.export("run/checkpoint-2", overrides={"packaging": "adapter"})
    assert half == Path("run/export-2/adapter").absolute()
    shutil.copytree(half, "run/adapter", dirs_exist_ok=True)
    without_digests("run")
    assert logps("run") == expected
    shutil.rmtree("run/checkpoint-4")
    with pytest.raises(Refused, match="does not hold step 4"):
        neuron_po.score("run")


def test_the_final_export_serves_once_the_checkpoints_are_removed(finished):
    expected = logps("run")
    shutil.rmtree("run/checkpoint-4")
    assert logps("run") == expected
    Path(f"run/adapter/{WEIGHTS}").write_bytes(Path(f"run/checkpoint-2/{WEIGHTS}").read_bytes())
    with pytest.raises(Refused, match="is gone"):
        neuron_po.export("run", to="out")


@pytest.mark.both_stacks
def test_edits_to_the_template_and_tokenizer_do_not_reach_a_run(job, zoo):
    model, template = shutil.copytree(zoo.model(), "model"), Path("mine.jinja")
    template.write_text(tiny.CHATML)
    neuron_po.train(job(model=model, dataset__chat_template="mine.jinja", shape=[1, 128], train__max_steps=1))
    expected, said = logps("run"), neuron_po.sample("run", "why", max_new_tokens=3)
    without_digests(shutil.copytree("run", "first_release"))
    template.write_text(tiny.CHATML.replace("\n", " now "))
    shutil.copyfile(Path(zoo.model(tokenizer="pieces")) / "tokenizer.json", "model/tokenizer.json")
    for run in ("run", "first_release"):
        assert logps(run) == expected and neuron_po.sample(run, "why", max_new_tokens=3) == said
    template.unlink()
    for export in neuron_po.export("run") + neuron_po.export("first_release"):
        assert (export / "chat_template.jinja").read_text() == tiny.CHATML
        assert "<|im_end|>" in (export / "tokenizer.json").read_text()


def test_tokens_that_a_template_added_keep_their_start_values(job, zoo):
    model = zoo.model(tokenizer="base", vocab_size=330)
    made = job(
        model=model, dataset__chat_template="chatml", shape=[1, 128], train__max_steps=1, train__learning_rate=1e-30
    )
    neuron_po.train(made)
    without_digests(shutil.copytree("run", "first_release"))
    untrained = logps(made)
    for run in ("run", "first_release"):
        (row,) = neuron_po.sample(run, "why", max_new_tokens=6)
        assert row["before"] == row["after"] and logps(run) == untrained


def test_a_changed_copy_of_the_tokenizer_is_refused(finished):
    Path("run/start_tokenizer/chat_template.jinja").write_text("other")
    with pytest.raises(Refused, match="not what the run trained with"):
        neuron_po.score("run")


def test_another_runs_checkpoint_and_reference_scores_are_not_resumed_from(finished, stopped, zoo, capsys):
    broken(finished | {"model": zoo.model(seed=2), "output_dir": "other"}, 3)
    shutil.copytree("other/checkpoint-2", "stopped/checkpoint-2", dirs_exist_ok=True)
    shutil.copy("other/reference.safetensors", "stopped")
    neuron_po.train(stopped)
    assert "not the one that this run wrote" in capsys.readouterr().err
    assert_identical("stopped", "run")


def test_a_finished_run_writes_a_package_that_it_is_now_asked_for(finished):
    result = neuron_po.train(finished, overrides=["packaging=model_and_adapter"])
    assert (result.merged / "model.safetensors").is_file() and result.adapter.is_dir()
    neuron_po.train(finished, overrides=["packaging=merged_model", "merged_dtype=float16"])
    assert json.loads((result.merged / "config.json").read_text())["dtype"] == "float16"


def test_a_stopped_run_of_the_first_release_is_exported_scored_and_sampled(monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, "stored"))
    assert [path.name for path in neuron_po.export("run")] == ["adapter", "merged"]
    assert logps("run") and neuron_po.sample("run", max_new_tokens=1) and neuron_po.report("run").is_file()


def test_a_run_of_the_first_release_on_a_rope_that_4_misreads_is_warned_of(job, zoo, capsys):
    config = Path(shutil.copytree(zoo.model(), "model"), "config.json")
    settings = {key: value for key, value in json.loads(config.read_text()).items() if not key.startswith("rope_")}
    config.write_text(json.dumps(settings | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}))
    made = job(model="model", train__max_steps=1)
    assert logps(neuron_po.train(made)) and "misreads" not in capsys.readouterr().err
    without_digests("run")
    assert logps("run") and "misreads" in capsys.readouterr().err


def test_an_export_holds_the_step_that_the_run_had_when_its_lock_was_free(stopped, monkeypatch):
    def after_training(location, key):
        neuron_po.train(stopped)
        return writable(location, key)

    monkeypatch.setattr("neuron_po.exporting.shipping.writable", after_training)
    neuron_po.export("stopped")
    marker = json.loads(Path("stopped/adapter/export.json").read_text())
    assert (marker["step"], marker["finished"]) == (4, True)


def test_a_run_whose_data_now_gives_other_tokens_says_how_to_go_on(monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, "stored"))
    identity = json.loads(Path("run/run.json").read_text())["identity"]
    edit_json("run/run.json", identity=identity | {"dataset.train": "0" * 32})
    before = contents("run")
    with pytest.raises(Refused, match=r"(?s)other tokens.*earlier release.*adapter=.*--overwrite"):
        neuron_po.train("run/job.yaml")
    assert contents("run") == before and neuron_po.export("run")


def test_a_key_that_an_older_run_did_not_record_still_binds_it(monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, "stored"))
    with pytest.raises(Refused, match=r"loss.router_aux_loss_coef was None"):
        neuron_po.train("run/job.yaml", overrides={"loss.router_aux_loss_coef": 0})
