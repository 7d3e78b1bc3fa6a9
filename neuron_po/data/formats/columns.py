"""Which column of a record plays which role, and which columns play none."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from neuron_po.data.formats import meanings
from neuron_po.data.formats.notes import Notes, Origin
from neuron_po.data.formats.turns import Content, Turn, as_content, as_turns, looks_like_turns
from neuron_po.data.formats.values import as_yaml, decoded
from neuron_po.data.sources.raw import BadRecord, RawRecord, check_limits, column_key, is_blank
from neuron_po.errors import Refused
from neuron_po.job.data import Data

T = TypeVar("T")
Names = dict[str, tuple[tuple[str, ...], ...]]

# For each role, groups of names. An earlier group wins; two names of one group that differ are ambiguous.
_LITERAL_NAMES: Names = {
    "prompt": (("prompt",), ("instruction", "question", "query"), ("input",), ("context",)),
    "context": (("context",), ("contexts",)),
    "chosen": (
        ("chosen",),
        ("chosen_response", "response_chosen", "preferred_output", "preferred", "chosen_answer", "chosen_messages"),
    ),
    "rejected": (
        ("rejected",),
        (
            *("rejected_response", "response_rejected", "non_preferred_output", "dispreferred", "rejected_answer"),
            *("rejected_messages", "rejected_responses"),
        ),
    ),
    "response": (("completion", "response"), ("answer", "output")),
    "responses": (("responses",), ("completions", "generations", "candidates", "answers", "outputs", "replies")),
    "scores": (("scores",), ("ratings", "rewards", "sort")),
    "ranks": (("ranks",),),
    "winner": (("winner",), ("better_response_id", "overall_response", "preference", "choice")),
    "finish_reason": (("finish_reasons", "finish_reason"),),
    "label": (("label",), ("is_desirable", "desirable", "kto_tag")),
    "score": (("score",), ("reward", "rating")),
    "margin": (("margin",),),
    "weight": (("weight",),),
    "messages": (
        ("messages",),
        ("conversations", "conversation", "dialogue", "chat", "contents"),
        ("context_messages",),
    ),
    "system": (("system",), ("system_prompt", "system_instruction", "systeminstruction", "system_message")),
    "history": (("history",),),
    "tools": (("tools",), ("functions",)),
    "text": (("text",),),
    "template_options": (("chat_template_kwargs",),),
    **dict.fromkeys(("train", "skip", "rated_turn", "reasoning", "rejected_reasoning"), ()),
}
NAMES: Names = _LITERAL_NAMES | {
    "weight": (("weight", "sample_weight", "example_weight", "instance_weight", "loss_weight"),),
    "finish_reason": (*_LITERAL_NAMES["finish_reason"], ("stop_reason",)),
    "reasoning": (("reasoning_content",),),
}
_NUMBERED = {f"response_{mark}" for mark in "012ab"} | {"response1", "response2"}
COLUMNS_LISTED = 20


def known_columns(data: Data) -> set[str]:
    """The names that a table's header is recognised by."""
    usual = {name for groups in NAMES.values() for group in groups for name in group}
    given = [column_key(name) for name in (*data.columns.values(), *(data.winners or {}).values()) if name]
    return usual | _NUMBERED | {*given, *(name.partition(".")[0] for name in given)}


def column_value(raw: RawRecord, name: str) -> Any:
    """A column by any spelling, or a dotted path into one. None where the record has nothing there."""
    return _follow(raw.content, column_key(name).split("."))


