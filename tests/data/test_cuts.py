"""What a cut keeps, and what is said about it."""

import random
import re

import numpy as np
import pytest

from neuron_po import Refused
from neuron_po.data.cutting import LengthLimits
from tests.support.data import assistant, system, user

TURN = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>\n", re.DOTALL)
ASK = "<|im_start|>assistant\n"


def turns_of(made):
    prompt = made.texts[0][0]
    assert TURN.sub("", prompt) == ASK
    return TURN.findall(prompt)


@pytest.mark.parametrize(("mode", "kept"), [("keep_end", r"( cat)+ dog"), ("keep_start", r"the( cat)+")])
def test_a_long_system_prompt_loses_text_but_no_marker_and_not_the_question(planned, mode, kept):
    rows = [{"messages": [system("the" + " cat" * 300 + " dog"), user("why now"), assistant("yes")]}]
    (role, text), question = turns_of(planned(rows, "sft", row=64, truncation_mode=mode))
    assert role == "system" and re.fullmatch(kept, text) and question == ("user", "why now")


@pytest.mark.parametrize(("mode", "kept"), [("keep_end", "2"), ("keep_start", "0")])
def test_earlier_exchanges_go_whole(planned, mode, kept):
    history = [turn for n in "012" for turn in (user(n + " cat" * 20), assistant(n))]
    rows = [{"prompt": [system("S"), *history, user("why")], "completion": "yes"}]
    assert turns_of(planned(rows, "sft", row=90, truncation_mode=mode)) == [
        *(("system", "S"), ("user", kept + " cat" * 20), ("assistant", kept), ("user", "why"))
    ]


def test_a_transcript_keeps_its_markers_too(planned):
    rows = [{"prompt": "\n\nHuman: a" + " cat" * 99 + "\n\nAssistant:", "completion": " yes"}]
    made = planned(rows, "sft", row=40, truncation_mode="keep_start", chat_template="none")
    assert re.fullmatch(r"\n\nHuman: a( cat)+\n\nAssistant:", made.texts[0][0])


def test_an_example_whose_markers_fill_the_row_is_dropped(planned):
    with pytest.raises(Refused, match="1 too long"):
        planned([{"messages": [system("S"), user("Q"), assistant("A")]}], "sft", row=16)


def test_the_warning_gives_the_share_and_a_shape_that_fits(planned):
    rows = [{"prompt": "a" + " cat" * size, "completion": " yes"} for size in (1, 2, 3, 200)]
    warnings = planned(rows, "sft", row=64, max_length=100).warnings
    assert "1 of 4 examples (25%) are cut" in warnings and "dataset.max_length is 100" in warnings
    length, row = map(int, re.search(r"dataset.max_length=(\d+) and shape=\[1,(\d+)\]", warnings).groups())
    assert planned(rows, "sft", row=row, max_length=length).summary["truncated"] == 0


def test_cut_end_keeps_the_prompt_whole(planned):
    rows = [{"prompt": "a" + " cat" * size, "completion": " yes" * 9} for size in (13, 30)]
    made = planned(rows, "sft", row=16, overlong="cut_end", chat_template="none")
    assert made.texts == [("a" + " cat" * 13, "« yes yes»")] and made.summary["dropped"] == {"too long": 1}


@pytest.mark.parametrize("kind", ["trees", "sequences", "encoder"])
def test_what_is_kept_fits_the_row_and_what_fits_is_kept(kind):
    draw = random.Random(0)
    room = LengthLimits(64, 128 if kind == "encoder" else 64, 64, 64, kind=kind)
    for _ in range(300):
        prompt, answers = draw.randrange(90), [draw.randrange(1, 80) // draw.choice((1, 8)) for _ in range(4)]
        (kept,), (rests,) = room.fit(np.array([prompt]), np.array([answers]))
        need = {
            "trees": lambda p, a: p + sum(a),
            "sequences": lambda p, a: p + max(a),
            "encoder": lambda p, a: max(p, *a),
        }
        assert need[kind](kept, rests) <= 64
        assert need[kind](prompt, answers) > 64 or (kept, *rests) == (prompt, *answers)
        assert list(rests) == answers or need[kind](kept, np.minimum(answers, rests.max() + 1)) > 64


def test_an_encoder_gets_the_prompt_alone_with_its_eos_also_after_a_cut(planned):
    rows = [{"prompt": "a" + " cat" * size, "chosen": "s", "rejected": " no" * 15} for size in (1, 30)]
    made = planned(rows, row=16, kind="encoder", truncation_mode="keep_start", chat_template="none")
    answers = ("«s<|im_end|>»", f"«{' no' * 15}<|im_end|>»")
    assert made.texts == [("a" + " cat" * size + "<|im_end|>", *answers) for size in (1, 14)]


def lengths(*sizes):
    return [
        {"prompt": f"{n}" + " cat" * size, "chosen": " yes" * size, "rejected": " no"} for n, size in enumerate(sizes)
    ]


@pytest.mark.parametrize("type", ["dpo", "reward"])
def test_with_no_limit_an_example_longer_than_the_row_stays_whole(planned, type):
    made = planned(lengths(1, 100), type, row=16, cut_to_row=None, chat_template="none")
    assert made.summary["examples"] == 2 and made.summary["truncated"] == 0 and made.examples.longest_row() > 200


def test_max_length_alone_limits_each_sequence_and_overlong_alone_the_row(planned):
    made = planned(lengths(100), row=16, cut_to_row=None, max_length=50).examples
    assert len(made[0].prompt) + len(made[0].answers[0]) == 50
    assert planned(lengths(100), row=40, cut_to_row=None, overlong="truncate").examples[0].size == 40
    with pytest.raises(Refused, match="first record 1"):
        planned(lengths(1, 100), max_length=50, overlong="refuse")


def test_past_the_models_positions_an_example_is_dropped_and_over_a_tenth_is_refused(planned):
    made = planned(lengths(*[1] * 9, 100), positions=64)
    assert made.summary["dropped_rows"] == {"too long": [9]} and "the model takes 64" in made.warnings
    records = lengths(*[1] * 8, 100)
    with pytest.raises(Refused, match=r"1 of 9 examples .* dataset.max_length=64 with dataset.overlong=drop"):
        planned(records, positions=64)
    assert planned(records, positions=64, max_length=64, overlong="drop").summary["examples"] == 8
    assert planned(records, positions=64, max_length=64, overlong="truncate").summary["truncated"] == 1


def test_a_mismatched_answer_stays_within_the_models_positions(planned):
    votes = [{"prompt": "a" + " cat" * n, "completion": " yes" * (41 - n), "label": n > 1} for n in (1, 40)]
    examples = planned(votes, "kto", positions=48, chat_template="none").examples
    assert not examples.was_cut.any() and examples.mismatched(1, 0).size == examples.longest_row() == 48


def test_all_answers_are_kept_and_arrays_are_only_as_wide_as_the_data(planned):
    ranking = {"prompt": "Q", "responses": list("abcdefgh"), "scores": list(range(8))}
    assert planned([ranking]).examples.most_answers == 8 and planned([ranking], answers=3).examples.most_answers == 3
    assert planned(lengths(1, 2), answers=64).examples.ranks.shape == (2, 2)
    with pytest.raises(Refused, match=r"pairs only; remove it, or set dataset\.answers=2"):
        planned([ranking], loss={"ld_alpha": 0.5})
