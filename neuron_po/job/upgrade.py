"""What a job of format 1 meant by the keys that it leaves out. The rest of that format is in runs/migrate.py."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from neuron_po.job.data import NAMED_TEMPLATES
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
_LORA_LAYOUT = {"rank", "alpha", "expert_rank", "target_modules"}
_TABLES = ("lm_head", "embed_tokens", "embed_in", "embed_out", "word_embeddings", "wte", "shared")


def upgrade_job(document: Document) -> Document:
    """Write down what format 1 meant by each key that the job leaves out, or gives as null."""
    for key, value in old_defaults(lambda key: lookup(document, key)).items():
        if lookup(document, key) is None:
            assign(document, key, value)
    if isinstance(lora := document["lora"], dict):
        if document.get("adapter"):
            # The adapter's own layout won.
            document["lora"] = lora = {key: lora[key] for key in lora.keys() - _LORA_LAYOUT}
        elif "target_modules" in lora:
            lora["target_modules"] = old_targets(lora["target_modules"])
        has_named_template = lookup(document, "dataset.chat_template") in NAMED_TEMPLATES
        if str(lora.get("trainable_tokens", "auto")).lower() == "auto" and not has_named_template:
            # Tokens that look untrained were let through.
            lora["trainable_tokens"] = []
    return document | {"format_version": JOB_FORMAT}


def old_targets(targets: Any) -> Any:
    """A regular expression did not reach the embedding or the head."""
    paths = [parent + table for table in _TABLES for parent in ("", "model.", "transformer.", "gpt_neox.")]
    with suppress(re.error, TypeError):
        if targets not in _TABLES and any(re.fullmatch(targets, path) for path in paths):
            return f"(?!.*(?:{'|'.join(_TABLES)})$)(?:{targets})"
    return targets


def old_defaults(given: Callable[[str], Any]) -> dict[str, Any]:
    """`given` looks up a dotted key."""
    defaults = _OLD_DEFAULTS | {"merged_dtype": given("precision") or "auto"}
    if given("train.warmup_steps") is None and str(given("train.lr_scheduler_type")).lower() != "constant":
        defaults["train.warmup_ratio"] = 0.03
    return defaults
