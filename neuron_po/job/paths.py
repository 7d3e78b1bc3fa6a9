"""A job's relative paths, made absolute. Hub ids and URLs stay as they are."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from neuron_po.job.data import TEMPLATE_WORDS
from neuron_po.job.documents import Document, assign, lookup
from neuron_po.job.on_policy import FUNCTION_IN_FILE, FUNCTION_IN_MODULE, PYTHON_PREFIX

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?")
FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet|xlsx?|gz|bz2|xz|zst|zip)$", re.IGNORECASE)
_PATHS = ("output_dir", "cache_dir", "cache_remote")
_PATHS_OR_HUB_IDS = ("model", "adapter", "reference.model", "reference.adapter", "dataset.train", "dataset.eval")


def anchor(job: Document, base: Path) -> None:
    """Make every path of the job start from `base`."""
    for key in (*_PATHS, *_PATHS_OR_HUB_IDS):
        if value := lookup(job, key):
            assign(job, key, _absolute(value, base, may_be_hub_id=key in _PATHS_OR_HUB_IDS))

    if template := lookup(job, "dataset.chat_template"):
        word = str(template).lower()
        assign(job, "dataset.chat_template", word if word in TEMPLATE_WORDS else _absolute(template, base))

    if isinstance(function := lookup(job, "loss.function"), str):
        assign(job, "loss.function", _absolute_function(function, base))
    if job.get("reward"):
        job["reward"] = _absolute_reward(job["reward"], base)


def _absolute_function(value: str, base: Path) -> str:
    found = FUNCTION_IN_FILE.fullmatch(value)
    return f"{_absolute(found['file'], base)}:{found['name']}" if found else value


def _absolute_reward(value: Any, base: Path) -> Any:
    if isinstance(value, list):
        return [_absolute_reward(item, base) for item in value]
    if isinstance(value, dict) and "source" in value:
        return {**value, "source": _absolute_reward(value["source"], base)}
    if not isinstance(value, str) or value.startswith(PYTHON_PREFIX):
        return value
    if FUNCTION_IN_FILE.fullmatch(value) or FUNCTION_IN_MODULE.fullmatch(value):
        return _absolute_function(value, base)
    return _absolute(value, base, may_be_hub_id=True)


def _absolute(value: Any, base: Path, may_be_hub_id: bool = False) -> Any:
    if isinstance(value, list):
        return [_absolute(item, base, may_be_hub_id) for item in value]
    if isinstance(value, dict) and "path" in value:
        return {**value, "path": _absolute(value["path"], base, may_be_hub_id)}
    if not isinstance(value, str) or not value or "://" in value:
        return value
    path = os.path.normpath(base / os.path.expanduser(value))
    if os.path.exists(path) or os.path.isabs(os.path.expanduser(value)):
        return path
    if may_be_hub_id and _HUB_ID.fullmatch(value) and not FILE_ENDING.search(value):
        return value
    if may_be_hub_id and re.search(r"[*?[]", value):
        return os.path.join(glob.escape(str(base)), value)
    return path
