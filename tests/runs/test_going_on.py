"""A run keeps its examples and its values, can be made longer, and can be the start of another."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import neuron_po
from neuron_po import Refused
from neuron_po.runs import examples
from neuron_po.runs.examples import examples_of
from neuron_po.runs.prompts import note_chosen_on, seen_prompts
from neuron_po.runs.s3.mirror import writable
from neuron_po.runs.stored import open_run
from tests.runs.helpers import assert_identical, broken, contents
from tests.support import tiny
from tests.support.plain import Curve
from tests.support.processes import cli


def opened(folder):
    return open_run(Path(folder).absolute())


def with_data(job, **keys):
    return job | {"dataset": job["dataset"] | keys}


def test_a_resume_tokenizes_nothing(finished, stopped, monkeypatch):
    monkeypatch.setattr("neuron_po.planning.setup.Setup.load_examples", lambda *_: pytest.fail("read again"))
    moved = str(Path(shutil.copy(stopped["dataset"]["train"], "moved.jsonl")).absolute())
    neuron_po.train(with_data(stopped, train=moved))
    assert_identical("stopped", "run")


def test_data_from_python_need_not_be_passed_again_and_other_data_is_refused(job):
    made, data = with_data(job(train__save_steps=2), train=None), (tiny.rows(), tiny.rows(count=3, seed=1))
    with pytest.raises(Refused, match=r"dataset.train: is required"):
        neuron_po.train(made)
    neuron_po.train(made | {"output_dir": "unbroken"}, *data)
    broken(made, 3, train_dataset=data[0], eval_dataset=data[1])
    with pytest.raises(Refused, match=r"dataset.eval has other contents"):
        neuron_po.train(made, data[0], tiny.rows(count=3, seed=2))
    shutil.rmtree("home")
    neuron_po.train(made)
    assert_identical("run", "unbroken")
    assert neuron_po.train(made, *data, on_log=pytest.fail).finished


def test_a_file_that_grew_is_refused_with_the_way_to_finish_without_it(finished, stopped):
    grown = with_data(stopped, train=tiny.write_rows(Path("grown.jsonl").absolute(), tiny.rows(count=15)))
    with pytest.raises(Refused, match=r"(?s)dataset.train has other contents.*dataset.train=null"):
        neuron_po.train(grown)
    with pytest.raises(Refused, match="typo"):
        neuron_po.train(with_data(stopped, train="typo.jsonl"))
    neuron_po.train(grown, overrides=["dataset.train=null"])
    assert_identical("stopped", "run")


def test_renamed_columns_are_the_same_data_and_swapped_ones_are_not(finished):
    rows = [{"ask": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in tiny.rows()]
    data = {"train": tiny.write_rows(Path("a.jsonl").absolute(), rows)}
    held_out = [
        {"ask": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in tiny.rows(count=4, seed=1)
    ]
    data["eval"] = tiny.write_rows(Path("b.jsonl").absolute(), held_out)
    same = with_data(finished, **data, columns={"prompt": "ask", "chosen": "good", "rejected": "bad"})
    assert neuron_po.train(same, on_log=pytest.fail).finished
    with pytest.raises(Refused, match="other tokens"):
        neuron_po.train(with_data(finished, columns={"chosen": "rejected", "rejected": "chosen"}))


def test_an_edited_template_of_the_model_makes_another_job(job, zoo):
    model = Path(shutil.copytree(zoo.model(), "model"))
    made = job(model="model", dataset__chat_template="model", shape=[1, 128], train__max_steps=1)
    neuron_po.train(made)
    (model / "chat_template.jinja").write_text(tiny.CHATML.replace("\n", " now "))
    with pytest.raises(Refused, match="tokenizer has other contents"):
        neuron_po.train(made)


def test_damaged_examples_are_made_again_and_no_export_holds_any(finished, stopped):
    Path("stopped/start_examples/train.tokens.npy").write_bytes(b"damage")
    neuron_po.train(stopped)
    assert_identical("stopped", "run")
    assert contents("stopped/start_examples").keys() == contents("run/start_examples").keys()
    assert examples_of(opened("stopped")).digest() == examples_of(opened("run")).digest()
    neuron_po.export("run", to="out")
    assert not [name for name in contents("out") if "example" in name or "prompts" in name]


def test_a_key_that_the_job_leaves_out_takes_the_stopped_runs_value(finished, stopped, capsys):
    def without_rate(job):
        return job | {"train": {key: value for key, value in job["train"].items() if key != "learning_rate"}}

    neuron_po.train(without_rate(stopped))
    assert "train.learning_rate=0.002" in capsys.readouterr().err
    assert_identical("stopped", "run")
    assert neuron_po.train(without_rate(stopped), on_log=pytest.fail).finished
    with pytest.raises(Refused, match=r"learning_rate was 0.002, and is now 5e-05"):
        neuron_po.train(without_rate(finished))
    with pytest.raises(Refused, match=r"learning_rate was 0.002, and is now 5e-05"):
        neuron_po.train(stopped, overrides=["train.learning_rate=5e-5"])


def test_one_more_epoch_at_a_constant_rate_gives_the_longer_run(job):
    made = job("kto", train__lr_scheduler_type="constant", train__shuffle=True, train__batch_size=5)
    neuron_po.train(made, overrides=["train.num_train_epochs=2", "output_dir=longer"])
    neuron_po.train(made)
    steps = []
    neuron_po.train(made, overrides=["train.num_train_epochs=2"], on_log=lambda entry: steps.append(entry["step"]))
    assert steps == [4, 5, 6] and json.loads(Path("run/adapter/export.json").read_text())["step"] == 6
    Curve.of_run("run").assert_close(Curve.of_run("longer"), 1e-6)
    with pytest.raises(Refused, match="num_train_epochs was 2"):
        neuron_po.train(made, overrides=["train.num_train_epochs=1"])


def test_a_warm_up_that_would_grow_is_refused_with_the_keys_that_hold_it(job):
    made = job(train__lr_scheduler_type="constant_with_warmup", train__warmup_ratio=0.5)
    neuron_po.train(made)
    with pytest.raises(Refused, match=r"train.warmup_ratio=0 train.warmup_steps=2"):
        neuron_po.train(made, overrides=["train.max_steps=6"])
    keys = ["train.max_steps=6", "train.warmup_ratio=0", "train.warmup_steps=2"]
    assert neuron_po.train(made, overrides=keys).steps == 6


def test_a_decayed_run_gives_the_command_that_continues_it_and_passes_on_its_prompts(finished):
    Path("run").rename("my run")
    with pytest.raises(Refused, match="linear schedule was laid out for 4 steps") as refusal:
        neuron_po.train(finished, overrides={"output_dir": "my run", "train.max_steps": 5})
    job, *overrides = shlex.split(str(refusal.value).partition("neuron-po train ")[2])
    other = tiny.write_rows(Path("other.jsonl"), tiny.rows(count=3, seed=5))
    with writable("my run") as folder:
        note_chosen_on(folder, np.array([7], np.uint64))
    result = neuron_po.train(job, overrides=[*overrides, f"dataset.train={other}"])
    assert result.steps == 1
    assert contents(result.output_dir / "start_adapter").items() <= contents("my run/adapter").items()

    shutil.rmtree("my run")
    seen = seen_prompts(opened(result))
    assert (len(seen.trained), seen.chosen_on.tolist(), seen.complete) == (14 + 3, [7], True)


def test_an_earlier_round_is_found_on_s3_and_a_strangers_adapter_hides_its_data(finished, s3, zoo, job):
    url, data = s3.upload("run", "first"), tiny.rows(count=3, seed=5)
    for adapter, known in ((url, 17), (f"{url}/adapter", 17), (zoo.adapter(zoo.model()), 3)):
        neuron_po.train(job(adapter=adapter, dataset__train=data, output_dir="second"), overwrite=True)
        seen = seen_prompts(opened("second"))
        assert (len(seen.trained), seen.complete) == (known, known == 17)


def test_a_run_with_no_export_is_started_from_its_checkpoint(finished, job):
    shutil.rmtree("run/adapter")
    neuron_po.train(job(adapter="run", output_dir="second", train__max_steps=1))
    weights = "adapter_model.safetensors"
    assert contents("second/start_adapter")[weights] == contents("run/checkpoint-4")[weights]


def test_a_stopped_run_does_not_turn_on_policy(stopped):
    with pytest.raises(Refused, match="reward was None"):
        neuron_po.train(stopped | {"reward": lambda completions, **_: [0.0] * len(completions)})


def on_a_disk_of_its_own():
    """The second node finds nothing where the first keeps the run."""
    if os.environ["RANK"] == "1":
        os.environ["NEURON_PO_HOME"] = os.path.abspath("second home")
        examples.EXAMPLES = "absent"
    examples.BLOCK_BYTES = 500


def test_a_node_that_sees_neither_the_run_nor_the_data_is_sent_the_examples(finished, stopped):
    cli("train", stopped, "dataset.train=null", ranks=2, per_node=1, before=on_a_disk_of_its_own)
    Curve.of_run("stopped").assert_close(Curve.of_run("run"))
    (copy,) = Path("second home/examples").iterdir()
    assert contents(copy) == contents("stopped/start_examples")


def test_a_lora_added_to_a_start_adapters_head_makes_another_job(job, zoo):
    made = job(adapter=zoo.adapter(zoo.model()), train__max_steps=1)
    neuron_po.train(made)
    with pytest.raises(Refused, match=r"lora.target_modules was \[\], and is now \['lm_head'\]"):
        neuron_po.train(made, overrides=["lora.target_modules=[auto, lm_head]"])
