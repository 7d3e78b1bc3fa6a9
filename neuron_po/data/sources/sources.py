"""From what a job names (files, folders, globs, hub ids) or a Dataset, to records."""

import glob
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fsspec
import pyarrow

from neuron_po.data.sources.arrow import parquet_records
from neuron_po.data.sources.raw import RawRecord
from neuron_po.data.sources.snapshots import Snapshot, default_split, default_splits, write_snapshot
from neuron_po.data.sources.text_files import json_records, table_records
from neuron_po.errors import Refused, first_line
from neuron_po.files import digest_files, digest_json, files_under
from neuron_po.job.data import TEMPLATE_WORDS, Data, Source

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)
_SPLIT_WORDS = {"train", "training", "test", "validation", "valid", "val", "dev", "eval"}


@dataclass(frozen=True)
class _Opened:
    source: Source | None
    """None for data from Python."""
    parts: list[Path | Snapshot]

    @property
    def max_records(self) -> int | None:
        return self.source.max_rows if self.source else None


class Reader:
    """The records of `dataset.train` or `dataset.eval`, in order."""

    def __init__(self, given: Any, key: str) -> None:
        self.key = key
        self._scratch: list[TemporaryDirectory[str]] = []
        self._opened: list[_Opened] = []
        names_sources = isinstance(given, list) and given and isinstance(given[0], str | os.PathLike | Source)
        for item in given if names_sources else [given]:
            source = _as_source(item)
            found = _open(source, key) if source else [item]
            parts = [part if isinstance(part, Path | Snapshot) else self._snapshot(part) for part in found]
            self._opened.append(_Opened(source, parts))
        self._is_mixture = len(self._opened) > 1

    @property
    def sources(self) -> list[tuple[list[Path | Snapshot], int | None]]:
        """Each source's files, and the most records to read of them."""
        return [(one.parts, one.max_records) for one in self._opened]

    @property
    def parts(self) -> list[Path | Snapshot]:
        return [part for one in self._opened for part in one.parts]

    def _snapshot(self, data: Any) -> Snapshot:
        self._scratch.append(TemporaryDirectory(prefix="neuron-po-"))
        return write_snapshot(data, Path(self._scratch[-1].name) / "records", self.key)

    def per_source(self) -> list[tuple[Source | None, "Reader"]]:
        """Each source, or None for data from Python, with a reader of it alone."""
        readers = [copy(self) for _ in self._opened]
        for reader, one in zip(readers, self._opened, strict=True):
            reader._opened = [one]
        return [(one.source, reader) for one, reader in zip(self._opened, readers, strict=True)]

    def fingerprint(self) -> str:
        """Of the contents, and of the names that messages give them."""
        files = [(part, part) if isinstance(part, Path) else (self.key, part.path) for part in self.parts]
        limits = [(len(parts), most) for parts, most in self.sources]
        return digest_json([[(name, digest_files([path])) for name, path in files], limits])

    def expected_records(self) -> int | None:
        """For the time left, where it is cheap to tell."""
        if any(one.max_records for one in self._opened):
            return None
        total = 0
        for part in self.parts:
            if isinstance(part, Snapshot):
                total += _count_lines(part.path) - 1
            elif part.suffix.lower() in (".jsonl", ".ndjson"):
                total += _count_lines(part)
            else:
                return None
        return total

    def records(self, known_columns: Collection[str]) -> Iterator[RawRecord]:
        """`known_columns` are those that a table's header is recognised by."""
        for one in self._opened:
            files = (
                _file_records(part, known_columns) if isinstance(part, Path) else part.records(self.key)
                for part in one.parts
            )
            for record in islice(chain.from_iterable(map(_like_the_first, files)), one.max_records):
                record.in_mixture = self._is_mixture
                yield record


def as_reader(given: Any, key: str) -> Reader:
    return given if isinstance(given, Reader) else Reader(given, key)


def local_files(data: Data) -> list[Path]:
    """Every file of this machine that a job's `dataset` section reads. A source that cannot be opened has none."""
    files = [] if data.chat_template in TEMPLATE_WORDS else [Path(data.chat_template)]
    for key, given in (("dataset.train", data.train), ("dataset.eval", data.eval)):
        for item in given if isinstance(given, list) else [given]:
            if (source := _as_source(item)) and (path := Path(source.path)).is_absolute():
                with suppress(Refused):
                    files += files_under(path) if _is_saved_dataset(path) else _data_files(source, key)
    return [path for path in files if path.is_file()]


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 22), b""))


def _like_the_first(records: Iterator[RawRecord]) -> Iterator[RawRecord]:
    """A key that a JSON record lacks is null, as in a table, so that a lost prompt is not taken for another layout."""
    blank: dict[str, None] = {}
    for record in records:
        if isinstance(record.content, dict):
            blank = blank or dict.fromkeys(record.content)
            record.content = blank | record.content
        yield record


