"""The tools' data sets, as a job's sources. Each keeps its own columns, and all share one template."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from neuron_po.job.documents import Document, lookup
from neuron_po.job.importers.conversion import Conversion
from neuron_po.job.importers.trainer import as_list
from neuron_po.job.paths import FILE_ENDING

# Columns that are found with no mapping, so that data that an override names may be in any of these layouts.
_USUAL_COLUMNS = {
    "prompt": ("prompt", "instruction", "question", "query"),
    "response": ("completion", "response", "output", "answer"),
    "messages": ("messages", "conversations", "conversation"),
    "label": ("label", "kto_tag"),
    **{role: (role,) for role in ("chosen", "rejected", "system", "history", "tools", "text")},
}
# A job reads these columns wherever it finds them, and the tools do not.
_FOUND_ROLES = ("system", "context", "history", "tools", "weight")
# How turns may be spelled. Another speaker goes into dataset.speakers; another field must be renamed.
TURN_SPELLINGS = {
    "role": ("role", "from", "speaker", "author", "sender"),
    "content": ("content", "value", "text", "message"),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "bot", "model", "ai"),
    "reasoning": ("reasoning_content", "thinking", "reasoning"),
    "weight": ("weight", "train", "training", "trainable", "loss"),
    "system": ("system",),
    "tool": ("tool", "observation", "function", "function_response", "tool_response"),
    "function": ("function_call", "tool_call"),
}
_SPEAKERS = ("user", "assistant", "system", "tool")
_FILE_FORMATS = ("json", "csv", "parquet")
_SLICE_FROM_START = re.compile(r"(\w+)\[0?:(\d+)\]")


@dataclass
class DataSet:
    sources: list[Document]
    columns: dict[str, str | None] = field(default_factory=dict)
    template: str | None = None
    also_reads: tuple[str, ...] = ()
    """Roles whose column the tool reads though the config does not name it."""

    @property
    def unread(self) -> dict[str, None]:
        return dict.fromkeys(role for role in _FOUND_ROLES if role not in (*self.columns, *self.also_reads))


def sources(config: Conversion, key: str, path: str, files: object = None, **options: object) -> list[Document]:
    """What `load_dataset(path, data_files=files, **options)` reads. `key` is the one to name in a refusal."""
    options = {name.replace("name", "subset"): value for name, value in options.items() if value not in (None, "")}
    if not path:
        config.refuse(key, "needs a path", unless="dataset.train")
        return []
    if isinstance(files, dict):
        files = files.get(str(options.pop("split", "train")))
    names, path = [str(name) for name in as_list(files)], config.locate(path)
    if names and path in _FILE_FORMATS:
        paths = [config.locate(name) for name in names]
    elif os.path.isdir(path):
        paths = [os.path.join(path, name) for name in names] or [path]
    elif os.path.isabs(path) or FILE_ENDING.search(path) or path.startswith("."):
        paths = [path]
    else:
        return [{"path": path, **options} | ({"data_files": names} if names else {})]

    # To `datasets`, files are one split that is called train.
    split = str(options.pop("split", "train"))
    if first := _SLICE_FROM_START.fullmatch(split):
        split, options["max_rows"] = first[1], int(first[2])
    if "[" in split or (len(paths) > 1 and "max_rows" in options):
        config.refuse(
            key, "takes a slice of local files; only the first N records of one can be", unless="dataset.train"
        )
    if split != "train":
        options["split"] = split
    return [{"path": one, **options} for one in paths]


def set_sources(config: Conversion, ours: str, data_sets: list[DataSet], *theirs: str) -> None:
    """Call it after `set_layout`, which may give each source its columns."""
    found = [source for data_set in data_sets for source in data_set.sources]
    short = [source["path"] if len(source) == 1 else source for source in found]
    if short:
        config.set(ours, short[0] if len(short) == 1 else short, *theirs)


def set_weights(config: Conversion, key: str, data_sets: list[DataSet], weights: list[Any], epoch: str) -> None:
    """`epoch` says which source's end is the epoch's. Call it before `set_sources`."""
    if "dataset.train" in config.overrides:
        config.leave_out("replaced by dataset.train", key)
    elif len(weights) != len(data_sets) or None in weights:
        config.refuse(key, "needs a value for each data set")
    elif any(len(data_set.sources) > 1 for data_set in data_sets):
        config.refuse(key, "is not supported for a data set of several files: give their folder, or a glob")
    else:
        for data_set, weight in zip(data_sets, weights, strict=True):
            data_set.sources = [source | {"weight": weight} for source in data_set.sources]
        config.set("dataset.epoch", epoch, key)


def refuse_random_draw(config: Conversion, key: str) -> None:
    if config.has(key):
        why = "is not supported: it draws records at random. Give the data as dataset.train, with max_rows or a weight"
        config.refuse(key, why, unless="dataset.train")


def set_held_out_share(config: Conversion, key: str) -> None:
    share = config.number(key)
    if share >= 1:
        config.refuse(key, "counts records; give a fraction, as dataset.eval=0.05", unless="dataset.eval")
    elif share and "dataset.eval" not in config.origins:
        config.set("dataset.eval", share, key, remark="split by prompt, so other records are held out")
    config.leave_out("holds nothing out", key)


def set_layout(config: Conversion, key: str, data_sets: list[DataSet]) -> None:
    """Set the columns, for the job or else for each source, and the template, on which all must agree."""
    is_replaced = "dataset.train" in config.overrides
    mappings = [_unusual(one.columns) if is_replaced else one.columns | one.unread for one in data_sets]
    if any(mapping != mappings[0] for mapping in mappings):
        for data_set in data_sets:
            data_set.sources = [source | {"columns": data_set.columns | data_set.unread} for source in data_set.sources]
    elif mappings:
        config.set("dataset.columns", mappings[0], key, remark="null where the tool reads no such column")

    templates = sorted({data_set.template for data_set in data_sets if data_set.template})
    if len(templates) > 1:
        why = f"mixes the formats {' and '.join(templates)}; choose one with dataset.chat_template=..."
        config.refuse(key, why, unless="dataset.chat_template")
    elif templates:
        config.set("dataset.chat_template", templates[0], key)


def check_spelling(config: Conversion, key: str, meaning: str, spellings: object) -> None:
    """`key` says how the data spells a turn's role or content, or a speaker."""
    known = TURN_SPELLINGS.get(meaning, ())
    for word in (str(word) for word in as_list(spellings) if str(word).lower() not in known):
        # Speakers are named for all sources at once, so a name must not mean another role in any.
        speakers = lookup(config.job, "dataset.speakers") or {}
        is_taken = any(word.lower() in words for words in TURN_SPELLINGS.values())
        if meaning in _SPEAKERS and not is_taken and speakers.get(word, meaning) == meaning:
            config.set("dataset.speakers", speakers | {word: meaning}, *config.origins.get("dataset.speakers", ()), key)
        else:
            config.refuse(key, f"is not supported: in the data, rename {word} to {known[0] if known else meaning}")


def _unusual(columns: dict[str, str | None]) -> dict[str, str | None]:
    return {role: name for role, name in columns.items() if name not in _USUAL_COLUMNS.get(role, ())}
