"""What is stored of tokenized records."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from neuron_po.data.formats.notes import Notes

ENTRY = np.dtype(
    [
        ("row", "<i8"),  # the record's number, counted through all sources
        ("source", "<i4"),
        ("start", "<i8"),  # among the ids: the prompt, then each answer
        ("prompt", "<i4"),  # tokens
        ("first_answer", "<i8"),
        ("answers", "<i4"),
        ("first_span", "<i8"),
        ("spans", "<i4"),
        ("shared", "<i4"),  # tokens that open all answers
        ("bos", "<i4"),  # 1 where the prompt opens with a BOS that a cut must keep
        ("markers", "<i4"),  # the prompt's tokens that no cut can take
        ("value", "<f8"),
        ("weight", "<f8"),
        ("group", "<u8"),  # a hash of the value in `dataset.split_by`
        ("prompt_hash", "<u8"),  # of its ids
        ("text_hash", "<u8"),  # of the prompt's own text
        ("options_hash", "<u8"),  # of what else the template is given; 0 for nothing
        ("first_byte", "<i8"),  # among the columns, for a prompt that has no answers
        ("bytes", "<i4"),
    ]
)
"""One example."""
ANSWER = np.dtype(
    [
        ("length", "<i4"),
        ("rank", "<i2"),  # 0 for the best; equal for ties
        ("place", "<i2"),  # among the record's answers
        ("unscored", "<i4"),  # tokens before the first scored one
        ("hash", "<u8"),  # of its ids
        ("text_hash", "<u8"),
    ]
)
SPAN = np.dtype([("start", "<i4"), ("end", "<i4"), ("opens_exchange", "?")])
"""A turn's own text, among its prompt's tokens."""
NAMES_KEPT, PROBLEMS_KEPT = 500, 3
OTHER_PLACES = "(further places)"


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of some consecutive pieces starts."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


@dataclass
class Tally:
    """What became of some records, besides their tokens."""

    rows: int = 0
    dropped: dict[str, list[int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """The first few malformed records' messages."""
    layouts: Counter[str] = field(default_factory=Counter)
    unused: Counter[str] = field(default_factory=Counter)
    """Each place that does not reach the tokens, and in how many records."""
    remedies: dict[str, str] = field(default_factory=dict)
    """For the places that look as if they mattered."""
    cautions: Counter[str] = field(default_factory=Counter)
    answers_left_out: int = 0
    chats: int = 0
    could_be_chats: int = 0
    """Records of plain strings that would be turns in a file of chats, under a model's template."""
    guessed_prompts: int = 0
    """Records with no prompt but the words that their answers open with."""
    mapped_roles: Counter[str] = field(default_factory=Counter)
    """In how many records each role of `dataset.columns` has a value."""

    def drop(self, row: int, reason: str) -> None:
        self.dropped.setdefault(reason, []).append(row)

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    def note(self, notes: Notes) -> None:
        for name, remedy in notes.unused.items():
            self._leave_out(name, 1, remedy)
        for caution in notes.cautions:
            self.cautions[caution] += 1

    def _leave_out(self, name: str, rows: int, remedy: str | None) -> None:
        name = name if name in self.unused or len(self.unused) < NAMES_KEPT else OTHER_PLACES
        self.unused[name] += rows
        if remedy:
            self.remedies.setdefault(name, remedy)

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        for reason, rows in other.dropped.items():
            self.dropped.setdefault(reason, []).extend(rows)
        self.problems = (self.problems + other.problems)[:PROBLEMS_KEPT]
        self.layouts.update(other.layouts)
        self.cautions.update(other.cautions)
        for name, count in other.unused.items():
            self._leave_out(name, count, other.remedies.get(name))
        self.answers_left_out += other.answers_left_out
        self.chats += other.chats
        self.could_be_chats += other.could_be_chats
        self.guessed_prompts += other.guessed_prompts
        self.mapped_roles.update(other.mapped_roles)


@dataclass
class Encoded:
    """A chunk of records. An answer's token that is context only is stored as `~id`, which is negative."""

    ids: np.ndarray
    entries: np.ndarray
    answers: np.ndarray
    spans: np.ndarray
    columns: np.ndarray
    tally: Tally
