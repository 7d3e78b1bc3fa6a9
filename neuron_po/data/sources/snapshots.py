"""Data given from Python, written down once as JSON Lines.

The file is what is digested, tokenized and handed to other ranks, so all see the same records, whatever a transform
would yield the next time.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

from neuron_po import console
from neuron_po.data.sources.arrow import BATCH_RECORDS, BINARY, binary_columns, decoder
from neuron_po.data.sources.raw import TOO_DEEP, RawRecord, as_object
from neuron_po.errors import Refused


@dataclass(frozen=True)
class _Header:
    from_arrow: bool = False
    features: dict[str, Any] | None = None


@dataclass(frozen=True)
class Snapshot:
    """A file that `write_snapshot` made. It serves wherever the data itself would."""

    path: Path

    def records(self, name: str) -> Iterator[RawRecord]:
        with self.path.open(encoding="ascii") as file:
            header = _Header(**json.loads(next(file)))
            decode = decoder(header.features)
            for number, line in enumerate(file):
                content = json.loads(line)
                content = as_object(decode(content) if decode else content)
                yield RawRecord(f"{name}, record {number}", content, len(line), from_arrow=header.from_arrow)


def write_snapshot(data: Any, path: Path, key: str) -> Snapshot:
    """`data` is a Dataset, a DatasetDict, a DataFrame or a list of dicts; `key` is dataset.train or dataset.eval."""
    header, records = _records_of(data, key)
    with path.open("w", encoding="ascii") as file:
        print(json.dumps(asdict(header), default=str), file=file)
        for number, record in enumerate(records):
            try:
                print(json.dumps(record, default=_plain), file=file)
            except (TypeError, ValueError, RecursionError) as error:
                problem = TOO_DEEP if isinstance(error, RecursionError) else error
                raise Refused(f"{key}, record {number}: {problem}") from None
    return Snapshot(path)


def default_splits(key: str) -> tuple[str, ...]:
    return ("train", "training") if key.endswith("train") else ("validation", "valid", "val", "dev", "eval", "test")


def default_split(splits: Iterable[str], key: str) -> str | None:
    names = list(splits)
    return names[0] if len(names) == 1 else next((name for name in default_splits(key) if name in names), None)


def _records_of(data: Any, key: str) -> tuple[_Header, Iterable[Any]]:
    if isinstance(data, Mapping) and data and all(map(_is_dataset, data.values())):
        data = _split_of(data, key)
    if _is_dataset(data):
        return _Header(from_arrow=True, features=data.features.to_dict()), _dataset_records(data)
    if hasattr(data, "itertuples"):
        if data.columns.has_duplicates:
            raise Refused(f"{key}: the DataFrame has column {data.columns[data.columns.duplicated()][0]!r} twice.")
        # pandas gives Arrow's lists as arrays.
        from_arrow = any(isinstance(cell, np.ndarray) for cell in data.head(1).to_numpy().flat)
        records = (dict(zip(map(str, data.columns), cells, strict=True)) for cells in data.itertuples(False, None))
        return _Header(from_arrow), map(_without_nan, records)
    if isinstance(data, list | tuple):
        return _Header(), map(_without_nan, data)
    raise Refused(
        f"{key}: needs a datasets.Dataset or DatasetDict, a DataFrame or a list of dicts, not a {type(data).__name__}."
    )


def _is_dataset(data: Any) -> bool:
    # By its looks: importing datasets takes a second.
    return hasattr(data, "features") and hasattr(data, "num_rows")


def _split_of(splits: Mapping[str, Any], key: str) -> Any:
    name = default_split(splits, key)
    if name is None or (len(splits) == 1 and name in default_splits("train") and not key.endswith("train")):
        raise Refused(f"{key}: the DatasetDict has splits {', '.join(splits)}. Pass the one to use.")
    if len(splits) > 1:
        console.say(f"{key}: using the split {name}, of {', '.join(splits)}.")
    return splits[name]


def _dataset_records(dataset: Any) -> Iterator[Any]:
    shown = dataset.format
    if shown["type"] == "custom":
        yield from dataset
        return
    # Other formats change only the containers of the same values, and batches are several times faster.
    columns = dataset.column_names if shown["output_all_columns"] else shown["columns"]
    binary = {name: BINARY for name in binary_columns(dataset.data.schema) if name in columns}
    for batch in dataset.with_format(None, columns=[name for name in columns if name not in binary]).iter(
        BATCH_RECORDS
    ):
        for cells in zip(*batch.values(), strict=True):
            yield dict(zip(batch, cells, strict=True)) | binary


def _without_nan(record: Any) -> Any:
    """pandas writes NaN in an empty cell."""
    if not isinstance(record, Mapping):
        return record
    return {name: None if isinstance(cell, float) and math.isnan(cell) else cell for name, cell in record.items()}


def _plain(value: Any) -> Any:
    """What JSON holds for a value that it has no type for."""
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    kind = type(value).__name__
    if kind in ("NAType", "NaTType"):
        return None
    if isinstance(value, Decimal):
        return float(value)
    # In an object, so that it cannot pass for text.
    return {kind: str(value) if isinstance(value, date | UUID) else None}
