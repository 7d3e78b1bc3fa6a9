"""`score`, `rank`, `evaluate` and training's own figures agree, however the model and the data are named."""

import json
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset

import neuron_po
from tests.support import tiny
from tests.support.data import assistant, user

HELD_OUT = tiny.rows(count=6, seed=1)


def sources():
    path = str(tiny.write_rows(Path("held_out.jsonl"), HELD_OUT))
    longer = str(tiny.write_rows(Path("longer.jsonl"), HELD_OUT + tiny.rows(count=3, seed=2)))
    return [path, {"path": path}, [{"path": longer, "max_rows": 6}], HELD_OUT, Dataset.from_list(HELD_OUT)]


def names_of(result, job):
    """Every spelling of the trained model: first as a run, then as a job that starts from it."""
    runs = [result, "run", "run/adapter", f"run/checkpoint-{result.steps}"]
    return runs, [job | {"adapter": name, "output_dir": "unused"} for name in ("run", "run/adapter")]


def trained_on_chats(job, type):
    """The held-out records are plain strings, which every command must then read as turns."""
    chats = [
        {"prompt": [user(row.pop("prompt"))]} | {side: [assistant(row[side])] for side in row} for row in tiny.rows()
    ]
    made = job(type, dataset__train=chats, dataset__eval=HELD_OUT, train__learning_rate=0.01, todays_defaults=True)
    return neuron_po.train(made), made


def figure(name, source, key):
    (found,) = neuron_po.evaluate(name, data={"set": source})["runs"][0]["sets"].values()
    return found[key]["value"]


def test_every_command_gives_a_reward_model_the_same_rewards(job):
    result, made = trained_on_chats(job, "reward")
    runs, jobs = names_of(result, made)
    expected = np.array([line["rewards"] for line in neuron_po.score(result, HELD_OUT)])
    margin = (expected[:, 0] - expected[:, 1]).mean()
    assert result.metrics["eval_margin"] == pytest.approx(margin, abs=1e-5)
    answered = [{"prompt": row["prompt"], "responses": [row["chosen"], row["rejected"]]} for row in HELD_OUT]
    for name, source in zip([*runs, *jobs], [*sources(), HELD_OUT], strict=True):
        np.testing.assert_allclose([line["rewards"] for line in neuron_po.score(name, source)], expected, atol=1e-5)
    for name in runs:
        np.testing.assert_allclose([line["scores"] for line in neuron_po.rank(name, answered)], expected, atol=1e-5)
    for name, source in zip([*runs, "run"], sources(), strict=True):
        assert figure(name, source, "margin") == pytest.approx(margin, abs=1e-5)


def test_every_command_gives_a_policy_the_same_margins(job):
    result, made = trained_on_chats(job, "dpo")
    runs, jobs = names_of(result, made)
    before = np.array([line["logps"] for line in neuron_po.score(made, HELD_OUT)])
    for name, source in zip([*runs, *jobs], sources() * 2, strict=False):
        ratios = np.array([line["logps"] for line in neuron_po.score(name, source)]) - before
        margins = 0.1 * (ratios[:, 0] - ratios[:, 1])
        assert margins.mean() == pytest.approx(result.metrics["eval_rewards/margins"], abs=1e-5)
    for name, source in zip([*runs, "run"], sources(), strict=True):
        assert figure(name, source, "margin") == pytest.approx(margins.mean(), abs=1e-5)
    by_margin = neuron_po.score("run", HELD_OUT, sort="margin")
    assert [line["row"] for line in by_margin] == margins.argsort().tolist()
    assert [line["margin"] for line in by_margin] == pytest.approx(sorted(margins), abs=1e-5)


def test_a_file_is_not_continued_by_an_adapter_that_was_trained_again(job):
    neuron_po.train(job())
    writer, prompts = job(adapter="run/adapter", output_dir="unused"), [{"prompt": "why"}]
    neuron_po.generate(
        writer,
        {"path": str(tiny.write_rows(Path("p.jsonl"), prompts * 2)), "max_rows": 1},
        output="out.jsonl",
        max_new_tokens=2,
    )
    assert len(json.loads(Path("out.jsonl").read_text())["responses"]) == 4
    neuron_po.train(job(train__learning_rate=0.05), overwrite=True)
    with pytest.raises(neuron_po.Refused, match="another model"):
        neuron_po.generate(writer, prompts * 2, output="out.jsonl", max_new_tokens=2)
