"""One writer to a prefix: it keeps rewriting one object, always on condition that nobody else has."""

import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from neuron_po import console
from neuron_po.errors import NeuronPoError, Refused, RunFailed
from neuron_po.storage.bucket import MISSING, Bucket, error_code

LEASE = ".neuron_po.lease"
RENEW_SECONDS, EXPIRY_SECONDS = 4.0, 40.0
_CONDITION_FAILED = ("PreconditionFailed", "ConditionalRequestConflict", *MISSING)


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.writer = bucket, uuid.uuid4().hex
        self.lost = False
        self._etag, self._renewed_at = "", 0.0
        self._renewing = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        released = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=(released,), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            # One that cannot be given back expires.
            with suppress(NeuronPoError):
                self.require()
                self.bucket.delete(LEASE)

    def require(self) -> None:
        """Call before each change to the prefix: this process may have stood still while another took over."""
        with self._renewing:
            if not self.lost and time.monotonic() - self._renewed_at >= RENEW_SECONDS:
                self.lost = not self._write(IfMatch=self._etag) and not self._is_still_ours()
        if self.lost:
            raise self.loss()

    def loss(self) -> RunFailed:
        return RunFailed(f"{self.bucket.key}: another run has taken over {self.bucket.url}, so this one stops.")

    def _keep_renewing(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS / 4) and not self.lost:
            # The uploads meet the same fault, and report it.
            with suppress(NeuronPoError):
                self.require()

    def _acquire(self) -> None:
        if self._write(IfNoneMatch="*") or self._is_still_ours():
            return
        first = found = self._read()
        if first and _age(first) < EXPIRY_SECONDS:
            console.say(f"Another run has been writing to {self.bucket.url}. Waiting to see whether it still lives.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while first and found and found["ETag"] == first["ETag"]:
            if _age(found) >= EXPIRY_SECONDS or time.monotonic() >= deadline:
                if self._write(IfMatch=found["ETag"]):
                    return
                break
            time.sleep(RENEW_SECONDS / 4)
            found = self._read()
        if found or not self._write(IfNoneMatch="*"):
            raise Refused(f"{self.bucket.key}: another run is using {self.bucket.url}. Wait for it, or choose another.")

    def _write(self, **condition: str) -> bool:
        # An ETag is a digest of the content, so the content must be new each time.
        content = {"writer": self.writer, "host": socket.gethostname(), "renewal": uuid.uuid4().hex}
        started = time.monotonic()
        answer = self._request("put_object", Body=json.dumps(content).encode(), **condition)
        if answer:
            self._etag, self._renewed_at = answer["ETag"], started
        return answer is not None

    def _is_still_ours(self) -> bool:
        """After a write that arrived, and whose answer did not."""
        found = self._read()
        return found is not None and self.writer.encode() in found["Body"] and self._write(IfMatch=found["ETag"])

    def _read(self) -> dict[str, Any] | None:
        found = self._request("get_object")
        with self.bucket.explained():
            return found and found | {"Body": found["Body"].read()}

    def _request(self, operation: str, **arguments: Any) -> dict[str, Any] | None:
        """None if the lease is absent, or not as the condition says."""
        client = self.bucket.client
        with self.bucket.explained():
            try:
                return getattr(client, operation)(**self.bucket.address(LEASE), **arguments)
            except client.exceptions.ClientError as error:
                if error_code(error) not in _CONDITION_FAILED:
                    raise
                return None


def _age(found: dict[str, Any]) -> float:
    """In seconds, by the server's clock alone."""
    now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
    return (now - found["LastModified"]).total_seconds()
