"""Call a user's function, plain or async, and give up on it after a time."""

import asyncio
import functools
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any

REPEAT_SECONDS = 0.5


class TimedOut(BaseException):
    """Not an Exception, so that the function's own `except Exception` lets it through."""


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + seconds
    # Only the main thread can be interrupted. Checkers such as math_verify set alarms, and need that thread too.
    if threading.current_thread() is threading.main_thread():
        result = _interruptible(function, deadline)
    else:
        result = _result(_in_a_thread(function), deadline)
    if inspect.isawaitable(result):
        try:
            result = _result(asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()), deadline)
        except TimedOut:
            _event_loop.cache_clear()  # The function may have blocked it.
            raise
    return result


def _interruptible(function: Callable[[], Any], deadline: float) -> Any:
    """SIGALRM is left to the function. A thread ends a wait, and a CPU timer ends C code that holds the GIL."""
    finished, caller = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not finished.is_set() and time.monotonic() >= deadline:
            raise TimedOut

    def watch() -> None:
        while not finished.wait(max(deadline - time.monotonic(), 0) + REPEAT_SECONDS / 10):
            signal.pthread_kill(caller, signal.SIGVTALRM)

    watcher = threading.Thread(target=watch, daemon=True)
    handler = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        watcher.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, max(deadline - time.monotonic(), 1e-3), REPEAT_SECONDS)
        result = function()
    finally:
        finished.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        # By default this signal ends the process, and a last one may be on its way.
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN if handler == signal.SIG_DFL else handler)
    # A bare `except` may have turned the interruption into a score.
    if time.monotonic() >= deadline:
        raise TimedOut
    return result


def _in_a_thread(function: Callable[[], Any]) -> Future[Any]:
    """A daemon, which an executor's threads are not: one that hangs must not keep the process alive."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future


def _result(future: Future[Any], deadline: float) -> Any:
    if not wait([future], deadline - time.monotonic()).done:
        future.cancel()
        raise TimedOut
    return future.result()


async def _awaited(pending: Awaitable[Any]) -> Any:
    return await pending


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client or a semaphore stays bound to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
