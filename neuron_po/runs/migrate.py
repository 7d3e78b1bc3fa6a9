"""All that is known of format 1. Its jobs and runs are upgraded in memory as they are opened.

Two releases wrote it. The first (f96e137) kept no copy of the tokenizer, marked no export, listed its files without
digests, and cut a chat as if it were one text. A run of the second (ab0a54b) has `added_tokens` in its run.json.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from neuron_po.job.documents import Document, assign, lookup
from neuron_po.job.schema import JOB_FORMAT

_OLD_DEFAULTS = {
    "dataset.literal": True,
    "dataset.exact_split": True,
    "dataset.cut_to_row": True,
    "dataset.answers": 2,
    "dataset.tokenizer": "transformers",
    "ignore_files": ["*"],
    "lora.expert_rank": 0,
    "replay": False,
    "train.learning_rate": 5e-5,
}
_STEPS_IN_CARD = re.compile(r"^\| steps \| (\d+) \|$", re.MULTILINE)
_EDITABLE = ("README.md", "generation_config.json")


def upgrade_job(document: Document) -> Document:
    """Write down what format 1 meant by each key that the job leaves out, or gives as null."""
    for key, value in _old_defaults(lambda key: lookup(document, key)).items():
        if lookup(document, key) is None:
            assign(document, key, value)
    return document | {"format_version": JOB_FORMAT}


def _old_defaults(given: Callable[[str], Any]) -> dict[str, Any]:
    """`given` looks up a dotted key."""
    defaults = _OLD_DEFAULTS | {"merged_dtype": given("precision") or "auto"}
    if given("train.warmup_steps") is None and str(given("train.lr_scheduler_type")).lower() != "constant":
        defaults["train.warmup_ratio"] = 0.03
    return defaults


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
