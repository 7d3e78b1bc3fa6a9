"""YAML and JSON documents, read within limits."""

import io
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.representer import RoundTripRepresenter

from neuron_po.errors import Refused

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 20, 20_000

_YAML_BREAKS = re.compile("[\x85\u2028\u2029]")

Document = dict[str, Any]
"""Keys and values as a user wrote them, not yet checked."""


def read(path: Path) -> Document:
    if path.stat().st_size > MAX_BYTES:
        raise Refused(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a job file. Is it the data?")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    with suppress(ValueError, RecursionError):
        json.loads(text)
        # JSON lets a string hold these as they are.
        text = _YAML_BREAKS.sub(lambda found: json.dumps(found[0])[1:-1], text)
    raw = parse(text, str(path))
    if not isinstance(raw, dict):
        raise Refused(f"{path} must hold keys and values, such as `type: dpo`.")
    return raw


def parse(text: str, name: str) -> Any:
    try:
        depth = 0
        for event in YAML(typ="safe", pure=True).parse(text):
            depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise Refused(f"{name} is nested over {MAX_DEPTH} deep.")
        return plain(YAML(typ="safe", pure=True).load(text), name)
    except Refused:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        cause = ". It holds a no-break space, which YAML does not take for a space." if "\xa0" in text else ""
        raise Refused(f"{name}{where} is not valid YAML or JSON: {getattr(error, 'problem', error)}{cause}") from None


def plain(root: Any, name: str) -> Any:
    """A private copy in plain types. The count stops YAML aliases from expanding without end."""
    seen = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal seen
        seen += 1
        if seen > MAX_VALUES or depth > MAX_DEPTH:
            raise Refused(f"{name} holds over {MAX_VALUES} values, or is nested over {MAX_DEPTH} deep.")
        if isinstance(value, Mapping):
            return {str(key): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if isinstance(value, str):
            # JSON escapes an emoji as two surrogates, which YAML leaves apart.
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return copy(root, 0)


def to_yaml(document: Document) -> str:
    """A CommentedMap keeps its comments."""
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.Representer, yaml.width = _Representer, MAX_BYTES
    yaml.dump(document, text)
    return text.getvalue()


class _Representer(RoundTripRepresenter):
    """Writes what YAML 1.1 and 1.2 read alike, and a list of plain values on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        # Only double quotes keep a character such as U+0085, which is otherwise a line break.
        needs_quotes = not data.isprintable() or data.lower() in ("yes", "no", "on", "off")
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"' if needs_quotes else None)

    def represent_float(self, data: float) -> Any:
        text = repr(data) if "." in repr(data) else repr(data).replace("e", ".0e")
        return self.represent_scalar("tag:yaml.org,2002:float", text)

    def represent_list(self, data: list[Any]) -> Any:
        flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)

    def represent_none(self, data: None) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:null", "null")


_Representer.add_representer(str, _Representer.represent_str)
_Representer.add_representer(float, _Representer.represent_float)
_Representer.add_representer(list, _Representer.represent_list)
_Representer.add_representer(type(None), _Representer.represent_none)


def lookup(document: Document, key: str) -> Any:
    """The value of a dotted key, or None."""
    value: Any = document
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def assign(document: Document, key: str, value: Any) -> None:
    """Set a dotted key, and make the sections that lead to it."""
    *sections, last = key.split(".")
    for section in sections:
        if document.get(section) is None:
            document[section] = {}
        document = document[section]
        if not isinstance(document, dict):
            raise Refused(f"{key}: {section} holds a single value, so it has no keys to override.")
    document[last] = value
