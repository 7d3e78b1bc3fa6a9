"""Records that list several answers: in order, with scores or ranks, or as Amazon Nova's candidates."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from neuron_po.data.formats import meanings
from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.records import Answer
from neuron_po.data.formats.turns import ASSISTANT, Content, alternating, as_content, as_turns, looks_like_turns
from neuron_po.data.formats.values import as_number, as_yaml, checked_text, decoded, number_of
from neuron_po.data.sources.raw import MAX_TURNS, BadRecord, column_key, is_blank
from neuron_po.errors import Refused

_TEXT_KEYS = ("response", "completion", "answer", "output", "generation", "text", "content", "message", "messages")
_SCORE_KEYS = ("score", "overall_score", "reward", "rating")
# A list under these names is best first by custom. Generations and candidates come in no order.
_IN_ORDER = ("responses", "response", "output", "outputs")
_NAMES_A_WINNER = {*meanings.PICKS, "accepted", "label"} - {"vote"}
_JUDGES = {
    *_NAMES_A_WINNER,
    *("worst", "rejected", "correct", "labels", "rank", "ranks", "ranking", "order", "vote", "votes", "grade"),
    *("score", "scores", "rating", "ratings", "reward", "rewards"),
}
DEPTH_SEARCHED = 4


def listed_column(columns: Columns) -> str | None:
    """The column that lists the record's answers, if there is one."""
    if name := columns.find("responses"):
        return name if "responses" in columns.mapping or isinstance(decoded(columns.get(name)), list) else None
    if columns.mapping.get("responses"):
        raise columns.missing("responses")
    name = columns.find("response")
    return name if name and _lists_answers(columns.get(name)) else None


def _lists_answers(value: Any) -> bool:
    """Rather than one answer's turns."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str | list) for item in value)


def read_unordered(columns: Columns, name: str, is_sampled: bool, read_apart: str | None = None) -> list[Answer]:
    """`read_apart` is a key inside each answer that orders them, and so is not left unused."""
    items = listed_items(columns, name)

    def as_answers(_: Any, origin: Origin) -> list[Answer]:
        contents = (
            checked_text(item) if is_sampled and isinstance(item, str) else _content(item, origin, read_apart)
            for item in items
        )
        return [Answer(content, origin.column, place) for place, content in enumerate(contents)]

    return columns.read("responses", as_answers, name)


def listed_items(columns: Columns, name: str) -> list[Any]:
    items = decoded(columns.get(name))
    if not isinstance(items, list) or len(items) > MAX_TURNS:
        raise BadRecord(f"needs a list of up to {MAX_TURNS} answers", name)
    return items


def read_listed(columns: Columns, name: str, is_sampled: bool) -> list[Answer]:
    """In the record's order, with their ranks."""
    items = listed_items(columns, name)
    order = order_column(columns, name)
    for role in () if order else ("scores", "ranks"):
        if columns.is_null(role) or columns.find(role):
            raise BadRecord(f"needs a list of {len(items)} numbers, one for each answer", columns.find(role) or role)
    key = column_key(order[1].removeprefix(f"{name}.")) if order else None
    answers = read_unordered(columns, name, is_sampled, read_apart=key)
    if order is None:
        _require_certain_order(columns, name, len(items))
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


def best_first(answers: list[Answer], most: int | None) -> list[Answer]:
    """Ranked from 0 again. Of more than `most`: the best, the worst and an even spread between them."""
    ordered = sorted(answers, key=lambda answer: answer.rank)
    if most and len(ordered) > most:
        ordered = [ordered[round(step * (len(ordered) - 1) / (most - 1))] for step in range(most)]
    levels = sorted({answer.rank for answer in ordered})
    return [replace(answer, rank=levels.index(answer.rank)) for answer in ordered]


def order_column(columns: Columns, name: str) -> tuple[str, str] | None:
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
    return None


