"""The grid and the order of turns, with no model."""

import pytest

from neuron_po import Refused, load_job
from neuron_po.sweeping.grid import cost_in_runs, grid_of, keys_at_edge, overrides_of, trial_jobs, trial_settings
from neuron_po.sweeping.halving import Standing, search

JOB = {"type": "dpo", "model": "owner/model"}


def searched(merit, is_damaged=lambda trial, share: False, trials=9, halving=True):
    reached = {}

    def turn(trial, share):
        reached[trial] = share
        return Standing(0, merit=[merit(trial, share)], damage=["harm"] * is_damaged(trial, share))

    order, standings = search(trials, halving, turn)
    return None if standings[order[0]].damage else order[0], sum(reached.values())


@pytest.mark.parametrize("trials", [2, 4, 9, 27])
def test_the_best_trial_wins_at_the_cost_that_was_priced(trials):
    assert searched(lambda trial, share: -abs(trial - 1), trials=trials) == (1, cost_in_runs(trials, True))
    assert (cost_in_runs(9, True), cost_in_runs(9, False)) == (3.5, 9)


def test_only_the_whole_grid_finds_a_late_starter():
    def merit(trial, share):
        return trial if share < 1 else -trial

    assert (searched(merit), searched(merit, halving=False)) == ((8, 3.5), (0, 9))


def test_a_leader_that_ends_damaged_gives_way_to_the_next():
    assert searched(lambda trial, share: trial, lambda trial, share: trial > 5 and share == 1) == (5, 5.25)
    assert searched(lambda trial, share: trial, lambda trial, share: True) == (None, 2.25)


def test_values_are_read_as_overrides_are_and_printed_as_overrides():
    grid = grid_of(["train.learning_rate=5e-5, 1e-4,2e-4", "loss.type=ipo,[sigmoid,sft]"])
    assert grid == {"train.learning_rate": [5e-5, 1e-4, 2e-4], "loss.type": ["ipo", ["sigmoid", "sft"]]}
    for settings in trial_settings(grid):
        assert load_job(JOB, overrides_of(settings)) == load_job(JOB, settings)
    edges = [keys_at_edge(grid, settings) for settings in trial_settings(grid)[::2]]
    assert edges == [["train.learning_rate"], [], ["train.learning_rate"]]


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ("loss.beta", "KEY=A,B,C"),
        ("loss.beta=0.1", "1 trial"),
        ("loss.beta=0.1,0.10", "twice"),
        ("loss.beta=0.1,-1", "loss.beta"),
        ("loss.bta=0.1,0.2", "beta"),
        ({"loss.beta": 0.1}, "a list"),
        ({"train.seed": range(999)}, "2 to 256"),
        ("dataset.system=a,b", "--vary dataset.system"),
        ("shape=[1,64],[1,128]", "--vary shape"),
        (["train.eval_steps=1,2", "train.load_best_model_at_end=true"], "load_best_model_at_end=false"),
    ],
)
def test_what_cannot_be_varied_is_refused_by_name(vary, words):
    with pytest.raises(Refused, match=words):
        trial_jobs(load_job(JOB), grid_of(vary))
