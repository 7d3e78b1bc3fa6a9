"""Run a function on ranks of our own, in the environment that torchrun would give them.

torch's elastic launcher does not serve here. It takes over the caller's signal handlers for good, allows ranks 30
seconds to save, logs failures in its own words, and gives them no way to call back.
"""

import itertools
import os
import pkgutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

from neuron_po.distributed import calls
from neuron_po.distributed.nodes import Heartbeat, Node, host_store
from neuron_po.distributed.signals import handling
from neuron_po.errors import Interrupted, RunFailed, explain

POLL_SECONDS = 0.05
GRACE_SECONDS = 5
"""How long the others have to end by themselves once a rank has failed."""
_AGAIN = "Run the same command again: it resumes from the last checkpoint."


def spawn(function: str, arguments: dict[str, Any], world: int, variables: Mapping[str, str]) -> Any:
    """Call `module:name` in `world` new processes, and return the first one's result.

    Arguments and result are JSON. A callable among the arguments, at any depth, runs here when a rank calls it.
    """
    with Launcher(Node()) as launcher:
        return launcher.run(function, arguments, world, variables)


class Launcher:
    """Starts one node's ranks, once or several times. The first node holds the store at which all ranks meet."""

    def __init__(self, node: Node) -> None:
        self._store = host_store(node) if node.index == 0 else None
        self.node = replace(node, port=self._store.port) if self._store else node
        self._heartbeat = Heartbeat(self.node) if node.count > 1 else None
        self._rounds = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
        self._store = None

    def run(self, function: str, arguments: dict[str, Any], per_node: int, variables: Mapping[str, str]) -> Any:
        """As `spawn`. Every node makes the same calls; the result is None on all but the first."""
        environment = _environment(self.node, per_node, next(self._rounds)) | dict(variables)
        group = _Group(self.node.index * per_node, self._heartbeat)
        try:
            with handling(group.forward_signal):
                for local_rank in range(per_node):
                    group.start(
                        environment | {"RANK": str(group.first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
                    )
                group.run({"function": function, "arguments": arguments})
        finally:
            group.close()
        return group.result()


def _environment(node: Node, per_node: int, round: int) -> dict[str, str]:
    # Without a cap on glibc's arenas, the host's memory grows with every thread.
    defaults = {"MALLOC_ARENA_MAX": "64"}
    if per_node > 1:
        import psutil

        defaults["OMP_NUM_THREADS"] = str(max((psutil.cpu_count(logical=False) or 1) // per_node, 1))
    as_torchrun = {
        "MASTER_ADDR": node.address,
        "MASTER_PORT": str(node.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        # Ranks prefix their keys in the store with it.
        "TORCHELASTIC_RESTART_COUNT": str(round),
        # torch-xla binds a rank to its core only if it finds a run id.
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "GROUP_RANK": str(node.index),
        "WORLD_SIZE": str(node.count * per_node),
        "LOCAL_WORLD_SIZE": str(per_node),
    }
    return defaults | dict(os.environ) | as_torchrun


def start_process(descriptor: int, environment: dict[str, str]) -> subprocess.Popen:
    """In a session of its own, so that Ctrl-C reaches it once, through us."""
    program = [sys.executable, "-c", f"from {__name__} import serve; serve({descriptor})"]
    return subprocess.Popen(program, env=environment, stdout=2, pass_fds=[descriptor], start_new_session=True)


def serve(descriptor: int) -> None:
    """A rank's side of `spawn`."""
    pipe = Connection(descriptor)
    request = calls.receive_request(pipe)
    try:
        result = pkgutil.resolve_name(request["function"])(**request["arguments"])
    except (Exception, KeyboardInterrupt) as error:
        if (known := explain(error)) is None:
            raise
        try:
            calls.send(pipe, calls.describe(known))
        except ConnectionError:
            print(known, file=sys.stderr)
        sys.exit(known.exit_status)
    calls.send(pipe, {"result": result if os.environ["RANK"] == "0" else None})


class _Group:
    """The ranks' processes, by local rank."""

    def __init__(self, first_rank: int, heartbeat: Heartbeat | None) -> None:
        self.first_rank, self.heartbeat = first_rank, heartbeat
        self.processes: list[subprocess.Popen] = []
        self.pipes: list[Connection] = []
        self.callee = calls.Callee()
        self.outcomes: dict[int, calls.Message] = {}
        self.statuses: list[int | None] = []
        self.signalled = False

    def start(self, environment: dict[str, str]) -> None:
        ours, theirs = Pipe()
        self.pipes.append(ours)
        with theirs:
            self.processes.append(start_process(theirs.fileno(), environment))

    def forward_signal(self, number: int, _: object) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGKILL if self.signalled else number)
        if self.signalled:
            raise Interrupted(f"Stopped at once. {_AGAIN}")
        self.signalled = True

    def run(self, request: calls.Message) -> None:
        for pipe in self.pipes:
            with suppress(ConnectionError):
                self.callee.send_request(pipe, request)
        deadline = float("inf")
        while True:
            # Statuses first: a rank's last message is then still read.
            self.statuses = [process.poll() for process in self.processes]
            self._listen()
            if any(self.statuses):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if None not in self.statuses or time.monotonic() > deadline:
                return
            if self.heartbeat and (lost := self.heartbeat.lost_node()) is not None:
                raise RunFailed(f"Node {lost} is gone. {_AGAIN}")

    def _listen(self) -> None:
        ready = wait([pipe for pipe in self.pipes if not pipe.closed], POLL_SECONDS)
        for rank, pipe in enumerate(self.pipes):
            if pipe not in ready:
                continue
            try:
                message = calls.receive(pipe)
                if "function" in message:
                    self.callee.answer(pipe, message)
                else:
                    self.outcomes[rank] = message
            except (EOFError, OSError):
                pipe.close()

    def close(self) -> None:
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        for pipe in self.pipes:
            pipe.close()

    def result(self) -> Any:
        if not any(self.statuses):
            return self.outcomes[0]["result"]
        for rank, status in enumerate(self.statuses, self.first_rank):
            if status and status < 0:
                raise self._killed(rank, signal.Signals(-status))
        report = next((outcome for _, outcome in sorted(self.outcomes.items()) if "error" in outcome), None)
        if report is None:
            raise RunFailed("A rank failed; its error is above.")
        # The caller's own exception comes back as it is, as it would with no ranks between.
        raised = self.callee.raised
        if raised and calls.describe(raised)["text"] == report["text"]:
            raise raised
        raise calls.rebuild(report) from raised

    def _killed(self, rank: int, number: signal.Signals) -> RunFailed:
        if self.signalled:
            return Interrupted(f"Stopped at once. {_AGAIN}")
        cause = " The kernel does that when the host runs out of memory." if number == signal.SIGKILL else ""
        return RunFailed(f"Rank {rank} was killed by {number.name}.{cause} {_AGAIN}")
