"""Records of Parquet files, and what the features of a `datasets` table say that its values mean."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from neuron_po.data.sources.raw import ClassName, RawRecord

BATCH_RECORDS = 256
BINARY = {"bytes": "not text"}
"""Stands for an image or a sound, which is never decoded."""
Decoder = Callable[[Any], Any]


def binary_columns(schema: pyarrow.Schema) -> list[str]:
    return [field.name for field in schema if "binary" in str(field.type)]


def parquet_records(path: Path) -> Iterator[RawRecord]:
    file = pyarrow.parquet.ParquetFile(path)
    about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    decode = decoder(about.get("info", {}).get("features"), json_as_text=True)
    binary = dict.fromkeys(binary_columns(file.schema_arrow), BINARY)
    columns = [name for name in file.schema_arrow.names if name not in binary]
    number = 0
    for batch in file.iter_batches(BATCH_RECORDS, columns=columns):
        size = batch.nbytes // max(len(batch), 1)
        for content in batch.to_pylist():
            yield RawRecord(
                f"{path}, record {number}", (decode(content) if decode else content) | binary, size, from_arrow=True
            )
            number += 1


def decoder(feature: Any, json_as_text: bool = False) -> Decoder | None:
    """What turns a stored value into the one that is meant, or None where they are the same.

    `feature` is as `Features.to_dict` writes it.
    """
    if isinstance(feature, list):
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return None
    kind = feature.get("_type")
    if kind == "ClassLabel":
        return lambda value: _class_name(value, feature["names"])
    if kind == "Json" and json_as_text:
        return lambda value: json.loads(value) if isinstance(value, str) else value
    if isinstance(kind, str):
        each = decoder(feature.get("feature"), json_as_text)
        return each and (lambda value: [each(item) for item in value] if isinstance(value, list) else value)
    fields = {name: decode for name, inner in feature.items() if (decode := decoder(inner, json_as_text))}

    def decode_fields(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: fields[name](item) if name in fields else item for name, item in value.items()}

    return decode_fields if fields else None


def _class_name(value: Any, names: list[str]) -> Any:
    if type(value) is not int or value >= len(names):
        return value
    if value < 0:  # how datasets writes "no label"
        return None
    name = ClassName(names[value])
    name.number = value
    return name
