"""Files that are whole or absent, their digests, and the versions of stored formats."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import xxhash

from neuron_po.errors import Refused

FORMAT_VERSION = 1
"""Of every stored file that has no version of its own."""
# SageMaker's agent puts such empty files beside each checkpoint file, and removes them when it likes.
_UPLOAD_MARKERS = (".sagemaker-uploading", ".sagemaker-uploaded")


def home() -> Path:
    """Where private, reusable results live: tokenized data and reference scores."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("NEURON_PO_HOME") or cache / "neuron-po").expanduser()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move_synced(source: Path, target: Path) -> None:
    sync(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    sync(target.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` once it is written and synced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        move_synced(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def output_file(path: Path) -> Iterator[TextIO]:
    """Open what a user named as `--output`. A file appears whole, a link stays a link, and a pipe is written to."""
    if is_stream(path):
        with path.open("a", encoding="utf-8") as file:
            yield file
        return
    with replacing(path.resolve()) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield file


def is_stream(path: Path) -> bool:
    """A pipe, a device, or one of this process's descriptors."""
    return (path.exists() and not path.is_file()) or path.parent in map(Path, ("/dev", "/dev/fd", "/proc/self/fd"))


def remove_under(root: Path, path: Path) -> None:
    """Remove a file, and the folders between it and `root` that it leaves empty."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in path.relative_to(root).parents[:-1]:
            (root / folder).rmdir()


def require_writable(folder: Path, key: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refused(f"{key}: {folder} cannot be written ({error.strerror}). Choose another folder.") from None


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_settings(path: Path, key: str) -> dict[str, Any]:
    """A JSON object that a user gave. `key` is the job's key that led to the file."""
    try:
        settings = read_json(path)
    except ValueError as error:
        raise Refused(f"{key}: {path} is not valid JSON ({error}).") from None
    if not isinstance(settings, dict):
        raise Refused(f"{key}: {path} does not hold a JSON object.")
    return settings


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix not in _UPLOAD_MARKERS)


def names_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in files_under(folder)]


def check_version(stored: dict[str, Any], name: object, newest: int = FORMAT_VERSION) -> None:
    version = int(stored["format_version"])
    if version > newest:
        raise Refused(
            f"{name} has format_version {version}, and this neuron-po reads up to {newest}. Upgrade neuron-po."
        )


def digest_files(paths: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def digest_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
