"""Verdicts that a release can rest on: each way to fool one, and the gate, on tiny models."""

import shutil
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

import neuron_po
from neuron_po.evaluation import scores
from neuron_po.learner import device
from neuron_po.reports import leaderboard
from tests.evaluation.support import logps_under, only_set
from tests.support import plain, tiny
from tests.support.on_policy import on_policy_job
from tests.support.processes import cli

NEW = tiny.rows(count=30, seed=2)


def swapped(rows):
    return [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]


def verdicts(result):
    return [only_set(result, place)["verdict"] for place in range(len(result["runs"]))]


@pytest.fixture
def harmful(trained):
    return trained(dataset__train=swapped(tiny.rows()))


@pytest.fixture
def unchanged(trained):
    return trained(train__learning_rate=1e-12)


@pytest.fixture
def damaged(zoo, trained):
    """Its start has learned both answers, and it wins by forgetting them."""
    rows = [{"prompt": f"{n}", "chosen": " the cat sat on it", "rejected": " the cat sat on no"} for n in range(24)]
    model = {"model": zoo.model(initializer_range=0.3), "train__learning_rate": 0.03}
    both = [{"prompt": row["prompt"], "completion": row[side]} for row in rows[:8] for side in ("chosen", "rejected")]
    start = trained("sft", dataset__train=both, train__num_train_epochs=6, dataset__eval=both, **model)
    data = {"dataset__train": rows[:8], "dataset__eval": rows[8:]}
    return trained(adapter=str(start / "adapter"), train__num_train_epochs=8, **model, **data)


def test_a_run_that_wins_by_making_both_answers_unlikely_is_mixed_everywhere(damaged):
    run = cli("evaluate", damaged, "--fail-unless", "not-worse", status=3)
    assert "is mixed" in run.out and "Both log-probabilities are falling" in " ".join(run.out.split())
    assert "is mixed" in (page := Path("evaluation.html").read_text()) and "much less likely" in page
    assert "Both log-probabilities are falling" in (damaged / "adapter/README.md").read_text()


def test_only_prompts_that_were_not_trained_on_count_whatever_the_system_prompt(trained):
    run = trained(todays_defaults=True, dataset__system="Be kind.")
    # On the half that it has seen the labels agree with training, and on the other they are noise.
    rows = tiny.rows() + NEW[:7] + swapped(NEW[7:14])
    found = only_set(neuron_po.evaluate(run, data=rows, overrides="dataset.system=Be brief."))
    alone = only_set(neuron_po.evaluate(run, data=rows[14:], overrides="dataset.system=Be brief."))
    assert (found["examples"], found["trained_on"], found["verdict"]) == (14, 14, "too close to tell")
    assert found["matched_accuracy"] == pytest.approx(alone["matched_accuracy"])


def test_the_prompts_that_chose_a_step_give_no_verdict(trained):
    run = trained(train__eval_steps=1, train__load_best_model_at_end=True)
    result = neuron_po.evaluate(run, fail_unless="not-worse")
    found = only_set(result)
    assert (found["verdict"], found["examples"], found["chosen_on"]) == (None, 0, 10)
    assert "--data" in found["reasons"][0] and not result["gate"]["passed"]
    assert verdicts(neuron_po.evaluate(run, data=NEW)) == ["better"]


def test_calling_everything_bad_does_not_win_on_votes_that_are_mostly_down(trained):
    def votes(rows, every):
        labels = [place % every == 0 for place in range(len(rows))]
        return [
            {"prompt": row["prompt"], "completion": row["chosen" if up else "rejected"], "label": up}
            for row, up in zip(rows, labels, strict=True)
        ]

    train = votes(tiny.rows(count=16), 2)
    all_bad = trained("kto", dataset__train=[row | {"label": False} for row in train])
    result = neuron_po.evaluate(
        all_bad, trained("kto", dataset__train=train), data=votes(tiny.rows(count=150, seed=2), 10)
    )
    assert verdicts(result)[0] != "better" and verdicts(result)[1] == "better"
    assert result["comparisons"][0]["verdict"] == "better"


