"""A run works in a local folder, and a thread sends each state of it to the bucket in an order that survives a kill."""

import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from neuron_po import console
from neuron_po.errors import Refused, RunFailed, first_line
from neuron_po.files import remove_under
from neuron_po.runs.folder import (
    CARD,
    CHECKPOINT_MARKER,
    EXPORT_MARKER,
    LEDGER,
    RUN,
    Ledger,
    RunFolder,
    is_output,
    read_ledger,
    top,
)
from neuron_po.storage.bucket import Bucket, is_url
from neuron_po.storage.lease import Lease
from neuron_po.storage.local_copy import LocalCopy

RETRY_SECONDS, PATIENCE_SECONDS, REMINDER_SECONDS = 2.0, 30.0, 300.0


@contextmanager
def writable(location: str | Path, key: str = "output_dir") -> Iterator[RunFolder]:
    """The folder at a path or an s3:// URL, with no other writer."""
    if not is_url(location):
        if "://" in str(location):
            raise Refused(f"{key}: {location} is neither a folder nor an s3:// URL.")
        folder = RunFolder(location)
        with folder.locked(key):
            yield folder
        return
    copy = LocalCopy(Bucket(str(location), key), "writing")
    folder, lease = RunFolder(copy.path), Lease(copy.bucket)
    with folder.locked(key), lease.held(), Mirror(copy, lease).following(folder):
        yield folder


@dataclass(frozen=True)
class Snapshot:
    """Hard links to the folder's files, so that training may replace or remove them while they are sent."""

    path: Path
    ledger: Ledger