def _numbers(value: Any, count: int) -> list[float | None]:
    items = decoded(value)
    if not isinstance(items, list) or len(items) != count:
        raise BadRecord(f"needs a list of {count} numbers, one for each answer")
    return [None if is_blank(item) else as_number(item) for item in items]


def as_token_ids(value: Any, count: int) -> list[list[int]]:
    lists = decoded(value)
    are_lists = isinstance(lists, list) and len(lists) == count and all(isinstance(ids, list) for ids in lists)
    if not are_lists or not all(type(token) is int and 0 <= token < 2**31 for ids in lists for token in ids):
        raise BadRecord("needs a list of token ids for each answer")
    return lists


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
                    _leave_key(f"{origin.column}.{key}", value, origin)
            return _content(item[text_key], origin)
    return as_content(item, origin)


def _leave_key(place: str, value: Any, origin: Origin) -> None:
    """Most of what stands beside a listed answer says how it was made or judged."""
    if any(test(place, value) for test in (meanings.is_mask, meanings.is_weight, meanings.is_reasoning)):
        origin.notes.refuse(place, "looks like a mask, a weight or reasoning. Give the answer as a turn that holds it")
    origin.notes.leave_out(place)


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
    turns = decoded(columns.get(columns.find("messages") or ""))
    return isinstance(turns, list) and bool(turns) and isinstance(turns[-1], dict) and bool(turns[-1].get("candidates"))


def as_candidates(value: Any, origin: Origin) -> tuple[Content, list[Answer]]:
    """Amazon Nova's last turn holds both answers."""
    turns = decoded(value)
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


def _require_certain_order(columns: Columns, name: str, count: int) -> None:
    """Ask where the list's name, or anything else in the record, suggests another order than best first."""
    if "responses" in columns.mapping or count < 2:
        return
    in_order = f"  {columns.setting({'responses': name})}    the list itself is in order, best first"
    if columns.find("finish_reason"):
        raise Refused(
            f"{columns.raw.where}: the answers in {name!r} were generated, and have no scores. "
            f"Score them with `neuron-po rank`, or set\n{in_order}"
        )
    mapped = set(columns.mapping.values())
    paths = [path for path in _paths(columns.values) if path not in mapped and not is_blank(columns.get(path))]
    numeric = [path for path in paths if path != name and _are_numbers(columns.get(path), count)]
    judges = [path for path in paths if meanings.says(path, _JUDGES)]
    if name in _IN_ORDER and not numeric and not judges:
        return
    by = numeric[0] if numeric else "NAME"
    choices = [
        f"  {columns.setting({'scores': by})}    a number for each answer; higher is better",
        f"  {columns.setting({'ranks': by})}    a number for each answer; lower is better",
    ]
    if winner := next((path for path in judges if _could_name_a_winner(path, columns.get(path))), None):
        places = as_yaml({place: f"{name}.{place}" for place in range(count)})
        choices.append(f"  {columns.setting({'winner': winner})} and dataset.winners: {places}    if it counts from 0")
    doubt = f", and {judges[0]!r} may" if judges and not numeric else ""
    raise Refused(
        f"{columns.raw.where}: nothing says for certain which of the answers in {name!r} is better{doubt}. "
        "Choose one:\n" + "\n".join([*choices, in_order])
    )


def _paths(value: Any, prefix: str = "") -> Iterator[str]:
    """The dotted path of every key. A list has those of its first object."""
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, dict) and prefix.count(".") < DEPTH_SEARCHED:
        for key, item in value.items():
            path = prefix + column_key(key)
            yield path
            yield from _paths(decoded(item), f"{path}.")


def _could_name_a_winner(path: str, value: Any) -> bool:
    return meanings.says(path, _NAMES_A_WINNER) and not isinstance(decoded(value), list | dict)


def _are_numbers(value: Any, count: int) -> bool:
    """Or flags, or numbers that are missing."""
    items = decoded(value)
    if not isinstance(items, list) or len(items) != count:
        return False
    return all(number_of(item) is not None or is_blank(item) or isinstance(item, bool) for item in items)
