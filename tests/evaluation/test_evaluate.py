"""`evaluate`'s figures against plain transformers and PEFT, and its verdicts, warnings and output."""

import itertools
import math
from pathlib import Path
from statistics import fmean

import pytest

import neuron_po
from neuron_po import Refused
from neuron_po.reports.evaluation_page import render
from tests.evaluation.support import greedy_under, logps_under, only_set, reward_under
from tests.support import plain, tiny
from tests.support.processes import cli

HELD_OUT = tiny.rows(count=10, seed=1)


def assert_values(found, expected):
    assert {name: found[name]["value"] for name in expected} == pytest.approx(expected, abs=2e-5)
    assert all(found[name]["low"] <= found[name]["value"] <= found[name]["high"] for name in expected)


def last_evaluation(run):
    return [entry for entry in plain.log_of(run) if "eval_loss" in entry][-1]


def matched(good, bad):
    """From two answers' gains in log-probability, token by token."""
    count = len(good) if len(good) == len(bad) else min(len(good), len(bad)) - 1
    gap = float(good[:count].sum() - bad[:count].sum())
    return 0.5 if abs(gap) < 1e-4 else gap > 0


def plain_figures(rankings, policy, start, reference):
    """`rankings` are prompts, each with its answers and their scores."""
    rows, drift, tokens = [], 0, 0
    for prompt, scores in rankings:
        after, before, against = (
            {answer: model(prompt, answer) for answer in scores} for model in (policy, start, reference)
        )
        ratio = {answer: float(after[answer].sum() - against[answer].sum()) for answer in scores}
        drift, tokens = drift + sum(ratio.values()), tokens + sum(map(len, after.values()))
        rows.append(
            [
                {
                    "accuracy": ratio[good] > ratio[bad],
                    "margin": 0.1 * (ratio[good] - ratio[bad]),
                    "likelihood_accuracy_before": float(before[good].sum() > before[bad].sum()),
                    "likelihood_accuracy_after": float(after[good].sum() > after[bad].sum()),
                    "pairs_improved": float(
                        after[good].sum() - after[bad].sum() > before[good].sum() - before[bad].sum()
                    ),
                    "matched_accuracy": matched(after[good] - before[good], after[bad] - before[bad]),
                    "longer_by": len(after[good]) - len(after[bad]),
                }
                for good, bad in itertools.permutations(scores, 2)
                if scores[good] > scores[bad]
            ]
        )
    figures = {name: fmean(fmean(pair[name] for pair in row) for row in rows) for name in rows[0][0]}
    for name, sign in (("accuracy_shorter", -1), ("accuracy_longer", 1)):
        kept = [(pair["accuracy"], 1 / len(row)) for row in rows for pair in row if sign * pair["longer_by"] > 0]
        figures[name] = fmean(*zip(*kept, strict=True))
    del figures["longer_by"]
    return figures | {"drift": drift / tokens}


def as_rankings(rows):
    return [(row["prompt"], {row["chosen"]: 1, row["rejected"]: 0}) for row in rows]


@pytest.mark.both_stacks
def test_pairs_give_the_plain_figures_and_trainings_own(zoo, trained):
    run, base = trained(), logps_under(zoo.model())
    found = only_set(neuron_po.evaluate(run))
    assert_values(found, plain_figures(as_rankings(HELD_OUT), logps_under(zoo.model(), run / "adapter"), base, base))
    logged = last_evaluation(run)
    assert_values(found, {"accuracy": logged["eval_rewards/accuracies"], "margin": logged["eval_rewards/margins"]})
    assert (found["examples"], found["trained_on"]) == (10, 0)


def test_rankings_with_ties_a_start_adapter_and_another_reference_give_the_plain_figures(zoo, trained):
    model, other = zoo.model(), zoo.model(seed=5)
    run = trained(adapter=zoo.adapter(model), reference={"model": other}, dataset__answers=2)
    answers = [" yes it is", " no", " the big red cat sat", " yes now"]
    rankings = [
        (f"{number} what", dict(zip(answers, scores, strict=False)))
        for number, scores in enumerate([(3, 0, 1, 2), (1, 1, 0), (0, 2), (1, 0, 0, 1)])
    ]
    rows = [{"prompt": prompt, "responses": [*scores], "scores": [*scores.values()]} for prompt, scores in rankings]
    models = logps_under(model, run / "adapter"), logps_under(model, zoo.adapter(model)), logps_under(other)
    assert_values(only_set(neuron_po.evaluate(run, data={"ranked": rows})), plain_figures(rankings, *models))