def test_a_harmful_run_loses_to_one_that_equals_the_start(harmful, unchanged):
    result = neuron_po.evaluate(harmful, against=unchanged, data=NEW, fail_unless="not-worse")
    assert verdicts(result) == ["worse", "too close to tell"] and not result["gate"]["passed"]
    (comparison,) = result["comparisons"]
    assert {comparison["verdict"], *(one["verdict"] for one in comparison["metrics"].values())} == {"worse", None}


def test_making_all_text_less_likely_does_not_win_where_chosen_answers_are_shorter(trained):
    other_text = [{"prompt": f"{n}", "completion": "!?#" * 4} for n in range(32)]
    run = trained("sft", dataset__train=other_text, dataset__eval=None)
    words = [row["prompt"].partition(" ")[2].split() for row in tiny.rows(count=400, seed=3)]
    text = [" " + " ".join(word for own in words[at : at + 4] for word in own) for at in range(0, 400, 4)]
    rows = [
        {"prompt": f"new {n}", "chosen": " ".join(text[n].split(" ")[:4]), "rejected": text[n + 50]} for n in range(50)
    ]
    found = only_set(neuron_po.evaluate(run, data=rows))
    assert found["drift"]["high"] < 0 and found["pairs_improved"]["low"] > 0.6
    assert found["verdict"] == "too close to tell"


def test_copies_of_one_record_count_once(trained):
    even = NEW[:10] + swapped(NEW[10:20])
    found = only_set(neuron_po.evaluate(trained(), data=even + even[:1] * 200))
    assert (found["prompts"], found["verdict"]) == (20, "too close to tell")
    assert found["matched_accuracy"]["value"] == pytest.approx(0.5, abs=0.06)


def test_an_earlier_rounds_prompts_are_left_out_or_said_to_be_unknown(trained):
    first, rows = trained(), tiny.rows()[:3] + tiny.rows(seed=3)[:2] + NEW
    second = trained(adapter=str(first / "adapter"), dataset__train=tiny.rows(seed=3))
    exported = shutil.copytree(first / "adapter", Path("exported").resolve())
    unknown = trained(adapter=str(exported), dataset__train=tiny.rows(seed=3))
    result = neuron_po.evaluate(first, second, unknown, data=rows)
    assert [only_set(result, place)["trained_on"] for place in range(3)] == [3, 5, None]
    assert [only_set(result, place)["left_out"] for place in range(3)] == [3, 5, 2]
    assert "unknown" in result["warnings"][0]
    rounds = result["comparisons"][0]["metrics"]["matched_accuracy"]
    assert rounds["value"] == pytest.approx(only_set(result, 1)["matched_accuracy"]["value"] - 0.5)


def test_runs_from_different_starts_are_compared_from_their_base(zoo, trained, harmful):
    later = trained(adapter=str(trained() / "adapter"), dataset__train=tiny.rows(seed=3))
    assert neuron_po.evaluate(later, against=harmful, data=NEW)["comparisons"][0]["verdict"] == "better"


def test_any_adapter_is_a_candidate_however_its_folder_is_named(zoo, trained):
    run = trained(todays_defaults=True, dataset__system="Be kind.")
    theirs = shutil.copytree(run / "adapter", "theirs")
    result = neuron_po.evaluate(
        run, run / "adapter", theirs, overrides={"model": zoo.model(), "dataset.system": "Be kind."}
    )
    figures = [only_set(result, place)["drift"] for place in range(3)]
    assert figures[1:] == [pytest.approx(figures[0], abs=1e-6)] * 2 and verdicts(result) == ["better"] * 3


def test_an_adapter_that_replaces_whole_weights_is_measured_against_its_bare_base(zoo):
    tuned = get_peft_model(
        plain.load(zoo.model(), None), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    )
    tuned.base_model.model.lm_head.modules_to_save["default"].weight.data.mul_(2)
    tuned.save_pretrained("theirs")
    text = tiny.rows("sft", count=3)
    found = only_set(neuron_po.evaluate("theirs", data=text, overrides=["dataset.literal=true", "precision=float32"]))
    for name, adapter in (("loss_before", None), ("loss_after", "theirs")):
        expected = float(plain.sft(text, logps_under(zoo.model(), adapter), None))
        assert found[name]["value"] == pytest.approx(expected, 1e-5)