def _as_source(item: Any) -> Source | None:
    if isinstance(item, str | os.PathLike):
        return Source(path=item if isinstance(item, str) else os.path.abspath(item))
    return item if isinstance(item, Source) else None


def _open(source: Source, key: str) -> list[Any]:
    """Files, or a data set in memory."""
    path = Path(source.path)
    if "://" in source.path:
        raise Refused(f"{key}: {source.path} is a URL. Download the file, and give its path.")
    if not path.is_absolute():
        return [_load_from_hub(source, key)]
    if source.subset or source.revision or source.data_files or (source.split and not path.is_dir()):
        raise Refused(f"{key}: subset, revision and data_files are for hub data sets, and split also for folders.")
    if _is_saved_dataset(path):
        import datasets

        return [_pick_split(datasets.load_from_disk(source.path), source, key)]
    return _data_files(source, key)


def _is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _data_files(source: Source, key: str) -> list[Path]:
    path = Path(source.path)
    if path.is_dir():
        return _folder_files(path, source, key)
    found = [path] if path.exists() else [Path(name) for name in sorted(glob.glob(source.path, recursive=True))]
    if not (found := [match for match in found if match.is_file()]):
        raise Refused(f"{key}: there is no file {path}.")
    return found


def _load_from_hub(source: Source, key: str) -> Any:
    import datasets

    subset = source.subset or source.name
    try:
        loaded = datasets.load_dataset(
            source.path, subset, data_files=source.data_files, split=source.split, revision=source.revision
        )
    except Exception as error:  # datasets and its HTTP client raise many unrelated classes
        raise Refused(f"{key}: {source.path} is no file here, and not on the Hub: {first_line(error)}") from None
    dataset = _pick_split(loaded, source.model_copy(update={"split": None}), key)
    return dataset.select(range(min(source.max_rows, len(dataset)))) if source.max_rows else dataset


def _pick_split(loaded: Any, source: Source, key: str) -> Any:
    if not isinstance(loaded, dict):
        if source.split:
            raise Refused(f"{key}: {source.path} has no splits; remove split.")
        return loaded
    split = source.split or default_split(loaded, key)
    if split in loaded:
        return loaded[split]
    raise Refused(f"{key}: {source.path} has splits {', '.join(loaded)}. Choose one: {{path: ..., split: ...}}.")


def _folder_files(folder: Path, source: Source, key: str) -> list[Path]:
    """Every data file or, where names show splits, one split's: test records must not slip into training."""
    names = {path: path.relative_to(folder) for path in files_under(folder) if _DATA_FILE.search(path.name)}
    words = {
        path: set(re.split(r"[^a-z]+", str(name).lower()))
        for path, name in names.items()
        if not any(part.startswith(".") for part in name.parts)
    }
    if not words:
        raise Refused(f"{key}: {folder} holds no JSON, JSON Lines, CSV, TSV or Parquet file.")
    if not source.split and not any(found & _SPLIT_WORDS for found in words.values()):
        return list(words)
    for split in [source.split] if source.split else default_splits(key):
        if chosen := [path for path, found in words.items() if split.lower() in found]:
            if not source.split and (unnamed := [path for path, found in words.items() if not found & _SPLIT_WORDS]):
                raise Refused(f"{key}: {folder} has files named for splits, and {unnamed[0].name}. Give a glob.")
            return chosen
    raise Refused(f"{key}: no file in {folder} is named for that split. Give the files, or a glob.")


def _file_records(path: Path, known_columns: Collection[str]) -> Iterator[RawRecord]:
    match = _DATA_FILE.search(path.name)
    if not match:
        raise Refused(f"{path}: the name must end in .json, .jsonl, .csv, .tsv or .parquet. Save it as one of those.")
    kind = match.group(1).lower()
    try:
        if kind == "parquet":
            yield from parquet_records(path)
            return
        if path.suffix.lower() == ".zip" and len(zipfile.ZipFile(path).namelist()) != 1:
            raise Refused(f"{path}: a zip must hold exactly one file. Unpack it, and give the folder.")
        compression = fsspec.utils.infer_compression(path.name.lower())
        with fsspec.filesystem("file").open(
            os.fspath(path), "rt", compression=compression, encoding="utf-8-sig"
        ) as file:
            yield from (
                table_records(file, str(path), known_columns) if kind[1:] == "sv" else json_records(file, str(path))
            )
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise Refused(f"{path} is not UTF-8 text (near {near!r}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pyarrow.ArrowException) as error:
        raise Refused(f"{path} cannot be read: {first_line(error)}") from None
