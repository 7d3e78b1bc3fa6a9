"""A record holds all that changes a graph, and nothing of the data or the user. Its hash is the key."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

Record = dict[str, Any]


def serialize(record: Record) -> str:
    return json.dumps(record, sort_keys=True)


def key_of(record: Record) -> str:
    """As the public Neuron cache computes it."""
    return hashlib.sha512(serialize(record).encode()).hexdigest()[:20]


def differences(cached: Record, asked: Record) -> list[str]:
    ours, theirs = dict(_leaves(asked)), dict(_leaves(cached))
    return [
        f"cached at {name.removeprefix('neuron.')} {theirs.get(name, 'unset')}; you asked for {ours.get(name, 'unset')}"
        for name in sorted(ours.keys() | theirs.keys())
        if ours.get(name) != theirs.get(name)
    ]


def _leaves(record: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, separators=(",", ":"))
