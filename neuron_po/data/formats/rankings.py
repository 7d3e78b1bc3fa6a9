"""Rows that list several answers: in order, with scores or ranks, or as Amazon Nova's candidates."""

from dataclasses import replace
from typing import Any

from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.order import require_certain_order
from neuron_po.data.formats.prompt_columns import alternating
from neuron_po.data.formats.records import Answer
from neuron_po.data.formats.turns import ASSISTANT, Content, as_content, as_turns, looks_like_turns
from neuron_po.data.formats.values import as_number, decoded
from neuron_po.data.sources.raw import MAX_TURNS, BadRecord, column_key, is_blank

_TEXT_KEYS = ("response", "completion", "answer", "output", "generation", "text", "content", "message", "messages")
_SCORE_KEYS = ("score", "overall_score", "reward", "rating")


def listed_column(columns: Columns) -> str | None:
    """The column that lists the row's answers, if there is one."""
    if name := columns.find("responses"):
        return name if "responses" in columns.mapping or isinstance(decoded(columns.get(name)), list) else None
    if columns.mapping.get("responses"):
        raise columns.missing("responses")
    name = columns.find("response")
    value = columns.get(name) if name else None
    return name if _lists_answers(value) else None


def _lists_answers(value: Any) -> bool:
    """Rather than one answer's turns."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str | list) for item in value)


def read_unordered(columns: Columns, name: str, read_apart: str | None = None) -> list[Answer]:
    """`read_apart` is a key inside each answer that orders them, and so is not left unused."""
    items = _items(columns, name)

    def as_answers(_: Any, origin: Origin) -> list[Answer]:
        return [Answer(_content(item, origin, read_apart), origin.column, place) for place, item in enumerate(items)]

    return columns.read("responses", as_answers, name)


def count_listed(columns: Columns, name: str) -> int:
    return len(_items(columns, name))


def _items(columns: Columns, name: str) -> list[Any]:
    items = decoded(columns.get(name))
    if not isinstance(items, list) or len(items) > MAX_TURNS:
        raise BadRecord(f"needs a list of up to {MAX_TURNS} answers", name)
    return items


def read_listed(columns: Columns, name: str) -> list[Answer]:
    """In the row's order, with their ranks."""
    items = _items(columns, name)
    order = _order_column(columns, name, items)
    answers = read_unordered(columns, name, column_key(order[1].removeprefix(f"{name}.")) if order else None)
    if order is None:
        require_certain_order(columns, name, len(items))
        return [replace(answer, rank=answer.place) for answer in answers]
    role, order_name = order
    numbers = columns.read(role, lambda value, _: _numbers(value, len(answers)), order_name)
    if None in numbers:
        columns.notes.leave_out(f"{columns.origin(name).column} (answers with no {role[:-1]})", "Score or remove them")
    return ranked(answers, numbers, higher_is_better=role == "scores")


def ranked(answers: list[Answer], numbers: list[float | None], higher_is_better: bool) -> list[Answer]:
    levels = sorted({number for number in numbers if number is not None}, reverse=higher_is_better)
    rank_of = {number: rank for rank, number in enumerate(levels)}
    return [
        replace(answer, rank=rank_of[number], score=number if higher_is_better else None)
        for answer, number in zip(answers, numbers, strict=True)
        if number is not None
    ]


def best_first(answers: list[Answer], most: int) -> list[Answer]:
    """The best, the worst and an even spread between them, ranked from 0 again."""
    ordered = sorted(answers, key=lambda answer: answer.rank)
    if len(ordered) > most:
        ordered = [ordered[round(step * (len(ordered) - 1) / (most - 1))] for step in range(most)]
    levels = sorted({answer.rank for answer in ordered})
    return [replace(answer, rank=levels.index(answer.rank)) for answer in ordered]


