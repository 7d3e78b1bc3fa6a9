"""One config on its way to a job. Each of its keys ends up in the job, left out by name, or refused."""

import difflib
import fnmatch
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from neuron_po.job.documents import Document, assign, lookup
from neuron_po.job.fields import Count, NotNegative

T = TypeVar("T")

MAX_SUGGESTIONS = 20
# The tools read YAML 1.1, where these words are false.
_OFF: tuple[object, ...] = (None, False, "", [], {}, "no", "off", "none", "false")


class Switch(NamedTuple):
    """What another tool's flag sets in the job. None sets nothing."""

    ours: str
    on: Any
    off: Any = None


@dataclass(frozen=True)
class Tool:
    """Another tool's format. In its tables keys are dotted, `*` matches anything, and spaces part several keys."""

    name: str
    recognises: Callable[[Document], bool]
    renamed: Mapping[str, str]
    """Its key, to ours that takes the value as it is."""
    steps: Sequence[Callable[["Conversion"], None]]
    """What a table cannot say, in order."""
    ignored: Sequence[tuple[str, str]]
    """Keys that do not change the result, and why."""
    unsupported: Sequence[tuple[str, str]] = ()
    """Keys that would change the result, and what to say. They pass at their default or, with none, when off."""
    replaceable: Sequence[tuple[str, str]] = ()
    """Unsupported keys, and an override in ours that takes their place, for a user who accepts the difference."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """As `renamed`, for a file, a folder or a hub id."""
    switches: Mapping[str, Switch] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    sections: Sequence[str] = ()
    """Nested objects, whose keys the tables name with a dot."""
    claims: Callable[[str, Any], bool] | None = None
    """Whether an override in a key that a job has too is meant for the config. None: no override ever is."""
    spelling: Callable[[str], str] = str
    paths_follow_the_file: bool = False
    """Otherwise they start from the working directory."""


class Conversion:
    def __init__(self, tool: Tool, config: Document, overrides: Document, folder: Path) -> None:
        """`overrides` are the dotted job keys that will be set afterwards, and `folder` is where the config lies."""
        self.tool, self.overrides, self.folder = tool, overrides, folder
        self.job: Document = {}
        self.origins: dict[str, list[str]] = {}
        """For each key of the job, the config's keys that it came from. A default came from none."""
        self.remarks: dict[str, str] = {}
        """For a key of the job, how its value was worked out."""
        self.left_out: dict[str, str] = {}
        self.refusals: list[str] = []
        self.given: Document = {}
        self.settled: set[str] = set()
        self.add(config)

    def run(self) -> None:
        for key in self.tool.sections:
            self.open(key)
        for step in self.tool.steps:
            step(self)
        self._settle_the_rest()

    @property
    def sources_of_keys(self) -> dict[str, list[str]]:
        """`origins`, of the keys that no override replaces."""
        return {ours: theirs for ours, theirs in self.origins.items() if ours not in self.overrides}

    # Reading the config. This settles no key.

    def add(self, values: Document, prefix: str = "") -> None:
        for name, value in values.items():
            key = prefix + self.tool.spelling(name)
            if key in self.given:
                self.refuse(key, "is given in two spellings")
            self.given[key] = value

    def open(self, key: str) -> None:
        """Make the keys of a nested object readable as `key.name`."""
        value = self.given.get(key)
        if isinstance(value, dict | None):
            self.settled.add(key)
            self.add(value or {}, f"{key}.")
        else:
            self.refuse(key, "must hold keys and values")

    def open_entry(self, key: str, entry: Any, *sections: str) -> None:
        """The same for an object from another file, which may be named twice."""
        if key not in self.given:
            self.given[key] = entry
            for one in (key, *(f"{key}.{section}" for section in sections)):
                self.open(one)

    def open_list(self, key: str) -> list[str]:
        """The same for a list of objects. Returns their keys: `key.0`, `key.1` and so on."""
        items = self[key] or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            self.refuse(key, "must be a list of objects")
            return []
        self.settled.add(key)
        for number, item in enumerate(items):
            self.add(item, f"{key}.{number}.")
        return [f"{key}.{number}" for number in range(len(items))]

    def has(self, key: str) -> bool:
        return self.given.get(key) is not None

    def default(self, key: str) -> Any:
        return next((value for name, value in self.tool.defaults.items() if fnmatch.fnmatchcase(key, name)), None)

    def __getitem__(self, key: str) -> Any:
        return self.given[key] if self.has(key) else self.default(key)

    def is_on(self, key: str) -> bool:
        value = self[key]
        return (value.lower() if isinstance(value, str) else value) not in _OFF

    def text(self, key: str) -> str:
        return "" if self[key] is None else str(self[key]).strip()

    def count(self, key: str) -> int | None:
        return self._checked(key, Count, "a whole number above 0")

    def number(self, key: str) -> float:
        return self._checked(key, NotNegative, "a number that is not negative") or 0.0

    def choice(self, key: str, options: Mapping[str, T], unless: str | None = None) -> T | None:
        """What the key's word stands for. Another word is refused."""
        word = self.text(key).lower()
        if word not in options:
            self.refuse(key, f"{word} is not supported; use {' or '.join(options)}", unless)
        return options.get(word)

    def _checked(self, key: str, kind: Any, description: str) -> Any:
        try:
            return TypeAdapter(kind | None).validate_python(self[key])
        except ValidationError:
            self.refuse(key, f"must be {description}")
            return None

    def locate(self, path: str) -> str:
        """A path that exists from the working directory, as the tools take it, or else from the config's folder."""
        candidates = (os.path.join(base, os.path.expanduser(path)) for base in (Path.cwd(), self.folder))
        return next((os.path.normpath(found) for found in candidates if os.path.exists(found)), path)

    def find_above(self, path: str) -> Path | None:
        """A file that is named from the root of the tool's checkout, which is somewhere above its configs."""
        candidates = (base / os.path.expanduser(path) for base in (Path.cwd(), self.folder, *self.folder.parents))
        return next((found for found in candidates if os.path.isfile(found)), None)

    def result(self, ours: str) -> Any:
        """What a key of the job is so far, overrides included."""
        return self.overrides[ours] if ours in self.overrides else lookup(self.job, ours)

    # Settling its keys.

    def set(self, ours: str, value: Any, *theirs: str, remark: str = "") -> None:
        assign(self.job, ours, value)
        self.origins[ours] = [key for key in theirs if self.has(key)]
        self.settled.update(theirs)
        if remark:
            self.remarks[ours] = remark

    def set_path(self, ours: str, key: str) -> None:
        if self.has(key):
            self.set(ours, self.locate(self.text(key)), key)

    def unset(self, ours: str, reason: str) -> None:
        """Take a key out of the job again."""
        if ours in self.origins:
            section, _, name = ours.rpartition(".")
            del (lookup(self.job, section) if section else self.job)[name]
            self.left_out |= dict.fromkeys(self.origins.pop(ours), reason)

    def leave_out(self, reason: str, *theirs: str) -> None:
        self.left_out |= {key: reason for key in theirs if self.has(key) and key not in self.settled}
        self.settled.update(theirs)

    def refuse(self, key: str, why: str, unless: str | None = None) -> None:
        """`unless` is a key of the job that, given as an override, takes this one's place."""
        if unless and any(f"{ours}.".startswith(f"{unless}.") for ours in self.overrides):
            self.leave_out(f"replaced by {unless}", key)
        else:
            self.refusals.append(f"{key} {why}")
            self.settled.add(key)

    def _unsettled(self, patterns: str) -> list[str]:
        keys = [key for key in self.given if key not in self.settled]
        return list(dict.fromkeys(key for pattern in patterns.split() for key in fnmatch.filter(keys, pattern)))

    def _settle_the_rest(self) -> None:
        for patterns, why in self.tool.unsupported:
            for key in self._unsettled(patterns):
                default = self.default(key)
                if (self[key] == default) if default is not None else not self.is_on(key):
                    self.leave_out("off, or at its default", key)
                else:
                    self.refuse(key, why)
        for patterns, override in self.tool.replaceable:
            for key in filter(self.is_on, self._unsettled(patterns)):
                self.refuse(key, f"is not supported; the nearest is {override}", unless=override.partition("=")[0])
            self.leave_out("off", *self._unsettled(patterns))
        for patterns, reason in self.tool.ignored:
            self.leave_out(reason, *self._unsettled(patterns))

        tool = self.tool
        listed = [key for keys, _ in (*tool.unsupported, *tool.replaceable, *tool.ignored) for key in keys.split()]
        known = {*listed, *tool.renamed, *tool.paths, *tool.switches, *tool.defaults}
        for number, key in enumerate(filter(self.has, self._unsettled("*"))):
            near = difflib.get_close_matches(key, known - {key}, 1, 0.8) if number < MAX_SUGGESTIONS else []
            self.refuse(key, "is not supported here, or not known" + (f"; did you mean {near[0]}?" if near else ""))


def apply_tables(config: Conversion) -> None:
    """The step for a tool's `renamed`, `paths` and `switches`. Of two names for one key, the first given wins."""
    for theirs, ours in config.tool.renamed.items():
        if config.origins.get(ours):
            config.leave_out(f"{config.origins[ours][0]} wins", theirs)
        elif config[theirs] is not None:
            config.set(ours, config[theirs], theirs)
    for theirs, ours in config.tool.paths.items():
        config.set_path(ours, theirs)
    for theirs, switch in config.tool.switches.items():
        value = switch.on if config.is_on(theirs) else switch.off
        if value is None:
            config.leave_out("off", theirs)
        elif rivals := config.origins.get(switch.ours):
            config.refuse(theirs, f"and {rivals[0]} exclude each other")
        else:
            config.set(switch.ours, value, theirs)


def same_names(section: str, names: str) -> dict[str, str]:
    """Rows of `renamed` for keys that only move into a section."""
    return {name: f"{section}.{name}" for name in names.split()}
