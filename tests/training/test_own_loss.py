"""A loss of the user's own, and callbacks."""

from pathlib import Path

import numpy as np
import pytest
import torch

import neuron_po
from neuron_po.learner.own_loss import import_loss, plain_loss
from tests.support import plain, tiny
from tests.support.plain import Curve
from tests.support.processes import call
from tests.support.trees import spread

SOURCE = """
import torch

calls = 0

def spread(answers):
    global calls
    calls += 1
    assert calls != {fails_at}, "a mistake"
    return torch.logsumexp(-0.2 * (answers.log_ratio[:, 0] - answers.log_ratio[:, 1]), 0)
"""


def plain_spread(step, policy, reference):
    def ratio(row, side):
        return policy(row["prompt"], row[side]).sum() - reference(row["prompt"], row[side]).sum()

    return torch.logsumexp(torch.stack([-0.2 * (ratio(row, "chosen") - ratio(row, "rejected")) for row in step]), 0)


def train_with_a_closure(job):
    steps, events = [], []
    neuron_po.train(
        job, loss=lambda answers: steps.append(len(answers.score)) or spread(answers), callbacks=[events.append]
    )
    assert steps == [4, 4, 4, 2] and [event.kind for event in events] == ["log"] * 4 + ["save"]


def test_a_closure_sees_whole_steps_on_two_ranks_and_its_metrics_are_logged(job, zoo):
    made = job(adapter=zoo.adapter(zoo.model()), world_size=2)
    call(train_with_a_closure, made)
    Curve.of_run("run").assert_close(plain.train(made, plain_spread), 1e-5)
    assert plain.log_of("run")[0]["widest"] == pytest.approx(0, abs=1e-4)


def test_a_loss_that_fails_loses_no_step_and_resumes_once_mended(job, zoo):
    made = job(adapter=zoo.adapter(zoo.model()), loss={"function": "mine.py:spread"})
    Path("mine.py").write_text(SOURCE.format(fails_at=3))
    with pytest.raises(neuron_po.RunFailed, match=r"Step 3: .*AssertionError: a mistake \(mine.py, line 9\)"):
        neuron_po.train(made)
    assert Path("run/checkpoint-2").is_dir()
    Path("mine.py").write_text(SOURCE.format(fails_at=0))
    neuron_po.train(made)
    Curve.of_run("run").assert_close(plain.train(made, plain_spread), 1e-5)
    Path("mine.py").write_text("open('imported', 'w')")
    neuron_po.score("run"), neuron_po.export("run"), neuron_po.report("run"), neuron_po.plan(made)
    assert not Path("imported").exists()


def test_a_loss_that_fails_on_the_held_out_data_loses_no_step_and_no_evaluation(job):
    made = job(loss={"function": "mine.py:spread"}, dataset__eval=tiny.rows(count=2))
    # It is called before training, in each of the four steps, and after them.
    Path("mine.py").write_text(SOURCE.format(fails_at=6))
    with pytest.raises(neuron_po.RunFailed, match="On the held-out data at step 4"):
        neuron_po.train(made)
    Path("mine.py").write_text(SOURCE.format(fails_at=0))
    logged = []
    resumed = neuron_po.train(made, on_log=logged.append).log_history
    assert [(entry["step"], "eval_loss" in entry) for entry in logged] == [(4, True)]
    assert resumed[:-1] == neuron_po.train(made, overwrite=True).log_history[:-1]


def test_a_changed_loss_is_told_by_its_results_wherever_the_change_lies(job):
    made, settings = job(), {"scale": 1}

    def helper(values):
        return values * settings["scale"]

    def loss(answers):
        return torch.nn.functional.softplus(-helper(answers.log_ratio[:, 0] - answers.log_ratio[:, 1])).mean()

    neuron_po.train(made, loss=loss, callbacks=[lambda event: event.step == 2 and event.stop()])
    for _ in ("stopped", "finished"):
        settings["scale"] = 2
        with pytest.raises(neuron_po.Refused, match="another loss function"):
            neuron_po.train(made, loss=loss)
        settings["scale"] = 1
        assert neuron_po.train(made, loss=lambda answers: loss(answers)).finished
    with pytest.raises(neuron_po.Refused, match="nothing can tell"):
        neuron_po.train(made, loss=lambda answers: loss(answers) * torch.rand(()))


def test_a_metric_with_a_built_in_name_is_not_taken_for_the_built_in_one(job):
    metrics = {"kl": 0, "rewards/chosen": -1, "rewards/rejected": -1}
    result = neuron_po.train(job("sft"), loss=lambda answers: (-answers.score.mean(), metrics))
    assert result.finished and metrics.items() <= result.log_history[0].items()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda answers: answers.score, "a tensor of shape [2, 2]"),
        (lambda answers: 0.5, "returned float"),
        (lambda answers: answers.score.sum() / 0, "not finite"),
        (lambda answers: answers.score.sum().detach(), "no gradient"),
        (lambda answers: answers.entropy.sum(), "no gradient"),
        (lambda answers: (answers.score - 1).sqrt().sum(), "gradient that is not finite"),
        (lambda answers: (answers.score.sum(), {"loss": 1}), "a name of its own"),
        (lambda answers: (answers.score.sum(), {"eval_loss": 1}), "a name of its own"),
        (lambda answers: answers.scores, "AttributeError"),
    ],
)
def test_what_is_no_finite_scalar_with_a_gradient_is_named(function, message):
    assert message in plain_loss(function)(np.ones((2, 2, 6)).tolist(), np.ones((8, 2, 2)).tolist())["error"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.py:f", "no file"),
        ("mine.py:other", "no function other"),
        ("broken.py:f", "SyntaxError"),
        ("python", "again"),
    ],
)
def test_a_loss_that_cannot_be_found_is_refused(source, message):
    Path("mine.py").write_text("f = other = 1")
    Path("broken.py").write_text("def f(")
    with pytest.raises(neuron_po.Refused, match=message):
        import_loss(source)


def test_a_callback_is_told_of_everything_and_its_stop_can_be_resumed(job, zoo):
    made, seen = job(adapter=zoo.adapter(zoo.model()), dataset__eval=tiny.rows(count=2), train__eval_steps=2), []

    def watch(event):
        seen.append((event.kind, event.step, event.checkpoint and event.checkpoint.is_dir()))
        if "eval_loss" in event.metrics:
            event.stop()

    result = neuron_po.train(made, callbacks=[watch])
    assert seen == [("log", 1, None), ("log", 2, None), ("evaluation", 2, None), ("save", 2, True)]
    assert result.steps == 2 and result.adapter.is_dir()
    neuron_po.train(made)
    Curve.of_run("run").assert_close(plain.train(made))
