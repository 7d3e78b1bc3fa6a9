"""Records with a column for each answer, and a column that says which won or a score for each."""

import re
from dataclasses import replace
from itertools import chain
from typing import Any

from neuron_po.data.formats import meanings
from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.rankings import ranked
from neuron_po.data.formats.records import Answer
from neuron_po.data.formats.turns import USER, alternating
from neuron_po.data.formats.values import as_label, as_number, as_yaml, decoded, number_of, spelling
from neuron_po.data.sources.raw import BadRecord, column_key, is_blank
from neuron_po.errors import Refused
from neuron_po.job.data import TIE

Marks = dict[str, str]
"""Each answer's column by its mark: `response_a` is "a"."""

_ANSWER_COLUMN = re.compile(r"(response|answer|output|completion|generation|conversation)(?:_?(\d+)|_([a-h]))")
_BEFORE_A_MARK = re.compile(r"^(model|response|answer|output|completion|assistant|option)_?")
_TIES = (TIE, "tie_(bothbad)", "both_bad", "bothbad", "both_good", "draw", "equal")
_POSITIONS = {"first": 0, "left": 0, "second": 1, "right": 1}
# HelpSteer: below 0, response 1 is the better; above 0, response 2.
_SIGNED = ("overall_preference", "preference_strength")
_OPPOSITES = {"not", "non", "less", "least", "un"}


def answer_columns(columns: Columns) -> Marks:
    """Empty for a record of another format."""
    if winners := columns.data.winners:
        return {name: name for name in map(column_key, winners.values()) if name != TIE}
    by_stem: dict[str, Marks] = {}
    for name in sorted(columns.header):
        if match := _ANSWER_COLUMN.fullmatch(name):
            by_stem.setdefault(match[1], {})[match[2] or match[3]] = name
    return next((marks for marks in by_stem.values() if len(marks) > 1), {})


def read_answers(columns: Columns) -> list[Answer]:
    """In the order of their columns."""
    names = answer_columns(columns).values()
    for name in names:
        if columns.get(name) is None:
            raise BadRecord("is missing or null", name)
    return [
        Answer(columns.text_or_turns(name, name), columns.origin(name).column, place)
        for place, name in enumerate(names)
    ]


def read_ranked(columns: Columns) -> list[Answer]:
    answers, marks = read_answers(columns), answer_columns(columns)
    for stem in ("score", "rating", "reward", "rank") if not columns.find("winner") else ():
        names = [next((n for n in _score_names(stem, *pair) if n in columns.values), "") for pair in marks.items()]
        if all(names):
            numbers = [columns.read(name, lambda value, _: as_number(value), name) for name in names]
            return ranked(answers, list(numbers), higher_is_better=stem != "rank")
    winner = _winner(columns, marks)
    return ranked(answers, [float(name != winner) for name in marks.values()], higher_is_better=False)


def _score_names(stem: str, mark: str, column: str) -> tuple[str, ...]:
    return f"{stem}_{mark}", f"{stem}{mark}", f"{column}_{stem}"


def _winner(columns: Columns, marks: Marks) -> str:
    """The winner's column, or TIE."""
    if usual := columns.find("winner"):
        return columns.read("winner", lambda value, origin: _named_winner(value, columns, origin.column, marks), usual)
    is_free = "winner" not in columns.mapping
    if is_free and not columns.data.winners:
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
    deciders = [name for name in columns.header if _may_decide(name) and name not in columns.consumed]
    filled = [name for name in deciders if not is_blank(columns.get(name))]
    for name in filled if is_free else ():
        # Under an unusual name, a number may count from 0 or from 1, or be a flag.
        value = columns.get(name)
        if (columns.data.winners or number_of(value) is None) and (winner := meaning(value, columns, marks)):
            columns.take("winner", name)
            return winner
    if columns.is_null("winner") or (deciders and not filled):
        raise BadRecord("does not say which answer won", columns.mapping.get("winner") or [*deciders, "winner"][0])
    likely = [*filled, *(name for name, value in columns.spare_values() if meaning(value, columns, marks))]
    problem = f"nothing says for certain which of {', '.join(marks.values())} is better"
    raise asking(columns, list(marks.values()), problem, likely[0] if likely else "NAME")


def _may_decide(name: str) -> bool:
    return name in _SIGNED or (meanings.is_verdict(name) and not meanings.says(name, _OPPOSITES))


def _named_winner(value: Any, columns: Columns, name: str, marks: Marks) -> str:
    if is_blank(value):
        raise BadRecord("does not say which answer won")
    if winner := meaning(value, columns, marks):
        return winner
    if columns.data.winners:
        raise BadRecord(f"{value!r:.40} is not in dataset.winners")
    # Not a record to skip: the other records' values may not mean what they seem to, either.
    raise asking(
        columns, list(marks.values()), f"it is not certain which answer {value!r:.40} in {name!r} stands for", name
    )


def meaning(value: Any, columns: Columns, marks: Marks) -> str | None:
    """The column that a verdict stands for, or TIE."""
    if winners := columns.data.winners:
        return next((column_key(name) for given, name in winners.items() if spelling(given) == spelling(value)), None)
    word = spelling(value).replace(" ", "_")
    if word in _TIES:
        return TIE
    if word in _POSITIONS and len(marks) == 2:
        return list(marks.values())[_POSITIONS[word]]
    if (mark := _BEFORE_A_MARK.sub("", word)) in marks:
        return marks[mark]
    return next((name for name in marks.values() if word == name or value == columns.get(name)), None)


def asking(columns: Columns, answers: list[str], problem: str, winner: str) -> Refused:
    return Refused(
        f"{columns.raw.where}: {problem}. Name the column that decides, and what each of its values means:\n"
        + settings(columns, winner, answers)
    )


def settings(columns: Columns, winner: str, answers: list[str]) -> str:
    """The lines that let a column choose among answers."""
    values = ", ".join(f"VALUE: {as_yaml(name)}" for name in (*answers, TIE))
    roles = columns.setting({"winner": winner}, without=("chosen", "rejected", "scores", "ranks"))
    return f"  {roles}\n  dataset.winners: {{{values}}}"


def listed_chats(prompt: Any, answers: list[Answer]) -> list[Answer] | None:
    """Arena tables write the user's turns, and each side's, as a JSON list in one cell."""
    asked = _listed_texts(prompt)
    replies = [_listed_texts(answer.content) or [] for answer in answers] if asked else []
    if not asked or any(len(texts) != len(asked) for texts in replies):
        return None
    chats = [alternating(list(chain(*zip(asked, texts, strict=True))), USER, "prompt") for texts in replies]
    return [replace(answer, content=chat) for answer, chat in zip(answers, chats, strict=True)]


def _listed_texts(content: Any) -> list[str] | None:
    items = decoded(content) if isinstance(content, str) else None
    return items if isinstance(items, list) and items and all(isinstance(item, str) for item in items) else None
