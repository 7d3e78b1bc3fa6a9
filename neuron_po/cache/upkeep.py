"""Listing, verifying and pruning a cache root."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from neuron_po.cache.registry import Entry, Registry
from neuron_po.errors import Refused
from neuron_po.files import remove_under

# The compiler's locks name no process, and its longest compiles take about an hour.
STALE_LOCK_SECONDS = 3 * 3600
DAY = 86_400


def summary(entry: Entry) -> dict[str, Any]:
    neuron, manifest = entry.record.get("neuron") or {}, entry.manifest
    state = "newer format" if entry.newer else "incomplete" if entry.faults(deep=False) else "cached"
    return {
        "key": entry.key,
        "model": entry.model,
        "compiler": entry.folder.name,
        "objective": neuron.get("objective"),
        "shape": neuron.get("shape"),
        "precision": neuron.get("precision"),
        "tensor_parallel_size": neuron.get("tensor_parallel_size"),
        "graphs": len(manifest.graphs) if manifest else None,
        "bytes": sum(digest.size for digest in manifest.files.values()) if manifest else None,
        "state": state if entry.is_ours else "optimum-neuron",
    }


def select(registry: Registry, key: str) -> list[Entry]:
    """By a key, or the start of one."""
    found = [entry for entry in registry.entries() if entry.key.startswith(key)]
    if len({entry.key for entry in found}) != 1:
        raise Refused(f"{'Several keys start' if found else 'No key starts'} with {key!r} in {registry.root}.")
    return found


def show(registry: Registry, key: str) -> dict[str, Any]:
    entry = select(registry, key)[0]
    manifest = entry.manifest.model_dump() if entry.manifest else None
    return summary(entry) | {"path": entry.name, "record": entry.record, "manifest": manifest}


def _locks(registry: Registry, stale: bool) -> list[Path]:
    locks = sorted(registry.root.glob("*/MODULE_*/*.lock"))
    return [lock for lock in locks if (time.time() - lock.stat().st_mtime > STALE_LOCK_SECONDS) == stale]


def verify(registry: Registry, repair: bool) -> dict[str, Any]:
    """Repairing removes what is damaged, so that the next precompile or pull makes it again."""
    with registry.lock() if repair else contextlib.nullcontext():
        entries = [entry for entry in registry.entries() if entry.is_ours and not entry.newer]
        problems: dict[Path, str] = {}
        remove = []
        for entry in entries:
            if faults := entry.faults():
                problems |= faults
                markers = [marker for path in faults for marker in path.parent.glob("*.done")]
                remove += [entry.manifest_path, entry.root / entry.name, *markers, *faults]
        failures = [log for log in registry.root.glob("*/MODULE_*/model.log") if not log.with_suffix(".done").exists()]
        leftovers = dict.fromkeys(failures, "cached failure") | dict.fromkeys(
            _locks(registry, stale=True), "stale lock"
        )
        if repair:
            _remove(registry, [*remove, *leftovers])
    listed = [
        {"path": str(path.relative_to(registry.root)), "problem": kind} for path, kind in (problems | leftovers).items()
    ]
    return {"records": len(entries), "problems": listed, "repaired": repair and bool(listed)}


def prune(
    registry: Registry, keys: list[str], older_than: float | None, keep: int | None, dry_run: bool
) -> dict[str, Any]:
    """Remove incomplete records and those selected, with the files that only they need."""
    with contextlib.nullcontext() if dry_run else registry.lock():
        ours = [entry for entry in registry.entries() if entry.is_ours]
        if newer := next((entry.newer for entry in ours if entry.newer), None):
            raise newer
        complete = [entry for entry in ours if not entry.faults(deep=False)]
        complete.sort(key=lambda entry: -entry.manifest_path.stat().st_mtime)
        named = {entry.key for key in keys for entry in select(registry, key)}
        oldest = time.time() - older_than * DAY if older_than is not None else 0
        busy = {lock.parent for lock in _locks(registry, stale=False)}
        kept = [
            entry
            for entry in complete[:keep]
            if entry.key not in named and entry.manifest_path.stat().st_mtime >= oldest
        ]
        kept += [entry for entry in ours if any(path.parent in busy for path in _files(entry))]
        gone = [entry for entry in ours if entry not in kept]
        needed = {path for entry in kept for path in _files(entry)}
        needed |= {entry.folder / name for entry in ours if entry.manifest for name in entry.manifest.borrowed}
        files = [path for path in dict.fromkeys(path for entry in gone for path in _files(entry)) if path not in needed]
        size = sum(path.stat().st_size for path in files if path.exists())
        if not dry_run:
            _remove(
                registry, [*(path for entry in gone for path in (entry.manifest_path, entry.root / entry.name)), *files]
            )
    return {"removed": [entry.key for entry in gone], "files": len(files), "bytes": size, "dry_run": dry_run}


def _files(entry: Entry) -> list[Path]:
    return [entry.folder / name for name in reversed(entry.manifest.in_order())] if entry.manifest else []


def _remove(registry: Registry, paths: Iterable[Path]) -> None:
    for path in paths:
        remove_under(registry.root, path)
