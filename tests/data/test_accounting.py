"""Everything in a row reaches the tokens, is listed as unused, or refuses the row."""

import json
import random
import re
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused
from tests.data.test_templates import HABITS
from tests.support.data import assistant, user

CHATML = (Path(neuron_po.__file__).parent / "data/tokenize/templates/chatml.jinja").read_text()
EXTRA_COLUMNS = (
    "context",
    "input",
    "system",
    "history",
    "question",
    "instruction",
    "output",
    "notes",
    "passage",
    "meta",
)
EXTRA_KEYS = ("name", "reasoning_content", "thinking", "refusal", "annotations", "text", "tool_call_id")


class Rows:
    """Rows in which every text is a marker of its own."""

    def __init__(self, seed):
        self.draw, self.count = random.Random(seed), 0

    def marker(self):
        self.count += 1
        return f"M{self.count}x"

    def maybe(self, share, make):
        return make() if self.draw.random() < share else {}

    def extra(self, names):
        value = self.draw.choice([self.marker, self.marker, lambda: {"inner": self.marker()}, lambda: [self.marker()]])
        return {self.draw.choice(names): value()}

    def content(self):
        if self.draw.random() < 0.7:
            return self.marker()
        key = self.draw.choice(["text", "value"])
        parts = [{"type": "text", key: self.marker()} for _ in range(2)]
        return [part | self.maybe(0.3, lambda: self.extra(("cache_control", "content"))) for part in parts]

    def turn(self, role):
        return {"role": role, "content": self.content()} | self.maybe(0.25, lambda: self.extra(EXTRA_KEYS))

    def answer(self):
        if self.draw.random() < 0.7:
            return [self.turn("assistant")]
        call = {"id": self.marker(), "function": {"name": self.marker(), "arguments": {"key": self.marker()}}}
        call |= self.maybe(0.3, lambda: self.extra(("index", "note")))
        return [self.turn("assistant") | {"tool_calls": [call]}, self.turn("tool"), self.turn("assistant")]

    def row(self):
        roles = self.draw.choice([["user"], ["system", "user"], ["user", "assistant", "user"]])
        asked = [self.turn(role) for role in roles]
        objective, row = self.draw.choice(
            [
                ("dpo", {"prompt": self.marker(), "chosen": self.marker(), "rejected": self.marker()}),
                ("dpo", {"prompt": asked, "chosen": self.answer(), "rejected": self.answer()}),
                ("reward", {"chosen": asked + self.answer(), "rejected": asked + self.answer()}),
                ("dpo", {"messages": asked + self.answer(), "rejected_response": self.marker()}),
                ("dpo", {"prompt": asked, "responses": [self.marker() for _ in range(3)], "scores": [1, 3, 2]}),
                ("kto", {"prompt": asked, "completion": self.answer(), "label": True}),
                ("sft", {"messages": [*asked, *self.answer(), *self.draw.choice([[], [self.turn("user")]])]}),
                ("sft", {"instruction": self.marker(), "response": self.marker()}),
                (
                    "sft",
                    {"conversation": [{"human": self.marker(), "assistant": self.marker()} | self.extra(EXTRA_KEYS)]},
                ),
                ("sft", {"text": self.marker()}),
            ]
        )
        return objective, self.maybe(0.6, lambda: self.extra(EXTRA_COLUMNS)) | self.maybe(
            0.3, lambda: self.extra(EXTRA_COLUMNS)
        ) | row


