"""A job's examples as a run keeps them: read back with no source, no tokenizer and none of today's rules.

This is a stored format. A folder holds `examples.json`, and NumPy files for each part (`train`, and `eval` where
that has sources of its own):

    PART.tokens.npy       each example's prompt, then its answers, uncut; a token that is context only is `~id`
    PART.examples.npy     one `_EXAMPLE` for each example, dropped ones too
    PART.answers.npy      one `_ANSWER` for each answer, in the examples' order
    PART.turns.npy        one `_TURN` for each turn of a prompt, in the examples' order
    PART.cut_prompts.npy  what is left of each prompt that was cut, in the examples' order
    PART.columns.npy      for each prompt that has no answers, {record, is_plain} as JSON, in the examples' order
"""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import Examples
from neuron_po.data.selection import Selection
from neuron_po.data.sources.sources import Reader
from neuron_po.data.tokenize.entries import ANSWER, ENTRY, SPAN, Tally, starts_of
from neuron_po.data.tokenize.store import Store
from neuron_po.errors import Refused, first_line
from neuron_po.files import digest_files, digest_json, read_json, replacing, write_json
from neuron_po.job import Job

VERSION = 1
INDEX = "examples.json"
_PARTS = ("train", "eval")
_TABLES = ("tokens", "examples", "answers", "turns", "cut_prompts", "columns")
_EXAMPLE = np.dtype(
    [
        ("row", "<i8"),  # the record's number in its part
        ("source", "<i4"),
        ("side", "i1"),  # 0 trained on, 1 held out, -1 dropped
        ("prompt", "<i4"),  # tokens
        ("prompt_limit", "<i4"),
        ("cut_prompt", "<i4"),  # tokens in `cut_prompts`; a cut by whole turns may keep fewer than the limit
        ("answers", "<i4"),
        ("spans", "<i4"),
        ("shared", "<i4"),
        ("bos", "<i4"),
        ("markers", "<i4"),
        ("value", "<f8"),
        ("weight", "<f8"),
        ("group", "<u8"),
        ("prompt_hash", "<u8"),
        ("text_hash", "<u8"),
        ("options_hash", "<u8"),
        ("bytes", "<i4"),  # in `columns`
    ]
)
_ANSWER = np.dtype(
    [
        ("length", "<i4"),
        ("kept", "<i4"),
        ("rank", "<i2"),
        ("place", "<i2"),
        ("unscored", "<i4"),
        ("hash", "<u8"),
        ("text_hash", "<u8"),
    ]
)
_TURN = np.dtype([("start", "<i4"), ("end", "<i4"), ("opens_exchange", "?")])


def save_examples(examples: Examples, folder: Path) -> list[Path]:
    """Return the files. The index is written last, so a folder that has one is whole."""
    parts, written = {}, []
    for place, (part, store) in enumerate(zip(_PARTS, examples.stores, strict=False)):
        digests = {}
        for name, table in zip(_TABLES, _tables(examples, place), strict=True):
            written.append(path := folder / f"{part}.{name}.npy")
            with replacing(path) as scratch, scratch.open("wb") as file:
                np.save(file, table, allow_pickle=False)
            digests[name] = digest_files([path])
        parts[part] = {
            "files": digests,
            "names": store.names,
            "weights": store.weights,
            "tallies": [vars(tally) for tally in store.tallies],
            "dropped": examples.dropped[place],
        }
    about = {"is_split": examples.is_split, "limits": asdict(examples.limits), "parts": parts}
    write_json(folder / INDEX, {"version": VERSION} | about)
    return [*written, folder / INDEX]


def _tables(examples: Examples, place: int) -> tuple[np.ndarray, ...]:
    store, numbers = examples.stores[place], np.flatnonzero(examples.store_of == place)
    entries, answers = _by_name(store.entries, _EXAMPLE), _by_name(store.answers, _ANSWER)
    entries["side"], entries["prompt_limit"] = examples.selection.sides[numbers], examples.prompts[numbers]
    answers["kept"] = examples.answers[numbers][examples.ranks[numbers] >= 0]
    is_cut = (entries["prompt_limit"] < entries["prompt"]) & (entries["side"] >= 0)
    cut = [examples[number].prompt for number in numbers[is_cut]]
    entries["cut_prompt"][is_cut] = [len(prompt) for prompt in cut]
    cut_prompts = np.concatenate([store.ids[:0], *cut])
    return store.ids, entries, answers, _by_name(store.spans, _TURN), cut_prompts, store.columns


def open_examples(folder: Path, job: Job) -> Examples:
    try:
        index = read_json(folder / INDEX)
        if index["version"] > VERSION:
            raise Refused(f"{folder} was written by a later release. Upgrade neuron-po.")
        parts = list(index["parts"].values())
        tables = [_read_part(folder, part, about["files"]) for part, about in index["parts"].items()]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Refused(f"The examples in {folder} cannot be read: {first_line(error)}") from None
    entries, answers, cut = (
        np.concatenate([part[name] for part in tables]) for name in ("examples", "answers", "cut_prompts")
    )
    selection = Selection(
        sides=entries["side"],
        prompts=entries["prompt_limit"],
        answers=answers["kept"],
        dropped=[about["dropped"] for about in parts],
        is_split=index["is_split"],
        cut_prompts=(cut, np.concatenate([[0], np.cumsum(entries["cut_prompt"])])),
    )
    stores = [_store(part, about) for part, about in zip(tables, parts, strict=True)]
    return Examples(job, stores, _known_fields(LengthLimits, index["limits"]), selection=selection)


def _read_part(folder: Path, part: str, digests: dict[str, str]) -> dict[str, np.ndarray]:
    paths = {name: folder / f"{part}.{name}.npy" for name in _TABLES}
    for name, path in paths.items():
        if digest_files([path]) != digests[name]:
            raise ValueError(f"{path.name} is damaged")
    return {name: np.asarray(np.load(path, mmap_mode="r", allow_pickle=False)) for name, path in paths.items()}


def _store(tables: dict[str, np.ndarray], about: dict[str, Any]) -> Store:
    entries, answers = _by_name(tables["examples"], ENTRY), _by_name(tables["answers"], ANSWER)
    entries["first_answer"], entries["first_span"] = starts_of(entries["answers"]), starts_of(entries["spans"])
    entries["first_byte"] = starts_of(entries["bytes"])
    entries["start"] = (
        starts_of(entries["prompt"]) + starts_of(np.append(answers["length"], 0))[entries["first_answer"]]
    )
    tallies = [_known_fields(Tally, tally) for tally in about["tallies"]]
    arrays = tables["tokens"], entries, answers, _by_name(tables["turns"], SPAN), tables["columns"]
    return Store(*arrays, tallies, about["names"], about["weights"], reused=True)


def source_digest(reader: Reader) -> str:
    """Of the contents alone, so that the files may move."""
    return digest_json(
        [
            [[digest_files([part if isinstance(part, Path) else part.path]) for part in parts], most]
            for parts, most in reader.sources
        ]
    )


def _by_name(table: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A field that `table` lacks is 0."""
    converted = np.zeros(len(table), dtype)
    for name in set(dtype.names or ()) & set(table.dtype.names or ()):
        converted[name] = table[name]
    return converted


def _known_fields(cls: Any, stored: dict[str, Any]) -> Any:
    return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})
