"""The statistics alone, on made-up scores in which the truth is known."""

import numpy as np
import pytest
from scipy import stats

from neuron_po.evaluation.figures import PolicyScores
from neuron_po.evaluation.intervals import Tally, deciding_interval, interval
from neuron_po.evaluation.pairs import AnswerTable, answer_pairs, matched_accuracy
from neuron_po.evaluation.verdicts import BETTER, MIXED, TOO_CLOSE, WORSE, Measured, against_start, between
from tests.evaluation import simulation
from tests.evaluation.simulation import NO_DIFFERENCE, TRUE_GAIN, made_up_set, policy, reward_model, share_found


def tally(values, prompts=None, **keywords):
    records = np.arange(len(values))
    return Tally.of(records, records if prompts is None else np.array(prompts), np.array(values), **keywords)


@pytest.mark.parametrize("name", NO_DIFFERENCE)
def test_with_no_difference_at_most_7_verdicts_in_100_are_false(name):
    trials = 15 if "nine" in name else 50
    assert np.mean([share_found(NO_DIFFERENCE[name], prompts, trials) for prompts in (4, 12, 60)]) <= 0.07


@pytest.mark.parametrize("name", TRUE_GAIN)
def test_a_gain_of_15_points_on_200_prompts_is_found_8_times_in_10(name):
    assert share_found(TRUE_GAIN[name], 200, 100 if name == "judge" else 30, [BETTER]) >= 0.8


def test_intervals_are_jeffreys_and_students():
    found = interval(tally([1] * 7 + [0] * 3, is_share=True))
    assert [found["low"], found["high"]] == pytest.approx(stats.beta.interval(0.95, 7.5, 3.5))
    ours, theirs = np.random.RandomState(0).normal(size=(2, 12))
    found = interval(tally(ours), tally(theirs))
    assert [found["low"], found["high"]] == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    assert interval(tally([1.0, 2.0], [7, 7])) == {"value": 1.5, "low": None, "high": None}


@pytest.mark.parametrize(("won", "lost", "tied"), [(5, 0, 0), (6, 0, 0), (6, 0, 9), (12, 4, 0), (13, 3, 0), (7, 1, 4)])
def test_a_share_leaves_out_chance_where_the_exact_sign_test_does(won, lost, tied):
    found = deciding_interval(tally([1] * won + [0] * lost + [0.5] * tied, is_share=True), None, 0.5)
    assert (found["low"] > 0.5) == (stats.binomtest(won, won + lost).pvalue <= 0.05)


def test_a_prompt_counts_once_however_many_records_it_has():
    found = interval(tally([1] * 10 + [0] * 10 + [1] * 200, [*range(20), *[0] * 200], is_share=True))
    assert found == pytest.approx(interval(tally([1] * 10 + [0] * 10, is_share=True)))


def test_two_answers_are_compared_over_the_same_number_of_tokens():
    gains = [[1, -9], [0, 5, 5], [0, 1], [0, 0], [2, 3], [2, -9, -9]]
    table = AnswerTable(
        np.arange(3).repeat(2), np.arange(3).repeat(2), np.tile([0, 1], 3), np.array([*map(len, gains)])
    )
    assert matched_accuracy(answer_pairs(table, table.records), np.concatenate(gains)).amounts.tolist() == [1, 1, 0.5]


def test_votes_are_paired_so_that_each_prompt_is_in_one_unit():
    table = made_up_set(np.random.RandomState(0), 100, "votes", uneven=True)
    pairs = answer_pairs(table, table.records)
    assert set(table.ranks[pairs.preferred]) == {0} and set(table.ranks[pairs.other]) == {1}
    used = {*zip(table.prompts[np.append(pairs.preferred, pairs.other)], np.tile(pairs.prompts, 2), strict=True)}
    assert len(used) == 100 and set(pairs.prompts) == set(table.prompts[table.ranks == 0])


def test_a_gain_is_found_where_length_also_tells_the_answers_apart_but_not_for_a_reward_model():
    random = np.random.RandomState(0)
    table = made_up_set(random, 100, shorter=1)
    table.tokens[1::2] += 1
    assert against_start(policy(random, table, skill=2, drift=0.3), table.records).verdict == BETTER
    assert against_start(reward_model(random, table, drift=9), table.records).verdict is None


def test_no_run_beats_one_that_is_better_than_a_start_which_it_is_worse_than():
    """Each run is good on the prompts that the other left out, and the reverse holds on those that they share."""
    random = np.random.RandomState(0)
    table = made_up_set(random, 300)
    runs = [policy(random, table, skill, name=name) for name, skill in (("a", -3), ("b", 3))]
    is_shared = (table.records < 40).repeat(table.tokens)
    first, second = (run.scores.after for run in runs)
    first[is_shared], second[is_shared] = second[is_shared], first[is_shared]
    runs[0].unseen, runs[1].unseen = np.arange(170), np.r_[:40, 170:300]
    assert simulation.verdicts(runs) == ([WORSE, BETTER], [TOO_CLOSE])
    assert simulation.verdicts(runs[::-1]) == ([BETTER, WORSE], [TOO_CLOSE])


def test_a_second_round_is_compared_with_the_first_as_with_its_start():
    random = np.random.RandomState(0)
    table = made_up_set(random, 100)
    first, gain = policy(random, table, 5, name="first"), policy(random, table, 1).scores
    logps = {"first": first.scores.after, "second": first.scores.after + gain.after - gain.before}
    second = Measured(first.unseen, PolicyScores("preferences", table, ["second", "first", "base"], logps, "first"))
    own, compared = against_start(second, table.records), between(second, first, (BETTER, BETTER))
    assert compared.verdict == own.verdict == BETTER
    assert compared.figure["value"] == pytest.approx(own.figure["value"] - 0.5)


def test_a_damaged_run_never_wins():
    random = np.random.RandomState(0)
    table = made_up_set(random, 100)
    runs = [policy(random, table, skill, name=str(skill)) for skill in (5, 0, 0.01)]
    runs[0].damage = runs[1].damage = ["It forgot."]
    assert simulation.verdicts(runs) == ([MIXED, WORSE, TOO_CLOSE], [MIXED, MIXED, TOO_CLOSE])
