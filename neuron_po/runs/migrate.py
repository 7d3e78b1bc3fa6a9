"""Runs of format 1, which are upgraded in memory as they are opened. Their jobs' defaults are in job/upgrade.py.

Two releases wrote it. The first (f96e137) kept no copy of the tokenizer, marked no export, listed its files without
digests, and cut a chat as if it were one text. A run of the second (ab0a54b) has `added_tokens` in its run.json.
"""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.files import digest_json, read_json
from neuron_po.job.upgrade import old_defaults, old_targets

if TYPE_CHECKING:
    # The command line imports this file, and must not wait for NumPy or transformers.
    from neuron_po.data.examples import Examples

_STEPS_IN_CARD = re.compile(r"^\| steps \| (\d+) \|$", re.MULTILINE)
_EDITABLE = ("README.md", "generation_config.json")


@dataclass
class Format1:
    """What only this file reads of a run's record."""

    data_digests: dict[str, str | None]
    is_of_first_release: bool


def upgrade_record(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The contents of a run.json. Such a run keeps no examples until it is resumed."""
    if stored["format_version"] != 1:
        return stored
    identity, added = dict(stored["identity"]), stored.get("added_tokens")
    digests = {key: identity.pop(key) for key in ("dataset.train", "dataset.eval")}
    if "lora.target_modules" in identity:
        identity["lora.target_modules"] = old_targets(identity["lora.target_modules"])
    defaults = old_defaults(identity.get)
    # Where a schedule took no warm-up ratio, one of 0 was written down.
    defaults.setdefault("train.warmup_ratio", 0.0)
    return stored | {
        "kept": {"max_example_tokens": stored["kept"]["row"]} | stored["kept"],
        "identity": defaults | identity,
        "chats": _was_trained_on_chats(folder),
        "added_tokens": added or [],
        "left_out": [key for key, value in defaults.items() if identity.get(key, value) == value],
        "format_1": Format1(digests, is_of_first_release=added is None),
    }


def _was_trained_on_chats(folder: Path) -> bool:
    """Only the report's description of the data tells. A run has that from its first checkpoint on."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return any("chat turns" in layout for layout in read_json(folder / "insights.json")["data"]["layouts"])
    return False


def rebuild_examples(run: Format1, read_today: "Examples", location: str) -> "Examples":
    """The run's examples, from its data as the upgraded job reads it. Refused unless they are exactly the same."""
    examples = _cut_as_plain_text(read_today) if run.is_of_first_release else read_today
    own = [_data_digest(examples, place) for place in range(len(examples.stores))]
    found = {"dataset.train": own[0], "dataset.eval": digest_json([own[1] if own[1:] else None, len(examples.eval)])}
    if changed := [key for key, digest in found.items() if digest != run.data_digests[key]]:
        raise Refused(
            f"{location} holds a run of another job: {changed[0]} has other contents. The data now gives other tokens "
            "than the run began with, and an earlier release, which kept no copy of them, began it. Restore the data, "
            "tokenizer and template. If they are unchanged, finish the run with that release, train on from it in "
            f"another output_dir with adapter={shlex.quote(location)}, or start again with --overwrite."
        )
    return examples


def _cut_as_plain_text(examples: "Examples") -> "Examples":
    """With no turns to go by, a cut takes a prompt's first or last tokens, the template's markers among them."""
    stores = [replace(store, entries=store.entries.copy()) for store in examples.stores]
    for store in stores:
        store.entries["spans"] = store.entries["markers"] = 0
    return type(examples)(examples.job, stores, examples.limits)


def _data_digest(examples: "Examples", place: int) -> str:
    """Of a store's token ids, and of a table with a line for each example."""
    import numpy as np

    store, slots = examples.stores[place], examples.job.dataset.answers or 2

    def by_slot(name: str, absent: int, dtype: str) -> np.ndarray:
        table = np.full((len(store.entries), slots), absent, dtype)
        table[np.arange(slots) < store.entries["answers"][:, None]] = store.answers[name]
        return table

    head = [("row", "<i8"), ("start", "<i8"), ("prompt", "<i4"), ("answers", "<i4", slots), ("shared", "<i4")]
    tail = [("bos", "<i4"), ("value", "<f8"), ("prompt_hash", "<u8"), ("answer_hashes", "<u8", slots)]
    entries = np.zeros(len(store.entries), np.dtype([*head, *tail]))
    for name in ("row", "start", "prompt", "shared", "bos", "value", "prompt_hash"):
        entries[name] = store.entries[name]
    entries["answers"] = by_slot("length", 0, "<i4")
    entries["answer_hashes"] = by_slot("hash", xxhash.xxh3_64_intdigest(b""), "<u8")
    digest = xxhash.xxh3_128(store.ids.data)
    digest.update(entries.tobytes())
    # Weights, groups, ranks and cuts by turns counted only where they occurred.
    weights, groups, ranks = store.entries["weight"], store.entries["group"], by_slot("rank", -1, "<i2")
    in_use = ((weights, (weights != 1).any()), (groups, groups.any()), (ranks, slots > 2))
    beyond = [xxhash.xxh3_64_hexdigest(column.tobytes()) for column, is_used in in_use if is_used]
    is_cut = (examples.prompts < examples.uncut[0])[examples.store_of == place]
    if examples.overlong != "drop" and store.entries["spans"][is_cut].any():
        beyond.append("cut by turns")
    return digest_json([digest.hexdigest(), beyond]) if beyond else digest.hexdigest()


def added_tokens(run: Format1 | None, recorded: list[int], model_size: Callable[[], int], own_size: int) -> list[int]:
    """Where they were not recorded, they are the ids past those of the model's own tokenizer."""
    return list(range(model_size(), own_size)) if run and run.is_of_first_release else recorded


def warn_if_rope_was_misread(run: Format1 | None, model: str, settings: dict[str, Any]) -> None:
    """The first release left config.json to transformers, and did not record which version that was."""
    from neuron_po.model.describe.config_compat import rope_is_misread_before_5

    if run and run.is_of_first_release and rope_is_misread_before_5(settings):
        console.warn(
            f"transformers 4.57 misreads the RoPE of {model}, and the release that began this run did not correct "
            "that. If it ran on 4.57, as on a trn1, it trained another model: start again with --overwrite."
        )


def may_use_jobs_tokenizer(run: Format1 | None, folder: Path) -> bool:
    """Until its first export, a run of the first release has neither a copy of its tokenizer nor a digest of it."""
    if run:
        console.warn(f"{folder} holds no copy of its tokenizer, so the job's is used. `train` checks and copies it.")
    return run is not None


def upgrade_ledger(names: list[str]) -> dict[str, list[str] | None]:
    return dict.fromkeys(names)


def upgrade_insights(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"data": {"work": None} | stored["data"]}


def steps_of_unmarked_export(export: Path) -> int | None:
    """Its card says how far the run had come."""
    with suppress(OSError, ValueError):
        if found := _STEPS_IN_CARD.search((export / "README.md").read_text(encoding="utf-8")):
            return int(found[1])
    return None


def possibly_edited(folder: Path, ledger: dict[str, list[str] | None], trained_steps: int) -> list[str]:
    """Without digests an edit cannot be seen, so what people edit in an export stays while it is of this step."""
    unknown = [folder / name for name, digests in ledger.items() if digests is None]
    return [
        path.relative_to(folder).as_posix()
        for path in unknown
        if path.name in _EDITABLE and path.is_file() and steps_of_unmarked_export(path.parent) in (None, trained_steps)
    ]
