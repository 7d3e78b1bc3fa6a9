"""Everything in a row reaches the tokens, is listed as unused, or refuses the row."""

import random
import re
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused
from tests.data.test_templates import HABITS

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
