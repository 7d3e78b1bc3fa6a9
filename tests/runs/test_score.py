"""`score` says what it scored, and honours or refuses each override."""

import json
import math
import os
import shutil
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import neuron_po
from neuron_po import Refused, RunFailed
from tests.runs.helpers import contents, logps
from tests.support import plain, tiny
from tests.support.processes import cli, job_file


def test_a_checkpoint_is_scored_as_peft_scores_it_and_named(finished, capsys):
    summary = neuron_po.score("run/checkpoint-2", output="out.jsonl")
    assert (summary["model"], summary["step"], summary["data"]) == (finished["model"], 2, finished["dataset"]["train"])
    assert "at step 2" in capsys.readouterr().err
    scorer = plain.scorer(plain.load(finished["model"], "run/checkpoint-2"), plain.tokenizer_of(finished["model"]))
    row, line = tiny.rows()[0], json.loads(Path("out.jsonl").read_text().splitlines()[0])
    expected = [scorer(row["prompt"], row[side]).sum().item() for side in ("chosen", "rejected")]
    assert line["logps"] == pytest.approx(expected, abs=1e-4)


def test_a_job_is_said_to_be_the_untrained_model(finished, job, capsys):
    neuron_po.score(finished)
    assert "This is the untrained model" in capsys.readouterr().err
    neuron_po.score(finished | {"adapter": "run/adapter"})
    assert "untrained" not in capsys.readouterr().err
    with pytest.raises(Refused, match="no trained reward head"):
        neuron_po.score(job("reward", output_dir="none"))


@pytest.mark.parametrize(
    ("command", "override", "message"),
    [
        (neuron_po.score, "adapter=run/checkpoint-2", "adapter: .* give its folder"),
        (neuron_po.score, "dataset.eval=other.jsonl", "write dataset.train=FILE"),
        (neuron_po.score, "dataset.chat_template=zephyr", "its own copy"),
        (neuron_po.export, "lora.alpha=64", "lora.alpha: the run was made with 8"),
        (neuron_po.export, "train.learning_rate=1e-6", "train.learning_rate: "),
        (neuron_po.export, "output_dir=elsewhere", "use --to"),
        (neuron_po.sample, "train.seed=3", "train.seed: "),
    ],
)
def test_an_override_that_is_not_honoured_is_refused(finished, command, override, message):
    before = contents("run")
    with pytest.raises(Refused, match=message):
        command("run", overrides=[override])
    assert contents("run") == before


def test_a_moved_model_and_other_data_are_honoured_and_another_model_is_not(finished, zoo):
    moved = {"model": shutil.copytree(finished["model"], "moved"), "lora.alpha": 8}
    held_out = {"dataset": {"train": finished["dataset"]["eval"]}}
    assert logps("run", overrides=moved | held_out) == logps("run", tiny.rows(count=4, seed=1))
    with pytest.raises(Refused, match="is not the model that"):
        neuron_po.score("run", overrides={"model": zoo.model(seed=2)})


def test_an_edit_to_the_runs_job_cannot_falsify_it(finished):
    path = Path("run/job.yaml")
    path.write_text(path.read_text().replace("alpha: 8.0", "alpha: 64.0"))
    with pytest.raises(Refused, match=r"not the job that was trained: lora.alpha was 8"):
        neuron_po.export("run")


def test_cut_and_empty_rows_are_marked_and_keep_their_numbers(finished):
    first, second = tiny.rows(count=2)
    rows = neuron_po.score("run", [first, dict.fromkeys(first), second | {"prompt": "cat " * 99}])
    assert [sorted(row) for row in rows] == [
        ["logps", "row", "tokens"],
        ["dropped", "row"],
        ["logps", "row", "tokens", "truncated"],
    ]


def test_a_rankings_scores_stand_in_the_rows_order_and_say_which_they_are(finished, capsys):
    answers = [" yes", " no cat", " the sun is big", " rain"]
    rows = [{"prompt": "why", "responses": answers[:count], "scores": [2, 1, 9, 5][:count]} for count in (4, 3)]
    scorer = plain.scorer(plain.load(finished["model"], "run/adapter"), plain.tokenizer_of(finished["model"]))
    expected = [scorer("why", answer).sum().item() for answer in answers]
    assert logps("run", rows) == pytest.approx(expected + expected[:3], abs=1e-4)
    worst_and_best, _ = neuron_po.score("run", rows, overrides=["dataset.answers=2"])
    assert worst_and_best["places"] == [1, 2] and worst_and_best["logps"] == pytest.approx(expected[1:3], abs=1e-4)
    assert "3 answer(s) are not scored" in capsys.readouterr().err


def test_scores_that_are_not_finite_are_null_and_fail_the_command(job, zoo):
    path = Path(shutil.copytree(zoo.model(), "model")) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * math.nan}, path)
    with pytest.raises(RunFailed, match=r"14 record\(s\) are not finite"):
        neuron_po.score(job(model="model"), output="out.jsonl")
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["logps"] == [None, None]


def test_the_output_is_never_something_that_is_read(finished):
    Path("link").symlink_to(finished["dataset"]["train"])
    os.link(Path(finished["model"]) / "tokenizer.json", "second name")
    inputs = [finished["dataset"]["eval"], job_file(finished), "link", "second name", "run/job.yaml", "run/run.json"]
    inputs += [f"{finished['model']}/model.safetensors", "run/adapter/adapter_model.safetensors"]
    for path in inputs:
        with pytest.raises(Refused, match="Name another file"):
            neuron_po.score("run", output=path, overrides=["dataset.eval=null"])


def test_a_link_stays_a_link_and_a_pipe_gets_the_rows(finished):
    Path("link").symlink_to("real.jsonl")
    neuron_po.score("run", output="link")
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    neuron_po.score("run", output="pipe")
    reader.join(60)
    assert Path("link").is_symlink() and Path("pipe").is_fifo() and received == [Path("real.jsonl").read_text()]
    printed = cli("score", "run", "world_size=2", "--output", "/dev/stdout").out
    assert [json.loads(line)["row"] for line in printed.splitlines()] == list(range(14))
