"""What is stored of tokenized rows."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from neuron_po.data.formats.notes import Notes
from neuron_po.job import Job

SPAN = np.dtype([("start", "<i4"), ("end", "<i4"), ("opens_exchange", "?")])
"""A turn's own text, among its prompt's tokens."""
NAMES_KEPT, PROBLEMS_KEPT = 500, 3
OTHER_PLACES = "(further places)"


def answer_slots(job: Job) -> int:
    return max(job.answers, 2)


def entry_type(slots: int) -> np.dtype:
    """One example. Its ids lie together from `start`: the prompt, then each answer.

    Runs know their data by a digest of these bytes, so a new field goes in `detail_type`.
    """
    return np.dtype(
        [
            ("row", "<i8"),
            ("start", "<i8"),
            ("prompt", "<i4"),
            ("answers", "<i4", slots),
            ("shared", "<i4"),  # tokens that open all answers
            ("bos", "<i4"),  # 1 where the prompt opens with a BOS that a cut must keep
            ("value", "<f8"),
            ("prompt_hash", "<u8"),
            ("answer_hashes", "<u8", slots),
        ]
    )


def detail_type(slots: int) -> np.dtype:
    return np.dtype(
        [
            ("weight", "<f8"),
            ("group", "<u8"),  # a hash of the value in `dataset.split_by`
            ("ranks", "<i2", slots),
            ("places", "<i2", slots),
            ("unscored", "<i4", slots),  # tokens before an answer's first scored one
            ("markers", "<i4"),  # the prompt's tokens that no cut can take
            ("first_span", "<i8"),
            ("spans", "<i4"),
        ]
    )


@dataclass
class Tally:
    """What became of some rows, besides their tokens."""

    rows: int = 0
    dropped: dict[str, list[int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """The first few malformed rows' messages."""
    layouts: Counter[str] = field(default_factory=Counter)
    unused: Counter[str] = field(default_factory=Counter)
    """Each place that does not reach the tokens, and in how many rows."""
    remedies: dict[str, str] = field(default_factory=dict)
    """For the places that look as if they mattered."""
    cautions: Counter[str] = field(default_factory=Counter)
    answers_left_out: int = 0
    chats: int = 0
    could_be_chats: int = 0
    """Rows of plain strings that would be turns in a file of chats, under a model's template."""
    foreign_transcripts: int = 0
    """Rows that are written out in another format than the template's."""
    guessed_prompts: int = 0
    mapped_roles: Counter[str] = field(default_factory=Counter)
    """In how many rows each role of `dataset.columns` has a value."""

    def drop(self, row: int, reason: str) -> None:
        self.dropped.setdefault(reason, []).append(row)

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
        self.foreign_transcripts += other.foreign_transcripts
        self.guessed_prompts += other.guessed_prompts
        self.mapped_roles.update(other.mapped_roles)


@dataclass
class Encoded:
    """A chunk of rows. An answer's token that is context only is stored as `~id`, which is negative."""

    ids: np.ndarray
    entries: np.ndarray
    details: np.ndarray
    spans: np.ndarray
    tally: Tally
