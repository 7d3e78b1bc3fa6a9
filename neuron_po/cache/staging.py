"""The private folder that a compiler works in. It is on local disk, as AWS's locks fail on network file systems."""

import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout

from neuron_po.files import digest_json


class Staging:
    def __init__(self, resume_key: object = None) -> None:
        """Processes that give the same `resume_key` get the same folder in turn, with what the last one left there."""
        self._lock: FileLock | None = None
        persistent = None if resume_key is None else self._claim(digest_json(resume_key)[:20])
        self.path = persistent or Path(tempfile.mkdtemp(prefix="neuron-po-"))

    def _claim(self, name: str) -> Path | None:
        ours = Path(tempfile.gettempdir(), f"neuron-po-user-{os.getuid()}")
        ours.mkdir(mode=0o700, exist_ok=True)
        # Graphs are code, so a folder that another user made is not read.
        if ours.lstat().st_uid != os.getuid():
            return None
        try:
            self._lock = FileLock(ours / f"{name}.lock")
            self._lock.acquire(blocking=False)
        except Timeout:
            return None
        (ours / name).mkdir(exist_ok=True)
        return ours / name

    def close(self, keep: bool) -> None:
        if not keep:
            shutil.rmtree(self.path, ignore_errors=True)
        if self._lock:
            self._lock.release()
