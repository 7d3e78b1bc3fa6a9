"""Push and pull. Only missing files move, and a manifest moves after all that it lists."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.cache.key import key_of
from neuron_po.cache.manifest import REGISTRY, SUFFIX, Digest, Manifest, require_inside
from neuron_po.cache.registry import VERSION_PREFIX, Entry, Registry
from neuron_po.errors import NeuronPoError, Refused, RunFailed, first_line
from neuron_po.files import read_json, write_json
from neuron_po.storage.remotes import open_remote


class _Transfer:
    def __init__(self, address: str, scratch: Path) -> None:
        self.address, self.remote, self.scratch = address, open_remote(address), scratch
        self.moved = self.size = 0

    def registered(self) -> list[str]:
        """The remote's records and manifests. A public repo is very large, so only our part of it is listed."""
        versions = [name for top in self.remote.folders("") for name in self.remote.folders(f"{top}/{REGISTRY}")]
        return [
            name
            for version in versions
            if Path(version).name.startswith(VERSION_PREFIX)
            for name in self.remote.files(version)
        ]

    def fetch(self, name: str) -> Path:
        path = self.scratch / require_inside(name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.remote.get(name, self.scratch)
        return path

    def manifest(self, name: str) -> Manifest:
        try:
            return Manifest.read(self.fetch(name), f"{name} in {self.address}")
        except Refused:
            raise
        except ValueError as error:
            raise Refused(
                f"{name} in {self.address} is not a valid manifest: {' '.join(str(error).split())[:300]}"
            ) from None

    def count(self, path: Path) -> None:
        self.moved, self.size = self.moved + 1, self.size + path.stat().st_size


@contextmanager
def _transfer(address: str) -> Iterator[_Transfer]:
    with tempfile.TemporaryDirectory(prefix="neuron-po-") as scratch:
        try:
            yield _Transfer(address, Path(scratch))
        except NeuronPoError:
            raise
        except Exception as error:  # boto3 and the Hub's HTTP clients share no base class
            raise RunFailed(
                f"The transfer with {address} stopped: {first_line(error)}. Run it again to continue."
            ) from None


def pull(registry: Registry, address: str, key: str = "") -> dict[str, Any]:
    """Fetch every record whose key starts with `key`."""
    keys = []
    with _transfer(address) as transfer:
        for name in transfer.registered():
            record_name = name.removesuffix(SUFFIX) + ".json"
            its_key = Path(record_name).stem
            if name.endswith(SUFFIX) and its_key.startswith(key) and not registry.find(its_key):
                _pull_one(registry, transfer, record_name, transfer.manifest(name))
                keys.append(its_key)
    return {"keys": keys, "files": transfer.moved, "bytes": transfer.size}


def _pull_one(registry: Registry, transfer: _Transfer, name: str, manifest: Manifest) -> None:
    entry = Entry(registry.root, name, read_json(transfer.fetch(name)), manifest)
    if key_of(entry.record) != entry.key:
        raise Refused(f"{name} in {transfer.address} does not hash to its key.")
    listed = registry.listed_files(entry.folder)
    missing = [
        file for file, digest in manifest.files.items() if listed.get(file, (digest,))[0].fault(entry.folder / file)
    ]
    with console.progress(f"Pulling {entry.key}", len(missing)) as advance:
        for file in missing:
            path = transfer.fetch(f"{entry.folder.name}/{file}")
            if fault := manifest.files[file].fault(path):
                raise RunFailed(f"{file} in {transfer.address} is {fault}. Remove it there, and push again.")
            transfer.count(path)
            advance(1)
    registry.publish(name, entry.record, manifest, transfer.scratch / entry.folder.name)


def push(registry: Registry, address: str, key: str = "") -> dict[str, Any]:
    """Send every complete record whose key starts with `key`."""
    entries = [
        entry for entry in registry.entries() if entry.is_ours and entry.key.startswith(key) and not entry.faults()
    ]
    if not entries:
        raise Refused(
            f"{registry.root} holds no complete record{' for ' + key if key else ''} to push. Run `precompile` first."
        )
    keys = []
    with _transfer(address) as transfer:
        registered = transfer.registered()
        listed = {
            f"{name.partition('/')[0]}/{file}": digest
            for name in registered
            if name.endswith(SUFFIX)
            for file, digest in transfer.manifest(name).files.items()
        }
        for entry in entries:
            if entry.manifest and _push_one(transfer, entry, entry.manifest, registered, listed):
                keys.append(entry.key)
    return {"keys": keys, "files": transfer.moved, "bytes": transfer.size}


def _push_one(
    transfer: _Transfer, entry: Entry, manifest: Manifest, registered: list[str], listed: dict[str, Digest]
) -> bool:
    top = entry.folder.name
    folders = {f"{top}/{file.partition('/')[0]}" if "/" in file else top for file in manifest.files}
    present = {name for folder in folders for name in transfer.remote.files(folder)}
    uploads = {}
    for file in manifest.in_order():
        name, digest = f"{top}/{file}", manifest.files[file]
        # A file that no manifest there lists is from a push that was cut off, or from another tool.
        if name not in present or (name not in listed and digest.fault(transfer.fetch(name))):
            uploads[name], listed[name] = entry.folder / file, digest
        listed.setdefault(name, digest)
    if not uploads and any(name.endswith(f"/{entry.key}{SUFFIX}") for name in registered):
        return False
    sent = Manifest(graphs=manifest.graphs, files={file: listed[f"{top}/{file}"] for file in manifest.files})
    write_json(transfer.scratch / "manifest", sent.model_dump())
    uploads[entry.name] = entry.root / entry.name
    uploads[entry.name.removesuffix(".json") + SUFFIX] = transfer.scratch / "manifest"
    with console.progress(f"Pushing {entry.key}", len(uploads)) as advance:
        transfer.remote.put(uploads, advance)
    for path in uploads.values():
        transfer.count(path)
    return True