def test_kto_has_trainings_accuracy_and_still_sees_pairs(zoo, trained):
    run, base = trained("kto", dataset__train=tiny.rows()), logps_under(zoo.model())
    result = neuron_po.evaluate(run, data={"pairs": HELD_OUT, "votes": tiny.rows("kto", seed=1)})
    pairs, votes = result["runs"][0]["sets"].values()
    expected = plain_figures(as_rankings(HELD_OUT), logps_under(zoo.model(), run / "adapter"), base, base)
    assert_values(
        pairs, {name: value for name, value in expected.items() if name.startswith(("likel", "drift", "matched"))}
    )
    assert_values(pairs, {"accuracy": last_evaluation(run)["eval_rewards/accuracies"]})
    assert (pairs["examples"], pairs["prompts"], pairs["decided_by"]) == (20, 10, "matched_accuracy")
    assert votes["decided_by"] == "matched_accuracy" and "likelihood_accuracy_after" not in votes


def test_sft_has_its_loss_before_and_after(zoo, trained):
    rows = tiny.rows("sft", seed=1)
    run = trained("sft", dataset__eval=rows)
    expected = {
        name: float(plain.sft(rows, logps_under(zoo.model(), adapter), None))
        for name, adapter in (("loss_before", None), ("loss_after", run / "adapter"))
    }
    found = only_set(neuron_po.evaluate(run))
    assert_values(found, expected)
    assert found["verdict"] == "better"


def test_a_reward_model_gets_its_calibration(zoo, trained):
    reward = reward_under(zoo.model(), trained("reward"))
    gaps = [reward(row["prompt"], row["chosen"]) - reward(row["prompt"], row["rejected"]) for row in HELD_OUT]
    chances = [1 / (1 + math.exp(-gap)) for gap in gaps]
    sure, accuracy = [max(chance, 1 - chance) for chance in chances], fmean(gap > 0 for gap in gaps)
    found = only_set(neuron_po.evaluate(trained("reward")))
    expected = {"accuracy": accuracy, "margin": fmean(gaps), "overconfidence": fmean(sure) - accuracy}
    assert_values(found, expected | {"brier_score": fmean((1 - chance) ** 2 for chance in chances)})
    for part in found["calibration"]:
        inside = [gap > 0 for gap, one in zip(gaps, sure, strict=True) if part["from"] <= one < part["to"]]
        assert (part["pairs"], part["accuracy"]["value"]) == (len(inside), pytest.approx(fmean(inside)))
    assert sum(part["pairs"] for part in found["calibration"]) == 10


def test_a_reward_model_gets_its_best_of_n_accuracy_over_every_answer(zoo, trained):
    reward, answers = reward_under(zoo.model(), trained("reward")), [" yes it is", " no", " the cat", " yes now", " a"]
    rows = [
        {"prompt": f"{n} what", "responses": answers, "scores": [(at + n) % 5 for at in range(5)]} for n in range(7)
    ]
    picks = [max(range(5), key=lambda at: reward(row["prompt"], answers[at])) for row in rows]
    found = only_set(neuron_po.evaluate(trained("reward"), data=rows))
    assert_values(
        found, {"best_of_n_accuracy": fmean(row["scores"][at] == 4 for row, at in zip(rows, picks, strict=True))}
    )


def test_a_regression_gets_its_error(zoo, trained):
    rows = [
        {"prompt": row["prompt"], "response": row["chosen"], "stars": place % 3} for place, row in enumerate(HELD_OUT)
    ]
    others = [row | {"prompt": f"other {row['prompt']}"} for row in rows]
    run = trained("reward", dataset__train=others, dataset__eval=rows, dataset__columns={"score": "stars"})
    reward = reward_under(zoo.model(), run)
    errors = [reward(row["prompt"], row["response"]) - row["stars"] for row in rows]
    assert_values(
        only_set(neuron_po.evaluate(run)), {"bias": fmean(errors), "squared_error": fmean(e * e for e in errors)}
    )


def test_the_judge_scores_greedy_answers_to_bare_prompts(zoo, trained):
    run, reward = trained(), reward_under(zoo.model(), trained("reward"))
    prompts = [row["prompt"] for row in HELD_OUT]
    before, after = (
        [write(prompt, 5) for prompt in prompts]
        for write in (greedy_under(zoo.model()), greedy_under(zoo.model(), run / "adapter"))
    )
    gains = [reward(one, new[0]) - reward(one, old[0]) for one, old, new in zip(prompts, before, after, strict=True)]
    rows = [{"prompt": prompt} for prompt in prompts * 2]
    result = neuron_po.evaluate(run, run, data={"bare": rows}, judge=trained("reward"), max_new_tokens=5)
    expected = {
        "win_rate": fmean(0.5 if gain == 0 else gain > 0 for gain in gains),
        "reward_change": fmean(gains),
        "length_change": fmean(new[1] - old[1] for old, new in zip(before, after, strict=True)),
    }
    assert_values(only_set(result), expected)
    assert [one["runs"][0]["after"]["text"] for one in result["answers"]["bare"]] == [text for text, _ in after]
    (comparison,) = result["comparisons"]
    assert (comparison["metrics"]["win_rate"]["value"], comparison["verdict"]) == (0.5, "too close to tell")


