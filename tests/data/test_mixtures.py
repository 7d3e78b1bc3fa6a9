"""Several sources, each with its own settings and share; and records that repeat or contradict each other."""

import random
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

import neuron_po
from neuron_po import Refused
from neuron_po.data.saved import open_examples, save_examples
from neuron_po.data.schedule import Schedule
from tests.support import plain, tiny
from tests.support.data import assistant, examples_of, user
from tests.support.processes import cli


@pytest.fixture
def mixed(job, tmp_path):
    """Votes in three layouts: 20, 7 and 3 of them."""
    votes = tiny.rows("kto", 30)
    asked = [
        {"ask": one["prompt"], "said": one["completion"], "vote": "up" if one["label"] else "down"} for one in votes
    ]
    chats = [{"messages": [user(one["prompt"]), assistant(one["completion"])], "label": one["label"]} for one in votes]
    sources = [
        {"path": tiny.write_rows(tmp_path / "a.jsonl", votes[:20]), "system": "Be brief."},
        {
            "path": tiny.write_rows(tmp_path / "b.jsonl", asked[20:27]),
            "name": "thumbs",
            "columns": {"prompt": "ask", "response": "said", "label": "vote"},
            "labels": {"desirable": "up", "undesirable": "down"},
        },
        {"path": tiny.write_rows(tmp_path / "c.jsonl", chats[27:])},
    ]

    def make(*weights, **changes):
        train = [source | {"weight": weight} for source, weight in zip(sources, weights, strict=False)]
        return job("kto", todays_defaults=True, dataset__train=train + sources[len(weights) :], **changes)

    return make


def epochs(schedule, count):
    steps = schedule.steps_per_epoch
    return [np.concatenate([schedule[epoch * steps + n].examples for n in range(steps)]) for epoch in range(count)]


def test_each_source_is_read_with_its_own_settings(mixed, zoo):
    examples, votes = examples_of(mixed()), tiny.rows("kto", 30)
    assert examples.values.tolist() == [vote["label"] for vote in votes]
    for number, vote in enumerate(votes):
        turns = [{"role": "system", "content": "Be brief."}] * (number < 20) + [user(vote["prompt"])]
        expected = zoo.tokenizer("bpe").apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        assert zoo.tokenizer("bpe").decode(examples[number].prompt) == expected
    assert {name: len(own) for name, own in examples.by_source(examples.train).items()} == {
        "a.jsonl": 20,
        "thumbs": 7,
        "c.jsonl": 3,
    }


@pytest.mark.parametrize("shuffle", [True, False])
def test_weights_are_shares_of_each_epoch_and_a_source_gives_all_before_it_repeats(mixed, tmp_path, shuffle):
    examples = examples_of(mixed(2, 3, 5, train__shuffle=shuffle))
    orders = epochs(Schedule(examples), 4)
    used = Counter()
    for order in orders:
        assert np.bincount(examples.sources[order]).tolist() == [6, 9, 15]
        used.update(order.tolist())
        for source in range(3):
            counts = [used[number] for number in np.flatnonzero(examples.sources == source)]
            assert max(counts) - min(counts) <= 1
    assert shuffle or np.bincount(examples.sources[orders[0][:10]]).tolist() == [2, 3, 5]
    # Nothing but the seed and the step's number decides.
    save_examples(examples, tmp_path / "saved")
    again = Schedule(open_examples(tmp_path / "saved", examples.job))
    assert again[3 * again.steps_per_epoch].examples.tolist() == orders[3][:4].tolist()
    other = epochs(Schedule(examples_of(mixed(2, 3, 5, train__shuffle=shuffle, train__seed=7))), 1)[0]
    assert (other.tolist() != orders[0].tolist()) == shuffle
    short = Schedule(examples_of(mixed(2, 3, 5, train__shuffle=shuffle, train__max_steps=10)))
    assert short.used_examples().tolist() == sorted({*orders[0], *orders[1][:8]})


