"""What of a record does not reach the tokens: listed as unused or, where it would change the training, refused."""

from dataclasses import dataclass, field
from typing import Any

from neuron_po.data.formats import meanings
from neuron_po.data.formats.values import as_yaml
from neuron_po.data.sources.raw import BadRecord, column_key, is_blank
from neuron_po.errors import Refused
from neuron_po.job.data import Data

ONLY_TEXT = "holds an image, a sound or a file, and only text can be trained on"


@dataclass(slots=True)
class Notes:
    """One record's. A place is a column, or a dotted path into one."""

    where: str
    data: Data
    unused: dict[str, str] = field(default_factory=dict)
    """Each place that is left out, with advice to give, or "" where it looks harmless."""
    cautions: set[str] = field(default_factory=set)

    def ignores(self, place: str) -> bool:
        """Whether `dataset.ignore` names it, or what holds it."""
        ignored = self.data.ignore
        return bool(ignored) and any(f"{column_key(place)}.".startswith(f"{column_key(name)}.") for name in ignored)

    def leave_out(self, place: str, advice: str = "") -> None:
        self.unused[place] = self.unused.get(place) or advice

    def refuse(self, place: str, problem: str, can_skip: bool = False) -> None:
        """Raise, unless the job lets the place go unused. `can_skip`: the other records are right without this one."""
        if self.data.literal or self.ignores(place):
            self.leave_out(place)
            return
        message = f"{place!r} {problem}\nTo leave it out, set {self.ignoring(place)}"
        raise BadRecord(message) if can_skip else Refused(f"{self.where}: {message}")

    def ignoring(self, place: str) -> str:
        return f"dataset.ignore: {as_yaml([*self.data.ignore, place])}"

    def leave_key(self, place: str, value: Any, advice: str) -> None:
        """Leave out a key of a turn or a part. The `advice` is for one that holds text."""
        if is_blank(value):
            return
        if meanings.is_media(place, value):
            self.refuse(place, ONLY_TEXT, can_skip=True)
        elif meanings.is_mask(place, value) or meanings.is_weight(place, value):
            self.refuse(place, "looks like a mask or a weight. Give the whole turn `weight: 0` or `weight: 1` instead")
        elif meanings.is_passage(place, value) or meanings.is_reasoning(place, value):
            self.refuse(place, f"looks like a part of the conversation. {advice}")
        else:
            self.leave_out(place, advice if meanings.holds_prose(value) and not meanings.is_remark(place) else "")


@dataclass(slots=True)
class Origin:
    """Where a value lies, for the names in messages, and how its source writes things."""

    column: str
    notes: Notes
    from_arrow: bool = False

    def leave_keys(self, path: str, fields: dict[str, Any]) -> None:
        for key, value in fields.items():
            self.notes.leave_key(f"{self.column}.{path}{key}", value, "Put it in the turn's text if it should count")
