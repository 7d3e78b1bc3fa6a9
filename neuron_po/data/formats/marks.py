"""Columns that say what of a record is trained: flags, masks, the turn that a vote is for, and reasoning."""

from dataclasses import replace
from functools import partial
from typing import Any

from neuron_po.data.formats import meanings
from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.parts import text_of
from neuron_po.data.formats.records import Answer, Record
from neuron_po.data.formats.turns import ASSISTANT, USER, Turn, weigh
from neuron_po.data.formats.values import as_label, as_yaml, decoded, flag_of, number_of, spelling, thumb_of, word_of
from neuron_po.data.sources.raw import BadRecord, column_key, is_blank

_TURNS = {"message", "msg", "turn", "rated", "response", "reply", "target", "feedback", "vote", "rating"}
_OTHER_TURNS = {"parent", "current", "last", "first", "root", "previous", "user", "num", "n", "total", "max"}
_TURN_IDS = (("message", "id"), ("turn", "id"))
_MARKERS = {"rated", "flagged", "disliked", "downvoted", "upvoted", "target", "selected"}
_POSITIONS = {"index", "idx", "position", "pos", "number", "no", "turn"}


def _flag_columns(columns: Columns) -> list[tuple[str, str]]:
    """Each role, `train` or `skip`, and its column."""
    found = [(role, name) for role in ("train", "skip") if (name := columns.find(role))]
    for name, value in () if columns.data.literal else columns.values.items():
        role = meanings.plain_flag_role(columns.origin(name).column)
        is_free = role and columns.mapping.get(role, "") is not None and name not in columns.mapping.values()
        if role and is_free and _are_flags(name, value):
            found.append((role, name))
    return [(role, name) for role, name in found if not is_blank(columns.get(name))]


def _are_flags(name: str, value: Any) -> bool:
    if isinstance(items := decoded(value), list):
        return all(flag_of(item) is not None for item in items)
    # A record's loss may be a measurement, and a masked record one whose names were removed.
    is_doubtful = name == "masked" or (name.endswith("loss") and number_of(value) is not None)
    return flag_of(value) is not None and not is_doubtful


def _as_flag(value: Any) -> bool:
    if (flag := flag_of(value)) is None:
        raise BadRecord(f"{value!r:.40} is not true, false, 1 or 0")
    return flag


def is_trained(columns: Columns) -> bool:
    """By the flags for the whole record."""
    flags = [
        columns.read(role, lambda value, _: _as_flag(value), name) == (role == "train")
        for role, name in _flag_columns(columns)
        if not isinstance(decoded(columns.get(name)), list)
    ]
    return all(flags)


def apply_masks(columns: Columns, chat: list[Turn]) -> None:
    """A mask has a flag for each turn, or for each of the assistant's."""
    for role, name in _flag_columns(columns):
        if not isinstance(items := decoded(columns.get(name)), list):
            continue
        flags = [None if item is None else _as_flag(item) == (role == "train") for item in items]
        covered = masked_turns(chat, len(flags))
        origin = columns.origin(name)
        if not covered:
            if False in flags:
                problem = f"has {len(flags)} flags, and needs one for each turn, or for each of the assistant's"
                columns.notes.refuse(origin.column, problem)
            continue
        columns.take(role, name)
        scores_others = False in flags  # A mask of ones leaves everything as it is.
        for turn, place in covered:
            turn.keys = {key: item for key, item in turn.keys.items() if not name.endswith(f".{column_key(key)}")}
            if flags[place] is not None and (turn.role == ASSISTANT or (scores_others and role == "train")):
                weigh(turn, float(bool(flags[place])), f"{origin.column}.{turn.role}", origin)


def masked_turns(chat: list[Turn], count: int) -> list[tuple[Turn, int]]:
    """The turns that a mask of so many flags is for, each with its flag's place. Empty if it fits none."""
    if len({turn.column for turn in chat}) == 1 and count == chat[-1].position + 1 > 1:
        return [(turn, turn.position) for turn in chat]
    fitting = (turns for turns in (chat, [turn for turn in chat if turn.role == ASSISTANT]) if len(turns) == count)
    return [(turn, place) for place, turn in enumerate(next(fitting, []))]


def through_rated_turn(columns: Columns, chat: list[Turn]) -> list[Turn]:
    """A conversation with a vote, up to the turn that the vote is for."""
    if "rated_turn" in columns.mapping:
        place = columns.optional("rated_turn", lambda value, _: _named_turn(value, chat))
    else:
        place = None if columns.data.literal else _marked_turn(columns, chat)
    if place is None or place == len(chat) - 1:
        return chat
    columns.notes.leave_out(f"{chat[-1].column} (turns after the rated one)")
    return chat[: place + 1]


def _named_turn(value: Any, chat: list[Turn]) -> int:
    place = _turn_called(value, chat)
    place = _turn_at(number_of(value), chat) if place is None else place
    if place is None:
        raise BadRecord(f"{value!r:.40} is not an assistant turn's id, text or position, counted from 0")
    return place