def test_any_run_is_checked_on_plain_chats_and_a_rise_in_their_loss_makes_it_mixed(zoo, trained):
    forgotten = [{"prompt": row["prompt"], "completion": " no"} for row in NEW[:4]]
    result = neuron_po.evaluate(trained(), data={"pairs": NEW, "text": forgotten}, retain={"old": forgotten})
    (run,) = result["runs"]
    for name, adapter in (("loss_before", None), ("loss_after", trained() / "adapter")):
        expected = float(plain.sft(forgotten, logps_under(zoo.model(), adapter), None))
        assert (
            run["retain"]["old"][name]["value"] == run["sets"]["text"][name]["value"] == pytest.approx(expected, 1e-5)
        )
    assert run["sets"]["pairs"]["verdict"] == "mixed" and "on old rose" in run["sets"]["pairs"]["reasons"][0]
    lenient = neuron_po.evaluate(trained(), data=NEW, retain=forgotten, retain_tolerance=9, fail_unless="better")
    assert lenient["gate"]["passed"]


def test_many_runs_share_a_load_and_their_start_and_get_a_line_each(trained, harmful, unchanged, monkeypatch, capsys):
    runs, loads, passes = [harmful, unchanged, *[trained()] * 7], [], []
    engine, score = device.Engine, scores._score
    monkeypatch.setattr(device, "Engine", lambda *given: loads.append(1) or engine(*given))
    monkeypatch.setattr(scores, "_score", lambda *given: passes.append(1) or score(*given))
    result = neuron_po.evaluate(*runs, data=NEW)
    assert (len(loads), len(passes), len(result["comparisons"])) == (1, 4, 36)
    capsys.readouterr()
    leaderboard.print_result(result)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 11 and max(map(len, lines)) <= 80
    assert [line.split()[0] for line in (lines[2], lines[-1])] == [trained().name, harmful.name]


def test_long_names_give_way_to_the_figures():
    columns = {"Run": ["s3://" + "x" * 90 + "/a"], "Verdict": ["better"], "Loss": ["1.0"]}
    assert [len(line) <= 80 and line.split()[1:] for line in leaderboard.table_lines(columns, ("Loss",))] == [
        ["Verdict"],
        ["better"],
    ]


def test_a_set_of_several_sources_is_split_by_them(trained):
    files = [
        tiny.write_rows(Path(name), rows) for name, rows in (("a.jsonl", NEW[:15]), ("b.jsonl", swapped(NEW[15:])))
    ]
    sources = only_set(neuron_po.evaluate(trained(), data={"both": [{"path": files[0], "name": "kind"}, files[1]]}))[
        "sources"
    ]
    assert {name: (one["examples"], one["verdict"]) for name, one in sources.items()} == {
        "kind": (15, "better"),
        "b.jsonl": (15, "worse"),
    }


def test_held_out_data_from_python_is_still_there(job):
    run = neuron_po.train(job(dataset={}, train__learning_rate=0.01), tiny.rows(), NEW)
    found = only_set(neuron_po.evaluate(run))
    assert (found["examples"], found["verdict"]) == (30, "better")


def test_an_on_policy_run_is_judged_by_its_own_reward_within_its_own_limit(job, zoo):
    held_out = [{"prompt": row["prompt"], "kind": 0} for row in NEW[:4]]
    result = neuron_po.evaluate(neuron_po.train(on_policy_job(job, zoo, dataset__eval=held_out)))
    found = only_set(result)
    assert (found["decided_by"], found["judged"]) == ("win_rate", 4) and result["judge"].endswith("check.py:reward")
    assert 0 < found["length_after"]["value"] <= 6 and 0 < found["reward_after"]["value"] <= 2
