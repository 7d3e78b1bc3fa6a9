"""Python as a notebook user writes it."""

from dataclasses import dataclass
from functools import partial

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

import neuron_po
from neuron_po import Refused
from tests.runs.helpers import logps
from tests.support import tiny
from tests.support.data import ids_of, user
from tests.support.plain import log_of


def test_rows_in_any_container_train_as_the_files_do(finished):
    rows, held_out = tiny.rows(), tiny.rows(count=4, seed=1)
    splits = DatasetDict(train=Dataset.from_list(rows), test=Dataset.from_list(held_out))
    for number, data in enumerate([(rows, pd.DataFrame(held_out)), (splits,)]):
        result = neuron_po.train(
            finished, *data, overrides={"dataset": {"train": None, "eval": None}, "output_dir": f"{number}"}
        )
        assert result.log_history[:-1] == log_of("run")[:-1]


def test_a_result_stands_for_its_run(finished):
    result = neuron_po.train(finished)
    assert logps(result) == logps("run") and neuron_po.report(result) == result.report
    assert neuron_po.export(result, overrides={"packaging": "adapter"}) == [result.adapter]
    with pytest.raises(Refused, match="run: needs a folder"):
        neuron_po.export(finished)


def test_sample_takes_texts_and_conversations(finished, zoo):
    turns = [user("why")]
    rendered = zoo.tokenizer("bpe").apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    as_turns, as_text = neuron_po.sample("run", [turns, rendered], max_new_tokens=5)
    assert as_turns == as_text | {"prompt": turns} and neuron_po.sample("run", turns, max_new_tokens=5) == [as_turns]
    for prompts in ([3], [[{"text": "why"}]]):
        with pytest.raises(Refused):
            neuron_po.sample("run", prompts)


def test_sample_asks_as_training_did(job, monkeypatch):
    chats = [row | {"prompt": [user(row["prompt"])]} for row in tiny.rows(count=2)]
    made = job(dataset__train=chats, dataset__system="be good", shape=[1, 128])
    asked = []
    complete = neuron_po.Learner.complete
    monkeypatch.setattr(neuron_po.Learner, "complete", lambda *given: asked.append(given[1]) or complete(*given))
    neuron_po.sample(neuron_po.train(made), chats[0]["prompt"][0]["content"])
    assert asked[0] == [ids_of(made)[0][0]]


def test_a_callback_stops_a_run_that_is_then_exported_and_resumes(finished):
    made, events = finished | {"output_dir": "stopped"}, []
    result = neuron_po.train(made, callbacks=[events.append, lambda event: event.step == 3 and event.stop()])
    assert (result.steps, result.finished, result.adapter.is_dir()) == (3, False, True)
    assert [event.checkpoint.name for event in events if event.kind == "save"] == ["checkpoint-2", "checkpoint-3"]
    assert neuron_po.train(made).finished and log_of("stopped")[:-1] == log_of("run")[:-1]


def test_a_finished_run_is_not_passed_off_as_another_losss(job):
    def margin(scale):
        return lambda answers: scale * (answers.log_ratio[:, 1] - answers.log_ratio[:, 0]).mean()

    made = job(train__max_steps=1)
    assert neuron_po.train(made, loss=margin(0.1)).steps == neuron_po.train(made, loss=margin(0.1)).steps
    with pytest.raises(Refused, match="another loss function"):
        neuron_po.train(made, loss=margin(0.2))
    with pytest.raises(Refused, match=r"loss.type was"):
        neuron_po.train(made)
    with pytest.raises(Refused, match="gives another"):
        neuron_po.train(made, overrides=["loss.function=mine.py:margin"], loss=margin(0.1))


def scaled(answers, scale):
    return scale * (answers.log_ratio[:, 1] - answers.log_ratio[:, 0]).mean()


@dataclass
class Scaled:
    scale: float

    def __call__(self, answers):
        return scaled(answers, self.scale)


@pytest.mark.parametrize(
    "loss",
    [
        lambda scale: partial(scaled, scale=scale),
        Scaled,
        lambda scale: Scaled(scale).__call__,
        lambda scale: eval(f"lambda answers: scaled(answers, {scale})"),
    ],
    ids=["partial", "object", "method", "no source"],
)
def test_any_kind_of_callable_is_known_by_its_settings(job, loss):
    made = job(train__max_steps=1)
    assert neuron_po.train(made, loss=loss(0.1)).steps == neuron_po.train(made, loss=loss(0.1)).steps
    with pytest.raises(Refused, match="another loss function"):
        neuron_po.train(made, loss=loss(0.2))


def test_an_estimate_counts_a_dataset_dicts_held_out_split(job):
    train, held_out = Dataset.from_list(tiny.rows()), Dataset.from_list(tiny.rows(count=4, seed=1))
    made = job(backend="auto", target="trn1.2xlarge")
    assert neuron_po.estimate(made, DatasetDict(train=train, test=held_out)) == neuron_po.estimate(
        made, train, held_out
    )
