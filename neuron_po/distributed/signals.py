"""SIGTERM and Ctrl-C: the first asks all ranks to save and stop, and a second ends them at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from neuron_po import console
from neuron_po.errors import Interrupted, StoppedAtOnce


@contextmanager
def handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Only the main thread may set handlers, and one that C code set could not be put back. Those stay."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) is not None}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class StopRequest:
    def __init__(self, command: str | None) -> None:
        """`command` is the command line that resumes the run. With none, the process is a caller's."""
        self.may_kill = command is not None
        self.asked = False
        """Whether a signal has come."""
        self.deferred = False
        """Whether there is work to save. Until then a signal stops the process at once."""
        self.resume = f"Resume with: {command}" if command else "Run the same job again to resume."

    def __call__(self, number: int, _: FrameType | None) -> None:
        if self.asked and not self.may_kill:
            raise StoppedAtOnce(f"Stopped at once. {self.resume}")
        if self.asked:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        self.asked = True
        if not self.deferred:
            raise Interrupted(f"Stopped while loading. {self.resume}")
        if console.speaks():
            # The console takes a lock that the interrupted code may hold.
            os.write(2, b"Stopping after this step. A second signal stops at once.\n")