def _turn_called(value: Any, chat: list[Turn]) -> int | None:
    """The last assistant turn with this id or text."""
    if not isinstance(value, str | int) or isinstance(value, bool):
        return None
    for place, turn in reversed(list(enumerate(chat))):
        ids = [item for key, item in turn.keys.items() if _is_own_id(str(key))]
        if turn.role == ASSISTANT and (value == turn.text or spelling(value) in map(spelling, ids)):
            return place
    return None


def _is_own_id(key: str) -> bool:
    return meanings.ends_in(key, {"id", "uuid"}) and set(meanings.name_words(key)[:-1]) <= _TURNS


def _turn_at(position: float | None, chat: list[Turn]) -> int | None:
    if position is not None and position < 0:
        position += chat[-1].position + 1
    return next((place for place, turn in enumerate(chat) if (turn.position, turn.role) == (position, ASSISTANT)), None)


def _marked_turn(columns: Columns, chat: list[Turn]) -> int | None:
    """An id is the surest mark, then a vote on the turn itself. A position may be counted in several ways."""
    answers = [place for place, turn in enumerate(chat) if turn.role == ASSISTANT]
    if len(answers) < 2 and chat[-1].role == ASSISTANT:
        return None
    spare = [(name, value) for name, value in columns.spare_values() if not meanings.says(name, _OTHER_TURNS)]
    pointers = {name: place for name, value in spare if (place := _pointed_turn(name, value, chat)) is not None}
    if len(set(pointers.values())) > 1:
        raise columns.ambiguous([{"rated_turn": name} for name in pointers])
    for name, place in pointers.items():
        columns.take("rated_turn", column_key(name))
        return place
    # Gradio's log of likes counts from 0.
    if "flag" in columns.header and (place := _turn_at(number_of(columns.get("index")), chat)) is not None:
        columns.take("rated_turn", "index")
        return place
    voted = {place: key for place in answers for key, value in chat[place].keys.items() if _is_vote(str(key), value)}
    if len(voted) == 1:
        return next(iter(voted))
    for place, key in list(voted.items())[:1]:
        setting = columns.setting({"rated_turn": "NAME"})
        problem = f"marks several turns. If a column has the rated turn's id or position, set {setting}"
        columns.notes.refuse(f"{chat[place].column}.{key}", problem)
    for name, value in spare:
        if meanings.says(name, _TURNS) and meanings.ends_in(name, _POSITIONS):
            _require_last(columns, name, number_of(value), chat, answers)
        elif meanings.name_words(name) in _TURN_IDS and any(_is_own_id(str(key)) for key in chat[-1].keys):
            columns.notes.refuse(name, "is the id of no assistant turn, so the vote may be for another answer")
    return None


def _pointed_turn(name: str, value: Any, chat: list[Turn]) -> int | None:
    """A number or a text may be a turn's by chance, so the column's name must say so too."""
    place = _turn_called(value, chat)
    if place is None or meanings.is_version(name):
        return None
    is_unmistakable = number_of(value) is None and value != chat[place].text and meanings.name_words(name) != ("id",)
    return place if is_unmistakable or meanings.says(name, _TURNS) else None


