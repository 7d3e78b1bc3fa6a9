"""Rows with a column for each answer, and a column that says which won or a score for each."""

import re
from dataclasses import replace
from itertools import chain
from typing import Any

from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.prompt_columns import alternating
from neuron_po.data.formats.rankings import ranked
from neuron_po.data.formats.records import Answer
from neuron_po.data.formats.turns import USER
from neuron_po.data.formats.values import as_label, as_number, decoded, spelling
from neuron_po.data.sources.raw import BadRecord, column_key, is_blank
from neuron_po.errors import Refused
from neuron_po.job.data import TIE

_ANSWER_COLUMN = re.compile(r"(response|answer|output|completion|generation|conversation)(?:_?(\d+)|_([a-h]))")
_TIES = (TIE, "tie_(bothbad)", "both_bad", "bothbad", "both_good", "draw", "equal")
_POSITIONS = {"first": 0, "left": 0, "second": 1, "right": 1}
# HelpSteer: below 0, response 1 is the better; above 0, response 2.
_SIGNED = ("overall_preference", "preference_strength")


def answer_columns(columns: Columns, winners: dict[Any, str] | None) -> dict[str, str]:
    """Each answer's column by its mark: `response_a` is "a". Empty for a row of another layout."""
    if winners:
        return {name: name for name in map(column_key, winners.values()) if name != TIE}
    by_stem: dict[str, dict[str, str]] = {}
    for name in sorted(map(column_key, columns.content)):
        if match := _ANSWER_COLUMN.fullmatch(name):
            by_stem.setdefault(match[1], {})[match[2] or match[3]] = name
    return next((marks for marks in by_stem.values() if len(marks) > 1), {})


def read_contest(columns: Columns, marks: dict[str, str], winners: dict[Any, str] | None) -> list[Answer]:
    """In the order of their columns, with their ranks."""
    answers = read_contestants(columns, marks)
    for stem in ("score", "rating", "reward", "rank") if not columns.find("winner") else ():
        names = [next((n for n in _score_names(stem, *pair) if n in columns.values), "") for pair in marks.items()]
        if all(names):
            numbers = [columns.read(name, lambda value, _: as_number(value), name) for name in names]
            return ranked(answers, list(numbers), higher_is_better=stem != "rank")
    winner = _winner(columns, marks, winners)
    return ranked(answers, [float(name != winner) for name in marks.values()], higher_is_better=False)


def read_contestants(columns: Columns, marks: dict[str, str]) -> list[Answer]:
    for name in marks.values():
        if columns.get(name) is None:
            raise BadRecord("is missing or null", name)
    return [
        Answer(columns.text_or_turns(name, name), columns.origin(name).column, place)
        for place, name in enumerate(marks.values())
    ]


def _score_names(stem: str, mark: str, column: str) -> tuple[str, ...]:
    return f"{stem}_{mark}", f"{stem}{mark}", f"{column}_{stem}"


def _winner(columns: Columns, marks: dict[str, str], winners: dict[Any, str] | None) -> str:
    """The winner's column, or TIE."""
    if name := columns.find("winner"):
        return columns.read("winner", lambda value, _: _named_winner(value, columns, name, marks, winners))
    if "winner" not in columns.mapping and not winners:
        signed = next((name for name in _SIGNED if name in columns.values), None)
        if signed and list(marks) == ["1", "2"]:
            preference = columns.read("winner", lambda value, _: as_number(value), signed)
            return TIE if preference == 0 else marks["1" if preference < 0 else "2"]
        flags = {f"winner_model_{mark}": name for mark, name in marks.items()} | {"winner_tie": TIE}
        if all(flag in columns.values for flag in flags):
            won = [flag for flag in flags if columns.read(flag, lambda value, _: as_label(value, None), flag)]
            if len(won) != 1:
                raise BadRecord(f"exactly one of {', '.join(flags)} must be 1")
            return flags[won[0]]
    if columns.is_null("winner") or any(name in map(column_key, columns.content) for name in _SIGNED):
        raise BadRecord("does not say which answer won", columns.mapping.get("winner") or "winner")
    raise asking(columns, marks, f"nothing says which of {', '.join(marks.values())} is better", "NAME")


def _named_winner(
    value: Any, columns: Columns, name: str, marks: dict[str, str], winners: dict[Any, str] | None
) -> str:
    if is_blank(value):
        raise BadRecord("does not say which answer won")
    word = spelling(value).replace(" ", "_")
    if winners:
        meanings = {spelling(given): column_key(column) for given, column in winners.items()}
        if spelling(value) not in meanings:
            raise BadRecord(f"{value!r:.40} is not in dataset.winners")
        return meanings[spelling(value)]
    if word in _TIES:
        return TIE
    if word in _POSITIONS and len(marks) == 2:
        return list(marks.values())[_POSITIONS[word]]
    mark = re.sub(r"^(model|response|answer|output|completion|assistant)_?", "", word)
    if mark in marks:
        return marks[mark]
    # Not a row to skip: the other rows' values may not mean what they seem to, either.
    raise asking(columns, marks, f"it is not certain which answer {value!r:.40} in {name!r} stands for", name)


def asking(columns: Columns, marks: dict[str, str], problem: str, winner: str) -> Refused:
    meanings = ", ".join(f"VALUE: {name}" for name in (*marks.values(), TIE))
    return Refused(
        f"{columns.row.where}: {problem}. Name the column that decides, and what each of its values means:\n"
        f"  dataset.columns: {{winner: {winner}}}\n  dataset.winners: {{{meanings}}}"
    )


def listed_chats(prompt: Any, answers: list[Answer]) -> list[Answer] | None:
    """Arena tables write the user's turns, and each side's, as a JSON list in one cell."""
    asked = _listed_texts(prompt)
    replies = [_listed_texts(answer.content) or [] for answer in answers] if asked else []
    if not asked or any(len(texts) != len(asked) for texts in replies):
        return None
    chats = [alternating(list(chain(*zip(asked, texts, strict=True))), USER, "prompt") for texts in replies]
    return [replace(answer, content=renderer) for answer, renderer in zip(answers, chats, strict=True)]


def _listed_texts(content: Any) -> list[str] | None:
    items = decoded(content) if isinstance(content, str) else None
    return items if isinstance(items, list) and items and all(isinstance(item, str) for item in items) else None
