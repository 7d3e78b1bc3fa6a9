"""A cache root: records and manifests, beside the compilers' own files.

No compiler writes here. Each works in a private staging folder, and finished files are moved in under a lock.
"""

import contextlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from neuron_po.cache.key import Record, differences, key_of, serialize
from neuron_po.cache.manifest import REGISTRY, SUFFIX, Digest, Manifest
from neuron_po.errors import Refused
from neuron_po.files import read_json, replacing, write_json
from neuron_po.version import __version__

VERSION_PREFIX = "neuron_po-"


@dataclass
class Entry:
    root: Path
    name: str
    """The record's path under the root."""
    record: Record
    manifest: Manifest | None
    newer: Refused | None = None
    """Why its manifest cannot be read, if a later release wrote it."""

    @property
    def key(self) -> str:
        return Path(self.name).stem

    @property
    def folder(self) -> Path:
        return self.root / self.name.partition("/")[0]

    @property
    def manifest_path(self) -> Path:
        return self.root / (self.name.removesuffix(".json") + SUFFIX)

    @property
    def is_ours(self) -> bool:
        return self.name.split("/")[2].startswith(VERSION_PREFIX)

    @property
    def model(self) -> str:
        parts = self.name.split("/")[3:-1]
        return str(
            self.record.get("_model_id") or "/".join(parts[2 if parts[:1] in (["training"], ["inference"]) else 1 :])
        )

    def faults(self, deep: bool = True) -> dict[Path, str]:
        if key_of(self.record) != self.key:
            return {self.root / self.name: "altered"}
        if self.manifest is None:
            return {self.manifest_path: "altered" if self.manifest_path.exists() else "missing"}
        found = {
            self.folder / name: digest.fault(self.folder / name, deep) for name, digest in self.manifest.files.items()
        }
        return {path: fault for path, fault in found.items() if fault}


def record_name(folder: str, record: Record, model: str) -> str:
    """Records are shared, so a model is named only by its id on the Hub."""
    name = "local" if Path(model).is_absolute() or Path(model).exists() or "://" in model else model
    registry = f"{folder}/{REGISTRY}/{VERSION_PREFIX}{__version__}"
    return f"{registry}/training/{record['model_type']}/{name}/{key_of(record)}.json"


class Registry:
    def __init__(self, cache_dir: str | os.PathLike[str] | None = None) -> None:
        where = os.fspath(cache_dir or os.environ.get("NEURON_COMPILE_CACHE_URL") or "compile_cache")
        if "://" in where:
            remote = shlex.quote(f"cache_remote={where}")
            raise Refused(f"cache_dir: must be a folder, and is {where}. Set cache_dir=compile_cache {remote}")
        self.root = Path(where).expanduser().absolute()

    def lock(self, key: str = "") -> FileLock:
        """The lock for changing the root or, with `key`, for compiling that key."""
        self.root.mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / f".neuron_po{key and '-'}{key}.flock", mode=0o666)

    def entries(self, key: str = "*") -> list[Entry]:
        """Ours, and optimum-neuron's, which links to each record from a second place."""
        paths = sorted(self.root.glob(f"*/{REGISTRY}/*/**/{key}.json"))
        return [self._read(path) for path in paths if re.fullmatch("[0-9a-f]{20}", path.stem) and not path.is_symlink()]

    def _read(self, path: Path) -> Entry:
        entry = Entry(self.root, path.relative_to(self.root).as_posix(), {}, None)
        with contextlib.suppress(OSError, ValueError):
            record = read_json(path)
            entry.record = record if isinstance(record, dict) else {}
        try:
            entry.manifest = Manifest.read(entry.manifest_path, entry.manifest_path)
        except Refused as error:
            entry.newer = error
        except (OSError, ValueError):
            pass
        return entry

    def find(self, key: str, deep: bool = True) -> Entry | None:
        """The key's entry, if it is complete."""
        for entry in self.entries(key):
            if entry.newer:
                raise entry.newer
            if entry.is_ours and not entry.faults(deep):
                return entry
        return None

    def why_missed(self, record: Record) -> str:
        for entry in self.entries(key_of(record)):
            for path, fault in entry.faults().items():
                return f"{path.relative_to(self.root)} is {fault}"
        complete = [entry for entry in self.entries() if entry.is_ours and entry.manifest]
        nearest = min((differences(entry.record, record) for entry in complete), key=len, default=None)
        if nearest is None:
            return f"{self.root} holds no record"
        return ". ".join(nearest[:3]) + (f", and {len(nearest) - 3} more differences" if nearest[3:] else "")

    def listed_files(self, folder: Path) -> dict[str, tuple[Digest, bool]]:
        """What our manifests say of each file in a compiler's folder, and whether it is borrowed."""
        return {
            name: (digest, name in entry.manifest.borrowed)
            for entry in self.entries()
            if entry.manifest and entry.folder == folder
            for name, digest in entry.manifest.files.items()
        }

    def stage(self, entry: Entry, staging: Path) -> None:
        for name in entry.manifest.files if entry.manifest else ():
            target = staging / entry.folder.name / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(entry.folder / name, target)
        # For `prune`; a team's cache may be read-only.
        with contextlib.suppress(OSError):
            os.utime(entry.manifest_path)

    def drop_damaged(self, folder: str, graphs: list[str]) -> None:
        """So that a damaged graph is compiled again, not reused."""
        with self.lock():
            for name, (digest, _) in self.listed_files(self.root / folder).items():
                belongs_to_graph = name in graphs or name.partition("/")[0] in graphs
                if belongs_to_graph and digest.fault(self.root / folder / name):
                    (self.root / folder / name).unlink(missing_ok=True)

    def publish(self, name: str, record: Record, manifest: Manifest, source: Path) -> None:
        """Bring in the files of `manifest` from `source`. An intact file that another key relies on stays as it is."""
        entry = Entry(self.root, name, record, None)
        files, borrowed = {}, []
        with self.lock():
            listed = self.listed_files(entry.folder)
            for file in manifest.in_order():
                target, files[file] = entry.folder / file, manifest.files[file]
                if not target.parent.resolve().is_relative_to(self.root.resolve()):
                    raise Refused(f"{target} lies behind a link that leaves the cache.")
                if listed[file][1] if file in listed else target.exists():
                    borrowed.append(file)
                if file in listed and not listed[file][0].fault(target):
                    files[file] = listed[file][0]
                elif files[file].fault(target):
                    with replacing(target) as scratch:
                        shutil.copyfile(source / file, scratch)
            with replacing(self.root / name) as scratch:
                scratch.write_text(serialize(record), encoding="utf-8")
            write_json(
                entry.manifest_path, Manifest(graphs=manifest.graphs, files=files, borrowed=borrowed).model_dump()
            )