def markers(value, path=()):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from markers(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from markers(item, path)
    elif isinstance(value, str) and re.fullmatch(r"M\d+x", value):
        yield value, path


def is_named(path, unused):
    """A place in `unused` names everything below it."""
    places = [name.partition(" (")[0].split(".") for name in unused]
    return any(list(path[: len(place)]) == place for place in places)


@pytest.mark.parametrize("seed", range(4))
def test_every_marker_is_in_the_tokens_or_its_place_is_named(planned, seed):
    rows, accepted = Rows(seed), 0
    for _ in range(60):
        (objective, row), template = rows.row(), rows.draw.choice([CHATML, *HABITS.values()])
        try:
            made = planned([row], objective, template)
        except Refused as refusal:
            assert any(column in str(refusal) for column in row), (row, refusal)
            continue
        accepted += 1
        for marker, path in markers(row):
            assert marker in str(made.texts).replace("«", "") or is_named(path, made.unused), (row, marker, made.unused)
    assert accepted >= 40


def test_what_looks_as_if_it_mattered_is_warned_of_and_an_id_is_not(planned):
    row = {"prompt": "Q", "completion": "A", "id": "a b c d", "created_at": "today", "background": "Ann has the key."}
    made = planned([row, row | {"id": None, "prompt": "R"}], "sft", chat_template="model")
    assert made.unused == {"id": 1, "created_at": 2, "background": 2}
    assert (
        made.warnings.startswith("background is not trained on, in 2 record(s).") and "created_at" not in made.warnings
    )
    assert "Ann has the key.\n\nQ" in planned([row], "sft", columns={"context": "background"}).texts[0][0]


PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
CHATS = {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]}
PROSE = "Ann has the key."
REMEDIES = {
    "{prompt: problem}": {"problem": PROSE, "chosen": "A", "rejected": "B"},
    "{context: background}": CHATS | {"background": PROSE},
    "{context: context}": CHATS | {"context": PROSE},
    "{history: before}": PAIR | {"before": [user(PROSE), assistant("So")]},
    "{system: system_text}": PAIR | {"system_text": PROSE},
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_the_role_that_a_warning_names_puts_the_column_in_the_prompt(planned, remedy):
    rows = [REMEDIES[remedy]]
    assert remedy in planned(rows).warnings
    role, name = remedy.strip("{}").split(": ")
    made = planned(rows, columns={role: name})
    assert PROSE in made.texts[0][0] and made.unused == {}


@pytest.mark.parametrize("column", ["reasoning", "text", "label", "loss_mask", "images"])
def test_no_warning_puts_an_answer_or_a_flag_in_the_prompt(planned, column):
    warnings = planned([{"prompt": [user("Q")], "completion": "A", column: PROSE}], "sft").warnings
    assert f"{column} is not trained on" in warnings and "dataset.columns" not in warnings


def test_a_rejected_answer_is_never_offered_for_imitation(planned):
    warnings = planned([{"prompt": [user("Q")], "completion": "A", "rejected": PROSE}], "sft").warnings
    assert "rejected is not trained on" in warnings and "takes pairs" in warnings and "should write" not in warnings


ODD = {
    "the prompt is empty": [PAIR | {"prompt": ""}],
    "an answer is empty": [PAIR | {"chosen": [assistant("")]}],
    "the prompt ends in an assistant's turn": [PAIR | {"prompt": [user("Q"), assistant("So")]}],
    "rename the role to assistant": [PAIR | {"prompt": [{"role": "tutor", "content": "Hi"}, user("Q")]}],
    "a string with turns written out": [PAIR | {"prompt": json.dumps([user("Q")])}],
    "give the whole turn `weight: 0`": [PAIR | {"chosen": [assistant("A") | {"skip": True}]}],
}


@pytest.mark.parametrize("warning", ODD)
def test_what_is_seldom_meant_is_warned_of(planned, warning):
    assert warning in planned(ODD[warning]).warnings
    assert planned([CHATS]).warnings == ""


def test_a_column_that_the_job_names_and_no_row_has_is_not_passed_over(planned):
    rows = [CHATS, CHATS | {"persona": "S"}]
    assert planned(rows, columns={"system": "persona"}).warnings == ""
    with pytest.raises(Refused, match=r"dataset\.columns\.system names 'person'"):
        planned(rows, columns={"system": "person"})
    with pytest.raises(Refused, match="'talk': is missing"):
        planned([{"chat_log": [user("Q")], "chosen": "A", "rejected": "B"}], columns={"messages": "talk"})


def test_turns_are_not_flattened_into_an_instruction(planned):
    rows = [{"instruction": "S", "input": [user("Q")], "output": "A"}]
    with pytest.raises(Refused, match="prompt: input, system: instruction"):
        planned(rows, "sft")
    given = planned([{"system": "S", "prompt": "Q", "completion": "A"}], "sft")
    assert planned(rows, "sft", columns={"prompt": "input", "system": "instruction"}).texts == given.texts


@pytest.mark.parametrize(
    ("objective", "loss", "row", "extra"),
    [
        ("dpo", None, PAIR, {"finish_reason": "stop"}),
        ("sft", None, {"prompt": "Q", "completion": "A"}, {"contents": "chapter one"}),
        ("reward", {"type": "regression"}, {"prompt": "Q", "completion": "A", "score": 1}, {"outputs": ["B", "C"]}),
    ],
)
def test_a_column_that_only_has_a_roles_name_is_left_unused(planned, objective, loss, row, extra):
    made = planned([row | extra], objective, loss=loss)
    assert made.texts == planned([row], objective, loss=loss).texts and list(made.unused) == list(extra)