def _is_vote(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(_is_vote(str(name), item) or _is_vote(key, item) for name, item in value.items())
    if meanings.says(key, _MARKERS):
        return flag_of(value) is True
    return meanings.says(key, {*meanings.VOTES, "score"}) and not is_blank(value)


def _require_last(columns: Columns, name: str, number: float | None, chat: list[Turn], answers: list[int]) -> None:
    if number is None or number == -1:
        return
    by_answers = [place for count, place in enumerate(answers) if number in (count, count + 1)]
    places = [_turn_at(number, chat), _turn_at(number - 1, chat), *by_answers]
    last_question = max((place for place, turn in enumerate(chat) if turn.role == USER), default=0)
    if any(place is not None and place < last_question for place in places):
        remedy = "End each conversation at its rated turn"
        if places[0] is not None:
            remedy = f"If it counts all turns from 0, set {columns.setting({'rated_turn': name})}"
        columns.notes.refuse(name, f"may say that the vote is for an earlier turn than the last. {remedy}")


def read_label(columns: Columns) -> bool:
    data = columns.data
    if name := columns.find("label") or _vote_column(columns):
        vote = _own_vote(columns.get(name), name)
        return columns.read("label", lambda *_: as_label(vote, data.labels, takes_thumbs=not data.literal), name)
    score = columns.find("score")
    if score and number_of(columns.get(score)) is not None and not data.labels:
        raise columns.missing("label", f"To make labels of {score!r}, set dataset.threshold to the lowest good score")
    likely = [name for name, value in columns.spare_values() if _says_a_vote(name) and word_of(value)]
    turns = columns.conversation if "messages" in columns.used else []
    likely += [f"{turn.column}.{key}" for turn in turns for key in turn.keys if _says_a_vote(str(key))]
    raise columns.missing("label", f"If another column holds it, {label_settings(columns, [*likely, 'NAME'][0])}")


def _own_vote(value: Any, name: str) -> Any:
    """A path into turns gives a value for each, of which the rated turn alone has one."""
    votes = [item for item in value if item is not None] if isinstance(value, list) and "." in name else []
    return votes[0] if len(votes) == 1 else value


def label_settings(columns: Columns, name: str) -> str:
    roles = columns.setting({"label": name}, without=("score",))
    value = _own_vote(columns.get(column_key(name)), name)
    if spelling(value) in ("true", "false", "0", "1") or thumb_of(value) is not None or columns.data.labels:
        return f"set {roles}"
    listing = f", which list values such as {as_yaml(value)}" if word_of(value) else ""
    return f"set {roles} and dataset.labels: {{desirable: [...], undesirable: [...]}}{listing}"


def _says_a_vote(name: str) -> bool:
    return meanings.says(name, {*meanings.VOTES, "score", "value", "flag"})


def _vote_column(columns: Columns) -> str | None:
    """The one column that is named like a vote, and holds a word for one."""
    if columns.data.literal or "label" in columns.mapping:
        return None
    labels = columns.data.labels
    words = {spelling(item) for item in (*labels.desirable, *labels.undesirable)} if labels else set()
    found = [
        column_key(name)
        for name, value in columns.spare_values()
        if _says_a_vote(name) and (word_of(value) in words if labels else thumb_of(value) is not None)
    ]
    return found[0] if len(found) == 1 else None


def refuse_marked_turns(columns: Columns, turns: list[Turn], is_imitated: bool) -> None:
    """Keys of an answer's turns that may say that a turn is not to be trained."""
    for turn in turns:
        for key, value in turn.keys.items() if turn.role == ASSISTANT and turn.trained else ():
            for inner, item in value.items() if isinstance(value, dict) else [("", value)]:
                path = f"{turn.column}.{key}.{inner}".removesuffix(".")
                if flag_of(item) is None:
                    continue
                train, skip = (columns.setting({role: path}) for role in ("train", "skip"))
                if is_imitated and meanings.says(path, meanings.VOTES) and flag_of(item) is False:
                    columns.notes.refuse(path, f"marks a turn as bad. To train only the others, set {train}")
                elif meanings.is_mask(path, item):
                    meaning = f"If 1 means trained, set {train}\nIf it means untrained, set {skip}"
                    columns.notes.refuse(path, f"seems to mark what is not to be trained. {meaning}")


def add_reasoning(columns: Columns, record: Record) -> None:
    """To the last turn of each answer. A text is the first answer's, and a list has one for each."""
    answers = record.answers
    for role, own_place in (("reasoning", 0), ("rejected_reasoning", 1)):
        name = columns.find(role)
        if name is None or is_blank(value := columns.get(name)):
            continue
        is_listed = isinstance(value, list) and "responses" in columns.used
        is_clear = (is_listed or len(answers) == 1) and all(len(answer.content) == 1 for answer in answers)
        if not is_clear and role not in columns.mapped:
            continue
        texts = columns.read(role, partial(_texts, is_listed=is_listed))
        by_place = dict(enumerate(texts)) if is_listed else {own_place: texts[0]}
        for answer in answers:
            text, turn = by_place.get(answer.place), answer.content[-1]
            if not text or text == turn.reasoning or (text in turn.text and "</think>" in turn.text):
                continue
            if turn.reasoning or record.prefill:
                columns.notes.refuse(name, "cannot go before an answer that has a prefill or other reasoning")
            answer.content[-1] = replace(turn, reasoning=text, reasoning_key="reasoning_content")


def _texts(value: Any, origin: Origin, is_listed: bool) -> list[str]:
    texts = [text_of(item or "", origin).strip() for item in (value if is_listed else [value])]
    return [text.removeprefix("<think>").removesuffix("</think>").strip() for text in texts]


def mark_unfinished(columns: Columns, answers: list[Answer]) -> None:
    """`generate` says which answers ran into its limit, as OpenAI and Anthropic do."""
    name = columns.find("finish_reason")
    if name is None or is_blank(given := decoded(columns.get(name))):
        return
    reasons = given if isinstance(given, list) else [given]
    if len(reasons) <= max(answer.place for answer in answers):
        if isinstance(given, list) or "finish_reason" in columns.mapping:
            raise BadRecord("needs one reason for each answer", name)
        return  # One reason beside several answers does not say whose it is.
    columns.take("finish_reason", name)
    cut_off = ("length",) if columns.data.literal else ("length", "max_tokens")
    for answer in answers:
        answer.finished = spelling(reasons[answer.place]) not in cut_off