@pytest.mark.parametrize(
    ("epoch", "counts"), [("all", [15, 8, 7]), ("first_exhausted", [6, 3, 3]), ("all_exhausted", [20, 10, 10])]
)
def test_plan_gives_each_sources_count_and_share(mixed, epoch, counts):
    sources = neuron_po.plan(mixed(2, 1, 1, dataset__epoch=epoch))["sources"]
    assert [(one["name"], one["examples"]) for one in sources] == [("a.jsonl", 20), ("thumbs", 7), ("c.jsonl", 3)]
    assert [one["share"] for one in sources] == pytest.approx([count / sum(counts) for count in counts])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mixture_trains_as_the_obvious_loop_does_on_the_records_that_it_draws(job, zoo, tmp_path, ranks):
    pairs = tiny.rows(count=16)
    named = [{"q": one["prompt"], "good": one["chosen"], "bad": one["rejected"]} for one in pairs[9:14]]
    listed = [
        {"prompt": one["prompt"], "responses": [one["rejected"], one["chosen"]], "scores": [0, 1]} for one in pairs[14:]
    ]
    sources = [
        {"path": tiny.write_rows(tmp_path / "a.jsonl", pairs[:9]), "weight": 1},
        {"path": tiny.write_rows(tmp_path / "b.jsonl", named), "weight": 2},
        {"path": tiny.write_rows(tmp_path / "c.jsonl", listed), "weight": 1},
    ]
    sources[1]["columns"] = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    made = job(todays_defaults=True, adapter=zoo.adapter(zoo.model()), world_size=ranks, train__shuffle=True)
    made["dataset"] = {"train": sources, "chat_template": "none"}
    (order,) = epochs(Schedule(examples_of(made)), 1)
    assert np.histogram(order, [0, 9, 14, 16])[0].tolist() == [4, 8, 4]
    neuron_po.train(made) if ranks == 1 else cli("train", made)
    drawn = tiny.write_rows(tmp_path / "drawn.jsonl", [pairs[number] for number in order])
    plain.Curve.of_run("run").assert_close(plain.train(made | {"dataset": {"train": drawn}}), 1e-5)


def test_weights_and_columns_that_cannot_be_honoured_are_refused(mixed):
    with pytest.raises(Refused, match="every source"):
        neuron_po.load_job(mixed(1, 2))
    with pytest.raises(Refused, match="thumbs gives it no example"):
        Schedule(examples_of(mixed(1, 1e-4, 1)))
    made = mixed()
    made["dataset"]["train"][2]["columns"] = {"system": "persona"}
    with pytest.raises(Refused, match="'persona', which no record"):
        examples_of(made)


def test_batch_tokens_sets_the_examples_in_a_step(job):
    made = job(train__batch_tokens=100)
    del made["train"]["batch_size"]
    examples = examples_of(made)
    sizes = [examples[number].size for number in examples.train]
    assert len(Schedule(examples)[0].examples) == round(100 / np.mean(sizes))


def test_repeats_are_those_that_comparing_every_two_records_finds(planned):
    draw = random.Random(0)
    lists = [(draw.choice("PQRSTUVWXYZ") + " so", draw.sample("abcde", draw.choice((2, 2, 3)))) for _ in range(80)]
    records = [
        {
            "prompt": draw.choice((prompt, prompt.lower(), prompt.replace(" ", "\n  "))),
            "responses": [draw.choice((answer, answer.upper())) for answer in answers],
            "ranks": list(range(len(answers))),
        }
        for prompt, answers in lists
    ]
    pairs = [{(prompt, *pair) for pair in combinations(answers, 2)} for prompt, answers in lists]
    swapped = {(prompt, worse, better) for own in pairs for prompt, better, worse in own}
    duplicates = [row for row, one in enumerate(lists) if one in lists[:row]]
    contradictions = [row for row, own in enumerate(pairs) if own & swapped]
    assert duplicates and len(contradictions) > 10
    made = planned(records)
    assert (made.summary["duplicates"], made.summary["contradictions"]) == (duplicates, contradictions)
    assert made.summary["duplicate_of"] == [lists.index(lists[row]) for row in duplicates]
    assert made.summary["examples"] == 80 and "dataset.drop=duplicates" in made.warnings
    made = planned(records, drop=["duplicates", "contradictions"])
    assert set(made.examples.rows[made.examples.train]) == set(range(80)) - {*duplicates, *contradictions}
    assert made.summary["dropped_rows"] == {
        "duplicates": duplicates,
        "contradictions": sorted(set(contradictions) - set(duplicates)),
    }


@pytest.mark.parametrize("type", ["dpo", "kto"])
def test_a_lesson_in_letter_case_or_another_tool_is_no_repeat(planned, type):
    pair = {"prompt": "Q", "chosen": "Yes", "rejected": "yes"}
    summary = planned([pair, pair | {"chat_template_kwargs": {"mood": "glad"}}], type).summary
    assert summary["duplicates"] == summary["contradictions"] == []
    summary = planned([pair, pair | {"chosen": "yes", "rejected": "Yes"}], type).summary
    assert summary["duplicates"] == [] and set(summary["contradictions"]) == {0, 1}


def test_a_conversation_with_another_mask_is_no_duplicate(planned):
    def masked(weight):
        return {
            "messages": [
                user("Q"),
                assistant("A"),
                user("R"),
                assistant("B") | {"weight": weight},
                user("S"),
                assistant("C"),
            ]
        }

    assert planned([masked(1), masked(0), masked(0)], "sft").summary["duplicates"] == [2]
