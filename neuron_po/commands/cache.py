"""`cache`: list, check, prune and share the compile cache."""

import os
from collections.abc import Sequence
from typing import Any

from neuron_po.cache import sharing, upkeep
from neuron_po.cache.registry import Registry
from neuron_po.learner.locations import PathLike


def cache_list(cache_dir: PathLike | None = None) -> dict[str, Any]:
    registry = Registry(cache_dir)
    return {"root": str(registry.root), "records": [upkeep.summary(entry) for entry in registry.entries()]}


def cache_show(key: str, cache_dir: PathLike | None = None) -> dict[str, Any]:
    return upkeep.show(Registry(cache_dir), key)


def cache_verify(cache_dir: PathLike | None = None, *, repair: bool = False) -> dict[str, Any]:
    return upkeep.verify(Registry(cache_dir), repair)


def cache_prune(
    cache_dir: PathLike | None = None,
    *,
    keys: Sequence[str] = (),
    older_than: float | None = None,
    keep: int | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Remove incomplete records, those in `keys`, those unused for `older_than` days, and all but the newest `keep`."""
    return upkeep.prune(Registry(cache_dir), list(keys), older_than, keep, dry_run)


def cache_push(remote: PathLike, cache_dir: PathLike | None = None, *, key: str = "") -> dict[str, Any]:
    return sharing.push(Registry(cache_dir), os.fspath(remote), key)


def cache_pull(remote: PathLike, cache_dir: PathLike | None = None, *, key: str = "") -> dict[str, Any]:
    return sharing.pull(Registry(cache_dir), os.fspath(remote), key)