class Mirror:
    def __init__(self, copy: LocalCopy, lease: Lease) -> None:
        self.copy, self.bucket, self.lease = copy, copy.bucket, lease
        self.others: Collection[str] = ()
        self._snapshots = copy.root / "sending"
        self._remote: Ledger = {}
        self._changed = threading.Condition()
        self._waiting: Snapshot | None = None
        self._sending = self._closed = False
        self._failure: Exception | None = None

    @contextmanager
    def following(self, folder: RunFolder) -> Iterator[None]:
        shutil.rmtree(self._snapshots, ignore_errors=True)
        self._snapshots.mkdir()
        is_ahead = self._catch_up(folder)
        folder.copy = self
        threading.Thread(target=self._keep_sending, daemon=True).start()
        try:
            if is_ahead:
                self.follow(folder.ledger(), wait=True)
            try:
                yield
            except Exception as error:
                # What was saved before a stop or a fault is worth as much.
                if not isinstance(error, KeyboardInterrupt | _NotSent):
                    self.flush()
                raise
            self.flush()
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()

    def _catch_up(self, folder: RunFolder) -> bool:
        """Take over what the bucket holds, unless this machine wrote there last and has more. True if it has."""
        copy, listing = self.copy, self.bucket.listing()
        copy.recall()
        if LEDGER in listing and self.bucket.download(LEDGER, self._snapshots / LEDGER):
            self._remote = read_ledger(self._snapshots / LEDGER)
        wanted = {name for name in listing if name in self._remote or name in (LEDGER, CARD) or is_output(name)}
        self.others = listing.keys() - wanted
        wrote_last = listing[LEDGER] == copy.etag(LEDGER) if LEDGER in listing else not wanted
        if wrote_last and (folder.path / LEDGER).is_file() and not copy.is_as_seen(LEDGER, folder.path / LEDGER):
            for name in copy.seen.keys() - listing.keys():
                copy.forget(name)
            return True
        for name in {LEDGER, *folder.present()} - listing.keys():
            remove_under(folder.path, folder.path / name)
        copy.pull(listing, wanted)
        self._remote = self._remote or folder.ledger()
        return False

    def follow(self, ledger: Ledger, wait: bool) -> None:
        """Send this state. A state that is still waiting its turn is passed over."""
        if self.lease.lost:
            raise self.lease.loss()
        snapshot = Snapshot(Path(tempfile.mkdtemp(dir=self._snapshots)), ledger)
        for name in (*ledger, LEDGER):
            if (self.copy.path / name).is_file():
                (snapshot.path / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(self.copy.path / name, snapshot.path / name)
        with self._changed:
            passed_over, self._waiting = self._waiting, snapshot
            self._changed.notify_all()
        if passed_over:
            shutil.rmtree(passed_over.path)
        if wait:
            self.flush()

    def flush(self) -> None:
        """Return once all has arrived. Slow uploads are waited for; failing ones only so long."""
        sound_at = time.monotonic()
        with self._changed:
            while self._waiting or self._sending:
                if self.lease.lost:
                    raise self.lease.loss()
                if self._failure is None:
                    sound_at = time.monotonic()
                elif time.monotonic() - sound_at > PATIENCE_SECONDS:
                    raise _NotSent(
                        f"{first_line(self._failure)}\nThe bucket lacks the latest files. They are kept in "
                        f"{self.copy.path}: run the same command again on this machine to send them."
                    )
                self._changed.wait(RETRY_SECONDS / 10)

    def _keep_sending(self) -> None:
        warned_at = 0.0
        while snapshot := self._next():
            try:
                self._send(snapshot)
            except Exception as error:  # whatever it was, `flush` reports it unless a later try succeeds
                if self._failure is None or time.monotonic() - warned_at > REMINDER_SECONDS:
                    console.warn(f"an upload failed, and will be tried again. {first_line(error)}")
                    warned_at = time.monotonic()
                self._failure = error
                time.sleep(RETRY_SECONDS)
                with self._changed:
                    self._waiting = self._waiting or snapshot
            with self._changed:
                if self._waiting is not snapshot:
                    shutil.rmtree(snapshot.path, ignore_errors=True)
                self._sending = False
                self._changed.notify_all()

    def _next(self) -> Snapshot | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            snapshot, self._waiting, self._sending = self._waiting, None, True
            return None if self._closed else snapshot

    def _send(self, snapshot: Snapshot) -> None:
        held = [name for name in snapshot.ledger if (snapshot.path / name).is_file()]
        new = [name for name in held if not self.copy.is_as_seen(name, snapshot.path / name)]
        gone = [name for name in self._remote if name not in snapshot.ledger]
        # The ledger claims each file before it arrives, so that the next writer does not take it for a user's.
        claims = {name: _either(self._remote.get(name, []), snapshot.ledger[name]) for name in new}
        if any(self._remote.get(name, []) != digests for name, digests in claims.items()):
            self._put_ledger(self._remote | claims, None)
        for name in new:
            if _is_marker(name) and name in self.copy.seen:
                self._delete(name)
        for name in sorted(new, key=lambda name: (name == RUN, top(name), _is_marker(name))):
            self.lease.require()
            self.copy.note(name, self.bucket.upload(name, snapshot.path / name), snapshot.path / name)
            self._failure = None
        for name in sorted(gone, key=lambda name: (name != RUN, not _is_marker(name))):
            self._delete(name)
        self._put_ledger(snapshot.ledger, snapshot.path / LEDGER)
        self._failure = None

    def _put_ledger(self, ledger: Ledger, equal_file: Path | None) -> None:
        self.lease.require()
        self.copy.note(LEDGER, self.bucket.write(LEDGER, json.dumps(ledger).encode()), equal_file)
        self._remote = ledger

    def _delete(self, name: str) -> None:
        self.lease.require()
        self.bucket.delete(name)
        self.copy.forget(name)


class _NotSent(RunFailed):
    """Uploads kept failing."""


def _is_marker(name: str) -> bool:
    return PurePosixPath(name).name in (CHECKPOINT_MARKER, EXPORT_MARKER)


def _either(old: list[str] | None, new: list[str] | None) -> list[str] | None:
    return None if old is None or new is None else sorted({*old, *new})