class Columns:
    """One record's values by role. Looking changes nothing; `read` takes note, so that the rest can be named."""

    def __init__(self, raw: RawRecord, data: Data) -> None:
        if isinstance(raw.content, BadRecord):
            raise raw.content
        self.raw, self.data, self.notes = raw, data, Notes(raw.where, data)
        self.content = {str(name): value for name, value in raw.content.items()}
        self.names = _LITERAL_NAMES if data.literal else NAMES
        self.mapping = {str(role): name and column_key(name) for role, name in data.columns.items()}
        self.mapped = {role for role, name in self.mapping.items() if name}
        self.header = [column_key(name) for name in self.content if not self.notes.ignores(name)]
        self.values: dict[str, Any] = {}
        """The columns that are not null, by `column_key`."""
        self._repeated = set()
        for name, value in self.content.items():
            key = column_key(name)
            if value is None or self.notes.ignores(key):
                continue
            if key in self.values and self.values[key] != value:
                self._repeated.add(key)
            self.values.setdefault(key, value)
        self.used: dict[str, str] = {}
        """The column that each role was read from."""
        self.consumed: set[str] = set()
        self._found: dict[str, str | None] = {}

    def only(self, names: Collection[str], roles: Collection[str]) -> "Columns":
        """The columns of these names, and those that the job gives these roles. The others are left unused."""
        mapping = {role: name for role, name in self.data.columns.items() if role in roles}
        kept = {*names, *(column_key(name).partition(".")[0] for name in mapping.values() if name)}
        ignored = [*self.data.ignore, *(name for name in self.content if column_key(name) not in kept)]
        return Columns(self.raw, self.data.model_copy(update={"columns": mapping, "ignore": ignored}))

    def get(self, name: str) -> Any:
        if name in self.values or "." not in name:
            return self.values.get(name)
        return None if self.notes.ignores(name) else _follow(self.values, name.split("."))

    def find(self, role: str) -> str | None:
        if role not in self._found:
            self._found[role] = self._search(role)
        return self._found[role]

    def _search(self, role: str) -> str | None:
        if role in self.mapping:
            name = self.mapping[role]
            return name if name and self.get(name) is not None else None
        for group in self.names[role]:
            found = [name for name in group if name in self.values and name not in self.mapping.values()]
            if not found:
                continue
            filled = [name for name in found if not is_blank(self.values[name])] or found
            if any(self.values[name] != self.values[filled[0]] for name in filled[1:]):
                raise self.ambiguous([self._reading(role, name, filled) for name in filled])
            return filled[0]
        return None

    def _reading(self, role: str, name: str, rivals: list[str]) -> dict[str, str]:
        """Of two columns that could each be the prompt, neither may be lost."""
        others = [other for other in rivals if other != name]
        return {role: name} | ({"context": others[0]} if role == "prompt" and not self.find("context") else {})

    def is_null(self, role: str, groups: int | None = None) -> bool:
        """The record has a column for the role, among its first `groups` of names, and no value there."""
        usual = [name for group in self.names[role][:groups] for name in group]
        header = [name for name in self.header if name in ([self.mapping[role]] if role in self.mapping else usual)]
        return bool(header) and not any(name in self.values for name in header)

    def origin(self, name: str) -> Origin:
        column, dot, path = name.partition(".")
        spelled = next((given for given in self.content if column_key(given) == column), column)
        return Origin(spelled + dot + path, self.notes, self.raw.from_arrow)

    def take(self, role: str, name: str) -> None:
        self.used[role] = name
        self.consumed.add(name)

    def read(self, role: str, convert: Callable[[Any, Origin], T], name: str | None = None) -> T:
        name = name or self.find(role)
        if name is None:
            raise self.missing(role)
        self.take(role, name)
        return self._converted(name, convert, self.origin(name))

    def _converted(self, name: str, convert: Callable[[Any, Origin], T], origin: Origin) -> T:
        if name.partition(".")[0] in self._repeated:
            raise BadRecord("appears twice, in two spellings", name)
        value = self.get(name)
        try:
            check_limits(value)
            return convert(value, origin)
        except BadRecord as error:
            raise BadRecord(str(error), name) from None

    def optional(self, role: str, convert: Callable[[Any, Origin], T]) -> T | None:
        """A blank cell is no value."""
        name = self.find(role)
        return None if name is None or is_blank(self.get(name)) else self.read(role, convert, name)

    def text_or_turns(self, role: str, name: str | None = None) -> Content:
        return self.read(role, lambda value, origin: as_content(value, origin, self.raw.all_text), name)

    @cached_property
    def _parsed_conversation(self) -> tuple[list[Turn], Notes]:
        name, notes = self.find("messages"), Notes(self.raw.where, self.data)
        return self._converted(name, _as_conversation, replace(self.origin(name), notes=notes)) if name else [], notes

    @property
    def conversation(self) -> list[Turn]:
        """The turns of `messages`, if there are any, to look at."""
        return self._parsed_conversation[0]

    def read_conversation(self) -> list[Turn]:
        name = self.find("messages")
        if name is None:
            raise self.missing("messages")
        self.take("messages", name)
        turns, notes = self._parsed_conversation
        for place, advice in notes.unused.items():
            self.notes.leave_out(place, advice)
        return turns

    def dismiss(self, name: str) -> None:
        """Leave out a column whose meaning is known, so that no guess about it is needed."""
        if name not in self.consumed and not is_blank(self.get(name)):
            self.notes.leave_out(self.origin(name).column)
        self.consumed.add(name)

    def unread(self) -> Iterator[tuple[str, Any]]:
        """Each column that was not read, as the record spells it, or the parts of it that no dotted path took."""
        for name, value in self.content.items():
            yield from self._unread(name, column_key(name), value)

    def _unread(self, spelled: str, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if is_blank(value) or (path in self.consumed and path not in self._repeated):
            return
        below = [name[len(path) + 1 :].partition(".")[0] for name in self.consumed if name.startswith(path + ".")]
        inner = decoded(value) if below else None
        if isinstance(inner, dict):
            for key, item in inner.items():
                yield from self._unread(f"{spelled}.{key}", f"{path}.{column_key(key)}", item)
        elif isinstance(inner, list):
            for place, item in enumerate(inner):
                step = f".{place}" if any(map(str.isdecimal, below)) else ""
                yield from self._unread(spelled + step, path + step, item)
        else:
            yield spelled, value

    def spare_values(self, depth: int = 3) -> Iterator[tuple[str, Any]]:
        """What is neither read nor ignored, and the same of the objects among it."""
        level = list(self.unread())
        for _ in range(depth):
            level = [(place, value) for place, value in level if not (is_blank(value) or self.notes.ignores(place))]
            yield from level
            objects = [(place, inner) for place, value in level if isinstance(inner := decoded(value), dict)]
            level = [(f"{place}.{key}", item) for place, inner in objects for key, item in inner.items()]

    def setting(self, roles: dict[str, str], without: Collection[str] = ()) -> str:
        """The job's `dataset.columns` with these roles added, to be pasted."""
        kept = {role: name for role, name in self.data.columns.items() if role not in without}
        scope = " (for this source alone, as its own `columns`)" if self.raw.in_mixture else ""
        return f"dataset.columns: {as_yaml(kept | roles)}{scope}"

    def ambiguous(self, readings: list[dict[str, str]]) -> Refused:
        choices = "".join(f"\n  {self.setting(reading)}" for reading in readings)
        return Refused(f"{self.raw.where}: the columns can be read in {len(readings)} ways. Choose one:{choices}")

    def missing(self, role: str, remedy: str = "") -> BadRecord:
        remedy = remedy or f"If another column holds it, set {self.setting({role: self.likely(role) or 'NAME'})}"
        has = ", ".join(list(self.values)[:COLUMNS_LISTED])
        name = self.mapping.get(role) or self.names[role][0][0]
        return BadRecord(f"is missing or null. The record has: {has}. {remedy}", name)

    def likely(self, role: str) -> str | None:
        """The one spare column that looks fit for a role."""
        taken = {self.find(other) for other in ("chosen", "rejected", "response", "system", "prompt")}
        spare = [(name, value) for name, value in self.spare_values() if column_key(name) not in taken]
        texts = [name for name, value in spare if isinstance(value, str) and meanings.holds_prose(value)]
        turns = [name for name, value in spare if looks_like_turns(decoded(value))]
        words = meanings.QUESTIONS if role == "prompt" else meanings.ANSWERS
        named = [name for name, _ in spare if meanings.ends_in(name, words)]
        choices = {"messages": [turns], "prompt": [named, turns, texts], "response": [named, texts]}.get(role, [])
        return next((names[0] for names in choices if len(names) == 1), None)


def _as_conversation(value: Any, origin: Origin) -> list[Turn]:
    items = decoded(value)
    if not isinstance(items, list | dict) or not items:
        raise BadRecord("needs a list of turns")
    return as_turns(items, origin)


def _follow(value: Any, path: list[str]) -> Any:
    """A number picks from a list; a name is looked up in each of a list's objects."""
    if not path:
        return value
    value, step = decoded(value), path[0]
    if isinstance(value, dict):
        items = {column_key(key): item for key, item in value.items() if item is not None}
        return items[whole] if (whole := ".".join(path)) in items else _follow(items.get(step), path[1:])
    if not isinstance(value, list):
        return None
    if step.isdecimal():
        return _follow(value[int(step)], path[1:]) if int(step) < len(value) else None
    found = [_follow(item, path) if isinstance(item, dict) else None for item in value]
    return found if any(item is not None for item in found) else None
