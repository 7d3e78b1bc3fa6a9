"""A machine's place among several, where their ranks meet, and how it learns that another is gone."""

import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import TCPStore

# One rank may compile, tokenize or merge for hours while the others wait.
TIMEOUT = timedelta(hours=12)
HEARTBEAT_SECONDS, SILENCE_SECONDS = 1.0, 120.0


@dataclass(frozen=True)
class Node:
    index: int = 0
    count: int = 1
    address: str = "127.0.0.1"
    """The first node's, where the ranks meet."""
    port: int = 0


def host_store(node: Node) -> "TCPStore":
    """Where ranks meet. It listens before they start, so nothing can take its port meanwhile."""
    from torch.distributed import TCPStore

    if node.count > 1:
        return TCPStore("127.0.0.1", node.port, is_master=True, wait_for_workers=False)
    # torch's own would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Heartbeat:
    """A machine that vanishes closes no socket, so its peers would wait in a collective for hours."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._heard: dict[int, tuple[bytes, float]] = {}
        """Each node's latest beat, and when it came."""
        self._restarted: int | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def lost_node(self) -> int | None:
        """One that has fallen silent, or was started again and so is no longer at the others' step."""
        heard = list(self._heard.items())
        silent = (index for index, (_, when) in heard if time.monotonic() - when > SILENCE_SECONDS)
        return next(silent, self._restarted)

    def _beat(self) -> None:
        import torch.distributed as dist

        node, launch_id = self.node, uuid.uuid4().hex
        keys = [f"neuron-po/heartbeat/{index}" for index in range(node.count)]
        # Without the store every node falls silent, the first one first.
        with suppress(dist.DistError):
            store = dist.TCPStore(node.address, node.port, timeout=TIMEOUT, wait_for_workers=False)
            while not self._stopped.is_set():
                store.set(keys[node.index], f"{launch_id} {time.monotonic()}")
                # This waits until every node has come.
                for index, beat in enumerate(store.multi_get(keys)):
                    self._note(index, beat)
                self._stopped.wait(HEARTBEAT_SECONDS)

    def _note(self, index: int, beat: bytes) -> None:
        before, _ = self._heard.get(index, (None, 0.0))
        if before and before.split()[0] != beat.split()[0]:
            self._restarted = index
        if beat != before:
            self._heard[index] = beat, time.monotonic()
