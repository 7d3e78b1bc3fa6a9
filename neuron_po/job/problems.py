"""What to tell a user whose job does not validate: a sentence for each key, with a hint only where it would work."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from neuron_po.errors import Refused
from neuron_po.job.data import Labels, Source
from neuron_po.job.documents import Document
from neuron_po.job.importers import TOOLS_READ, counterparts
from neuron_po.job.keys import is_section, job_keys
from neuron_po.job.loss import OPTIONS
from neuron_po.job.on_policy import RewardSource
from neuron_po.job.schema import Job
from neuron_po.objectives import OBJECTIVES

LEAST_LIKENESS = 0.75
_MAIN_KEYS = {"dataset": "train", "loss": "type", "reference": "model", "rollout": "n"}
_ENTRIES: dict[str, type[BaseModel]] = {"dataset.train": Source, "dataset.eval": Source, "reward": RewardSource}
_KINDS = ("str", "int", "float", "bool")
_NAMED_KEY = re.compile(r"([a-z_]+(?:\.\w+)*): ")


def refuse_unread_format(document: Document) -> None:
    """Hints for single keys would only mislead someone who brought another kind of file."""
    sections = [value for value in document.values() if isinstance(value, dict)]
    unknown = [name for name in document if name not in Job.model_fields]
    if any("_component_" in section for section in sections):
        raise Refused(f"This is a torchtune config, which is not read. Give a job, or a config of {TOOLS_READ}.")
    if "type" not in document and len(unknown) > len(document) / 2:
        raise Refused(
            f"This is not a job, nor a config of {TOOLS_READ}: it has no `type`, and keys such as "
            f"{', '.join(unknown[:3])}. A job needs type, model and dataset.train."
        )


def describe(error: ValidationError, document: Document) -> list[str]:
    """A line for each key at fault, which begins with that key."""
    by_key: dict[str, list[ErrorDetails]] = defaultdict(list)
    for item in error.errors():
        parts = [str(part) for part in item["loc"]]
        starts = (".".join(parts[:length]) for length in range(1, len(parts)))
        by_key[next((start for start in starts if start in job_keys()), ".".join(parts))].append(item)

    lines = []
    for key, items in by_key.items():
        # Each branch of a union has its say. Those that took the value for another kind of thing mean nothing.
        fitting = [item for item in items if not item["type"].endswith(("_type", "_parsing"))]
        inner = [item for item in items if _path_within(key, item)]
        unknown = [item for item in items if item["type"] == "extra_forbidden"]
        told = unknown or inner or fitting or items
        sentences = dict.fromkeys(_sentence(key, item, document) for item in told)
        lines.append((f"{key}: " if key else "") + ("; " if unknown or inner else ", or ").join(sentences))
    return lines


def in_their_words(message: str, origins: Mapping[str, list[str]]) -> str:
    """A message that begins with a key of the job, about a config: it then begins with the config's keys."""
    found = _NAMED_KEY.match(message)
    if found is None:
        return message
    key = found[1]
    related = [ours for ours in origins if f"{key}.".startswith(f"{ours}.")] or [
        ours for ours in origins if ours.startswith(f"{key}.") and ours.rpartition(".")[2] in message
    ]
    theirs = dict.fromkeys(name for ours in related for name in origins[ours])
    inner = key.removeprefix(f"{related[0]}.") if related and key.startswith(f"{related[0]}.") else ""
    return f"{', '.join(theirs)}{inner and f' ({inner})'}: {message[found.end() :]}" if theirs else message


def _path_within(key: str, item: ErrorDetails) -> list[str]:
    """The keys inside a source that lead to the fault. The rest of the location names the branches of unions."""
    rest = item["loc"][key.count(".") + 1 :]
    if key not in _ENTRIES:
        return []
    return [part for part in rest if isinstance(part, str) and re.fullmatch(r"[a-z_]+", part) and part not in _KINDS]


def _sentence(key: str, item: ErrorDetails, document: Document) -> str:
    kind, given, name = item["type"], item["input"], str(item["loc"][-1]) if item["loc"] else ""
    if kind == "extra_forbidden" and key in _ENTRIES:
        known = list((Labels if "labels" in item["loc"][:-1] else _ENTRIES[key]).model_fields)
        near = _nearest(name, known)
        return f"a source has no key {name}; " + (f"did you mean {near}?" if near else f"use {', '.join(known)}")
    if kind == "extra_forbidden":
        return "; ".join(filter(None, ("unknown key", _hint(key, str(document.get("type")).strip().lower()))))
    if kind == "missing":
        return f"a source needs {name}" if key in _ENTRIES else "is required"
    if kind == "model_type" and is_section(key):
        return "must hold keys and values" + (f", such as {_MAIN_KEYS[key]}: ..." if key in _MAIN_KEYS else "")
    if kind == "model_type":
        return "should be keys and values"
    text = item["msg"].removeprefix("Value error, ").removeprefix("Input ")
    within = "" if name == "[key]" else ".".join(_path_within(key, item))
    return f"{within} {text}".strip() + ("" if isinstance(given, dict) else f" (got {_shown(given)})")


def _shown(value: Any) -> str:
    return "null" if value is None else str(value)[:60]


def _hint(key: str, job_type: str) -> str | None:
    """Our own key of that name; else the counterpart of another tool's key; else one of ours that is spelled alike."""
    section, _, name = key.lower().replace("-", "_").strip().rpartition(".")
    objective = OBJECTIVES.get(job_type)
    idle = {f"loss.{option}" for option in OPTIONS if objective and option not in objective.options}
    if section == "dataset" and name in Source.model_fields and name != "weight":
        return f"it belongs to a source, as in dataset.train: {{{'' if name == 'path' else 'path: ..., '}{name}: ...}}"

    by_name: dict[str, list[str]] = defaultdict(list)
    for known in dict.fromkeys([*job_keys(), *Job.model_fields]):
        by_name[known.rpartition(".")[2]].append(known)
    hint = None if name in by_name else counterparts.advice(name)
    if hint is None and (near := _nearest(name, by_name)):
        in_section = [known for known in by_name[near] if known.rpartition(".")[0] == section]
        hint = f"did you mean {' or '.join(in_section or by_name[near])}?"
    if hint and idle & set(re.findall(r"loss\.\w+", hint)):
        return f"a job of type {job_type} has no such option"
    return hint


def _nearest(name: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, 1, LEAST_LIKENESS)), None)
