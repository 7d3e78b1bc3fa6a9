"""A JSON Lines file that is written a row at a time, in the order of its input, and goes on where it was stopped."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from neuron_po.errors import Refused
from neuron_po.files import FORMAT_VERSION, check_version, is_stream, read_json, write_json

Line = dict[str, Any]
_START_AGAIN = "Name another file, or start again with --overwrite."


def _record_of(path: Path) -> Path:
    """Beside the file: the settings that it was begun with, and whether it is whole."""
    real = path.resolve()
    return real.with_name(f".{real.name}.progress")


def _read_record(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        record = read_json(_record_of(path))
        check_version(record, _record_of(path))
        return {"settings": dict(record["settings"]), "finished": record["finished"]}
    return None


def is_unfinished(path: Path) -> bool:
    record = _read_record(path)
    return record is not None and not record["finished"]


def _encoded(line: Line) -> bytes:
    # A lone surrogate, which UTF-8 cannot hold, comes out as its JSON escape.
    return json.dumps(line, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


@dataclass
class Output:
    path: Path
    file: BinaryIO

    def written(self, expected: Iterable[Line], added: tuple[str, ...]) -> Iterator[Line]:
        """The rows that are there already. Each must be the next of `expected`, with the keys `added`."""
        if is_stream(self.path):
            return
        end, remaining = 0, iter(expected)
        self.file.seek(0)
        for number, text in enumerate(self.file, 1):
            # A kill may have torn the last line.
            if not text.endswith(b"\n"):
                break
            if (line := _if_made_from(text, next(remaining, None), added)) is None:
                raise Refused(f"--output: line {number} of {self.path} was not made from this input. {_START_AGAIN}")
            end += len(text)
            yield line
        self.file.truncate(end)

    def add(self, lines: Iterable[Line]) -> None:
        self.file.write(b"".join(map(_encoded, lines)))
        self.file.flush()


def _if_made_from(text: bytes, source: Line | None, added: tuple[str, ...]) -> Line | None:
    with suppress(ValueError, KeyError, TypeError):
        line = json.loads(text)
        if source is not None and _encoded(source | {key: line[key] for key in added}) == _encoded(line):
            return line
    return None


@contextmanager
def resuming(path: Path, settings: dict[str, Any], overwrite: bool) -> Iterator[Output]:
    """`settings` are all that decides a row, apart from its input."""
    if is_stream(path):
        with path.open("ab") as stream:
            yield Output(path, stream)
        return
    record = {"format_version": FORMAT_VERSION, "settings": settings}
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"--output: another command is writing {path}. Wait for it, or name another file.") from None
        if overwrite:
            file.truncate(0)
        elif file.tell():
            _require_same(path, settings)
        was_whole = bool(file.tell()) and not overwrite and not is_unfinished(path)
        write_json(_record_of(path), record | {"finished": was_whole})
        yield Output(path, file)
        os.fsync(file.fileno())
        write_json(_record_of(path), record | {"finished": True})


def _require_same(path: Path, settings: dict[str, Any]) -> None:
    if (record := _read_record(path)) is None or record["settings"].keys() != settings.keys():
        raise Refused(f"--output: {path} exists, and this command did not write it. {_START_AGAIN}")
    if changed := [key for key, value in settings.items() if record["settings"][key] != value]:
        raise Refused(f"--output: {path} was begun with another {', '.join(changed)}. {_START_AGAIN}")
