"""Which column of a row plays which role, and which columns play none."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from neuron_po.data.formats.notes import Notes, Origin, matters
from neuron_po.data.formats.remedies import column_remedy
from neuron_po.data.formats.turns import Content, as_content
from neuron_po.data.formats.values import decoded
from neuron_po.data.sources.raw import BadRecord, RawRecord, check_limits, column_key, is_blank
from neuron_po.errors import Refused
from neuron_po.job.data import Data

T = TypeVar("T")

# For each role, groups of names. An earlier group wins; two names of one group that differ are ambiguous.
NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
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
}
ANSWER_ROLES = (
    *("chosen", "rejected", "response", "responses", "scores", "ranks", "winner", "finish_reason"),
    *("label", "score", "margin"),
)
_USUAL = {role: {name for group in groups for name in group} for role, groups in NAMES.items()}
_NUMBERED = {f"response_{mark}" for mark in "012ab"} | {"response1", "response2"}
COLUMNS_LISTED = 20


def known_columns(data: Data) -> set[str]:
    """The names that a table's header is recognised by."""
    usual = {name for names in _USUAL.values() for name in names}
    given = [column_key(name) for name in data.columns.values() if name]
    return usual | _NUMBERED | {*given, *(name.partition(".")[0] for name in given)}


def column_value(row: RawRecord, name: str) -> Any:
    """A column by any spelling, or a dotted path into one. None where the row has nothing there."""
    return Columns(row, {}).get(column_key(name))


class Columns:
    """One row's values by role. It records what was read, so that the rest can be named."""

    def __init__(self, row: RawRecord, mapping: dict[Any, str | None]) -> None:
        if isinstance(row.content, BadRecord):
            raise row.content
        self.row, self.content, self.notes = row, row.content, Notes()
        self.values: dict[str, Any] = {}
        """The columns that are not null, by `column_key`."""
        self._repeated = set()
        for name, value in row.content.items():
            if value is not None:
                key = column_key(name)
                if self.values.setdefault(key, value) != value:
                    self._repeated.add(key)
        self.mapping = {role: name and column_key(name) for role, name in mapping.items()}
        self.used: dict[str, str] = {}
        """The column that each role was read from."""
        self.consumed: set[str] = set()

    def get(self, name: str) -> Any:
        if name in self.values or "." not in name:
            return self.values.get(name)
        column, *path = name.split(".")
        return _follow(decoded(self.values.get(column)), path)

    def find(self, role: str) -> str | None:
        if role in self.mapping:
            name = self.mapping[role]
            return name if name and self.get(name) is not None else None
        if _USUAL[role].isdisjoint(self.values):  # Most roles, in most rows.
            return None
        for group in NAMES[role]:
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

    def mapped_roles_found(self) -> list[str]:
        return [role for role, name in self.mapping.items() if name and self.get(name) is not None]

    def names_of(self, roles: Collection[str]) -> set[str]:
        """Every column that could play one of these roles."""
        usual = {name for role in roles for name in _USUAL[role]}
        return usual | {name.partition(".")[0] for role in roles if (name := self.mapping.get(role))}

    def is_null(self, role: str, groups: int | None = None) -> bool:
        """The row has a column for the role, among its first `groups` of names, and no value there."""
        names = [self.mapping[role]] if role in self.mapping else [n for group in NAMES[role][:groups] for n in group]
        header = [name for name in map(column_key, self.content) if name in names]
        return bool(header) and not any(name in self.values for name in header)

    def ambiguous(self, readings: list[dict[str, str]]) -> Refused:
        lines = [
            ", ".join(f"{role}: {name or 'null'}" for role, name in (self.mapping | one).items()) for one in readings
        ]
        choices = "".join(f"\n  dataset.columns: {{{line}}}" for line in lines)
        return Refused(f"{self.row.where}: the columns can be read in {len(readings)} ways. Choose one:{choices}")

    def missing(self, role: str) -> BadRecord:
        has = f"is missing or null. The row has: {', '.join(list(self.values)[:COLUMNS_LISTED])}"
        if role in ("chosen", "rejected"):
            remedy = (
                f"If one column holds the {role} answer in every row, set dataset.columns: {{{role}: NAME}}; "
                "if a column says which answer won, set dataset.columns: {winner: NAME} and dataset.winners"
            )
        else:
            remedy = f"If another column holds it, set dataset.columns: {{{role}: NAME}}"
        return BadRecord(f"{has}. {remedy}", self.mapping.get(role) or NAMES[role][0][0])

    def origin(self, name: str) -> Origin:
        column, dot, path = name.partition(".")
        spelled = next((str(given) for given in self.content if column_key(given) == column), column)
        return Origin(spelled + dot + path, self.notes, self.row.from_arrow)

    def read(self, role: str, convert: Callable[[Any, Origin], T], name: str | None = None) -> T:
        name = name or self.find(role)
        if name is None:
            raise self.missing(role)
        if name.partition(".")[0] in self._repeated:
            raise BadRecord("appears twice, in two spellings", name)
        self.used[role] = name
        self.consumed.add(name)
        value = self.get(name)
        try:
            check_limits(value)
            return convert(value, self.origin(name))
        except BadRecord as error:
            raise BadRecord(str(error), name) from None

    def optional(self, role: str, convert: Callable[[Any, Origin], T]) -> T | None:
        """A blank cell is no value."""
        name = self.find(role)
        return None if name is None or is_blank(self.get(name)) else self.read(role, convert, name)

    def text_or_turns(self, role: str, name: str | None = None) -> Content:
        return self.read(role, lambda value, origin: as_content(value, origin, self.row.all_text), name)

    def dismiss(self, name: str, remedy: str = "") -> None:
        """Leave out a column whose meaning is known, so that no guess about it is needed."""
        if name not in self.consumed and not is_blank(self.get(name)):
            self.notes.leave_out(self.origin(name).column, remedy)
        self.consumed.add(name)

    def note_unread(self, has_prompt: bool) -> None:
        for column, content in self.content.items():
            for name, value in self._unread(str(column), column_key(column), content):
                remedy = column_remedy(name, value, self.used, has_prompt) if matters(name, value) else ""
                self.notes.leave_out(name, remedy)

    def _unread(self, spelled: str, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        """A column that was not read, or the parts of it that no dotted path took."""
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


def _follow(value: Any, path: list[str]) -> Any:
    """A number picks from a list; a name is looked up in each of a list's objects."""
    if not path:
        return value
    step = path[0]
    if isinstance(value, dict):
        return _follow(next((item for key, item in value.items() if column_key(key) == step), None), path[1:])
    if not isinstance(value, list):
        return None
    if step.isdecimal():
        return _follow(value[int(step)], path[1:]) if int(step) < len(value) else None
    found = [_follow(item, path) if isinstance(item, dict) else None for item in value]
    return found if any(item is not None for item in found) else None
