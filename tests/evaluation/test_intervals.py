"""Seeded simulations in which the truth is known."""

import numpy as np
import pytest

from neuron_po.evaluation import intervals
from neuron_po.evaluation.figures import Figures
from neuron_po.evaluation.intervals import Tally, interval
from neuron_po.evaluation.verdicts import BETTER, TOO_CLOSE, WORSE, Measured, compare, favoured_length, verdict

TRIALS = 1000


def grouped(random, prompts):
    """Each row's prompt, of which each has one to five rows."""
    return np.repeat(np.arange(prompts), random.randint(1, 6, prompts))


def share(random, prompts):
    """Rows of one prompt are right or wrong together, which an interval over rows would miss."""
    prompt_of = grouped(random, prompts)
    right = random.random_sample(len(prompt_of)) < random.beta(0.7, 0.3, prompts)[prompt_of]
    return interval(Tally.mean(np.arange(len(right)), right, is_share=True), prompt_of), 0.7


def mean(random, prompts):
    prompt_of = grouped(random, prompts)
    values = random.normal(0.3, 1, prompts)[prompt_of] + random.normal(0, 0.5, len(prompt_of))
    return interval(Tally.mean(np.arange(len(values)), values), prompt_of), 0.3


def per_token(random, prompts):
    rows, tokens = np.arange(prompts), random.randint(5, 60, prompts)
    return interval(Tally(rows, tokens * random.normal(-0.1, 0.2, prompts), tokens), rows), -0.1


def difference(random, prompts):
    rows, ease = np.arange(prompts), random.random_sample(prompts)
    ours, theirs = (random.random_sample(prompts) < 0.6 * ease + skill for skill in (0.4, 0.3))
    return interval(Tally.mean(rows, ours, is_share=True), rows, Tally.mean(rows, theirs, is_share=True)), 0.1


@pytest.mark.parametrize("prompts", [30, 150])
@pytest.mark.parametrize("simulate", [share, mean, per_token, difference])
def test_intervals_cover_the_truth_95_times_in_100(simulate, prompts):
    random = np.random.RandomState(1)
    found = [simulate(random, prompts) for _ in range(TRIALS)]
    covered = np.mean([one["low"] <= truth <= one["high"] for one, truth in found])
    print(f"coverage of {simulate.__name__}, {prompts} prompts: {covered:.1%}")
    assert 0.93 <= covered <= 0.97


def test_a_small_set_with_no_mistake_is_not_certain():
    rows = np.arange(10)
    found = interval(Tally.mean(rows, np.ones(10), is_share=True), rows)
    # Jeffreys: the 2.5% point of Beta(10.5, 0.5).
    assert found == {"value": 1, "low": pytest.approx(0.783, abs=0.02), "high": 1}


def test_a_mean_of_one_prompt_has_no_interval_and_no_verdict():
    found = interval(Tally.mean(np.arange(2), np.array([1.0, 2.0])), np.zeros(2, int))
    assert found == {"value": 1.5, "low": None, "high": None} and verdict("margin", found, 0) == TOO_CLOSE


def test_pooling_many_prompts_keeps_the_width():
    rows = np.arange(20 * intervals.MOST_POOLS)
    found = interval(Tally.mean(rows, np.random.RandomState(0).normal(size=len(rows))), rows)
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 / len(rows) ** 0.5, rel=0.1)


def run(right, baseline_key="base", rows=None):
    rows = np.arange(len(right)) if rows is None else rows
    return Measured(baseline_key, Figures({"accuracy": Tally.mean(rows, right, is_share=True)}))


def test_equally_good_runs_are_too_close_to_tell_19_times_in_20():
    random, rows = np.random.RandomState(2), np.arange(100)
    found = [compare(*map(run, random.random_sample((2, 100)) < 0.7), rows)["verdict"] for _ in range(TRIALS)]
    assert 0.93 <= found.count(TOO_CLOSE) / TRIALS <= 0.97


def test_pairing_shows_a_small_steady_gain_that_separate_intervals_would_hide():
    rows = np.arange(200)
    ours, theirs = run(rows < 132), run(rows < 120)
    assert interval(ours.figures.tallies["accuracy"], rows)["low"] < 0.6
    assert [compare(*pair, rows)["verdict"] for pair in ((ours, theirs), (theirs, ours))] == [BETTER, WORSE]


def test_runs_are_compared_only_on_the_rows_and_the_reference_that_they_share():
    rows = np.arange(60)
    found = compare(run(rows >= 30), run(np.zeros(30), rows=rows[:30]), rows)
    assert (found["metrics"]["accuracy"]["value"], found["metrics"]["accuracy"]["rows"]) == (0, 30)
    assert compare(run(rows >= 0), run(rows < 0, "other"), rows)["verdict"] is None


def test_a_run_that_is_right_only_on_longer_answers_is_noticed():
    sure, unsure, wrong = ({"low": low, "high": high} for low, high in ((0.8, 1), (0.3, 0.7), (0, 0.2)))
    assert favoured_length({"accuracy_longer": sure, "accuracy_shorter": wrong}) == "longer"
    assert favoured_length({"accuracy_longer": sure, "accuracy_shorter": unsure}) is None
