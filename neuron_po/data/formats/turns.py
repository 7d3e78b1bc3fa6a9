"""Turns of a conversation, recognised by their shape."""

import difflib
import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from neuron_po.data.formats import meanings
from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.parts import Call, Parts, as_calls, as_parts, result_text, text_of
from neuron_po.data.formats.values import as_turn_weight, as_yaml, checked_text, decoded, flag_of
from neuron_po.data.sources.raw import MAX_TURNS, BadRecord, column_key, is_blank

USER, ASSISTANT, SYSTEM, TOOL = "user", "assistant", "system", "tool"
SYSTEM_ROLES = (SYSTEM, "developer")
USUAL_ROLES = (*SYSTEM_ROLES, USER, ASSISTANT, TOOL)
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_TEXT_KEYS = ("content", "value", "text", "message", "parts", "utterance")
_CALL_KEYS = ("tool_calls", "function_call")
_WEIGHT_KEYS = ("weight", "loss", "train", "loss_weight", "step_loss_mask", "training", "trainable", "loss_mask")
_ROLES = {
    **dict.fromkeys(("human", "prompter", "customer"), USER),
    **dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt", "chatbot", "agent"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), TOOL),
}
_CALL_ROLES = ("function_call", "tool_call")
# Llama's and OLMo's names for a tool, which their templates want as they are.
_KNOWN_ROLES = (*USUAL_ROLES, *_CALL_ROLES, "ipython", "environment")
_WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](user|human|system|assistant)["']""", re.S)
_TEXT_AFTER_TURNS = re.compile(r"\}\s*\]\s*[^\s,\]}]")
# An exchange is one object with a key for each speaker.
_EXCHANGE_KEYS = {
    SYSTEM: ("system",),
    USER: ("human", "user", "input", "question", "query", "prompt", "instruction"),
    ASSISTANT: ("assistant", "gpt", "bot", "output", "answer", "response"),
}


@dataclass(slots=True)
class Turn:
    """Two turns are equal if they say the same."""

    role: str
    text: str
    column: str = field(default="", compare=False)
    reasoning: str = ""
    reasoning_key: str = field(default="content.reasoning", compare=False)
    calls: list[Call] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict, compare=False)
    """The rest, which the template may read."""
    weight: float = field(default=1.0, compare=False)
    position: int = field(default=0, compare=False)
    """In its column's list."""

    @property
    def trained(self) -> bool:
        return self.weight > 0

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.calls or self.reasoning)


Content = str | list[Turn]


class _Fields:
    """An object's values that are not null, taken out by any spelling of their keys."""

    def __init__(self, item: dict[str, Any]) -> None:
        self.left = {key: value for key, value in item.items() if value is not None}
        self._spelled = {column_key(key): key for key in self.left}

    def key(self, names: tuple[str, ...]) -> str | None:
        for name in names:
            if name in self._spelled and self._spelled[name] in self.left:
                return self._spelled[name]
        return None

    def take(self, names: tuple[str, ...]) -> Any:
        key = self.key(names)
        return None if key is None else self.left.pop(key)


def as_content(value: Any, origin: Origin, from_table: bool = False) -> Content:
    """A string, one turn or a list of turns. Turns may be written out as JSON."""
    if isinstance(value, dict | list):
        return as_turns(value, origin)
    if not isinstance(value, str):
        raise BadRecord(f"needs text or turns, not {value!r:.40}; put it in quotes if it is text")
    if not value.lstrip().startswith(("[", "{")):
        return checked_text(value)
    data, cell = origin.notes.data, decoded(value)
    if from_table and looks_like_turns(cell):
        return as_turns(cell, origin)
    if turns := written_turns(value, origin):
        return as_turns(turns, origin)
    if cell is value and not data.literal and _WRITTEN_TURNS.match(value) and not _TEXT_AFTER_TURNS.search(value):
        raise BadRecord("holds turns that are cut off or are not valid JSON. Mend them")
    return checked_text(value)


