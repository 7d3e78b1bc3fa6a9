"""Changes to a job, given on the command line or from Python."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from neuron_po.errors import Refused
from neuron_po.job import documents
from neuron_po.job.keys import is_section

Overrides = str | Mapping[str, Any] | Iterable["Overrides"]
"""A `dotted.key=value` string with a YAML value, a dict with dotted or nested keys, or a list of these."""

OPTIONAL_SECTIONS = ("rollout", "reference")
"""Having one at all has a meaning, so `rollout={}` is an override."""
_FOLDERS = ("output_dir", "cache_dir")


def assignments(overrides: Overrides | None) -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value, in order. A later one wins."""
    if isinstance(overrides, str):
        yield _parse(overrides)
    elif isinstance(overrides, Mapping):
        yield from flatten(documents.plain(overrides, "The overrides"))
    elif isinstance(overrides, Iterable):
        for override in overrides:
            yield from assignments(override)
    elif overrides is not None:
        raise Refused(f"{overrides!r} is not an override. Give a dict, or strings such as train.learning_rate=5e-5.")


def overridden_keys(overrides: Overrides | None) -> list[str]:
    """The dotted keys that the overrides set, each once. `train={seed: 1}` sets train.seed."""
    return list(dict.fromkeys(key for key, _ in flatten(dict(assignments(overrides)))))


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise Refused(f"{override!r} is not an override. Write key=value, such as train.learning_rate=5e-5.")
    # To YAML a glob's leading star is an alias, and a folder called 2026 is a number.
    if text.startswith("*") or (key in _FOLDERS and text != "null"):
        return key, text.strip("'\"")
    # In prose, a colon or a # is no YAML.
    if key == "dataset.system" and text != "null" and not text.startswith(("'", '"')):
        return key, text or None
    return key, documents.parse(text, f"The override of {key}")


def flatten(values: documents.Document, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A dict for a section changes the keys that it names. A dict for one key, such as dataset.train, is its value."""
    for name, value in values.items():
        key = prefix + name
        if key in OPTIONAL_SECTIONS and value == {}:
            yield key, value
        elif isinstance(value, dict) and is_section(key):
            yield from flatten(value, f"{key}.")
        else:
            yield key, value
