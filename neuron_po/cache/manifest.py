"""The list of a key's graphs and their files. It is written last, so it exists only for a complete set."""

import hashlib
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from neuron_po.files import FORMAT_VERSION, check_version, read_json

REGISTRY = "0_REGISTRY"
SUFFIX = ".manifest.json"


def require_inside(name: str) -> str:
    """Manifests come from other machines, so a name must not be able to leave its folder."""
    if "\\" in name or "\0" in name or any(part in ("", ".", "..") for part in name.split("/")):
        raise ValueError(f"{name!r} points outside the cache")
    return name


def _graph_file(name: str) -> str:
    if name.startswith(REGISTRY):
        raise ValueError(f"{name!r} points into the registry")
    return require_inside(name)


class Digest(BaseModel, frozen=True):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Digest":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())

    def fault(self, path: Path, deep: bool = True) -> str | None:
        if not path.is_file():
            return "missing"
        if path.stat().st_size < self.size:
            return "cut off"
        return "altered" if path.stat().st_size > self.size or (deep and Digest.of(path) != self) else None


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    graphs: Annotated[list[str], Field(min_length=1)]
    files: dict[Annotated[str, AfterValidator(_graph_file)], Digest]
    """By path under the compiler's folder."""
    borrowed: list[str] = []
    """Files that another tool had put there first. They are never removed."""

    @classmethod
    def read(cls, path: Path, name: object) -> "Manifest":
        """Raises ValueError if it is damaged, and Refused, one of those, if it is from a newer release."""
        stored = read_json(path)
        if isinstance(stored, dict) and isinstance(stored.get("format_version"), int):
            check_version(stored, name)
        return cls.model_validate(stored)

    def in_order(self) -> list[str]:
        """A compiler takes `model.done` to mean that the rest is there, so it moves last."""
        return sorted(self.files, key=lambda name: (name.endswith(".done"), name))
