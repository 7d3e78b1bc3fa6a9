"""Runs and jobs that releases stored. Never remake these folders: they stand for what users have on disk."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import neuron_po
from neuron_po import Refused
from neuron_po.runs.examples import examples_of
from neuron_po.runs.prompts import seen_prompts
from neuron_po.runs.stored import open_run
from tests.runs.helpers import broken, contents

STORED = Path(__file__).parents[1] / "stored"
RUNS = [
    # transformers 5 rebuilt this one's tokenizer, and 4.57 would not.
    pytest.param("format-1-ab0a54b/ranked", marks=pytest.mark.both_stacks),
    *("format-1-ab0a54b/chats", "format-1-ab0a54b/votes"),
    *("format-1-f96e137/pairs", "format-1-f96e137/votes"),
    # Their data files are gone.
    pytest.param("format-2/mixed", marks=pytest.mark.both_stacks),
    "format-2/votes",
]


@pytest.fixture
def restore(monkeypatch):
    def enter(run):
        release, name = run.split("/")
        monkeypatch.chdir(shutil.copytree(STORED / release, release))
        return name

    return enter


def assert_on_its_curve(result, name):
    expected = json.loads(Path(f"{name}.log.json").read_text())
    assert len(result.log_history[:-1]) == len(expected)
    for entry, stored in zip(result.log_history, expected, strict=False):
        # Format 1 counted the room that a prompt was cut to, which whole turns may not fill.
        stored.pop("num_tokens", None)
        assert {key: entry[key] for key in stored} == pytest.approx(stored, rel=2e-5, abs=2e-5)


@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_finishes_on_its_curve_under_the_job_that_its_user_wrote(restore, run):
    name, steps = restore(run), []
    result = neuron_po.train(f"{name}.yaml", on_log=lambda entry: steps.append(entry["step"]))
    assert steps[0] == 4
    assert_on_its_curve(result, name)
    assert neuron_po.train(f"{name}.yaml", on_log=pytest.fail).finished


def test_once_resumed_it_keeps_its_old_cuts_without_its_data(restore):
    name = restore("format-1-f96e137/votes")
    broken("votes/job.yaml", 7)
    Path("votes.jsonl").unlink()
    assert_on_its_curve(neuron_po.train("votes/job.yaml"), name)
    assert json.loads(Path("votes/run.json").read_text()).items() >= {"format_version": 2, "chats": True}.items()


def test_a_resolved_job_trains_anew_as_its_release_did(restore):
    name = restore("format-1-ab0a54b/ranked")
    assert_on_its_curve(neuron_po.train("ranked/job.yaml", overrides=["output_dir=again"]), name)


def test_a_job_of_format_1_gets_the_old_default_of_a_key_that_it_leaves_out():
    job = neuron_po.load_job({"format_version": 1, "type": "sft", "model": "team/model"})
    assert (job.format_version, job.train.learning_rate, job.train.warmup(10)) == (2, 5e-5, 1)
    pattern = neuron_po.load_job(job, ["format_version=1", "lora.target_modules=.*"]).lora.target_modules
    assert re.fullmatch(pattern, "model.layers.0.mlp.up_proj") and not re.fullmatch(pattern, "lm_head")
    constant = neuron_po.load_job(job.given() | {"format_version": 1, "train": {"lr_scheduler_type": "constant"}})
    assert constant.train.warmup(1000) == 0


@pytest.mark.parametrize(("run", "chats"), [("format-1-ab0a54b/ranked", False), ("format-1-f96e137/pairs", True)])
def test_its_split_and_prompts_are_known_without_a_write(restore, run, chats):
    name = restore(run)
    before, stored = contents(name), open_run(Path(name).absolute())
    examples, insights = examples_of(stored), json.loads(Path(name, "insights.json").read_text())["data"]
    assert (len(examples.train), len(examples.eval)) == (insights["examples"], insights["eval_examples"])
    seen = seen_prompts(stored)
    assert seen.complete and np.array_equal(seen.trained, np.unique(examples.text_hashes[examples.train]))
    assert stored.record.chats == chats and contents(name) == before


def test_changed_data_is_never_taken_for_its_own(restore):
    restore("format-1-ab0a54b/chats")
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("cat", "dog"))
    with pytest.raises(Refused, match=r"dataset.train has other contents"):
        neuron_po.train("chats.yaml")
    assert not seen_prompts(open_run(Path("chats").absolute())).complete
