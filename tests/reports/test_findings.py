"""Each finding rests on what it claims, and an overlay says what it cannot show. The logs are written by hand."""

import re

import pytest

from neuron_po import load_job
from neuron_po.reports import page
from neuron_po.reports.differences import cautions, differing_settings, distinct_names
from neuron_po.reports.findings import findings
from neuron_po.reports.rollouts import note_rollouts
from neuron_po.runs.view import RunView

TIED = {"eval_loss": 0.6931, "eval_rewards/accuracies": 0.3125, "eval_rewards/margins": -1.2e-8}
NOISE = [2.9, 2.4, 2.7, 2.2, 2.8, 2.5, 2.3, 2.6, 2.4, 2.2, 2.3, 2.1]
FALLING = [0.69, 0.5, 0.3, 0.2]


def view(losses, *overrides, start=None, end=None, **insights):
    job = load_job({"type": "dpo", "model": "owner/model"}, overrides)
    log = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    log += [end | {"step": len(losses)}] if end else []
    state = {"log_history": log, "global_step": len(losses), "max_steps": len(losses), "best_global_step": None}
    data = {"eval_examples": 20 if end else 0, "dropped": {}, "fill": 1, "lengths": {"bin_width": 1, "counts": []}}
    insights |= {"data": data, "seconds": {}} | ({"start": start | {"step": 0}} if start else {})
    return RunView("run", job, state, insights)


def ends(loss, accuracy):
    return {"eval_loss": loss, "eval_rewards/accuracies": accuracy}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (view([0.6931] * 2, start=TIED, end=ends(0.6925, 1.0)), None),
        (view([0.6931] * 2), None),
        (view([0.6931] * 8, end=ends(0.6925, 1.0)), None),
        (view([0.6931] * 8), "Nothing was learned"),
        (view([0.6931] * 2, start=TIED, end=ends(0.6925, 0.5)), "Nothing was learned"),
        (view(NOISE, "type=sft", "train.learning_rate=0"), "Nothing was learned"),
        (view(NOISE, "type=sft", start={"eval_loss": 2.5}, end={"eval_loss": 2.5}), "Nothing was learned"),
        (view(NOISE[::-1], "type=sft", start={"eval_loss": 2.5}, end={"eval_loss": 2.0}), None),
        # Harder held-out examples are not overfitting, with or without an evaluation at the start.
        (view(FALLING, "type=sft", start={"eval_loss": 3.0}, end={"eval_loss": 2.0}), None),
        (view(FALLING, "type=sft", end={"eval_loss": 2.0}), None),
        (view(FALLING, start=TIED, end=ends(0.9, 0.4)), "The model is overfitting"),
        (view(FALLING[::-1], start=TIED, end=ends(0.9, 0.4)), "The model got worse on held-out examples"),
    ],
)
def test_a_finding_about_the_loss_is_made_only_on_its_evidence(run, expected):
    assert [finding.title for finding in findings(run)] == ([expected] if expected else [])


def test_curves_begin_before_the_first_step_but_a_tie_is_no_accuracy():
    run = view(FALLING, start=TIED, end=ends(0.4, 0.9))
    assert run.series("eval_loss") == ([0, 4], [0.6931, 0.4])
    assert run.series("eval_rewards/accuracies") == ([4], [0.9])


@pytest.mark.parametrize("override", ["reference.model=owner/other", "loss.type=simpo"])
def test_a_policy_that_is_not_its_own_reference_has_an_accuracy_at_the_start(override):
    run = view(FALLING, override, start=ends(0.8, 0.4), end=ends(0.4, 0.9))
    assert run.series("eval_rewards/accuracies") == ([0, 4], [0.4, 0.9])


