"""Data that a command is given beside a run: a set to evaluate on, prompts, or answers to rank."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from neuron_po.data.formats.columns import known_columns
from neuron_po.data.sources.raw import RawRecord, column_key
from neuron_po.data.sources.snapshots import Snapshot, write_snapshot
from neuron_po.data.sources.sources import Reader
from neuron_po.job import Job, documents, load_job
from neuron_po.job.data import Source, Sources
from neuron_po.runs.s3.fetching import local_inputs

ROWS_SEARCHED_FOR_A_COLUMN = 1000
_READING_KEYS = {"columns", "system", "chat_template_kwargs", "overlong", "truncation_mode"}


@dataclass
class DataSource:
    """Its fields are JSON, so that it can be handed to other ranks."""

    key: str
    """What messages call it. Of a source with splits, a key that ends in `train` takes that one."""
    sources: Any = None
    """As `dataset.train` would hold them, with local paths."""
    snapshot: str | None = None
    given: Any = None
    """`sources` with their URLs."""

    @classmethod
    def of(cls, data: Any, key: str, scratch: Path) -> "DataSource":
        """`data` is whatever a job or `train` takes. What is in memory is written down under `scratch`."""
        if isinstance(data, str) and data.startswith(("{", "[")) and not os.path.exists(data):
            data = documents.parse(data, key)
        if not _names_sources(data):
            return cls(key, snapshot=str(write_snapshot(data, Path(tempfile.mkdtemp(dir=scratch), "rows"), key).path))
        job = load_job({"type": "sft", "model": "any", "dataset": {"train": data}})
        given, local = (one.dataset.model_dump(mode="json")["train"] for one in (job, local_inputs(job)))
        return cls(key, local, given=given)

    @cached_property
    def _parsed(self) -> Any:
        return self.sources and TypeAdapter(Sources).validate_python(self.sources)

    @cached_property
    def reader(self) -> Reader:
        return Reader(Snapshot(Path(self.snapshot)) if self.snapshot else self._parsed, self.key)

    def rows(self, job: Job) -> Iterator[RawRecord]:
        return self.reader.records(known_columns(job.dataset))

    def is_data_of(self, job: Job) -> bool:
        return (
            self.given is not None
            and self.given in job.dataset.model_dump(mode="json", include={"train", "eval"}).values()
        )

    def as_data_of(self, job: Job, columns: Mapping[Any, str | None] | None = None) -> Job:
        """The job, reading all of this: nothing is held out, and repeats stay."""
        columns = job.dataset.columns if columns is None else columns
        changes = {"train": self._parsed, "eval": None, "drop": [], "columns": columns}
        return job.model_copy(update={"dataset": job.dataset.model_copy(update=changes)})

    def fitting_columns(self, job: Job) -> dict[Any, str | None]:
        """A run's `dataset.columns` describe its own data. Of them, those that this data has too."""
        rows = islice(self.rows(job), ROWS_SEARCHED_FOR_A_COLUMN)
        present = {column_key(name) for row in rows if isinstance(row.content, dict) for name in row.content}
        return {
            role: name
            for role, name in job.dataset.columns.items()
            if name is None or not present.isdisjoint({column_key(name), column_key(name).partition(".")[0]})
        }


def _names_sources(data: Any) -> bool:
    first = data[0] if isinstance(data, list | tuple) and data else data
    is_source = isinstance(first, Mapping) and "path" in first and set(first) <= set(Source.model_fields)
    return is_source or isinstance(first, str | os.PathLike)


def reading_settings(job: Job) -> dict[str, Any]:
    """What changes a row's tokens without showing in the row that is written."""
    values = job.dataset.model_dump(mode="json", include=_READING_KEYS)
    return {f"dataset.{key}": value for key, value in values.items()}
