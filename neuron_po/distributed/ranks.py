"""Host-side coordination over a gloo side group, which works even while graphs are only being extracted."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from neuron_po import console
from neuron_po.distributed import calls
from neuron_po.distributed.mesh import is_a_rank
from neuron_po.distributed.nodes import TIMEOUT
from neuron_po.errors import NeuronPoError, RunFailed, explain

POLL_SECONDS, GRACE_SECONDS = 0.25, 1.5
_FAILURE = "failure"
_instances = itertools.count()


class Ranks:
    def __init__(self) -> None:
        self.rank, self.world, self.local_rank = 0, 1, 0
        if is_a_rank():
            self.rank, self.world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        if self.world > 1:
            store = next(dist.rendezvous("env://", timeout=TIMEOUT))[0]
            prefix = f"neuron-po/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_instances)}"
            self.store: Any = dist.PrefixStore(prefix, store)
            with console.native_output_to(None):
                self._group: Any = dist.ProcessGroupGloo(
                    dist.PrefixStore("host", self.store), self.rank, self.world, TIMEOUT
                )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_local_main(self) -> bool:
        return self.local_rank == 0

    def sum(self, values: Any) -> np.ndarray:
        total = np.array(values, np.float64)
        if self.world > 1:
            self._group.allreduce([torch.from_numpy(total)]).wait()
        return total

    def gather(self, value: float) -> np.ndarray:
        """Every rank's number, by rank."""
        return self.sum(np.eye(1, self.world, self.rank)[0] * value)

    def barrier(self) -> None:
        self.sum([0])

    def share_bytes(self, data: bytes, source: int = 0) -> bytes:
        """The source rank's bytes, on every rank."""
        if self.world == 1:
            return data
        size = int(self.sum([len(data) if self.rank == source else 0])[0])
        buffer = np.frombuffer(data, np.uint8).copy() if self.rank == source else np.empty(size, np.uint8)
        self._group.broadcast(torch.from_numpy(buffer), source).wait()
        return buffer.tobytes()

    def share_array(self, values: np.ndarray | None) -> np.ndarray:
        """The first rank's float32 array, flat; empty if it has none."""
        return np.frombuffer(self.share_bytes(b"" if values is None else values.tobytes()), np.float32)

    def share(self, value: Any, source: int = 0) -> Any:
        return json.loads(self.share_bytes(json.dumps(value).encode(), source))

    def share_in_node(self, value: Any) -> Any:
        """The value of this node's first rank."""
        leaders = np.flatnonzero(self.gather(self.is_local_main))
        values = {int(leader): self.share(value, int(leader)) for leader in leaders}
        return values[self.rank - self.local_rank]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If one rank fails inside, all end with its message: by an exception or, if they are stuck, by exiting."""
        finished = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(finished, os.getppid()), daemon=True)
        if is_a_rank():
            watcher.start()
        try:
            yield
            self.barrier()
        except Exception as error:
            finished.set()
            if self.world > 1 and (first := self._publish(error)):
                raise first from None
            raise
        finally:
            finished.set()
            if watcher.is_alive():
                watcher.join(GRACE_SECONDS)

    def _publish(self, error: Exception) -> NeuronPoError | None:
        """Return another rank's failure if that came first."""
        known = explain(error) or RunFailed(f"Rank {self.rank} failed: {type(error).__name__}: {error}")
        own = json.dumps(calls.describe(known) | {"rank": self.rank})
        with contextlib.suppress(dist.DistError):
            if (first := self.store.compare_set(_FAILURE, "", own).decode()) != own:
                return calls.rebuild(json.loads(first))
        return None

    def _watch(self, finished: threading.Event, parent: int) -> None:
        store = self.store.clone() if self.world > 1 else None
        failure: NeuronPoError | None = None
        while failure is None and not finished.wait(POLL_SECONDS):
            try:
                if os.getppid() != parent:
                    failure = RunFailed("The process that started this rank is gone.")
                elif store and store.check([_FAILURE]):
                    failure = calls.rebuild(json.loads(store.get(_FAILURE)))
            except dist.DistError:
                failure = RunFailed("The first node is gone. Run the same command again to resume.")
        if failure and not finished.wait(GRACE_SECONDS):
            console.say(str(failure), "red")
            # torchrun ends a node's ranks as soon as one exits, so the one that prints exits first.
            time.sleep(0 if self.is_local_main else GRACE_SECONDS)
            os._exit(failure.exit_status)