def written_turns(text: str, origin: Origin) -> list[Any]:
    """The turns that a string holds as JSON. An answer such as {"author": "Ann", "text": "Hi"} holds none."""
    cell: Any = None if origin.notes.data.literal else decoded(text)
    cell = cell["messages"] if isinstance(cell, dict) and list(cell) == ["messages"] else cell
    items = cell if isinstance(cell, list) else [cell]
    if not all(isinstance(item, dict) for item in items):
        return []
    speakers = [_Fields(item).take(_ROLE_KEYS) for item in items] if looks_like_turns(items) else []
    is_known = any(isinstance(name, str) and _role(name, origin) in _KNOWN_ROLES for name in speakers)
    is_exchange = bool(items) and "assistant" in items[0] and ("human" in items[0] or "user" in items[0])
    return items if is_known or is_exchange else []


def looks_like_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    fields = _Fields(first)
    return bool(fields.key(_ROLE_KEYS) and fields.key((*_TEXT_KEYS, *_CALL_KEYS)))


def as_turns(value: Any, origin: Origin) -> list[Turn]:
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_TURNS:
        raise BadRecord(f"has over {MAX_TURNS} turns, the limit")
    turns: list[Turn] = []
    for position, item in enumerate(map(decoded, items)):
        if not isinstance(item, dict):
            raise BadRecord(f'a turn must be an object, such as {{"role": "user", "content": "Hi"}}, not {item!r:.40}')
        fields, count = _Fields(item), len(turns)
        for key in [key for key in fields.left if origin.notes.ignores(f"{origin.column}.{key}")]:
            origin.notes.leave_out(f"{origin.column}.{key}")
            del fields.left[key]
        if fields.key(_EXCHANGE_KEYS[USER]) and not fields.key(_TEXT_KEYS):
            turns += _exchange(fields, origin)
        else:
            _add_turn(turns, fields, origin)
        for turn in turns[count:]:
            turn.position = position
    return turns


def alternating(texts: list[str], first: str, column: str) -> list[Turn]:
    roles = (USER, ASSISTANT) if first == USER else (ASSISTANT, USER)
    return [Turn(roles[at % 2], checked_text(text), column, position=at) for at, text in enumerate(texts)]


def as_system(value: Any, origin: Origin) -> Turn:
    """A text, parts, or a turn under any role: Vertex ignores the role of its `systemInstruction`."""
    value = (written_turns(value, origin) or value) if isinstance(value, str) else value
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key != "role"}
    return Turn(SYSTEM, text_of(value, origin), origin.column)


def _add_turn(turns: list[Turn], fields: _Fields, origin: Origin) -> None:
    keys = list(fields.left)
    role = fields.take(_ROLE_KEYS)
    if isinstance(role, dict):
        origin.leave_keys("author.", {key: value for key, value in role.items() if key != "role"})
        role = role.get("role")
    if not isinstance(role, str):
        raise BadRecord(f"a turn has no role; its keys are {', '.join(map(str, keys))}")
    role, content, calls = _checked_role(role, origin), fields.take(_TEXT_KEYS), fields.take(_CALL_KEYS)
    if role in _CALL_ROLES and content is not None:
        parts = Parts(calls=as_calls(content, origin))
    elif role == TOOL and content is not None:
        parts = _tool_parts(content, origin)
    else:
        parts = as_parts("" if content is None else _written_parts(content, origin), origin)
    turn = Turn(
        ASSISTANT if role in _CALL_ROLES else role, parts.text, origin.column, parts.reasoning, calls=parts.calls
    )
    if turn.reasoning and origin.notes.ignores(place := f"{origin.column}.{turn.reasoning_key}"):
        origin.notes.leave_out(place)
        turn.reasoning = ""
    if not is_blank(calls):
        turn.calls += as_calls(calls, origin)
    if fields.left:
        _take_keys(turn, fields, origin)
    if content is None and not turn.calls and not turn.reasoning:
        raise BadRecord(f"a turn has no text; its keys are {', '.join(map(str, keys))}")
    turns += [Turn(TOOL, result.text, origin.column, keys=result.keys) for result in parts.results]
    before = turns[-1] if turns else None
    if role in _CALL_ROLES and before and _is_continued_by(before, turn):
        before.calls += turn.calls
    elif parts.results and not (turn.text or turn.calls or turn.reasoning):
        origin.leave_keys("", turn.keys)
    else:
        turns.append(turn)


