"""Places that a team shares a cache through. Each mirrors the root's layout, as optimum-neuron's Hub repos do.

fsspec does not serve here: it copies into a folder in place, so that half a file can be seen, and it makes a Hub commit
for each file.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from neuron_po.errors import Refused
from neuron_po.files import files_under, replacing
from neuron_po.storage.bucket import Bucket

Advance = Callable[[int], None]


class Remote(Protocol):
    def folders(self, folder: str) -> list[str]:
        """The paths of the folders directly inside."""

    def files(self, folder: str) -> list[str]:
        """The paths of all files below."""

    def get(self, name: str, root: Path) -> None:
        """Download to `root / name`."""

    def put(self, files: dict[str, Path], advance: Advance) -> None:
        """Upload in order; each file appears whole or not at all."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def folders(self, folder: str) -> list[str]:
        return [path.relative_to(self.root).as_posix() for path in (self.root / folder).glob("*") if path.is_dir()]

    def files(self, folder: str) -> list[str]:
        return [path.relative_to(self.root).as_posix() for path in files_under(self.root / folder)]

    def get(self, name: str, root: Path) -> None:
        shutil.copyfile(self.root / name, root / name)

    def put(self, files: dict[str, Path], advance: Advance) -> None:
        for name, source in files.items():
            with replacing(self.root / name) as scratch:
                shutil.copyfile(source, scratch)
            advance(1)


class Hub:
    def __init__(self, repo: str) -> None:
        from huggingface_hub import HfApi

        self.api, self.repo = HfApi(os.environ.get("HF_ENDPOINT")), repo.strip("/")

    def _list(self, folder: str, files: bool) -> list[str]:
        from huggingface_hub.errors import EntryNotFoundError

        try:
            items = self.api.list_repo_tree(self.repo, folder or None, recursive=files)
            return [item.path for item in items if hasattr(item, "blob_id") == files]
        except EntryNotFoundError:
            return []

    def folders(self, folder: str) -> list[str]:
        return self._list(folder, files=False)

    def files(self, folder: str) -> list[str]:
        return self._list(folder, files=True)

    def get(self, name: str, root: Path) -> None:
        self.api.hf_hub_download(self.repo, name, local_dir=root)

    def put(self, files: dict[str, Path], advance: Advance) -> None:
        from huggingface_hub import CommitOperationAdd

        additions = [CommitOperationAdd(name, source) for name, source in files.items()]
        self.api.create_commit(self.repo, additions, commit_message="Add compiled neuron-po graphs")
        advance(len(files))


def open_remote(address: str) -> Remote:
    scheme, separator, rest = address.partition("://")
    if not separator:
        return Folder(Path(address).expanduser())
    if scheme not in ("s3", "hf"):
        raise Refused(f"cache_remote: {address} is not a folder, s3://bucket/prefix or hf://owner/repo.")
    return Bucket(address, "cache_remote") if scheme == "s3" else Hub(rest)
