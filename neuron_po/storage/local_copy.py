"""A folder under NEURON_PO_HOME that holds a prefix's objects, and knows which of them are current."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from neuron_po import console
from neuron_po.files import digest_json, home, move_synced, read_json, remove_under, require_writable, write_json
from neuron_po.storage.bucket import Bucket, Listing


class Seen(NamedTuple):
    """An object and a file, when they were last known to be equal."""

    etag: str
    size: int = -1
    modified_ns: int = -1


class LocalCopy:
    def __init__(self, bucket: Bucket, purpose: str) -> None:
        """Copies of one prefix for different purposes share nothing."""
        self.bucket = bucket
        self.root = home().absolute() / "s3" / digest_json([bucket.client.meta.endpoint_url, bucket.url, purpose])[:16]
        self.path = self.root / "files" / bucket.url.rpartition("/")[2].replace("..", "_")
        require_writable(home(), "NEURON_PO_HOME")
        self.root.parent.mkdir(exist_ok=True, mode=0o700)
        self.root.mkdir(exist_ok=True)
        self.seen: dict[str, Seen] = {}

    def recall(self) -> None:
        """Call under the copy's lock. With no record, everything is downloaded again."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            self.seen = {name: Seen(*values) for name, values in read_json(self.root / "seen.json").items()}

    def note(self, name: str, etag: str, file: Path | None) -> None:
        """The object now has `etag`, and equals `file`."""
        self.seen[name] = Seen(etag, file.stat().st_size, file.stat().st_mtime_ns) if file else Seen(etag)
        write_json(self.root / "seen.json", self.seen)

    def forget(self, name: str) -> None:
        if self.seen.pop(name, None):
            write_json(self.root / "seen.json", self.seen)

    def etag(self, name: str) -> str | None:
        return self.seen[name].etag if name in self.seen else None

    def is_as_seen(self, name: str, file: Path) -> bool:
        if name not in self.seen or not file.is_file():
            return False
        return (file.stat().st_size, file.stat().st_mtime_ns) == (self.seen[name].size, self.seen[name].modified_ns)

    def pull(self, listing: Listing, wanted: Iterable[str]) -> None:
        """Download what is wanted and not current, and remove what the bucket no longer has."""
        for name in [name for name in self.seen if listing.get(name) != self.etag(name)]:
            remove_under(self.path, self.path / name)
            self.forget(name)
        outdated = [name for name in sorted(wanted) if not self.is_as_seen(name, self.path / name)]
        partial = self.root / "download"
        with console.progress(f"Downloading {self.bucket.url}", len(outdated)) as advance:
            for name in outdated:
                if self.bucket.download(name, partial):
                    move_synced(partial, self.path / name)
                    self.note(name, listing[name], self.path / name)
                advance(1)
