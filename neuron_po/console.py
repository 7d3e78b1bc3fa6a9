"""The terminal: one voice a machine, and users' text never acts as markup or escapes."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_PLAIN_LINES = 15
# C0 and C1 controls other than tab and newline, direction overrides, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def speaks() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def say(text: str, style: str | None = None, console: Console = err) -> None:
    if speaks():
        console.print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.1f} MiB"


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar or, off a terminal, prints a plain line now and then."""
    if err.is_terminal and speaks():
        columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=err, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda count: bar.advance(task, count)
        return
    started = spoken = time.monotonic()
    position = done

    def advance(count: int) -> None:
        nonlocal position, spoken
        position += count
        now = time.monotonic()
        if now - spoken >= SECONDS_BETWEEN_PLAIN_LINES and position > done:
            spoken = now
            if total is None:
                say(f"{label}: {position}")
            else:
                left = timedelta(seconds=round((now - started) / (position - done) * max(total - position, 0)))
                say(f"{label}: {position}/{total}, {left} left")

    yield advance


@contextmanager
def native_output_to(descriptor: int | None) -> Iterator[None]:
    """gloo and the Neuron runtime print to standard output from C++. None discards it."""
    sys.stdout.flush()
    saved, target = os.dup(1), os.open(os.devnull, os.O_WRONLY) if descriptor is None else os.dup(descriptor)
    os.dup2(target, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
        os.close(target)


def quiet_libraries() -> None:
    """Call before they are imported. A variable that the user has set is left alone."""
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "WANDB_SILENT": "true",
        "MLFLOW_LOGGING_LEVEL": "ERROR",
    }.items():
        os.environ.setdefault(name, value)
