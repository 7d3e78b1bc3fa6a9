"""A record as it was read, and the limits that every source shares."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_RECORD_CHARACTERS = 2_000_000
MAX_RECORD_DEPTH = 32
MAX_TURNS = 1000
TOO_LARGE = f"the record is over {MAX_RECORD_CHARACTERS:,} characters, the limit"
TOO_DEEP = f"the record is nested over {MAX_RECORD_DEPTH} deep, the limit"


class BadRecord(Exception):
    """A malformed record, which `dataset.on_error: skip` may drop."""

    def __init__(self, problem: str, column: str | None = None) -> None:
        super().__init__(f"column {column!r}: {problem}" if column else problem)


@dataclass(slots=True)
class RawRecord:
    where: str
    """Its file and line, for messages."""
    content: dict[str, Any] | BadRecord
    size: int = 0
    """About how many characters it holds."""
    all_text: bool = False
    """From a table, where a list of turns can only be written out as text."""
    from_arrow: bool = False
    """Arrow gives every object of a column the keys of all the others, with null."""
    in_mixture: bool = False
    """Its source is one of several, each of which may have its own settings."""

    @property
    def is_empty(self) -> bool:
        return isinstance(self.content, dict) and all(value is None for value in self.content.values())


class ClassName(str):
    """The value of a `datasets.ClassLabel`."""

    number: int


def as_object(value: Any) -> dict[str, Any] | BadRecord:
    if value is None:
        return {}
    return value if isinstance(value, dict) else BadRecord('a record must be an object, such as {"prompt": ...}')


def check_limits(value: Any) -> int:
    """Return the size of a value in characters, or refuse it."""
    size, level = 0, [value]
    for _ in range(MAX_RECORD_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict | list):
                size += len(item)
                below.extend(item.values() if isinstance(item, dict) else item)
        if size > MAX_RECORD_CHARACTERS:
            raise BadRecord(TOO_LARGE)
        if not below:
            return size
        level = below
    raise BadRecord(TOO_DEEP)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


@lru_cache(4096, typed=True)
def column_key(name: Hashable) -> str:
    """Headers are typed by people: `Chosen Response ` is `chosen_response`."""
    return "_".join(str(name).lower().replace("-", " ").split())
