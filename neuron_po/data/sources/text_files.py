"""Records of JSON, JSON Lines and CSV files, with their line numbers.

The standard parsers are used because Arrow's infer one type for a whole column: they turn the
answer `007` into 7, and fail on a column that nobody reads.
"""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from neuron_po.data.sources.raw import (
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRecord,
    RawRecord,
    as_object,
    column_key,
)
from neuron_po.errors import Refused

HEADER_SEARCH_LINES = 30
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise BadRecord("appears twice", Counter(key for key, _ in pairs).most_common(1)[0][0])
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def json_records(file: TextIO, name: str) -> Iterator[RawRecord]:
    """One object a line, an array of objects, or indented objects one after another."""
    start = file.read(4096).lstrip()
    file.seek(0)
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        return _json_values(file, name, in_array=start.startswith("["))
    return _json_lines(file, name)


def _json_lines(file: TextIO, name: str) -> Iterator[RawRecord]:
    for number in itertools.count(1):
        line = file.readline(MAX_RECORD_CHARACTERS + 1)
        where = f"{name}, line {number}"
        if not line:
            return
        if len(line) > MAX_RECORD_CHARACTERS:
            yield RawRecord(where, BadRecord(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = file.readline(MAX_RECORD_CHARACTERS)
        elif text := line.strip("\ufeff").strip().removesuffix(","):
            try:
                content = as_object(_DECODER.decode(text))
            except (ValueError, RecursionError, BadRecord) as error:
                content = _json_problem(error)
            yield RawRecord(where, content, len(line))


def _json_problem(error: Exception) -> BadRecord:
    if isinstance(error, json.JSONDecodeError):
        return BadRecord(f"not valid JSON: {error.msg.removesuffix(' at')} at character {error.colno}")
    return BadRecord(TOO_DEEP if isinstance(error, RecursionError) else str(error))


def _json_values(file: TextIO, name: str, in_array: bool) -> Iterator[RawRecord]:
    """Decode a window at a time, so that memory does not grow with the file."""
    text = file.read(2 * MAX_RECORD_CHARACTERS)
    position = text.index("[") + 1 if in_array else 0
    line, more = 1 + text.count("\n", 0, position), True
    while True:
        if more and len(text) - position <= MAX_RECORD_CHARACTERS:
            block = file.read(MAX_RECORD_CHARACTERS)
            text, position, more = text[position:] + block, 0, bool(block)
            continue
        gap = _BETWEEN_VALUES.match(text, position)
        if gap and gap.end() > position:
            line, position = line + gap.group().count("\n"), gap.end()
            continue
        if position == len(text):
            if in_array:
                raise Refused(f"{name}, line {line}: the file ends before its array does. Was it cut off?")
            return
        if in_array and text[position] == "]":
            position, in_array = position + 1, False
            continue
        try:
            value, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError, BadRecord) as error:
            # There is no telling where the next record starts, so this cannot be skipped.
            stop = getattr(error, "pos", position)
            ran_out = more and (stop - position > MAX_RECORD_CHARACTERS or "Unterminated" in str(error))
            line += text.count("\n", position, stop)
            raise Refused(f"{name}, line {line}: {TOO_LARGE if ran_out else _json_problem(error)}") from None
        size = end - position
        yield RawRecord(
            f"{name}, line {line}", BadRecord(TOO_LARGE) if size > MAX_RECORD_CHARACTERS else as_object(value), size
        )
        line, position = line + text.count("\n", position, end), end


def table_records(file: TextIO, name: str, known_columns: Collection[str]) -> Iterator[RawRecord]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _bounded_lines(file, name)
    top = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    skipped, delimiter = _find_header(top, known_columns, name)
    # A space after each separator of the header shows that the file was typed that way.
    spaced = top[skipped].count(delimiter + " ") == top[skipped].count(delimiter) > 0
    reader = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line = skipped + 1
    try:
        header = next(reader)
        keys = [column_key(cell) for cell in header]
        if repeated := [key for key, count in Counter(keys).items() if count > 1 and key in known_columns]:
            raise Refused(f"{name}, line {line}: the header has column {repeated[0]!r} twice. Rename one.")
        width = max(place for place, key in enumerate(keys) if key) + 1
        least = _least_cells(csv.reader(top[skipped + reader.line_num :], reader.dialect, strict=False), width)
        line = skipped + reader.line_num + 1
        for cells in reader:
            where, line = f"{name}, line {line}", skipped + reader.line_num + 1
            if not "".join(cells).strip() or cells == header:
                continue
            count = f"{len(cells)} cells under a header of {width}"
            if "".join(cells[width:]).strip():
                yield RawRecord(where, BadRecord(f"{count}; quote any text that holds {delimiter!r}"))
            elif len(cells) < least:
                remedy = f"add a {delimiter!r} for each missing cell, or quote any text that holds a line break"
                yield RawRecord(where, BadRecord(f"{count}; {remedy}"))
            else:
                yield RawRecord(where, dict(zip(header, cells, strict=False)), sum(map(len, cells)), all_text=True)
    except csv.Error as error:
        problem = TOO_LARGE if "field limit" in str(error) else f"a quote is not closed or not doubled ({error})"
        raise Refused(f"{name}, line {line}: {problem}") from None


def _least_cells(first_lines: Iterator[list[str]], width: int) -> int:
    """A program may never fill the last columns of its log. A record that alone is short has lost a cell."""
    counts = [len(cells) for cells in first_lines if "".join(cells).strip()]
    complete = counts[:-1] or counts  # The last may go on past these lines.
    return min(counts[0], width) if counts and {*complete, max(counts)} == {counts[0]} else width


def _bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise Refused(f"{name}, line {number}: {TOO_LARGE}")
        yield line


def _find_header(lines: list[str], known_columns: Collection[str], name: str) -> tuple[int, str]:
    """The line and separator that give the most known column names; the earliest wins a tie."""

    def known(candidate: tuple[int, str]) -> int:
        cells = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), [])
        return len({column_key(cell) for cell in cells} & set(known_columns))

    separators = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    best = max(itertools.product(range(len(lines)), separators), key=known, default=None)
    if best is None or not known(best):
        raise Refused(
            f"{name}: none of its first {HEADER_SEARCH_LINES} lines is a header with a known column, such as prompt, "
            "chosen or rejected. Add one, or name your columns in dataset.columns."
        )
    return best
