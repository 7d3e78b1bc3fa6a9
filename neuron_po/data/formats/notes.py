"""What of a row does not reach the tokens, and whether that looks like a mistake."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from neuron_po.data.sources.raw import is_blank

MARKS_TRAINING = {
    *("weight", "weights", "mask", "masks", "masked", "loss", "train", "trainable"),
    *("skip", "ignore", "ignored", "exclude", "excluded", "learn"),
}
DECIDES = {"winner", "better", "safer", "preferred"}
# Words in a name that say that it steers training, and last words that say that it only describes the row.
_STEERS = {
    *MARKS_TRAINING,
    *("label", "labels", "margin"),
    *("system", "context", "contexts", "history", "passage", "passages", "document", "documents", "tools", "functions"),
    *("prompt", "instruction", "instructions", "question", "query", "input", "messages", "reasoning", "thinking"),
    *("image", "images", "audio", "audios", "video", "videos", "winner", "better", "safer", "preference", "swapped"),
}
_DESCRIBES = {
    *("id", "ids", "uuid", "guid", "idx", "index", "hash", "time", "timestamp", "tstamp", "date", "datetime", "at"),
    *("url", "source", "dataset", "split", "model", "models", "author", "annotator", "name", "license", "licence"),
    *("category", "topic", "domain", "language", "lang", "tags", "type", "meta", "metadata", "version", "length"),
    *("created", "updated", "count", "tokens"),
}
PROSE_WORDS, PROSE_CHARACTERS, VALUES_SEARCHED = 3, 8, 50


@dataclass(slots=True)
class Notes:
    """One row's."""

    unused: dict[str, str] = field(default_factory=dict)
    """Each place that is left out, with the remedy to warn of, or "" where it looks harmless."""
    cautions: set[str] = field(default_factory=set)

    def leave_out(self, name: str, remedy: str = "") -> None:
        self.unused[name] = self.unused.get(name) or remedy

    def leave_value(self, name: str, value: Any, remedy: str) -> None:
        """Leave out something unknown. Its name and value decide whether the remedy is worth a warning."""
        if not is_blank(value):
            self.leave_out(name, remedy if matters(name, value) else "")

    def leave_key(self, name: str, value: Any, remedy: str) -> None:
        """The same for a key of a turn or a part. The `remedy` is for a text, and would be wrong for a flag."""
        if not MARKS_TRAINING.isdisjoint(name_words(name)):
            remedy = "If it marks what is not to be trained, give the whole turn `weight: 0` instead"
        self.leave_value(name, value, remedy)


@dataclass(slots=True)
class Origin:
    """Where a value lies, for the names in messages, and how its source writes things."""

    column: str
    notes: Notes
    from_arrow: bool = False

    def leave_keys(self, place: str, fields: dict[str, Any]) -> None:
        for key, value in fields.items():
            self.notes.leave_key(f"{self.column}.{place}{key}", value, "Put it in the turn's text if it should count")


def matters(name: str, value: Any) -> bool:
    by_name = _matters_by_name(name)
    return _holds_prose(value) if by_name is None else by_name


@lru_cache(1024)
def name_words(name: str) -> tuple[str, ...]:
    """Those of a dotted path's last name, in snake or camel case."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.rpartition(".")[2]))


@lru_cache(1024)
def _matters_by_name(name: str) -> bool | None:
    words = name_words(name)
    if not DECIDES.isdisjoint(words):
        return True
    if words and words[-1] in _DESCRIBES:
        return False
    return None if _STEERS.isdisjoint(words) else True


def _holds_prose(value: Any) -> bool:
    waiting = [value]
    for _ in range(VALUES_SEARCHED):
        item = waiting.pop() if waiting else None
        if isinstance(item, str):
            # Scripts without spaces count by their characters.
            if len(item.split(maxsplit=PROSE_WORDS)) >= PROSE_WORDS or (
                len(item) >= PROSE_CHARACTERS and not item.isascii()
            ):
                return True
        elif isinstance(item, dict | list):
            waiting += item.values() if isinstance(item, dict) else item
        elif not waiting:
            break
    return False