def _order_column(columns: Columns, name: str, items: list[Any]) -> tuple[str, str] | None:
    """The role, `scores` or `ranks`, and the column that plays it."""
    for role in ("scores", "ranks"):
        if mapped := columns.mapping.get(role):
            if not columns.find(role):
                raise columns.missing(role)
            return role, mapped
    inside = [f"{name}.{key}" for key in _SCORE_KEYS]
    candidates = {
        "scores": [columns.find("scores"), columns.find("score"), *inside],
        "ranks": [columns.find("ranks"), "rank", f"{name}.rank"],
    }
    for role in ("ranks", "scores"):
        for column in candidates[role] if role not in columns.mapping else ():
            if column and isinstance(decoded(columns.get(column)), list):
                return role, column
    for role in ("scores", "ranks"):
        if columns.is_null(role) or columns.find(role):
            raise BadRecord(f"needs a list of {len(items)} numbers, one for each answer", columns.find(role) or role)
    return None


def _numbers(value: Any, count: int) -> list[float | None]:
    items = decoded(value)
    if not isinstance(items, list) or len(items) != count:
        raise BadRecord(f"needs a list of {count} numbers, one for each answer")
    return [None if is_blank(item) else as_number(item) for item in items]


def _content(item: Any, origin: Origin, read_apart: str | None = None) -> Content:
    """A string, turns, ERNIE's list of alternating texts, or an object that holds one of those."""
    if isinstance(item, list) and item and all(isinstance(text, str) for text in item):
        return alternating(item, ASSISTANT, origin.column)
    if isinstance(item, dict):
        item = {key: value for key, value in item.items() if column_key(key) != read_apart and value is not None}
        if not looks_like_turns(item):
            spelled = {column_key(key): key for key in item}
            text_key = next((spelled[key] for key in _TEXT_KEYS if key in spelled), None)
            if text_key is None:
                raise BadRecord(f"an answer has no text; its keys are {', '.join(item)}")
            for key, value in item.items():
                if key != text_key and not is_blank(value):
                    origin.notes.leave_out(f"{origin.column}.{key}")
            return _content(item[text_key], origin)
    return as_content(item, origin)


def read_side(columns: Columns, role: str, name: str | None = None) -> list[Answer]:
    """`chosen` or `rejected`: one answer, or a list of answers that are as good as one another."""
    name = name or columns.find(role)
    value = columns.get(name) if name else None
    column = columns.origin(name or role).column
    if _lists_answers(value):
        contents = columns.read(role, lambda items, origin: [_content(item, origin) for item in items], name)
        return [Answer(content, column) for content in contents]
    content = columns.text_or_turns(role, name)
    if isinstance(content, str) or len(content) < 2 or any(turn.role != ASSISTANT or turn.calls for turn in content):
        return [Answer(content, column)]
    if role == "chosen":
        raise BadRecord(
            "holds assistant turns one after another, which could be one answer or several. "
            "Join them into one turn, or make each a list of its own",
            name,
        )
    return [Answer([turn], column) for turn in content]


def has_candidates(columns: Columns) -> bool:
    turns = columns.get(columns.find("messages") or "")
    return isinstance(turns, list) and bool(turns) and isinstance(turns[-1], dict) and bool(turns[-1].get("candidates"))


def as_candidates(turns: list[Any], origin: Origin) -> tuple[Content, list[Answer]]:
    """Amazon Nova's last turn holds both answers."""
    candidates = turns[-1]["candidates"]
    listed = [one for one in candidates if isinstance(one, dict)] if isinstance(candidates, list) else []
    by_label = {column_key(str(one.get("preferenceLabel"))): one for one in listed}
    if len(listed) != 2 or set(by_label) != {"preferred", "non_preferred"}:
        raise BadRecord("candidates must be one preferred and one non-preferred answer")
    origin.leave_keys("", {key: value for key, value in turns[-1].items() if key not in ("role", "candidates")})
    answers = []
    for rank, label in enumerate(("preferred", "non_preferred")):
        turn = {key: value for key, value in by_label[label].items() if key != "preferenceLabel"}
        answers.append(Answer(as_turns(turn | {"role": ASSISTANT}, origin), origin.column, place=rank, rank=rank))
    return as_turns(turns[:-1], origin), answers