def test_runs_are_compared_in_pairs_and_equal_ones_are_too_close_to_tell(trained):
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.rows()]
    good, bad = trained(), trained(dataset__train=swapped)
    result = neuron_po.evaluate(good, bad, good / "checkpoint-4", data=tiny.rows(count=40, seed=2))
    assert [one["verdict"] for one in result["comparisons"]] == ["worse", "too close to tell", "better"]
    assert [only_set(result, place)["verdict"] for place in range(3)] == ["better", "worse", "better"]
    assert list(result["settings"]) == ["dataset.train", "dataset.eval"]


def test_a_held_out_fraction_is_the_default_set_and_splits_by_a_column(trained):
    rows = [row | {"Topic": "ab"[place % 2]} for place, row in enumerate(tiny.rows(count=24))]
    run = trained(dataset__train=rows, dataset__eval=0.5)
    found = only_set(neuron_po.evaluate(run, by="topic"))
    assert (found["examples"], found["trained_on"]) == (12, 0)
    assert_values(found, {"margin": last_evaluation(run)["eval_rewards/margins"]})
    whole = neuron_po.evaluate(run, data={"all": rows, "b": rows[1::2]}, by="topic")["runs"][0]["sets"]
    assert whole["all"]["by"]["b"]["margin"] == pytest.approx(whole["b"]["margin"], abs=1e-6)


def test_the_command_prints_one_runs_figures_or_json_also_on_two_ranks(trained):
    tiny.write_rows(Path("new.jsonl"), HELD_OUT)
    text = cli("evaluate", trained(), "--data", "new.jsonl").out
    assert "Likelihood accuracy, before" in text and "is better than its start" in text
    assert Path("evaluation.html").is_file()
    sharded = cli("evaluate", trained(), "--data", "a=new.jsonl", "tensor_parallel_size=2", "--json").json()
    here = only_set(neuron_po.evaluate(trained()))
    assert_values(
        sharded["runs"][0]["sets"]["a"], {name: here[name]["value"] for name in ("margin", "matched_accuracy")}
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"by": "topic"}, "no record has a column 'topic'"),
        ({"data": {"a": "absent.jsonl"}}, "--data a: there is no file"),
        ({"data": [{"prompt": "bare"}]}, "chosen"),
        ({"data": "new.jsonl", "output": "new.jsonl"}, "the data itself"),
        ({"fail_unless": "good"}, "better or not-worse"),
        ({"retain": [{"prompt": "bare"}]}, "--retain data"),
        ({"overrides": "loss.beta=1"}, "cannot change that"),
        ({"overrides": "dataset.eval=new.jsonl"}, "--data NAME=SOURCE"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(trained, arguments, words):
    tiny.write_rows(Path("new.jsonl"), HELD_OUT)
    with pytest.raises(Refused, match=words):
        neuron_po.evaluate(trained(), **arguments)


def test_a_judge_must_be_a_reward_model_and_does_not_hide_a_broken_row(trained):
    with pytest.raises(Refused, match="needs a reward model"):
        neuron_po.evaluate(trained(), judge=trained())
    with pytest.raises(Refused, match="10"):
        neuron_po.evaluate(trained(), data=[*HELD_OUT, {"prompt": "bare"}], judge=trained("reward"))


def test_a_mixtures_long_examples_are_cut_as_in_training(zoo, trained):
    """With a router's loss, a pair needs one more slot than it has tokens."""
    long = [row | {"chosen": row["chosen"] * 9} for row in HELD_OUT[:4]]
    run = trained(model=zoo.model("mixtral"), shape=[1, 24], dataset__eval=long, train__max_steps=2)
    found = only_set(neuron_po.evaluate(run))
    assert found["truncated"] == 4
    assert all(row["truncated"] for row in neuron_po.score(run, long))
    assert_values(found, {"margin": last_evaluation(run)["eval_rewards/margins"]})


def test_accuracies_under_another_ld_alpha_are_not_compared(trained):
    (comparison,) = neuron_po.evaluate(trained(), trained(loss__ld_alpha=0.0))["comparisons"]
    assert list(comparison["metrics"]) == ["matched_accuracy", "likelihood_accuracy_after"]


def test_ktos_margin_is_trainings_and_needs_both_classes(trained):
    votes = tiny.rows("kto", count=10, seed=1)
    run = trained("kto", dataset__eval=votes)
    assert_values(only_set(neuron_po.evaluate(run)), {"margin": last_evaluation(run)["eval_rewards/margins"]})
    assert "margin" not in only_set(neuron_po.evaluate(run, data=[row for row in votes if row["label"]]))


def test_equal_answers_tie_even_under_a_judge_that_never_repeats_a_score(trained):
    counter = itertools.count()
    result = neuron_po.evaluate(
        trained(train__learning_rate=1e-9),
        judge=lambda completions, **_: [next(counter) for _ in completions],
        max_new_tokens=2,
    )
    assert only_set(result)["win_rate"]["value"] == 0.5
    # Its interval of the change in length is only rounding, which an axis must not stretch.
    assert 'class="range" x1="50%" x2="50%"' in render(result)