def _written_parts(content: Any, origin: Origin) -> Any:
    """OpenAI's parts, where a log has stored them as a string."""
    items = decoded(content) if isinstance(content, str) and not origin.notes.data.literal else None
    if isinstance(items, list) and items and all(isinstance(item, dict) for item in items):
        are_parts = all(
            item.get("type") in ("text", "image_url") and {"type", item["type"]} == {*item} for item in items
        )
        return items if are_parts else content
    return content


def _tool_parts(content: Any, origin: Origin) -> Parts:
    first = content[0] if isinstance(content, list) and content else None
    if isinstance(first, dict) and (first.get("functionResponse") or first.get("type") == "tool_result"):
        return as_parts(content, origin)
    return Parts(result_text(content, origin))


def _is_continued_by(before: Turn, call: Turn) -> bool:
    """Where each call is a turn of its own, the assistant's words and the calls after them are one answer."""
    return before.role == ASSISTANT and before.trained == call.trained and not call.keys and not call.reasoning


def _take_keys(turn: Turn, fields: _Fields, origin: Origin) -> None:
    infers = turn.role == ASSISTANT and not origin.notes.data.literal
    while key := fields.key(_WEIGHT_KEYS):
        weigh(turn, as_turn_weight(key, fields.left.pop(key)), f"{origin.column}.{turn.role}.{key}", origin)
    if (key := fields.key(("masked",))) and isinstance(fields.left[key], bool):
        turn.weight *= not fields.left.pop(key)
    for key, value in list(fields.left.items()):
        role, flag = meanings.plain_flag_role(str(key)), flag_of(value)
        if role and flag is not None and not origin.notes.data.literal:
            turn.weight *= flag == (role == "train")
            del fields.left[key]
    other_reasoning = [key for key, value in fields.left.items() if infers and meanings.is_reasoning(str(key), value)]
    for key in (*(fields.key((name,)) for name in REASONING_KEYS), *other_reasoning):
        if key and isinstance(text := fields.left.get(key), str) and text and turn.reasoning in ("", text):
            turn.reasoning, turn.reasoning_key = checked_text(fields.left.pop(key)), key
    turn.keys = fields.left


def weigh(turn: Turn, weight: float, place: str, origin: Origin) -> None:
    if weight > 0 and turn.role != ASSISTANT:
        origin.notes.refuse(place, f"asks to train a {turn.role} turn, and only the assistant's are scored. Make it 0")
    turn.weight *= weight


def _exchange(fields: _Fields, origin: Origin) -> list[Turn]:
    said = {role: fields.take(keys) for role, keys in _EXCHANGE_KEYS.items()}
    turns = [
        Turn(role, text_of(text, origin), origin.column)
        for role, text in said.items()
        if role == USER or not is_blank(text)
    ]
    _take_keys(turns[-1], fields, origin)
    return turns


def _checked_role(speaker: str, origin: Origin) -> str:
    role, data = _role(speaker, origin), origin.notes.data
    if role in _KNOWN_ROLES or data.literal or _spelled(speaker) in map(_spelled, data.speakers):
        return role
    close = difflib.get_close_matches(role, USUAL_ROLES, 1, 0.75)
    reading, keeping = (as_yaml(data.speakers | {speaker: meant}) for meant in (close[0] if close else "ROLE", speaker))
    raise BadRecord(
        f"{speaker!r:.40} is not the role system, user, assistant or tool. If it stands for one, set "
        f"dataset.speakers: {reading}\nTo hand it to the chat template, unscored, set dataset.speakers: {keeping}"
    )


def _role(speaker: str, origin: Origin) -> str:
    name = _spelled(speaker)
    for given, meant in origin.notes.data.speakers.items():
        if _spelled(given) == name:
            return _spelled(meant)
    return _ROLES.get(name, name)


@lru_cache(256)
def _spelled(speaker: str) -> str:
    return column_key(unicodedata.normalize("NFKC", speaker)).strip(".:")