def test_a_sweep_shows_the_setting_that_differs_and_what_it_rescales():
    runs = [view(FALLING, *overrides) for overrides in ([], ["loss.beta=0.5", "output_dir=other"])]
    assert differing_settings([run.job for run in runs]) == {"loss.beta": ["0.1", "0.5"]}
    assert "cannot be compared: their scale depends on loss.beta" in page.render(runs)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("loss.beta=0.1", []),
        ("train.learning_rate=1e-4", []),
        ("adapter=owner/adapter", ["own reference"]),
        ("dataset.eval=0.2", ["examples differ, by dataset.eval"]),
        ("type=reward", ["Nor can accuracies"]),
    ],
)
def test_only_settings_that_change_a_figures_meaning_get_a_caution(override, words):
    found = cautions([view(FALLING, end=ends(0.4, 0.9)), view(FALLING, override, end=ends(0.4, 0.9))])
    assert len(found) == len(words) and all(word in text for word, text in zip(words, found, strict=True))


def test_the_report_shows_every_answer_of_a_ranking():
    worst = [{"row": 7, "margin": -0.5, "value": 0.0, "prompt": "Q", "answers": ["best", "middle", "worst"]}]
    html = page.render([view(FALLING, worst=worst)])
    assert "Answer 2</p><pre>middle</pre>" in html and "Answer 3</p><pre>worst</pre>" in html


def test_the_report_shows_the_share_of_the_peak_and_the_cost_only_where_the_chip_is_known():
    run = view(FALLING)
    assert "Cost so far" not in page.render([run])
    run.insights["data"]["work"] = {"flops": {"steps": 19e14}, "peak": 190e12, "instance": "trn1.2xlarge", "nodes": 1}
    run.insights["seconds"]["steps"] = 100
    html = page.render([run])
    assert "Share of the peak: 10.0%" in html and "Cost so far: $" in html


def test_runs_of_one_name_are_told_apart():
    assert distinct_names(["/runs/a", "/other/b/adapter", "s3://x/a/"]) == ["a", "b/adapter", "s3://x/a"]
    assert distinct_names(["/runs/a/out", "/runs/b/out"]) == ["a/out", "b/out"]
    assert distinct_names(["/runs/a", "/runs/a"]) == ["a", "a (2)"]


def on_policy(groups=(), **curves):
    run = view([0.0] * 8, "reward=check.py:is_right")
    sound = {"reward": 0.5, "frac_reward_zero_std": 0.3, "completions/clipped_ratio": 0.1, "entropy": 1.0}
    for place, entry in enumerate(run.state["log_history"]):
        entry |= sound | {"completions/mean_length": 9} | {name: values[place] for name, values in curves.items()}
        note_rollouts(run.insights, entry["step"], [one | {"prompt": f"step {entry['step']}"} for one in groups])
    return run


def group(lengths, scores):
    texts = [f"<answer {score}>" for score in scores]
    return {"token_ids": [[1] * n for n in lengths], "scores": scores, "responses": texts, "finish_reasons": texts}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (on_policy(), None),
        (on_policy(frac_reward_zero_std=[0.2] * 4 + [1] * 4), None),
        (on_policy(frac_reward_zero_std=[1] * 8), "The answers to a prompt all get the same reward"),
        (on_policy(**{"completions/clipped_ratio": [0.9] * 4 + [0] * 4}), None),
        (on_policy(**{"completions/clipped_ratio": [0] * 4 + [0.9] * 4}), "Most answers are cut off"),
        (on_policy(entropy=[1] * 4 + [0.1] * 4), "The entropy collapsed"),
        (on_policy([group([2, 5, 9, 4], [0.2, 0.5, 0.8, None])] * 2), "The reward only follows length"),
        # Hard prompts get long answers and low rewards, which is no fault of the reward.
        (on_policy([group([2, 3, 4], [9, 10, 9]), group([50, 51, 52], [0, 1, 0])]), None),
    ],
)
def test_an_on_policy_finding_is_made_only_on_its_evidence(run, expected):
    assert [finding.title for finding in findings(run)] == ([expected] if expected else [])


def test_an_on_policy_report_has_its_curves_and_answers_of_the_first_and_last_step():
    html = page.render([on_policy([group([2, 3], [0, 1])])])
    titles = ("Reward", "Answer length (tokens)", "Share of answers cut off", "Entropy per token")
    assert all(f"<h3>{title}</h3>" in html for title in titles)
    assert re.findall(r"<pre>step (\d)", html) == ["1", "8"] and "Reward 1</p><pre>&lt;answer 1&gt;" in html
