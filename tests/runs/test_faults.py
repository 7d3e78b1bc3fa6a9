"""Signals and faults, with real processes and real failing writes."""

import math
import os
import resource
import shutil
import signal
import time
from collections import namedtuple
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.engine.optimizer import AdamStep, OptimizerState, adamw
from neuron_po.objectives.pair_losses import PAIR_LOSSES
from neuron_po.runs import checkpoints
from neuron_po.runs.folder import RunFolder
from neuron_po.training.steps import Steps
from tests.support import hub
from tests.support.plain import Curve
from tests.support.processes import cli, start, wait_until


def at_step(number, action, rank=None):
    """For `before`: do something as a step begins."""
    real = Steps.train

    def train(self, step):
        if step + 1 == number and rank in (None, self.learner.ranks.rank):
            action()
        return real(self, step)

    Steps.train = train


def signal_self(*numbers):
    for number in numbers:
        signal.raise_signal(number)


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 0), (signal.SIGINT, 2)])
def test_a_signal_to_one_rank_makes_all_save_and_print_the_resuming_command(finished, capsys, number, ranks):
    made = finished | {"output_dir": "signalled"}
    before = partial(at_step, 3, partial(signal_self, number), max(ranks - 1, 0))
    text = cli("train", made, "train.seed=0", "--overwrite", ranks=ranks, before=before, status=1).err
    assert text.count("Stopped and saved at step 3. Resume with: ") == 1 and ".json train.seed=0\n" in text
    neuron_po.train(made)
    assert "Resuming after step 3" in capsys.readouterr().err
    Curve.of_run("signalled").assert_close(Curve.of_run("run"), 1e-5 if ranks else 0)


def test_a_second_signal_ends_the_run_at_once(job):
    cli(
        "train",
        job(),
        before=partial(at_step, 2, partial(signal_self, signal.SIGINT, signal.SIGTERM)),
        status=-signal.SIGTERM,
    )
    assert not list(Path("run").glob("checkpoint-*"))


def test_two_runs_cannot_share_a_folder(job):
    first = start("train", job(), before=partial(at_step, 2, signal.pause))
    wait_until(lambda: "step 1/4" in first.err)
    with pytest.raises(Refused, match="another run is using"):
        neuron_po.train(job(), overwrite=True)
    first.processes[0].kill()
    first.wait(-9)
    assert neuron_po.train(job(train__max_steps=1)).steps == 1


def refuse():
    raise Refused("rank 1 says no")


def exhaust_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))


@pytest.mark.parametrize(
    ("action", "rank", "message"),
    [
        (refuse, 1, "rank 1 says no"),
        (exhaust_memory, 1, "Out of memory. Set train.gradient_checkpointing=true"),
        (fill_disk, 0, "The disk is full"),
        (partial(signal_self, signal.SIGKILL), 1, "Another rank died"),
    ],
    ids=["refusal", "memory", "disk", "dead rank"],
)
def test_a_fault_on_one_rank_ends_all_with_its_remedy_and_loses_nothing(job, action, rank, message):
    made = job(train__save_steps=1, train__save_total_limit=1)
    ended = cli("train", made, ranks=2, before=partial(at_step, 2, action, rank), status=None)
    assert ended.err.count(message) == 1 and "Traceback" not in ended.err
    assert ended.statuses[0] == (2 if action is refuse else 1) and ended.statuses[1]
    assert checkpoints.newest(RunFolder("run")) == Path("run/checkpoint-1")


def stick_or_refuse():
    return time.sleep(600) if os.environ["RANK"] == "0" else refuse()


def test_a_rank_that_is_stuck_ends_with_anothers_message(job):
    assert "rank 1 says no" in cli("train", job(), ranks=2, before=partial(at_step, 1, stick_or_refuse), status=2).err


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_named_and_never_saved(job, monkeypatch, what):
    sound = PAIR_LOSSES["sigmoid"]
    # The square root of zero is finite, and its derivative is not.
    poisoned = {
        "loss": lambda pair: sound(pair) * math.inf,
        "gradient": lambda pair: sound(pair) + (pair.margin * 0).sqrt(),
    }
    with pytest.raises(RunFailed, match=f"The {what} of step 2 is not finite.*records, from 0: 4, 5, 6, 7"):
        neuron_po.train(
            job(train__save_steps=1),
            on_log=lambda entry: monkeypatch.setitem(PAIR_LOSSES, "sigmoid", poisoned[what]),
        )
    assert sorted(path.name for path in Path("run").glob("checkpoint-*")) == ["checkpoint-1"]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_the_update_itself_ignores_such_a_gradient(value):
    state = OptimizerState(torch.rand(3), torch.tensor([1.0, value, 1.0]), torch.rand(3), torch.rand(3))
    after, _ = adamw(state, torch.tensor(AdamStep.of(1, 0.1)))
    torch.testing.assert_close(after, state._replace(gradient=torch.zeros(3)), atol=0, rtol=0)


def test_broken_weights_are_named_and_leave_no_stored_scores(job, zoo):
    path = Path(shutil.copytree(zoo.model(), "model")) / "model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": torch.full((32,), math.nan)}, path)
    with pytest.raises(RunFailed, match="reference's scores are not finite for records"):
        neuron_po.train(job(model="model"))
    assert not list(Path("home/scores").rglob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(Refused, match="damaged or cut off"):
        neuron_po.train(job(model="model"), overwrite=True)
    path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(Refused, match="Pickled weights"):
        neuron_po.train(job(model="model"), overwrite=True)


def use_the_hub_at(url):
    """For `before`: the Hub's client has read its settings at import."""
    constants.ENDPOINT, constants.HF_HUB_CACHE = url, os.path.abspath("hub")
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"


def test_a_model_comes_from_a_mirror_that_cannot_list_its_files(finished, zoo):
    with hub.serving(lists=False) as server:
        server.files = {path.name: path.read_bytes() for path in Path(zoo.model(shard_size="20KB")).iterdir()}
        cli("train", finished, f"model={hub.REPO}", "output_dir=mirrored", before=partial(use_the_hub_at, server.url))
    Curve.of_run("mirrored").assert_close(Curve.of_run("run"))


def test_what_can_be_known_at_the_start_is_refused_at_the_start(job, monkeypatch):
    Path("file").touch()
    with pytest.raises(Refused, match=r"output_dir: .*file/run cannot be written"):
        neuron_po.train(job(output_dir="file/run"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(Refused, match="the run will write about"):
        neuron_po.train(job())
    assert not Path("run").exists()
