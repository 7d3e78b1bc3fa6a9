"""A run's folder. Only a file that a run wrote, and that nobody has changed since, is ever replaced or removed."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.files import (
    digest_files,
    files_under,
    move_synced,
    names_under,
    remove_under,
    require_writable,
    write_json,
)
from neuron_po.runs import migrate
from neuron_po.runs.view import INSIGHTS, JOB, TRAINER_STATE

LEDGER, LOCK, SCRATCH = ".neuron_po.files", ".neuron_po.lock", ".neuron_po.scratch"
RUN, SCORES, REPORT, CARD = "run.json", "reference.safetensors", "report.html", "README.md"
START_ADAPTER, START_TOKENIZER = "start_adapter", "start_tokenizer"
EXAMPLES, PROMPTS, ROLLOUTS = "start_examples", "prompts.safetensors", "rollouts"
LOSS_CALLS = "loss_calls.safetensors"
ADAPTER, MERGED, GENERATION_CONFIG = "adapter", "merged", "generation_config.json"
CHECKPOINT_MARKER, EXPORT_MARKER = "checkpoint.json", "export.json"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_ROLLOUT = re.compile(rf"{ROLLOUTS}/step-\d+\.jsonl")
_BOOKKEEPING = (RUN, SCORES, LOSS_CALLS, PROMPTS, TRAINER_STATE, INSIGHTS, REPORT)
_LOADED_SUFFIXES = (".json", ".safetensors", ".bin", ".jinja")
_START = (JOB, START_ADAPTER, START_TOKENIZER)

Ledger = dict[str, list[str] | None]
"""The files that runs wrote, with their digests: two while one is being replaced, and None where none is known."""
_STORED_LEDGER: TypeAdapter[Ledger | list[str]] = TypeAdapter(Ledger | list[str])


def read_ledger(path: Path) -> Ledger:
    try:
        stored = _STORED_LEDGER.validate_json(path.read_bytes())
    except ValidationError:
        raise Refused(
            f"{path}, the list of the run's own files, is damaged. Restore it, or remove it: "
            "the run is then known by its run.json and its checkpoints."
        ) from None
    return stored if isinstance(stored, dict) else migrate.upgrade_ledger(stored)


def top(name: str) -> str:
    return name.partition("/")[0]


def is_bookkeeping(name: str) -> bool:
    """Nobody edits these, so in a run's folder a change to one is damage."""
    return name in _BOOKKEEPING or top(name) == EXAMPLES or bool(CHECKPOINT.fullmatch(top(name)))


def is_output(name: str) -> bool:
    """Whether a run may come to write under this name."""
    return is_bookkeeping(name) or top(name) in (*_START, ADAPTER, MERGED) or bool(_ROLLOUT.fullmatch(name))


def run_folder_of(path: Path) -> Path:
    """`path`, unless it is a checkpoint's folder: then the run's."""
    if (path / CHECKPOINT_MARKER).is_file() or (CHECKPOINT.fullmatch(path.name) and not (path / RUN).exists()):
        return (path.resolve() if path.is_symlink() else path).parent
    return path


class Copy(Protocol):
    """A second place that follows the folder."""

    others: Collection[str]
    """Files that are there and not here."""

    def follow(self, ledger: Ledger, wait: bool) -> None: ...


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.copy: Copy | None = None

    @contextlib.contextmanager
    def locked(self, key: str = "output_dir") -> Iterator[None]:
        existed = self.path.exists()
        require_writable(self.path, key)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise Refused(f"{key}: another run is using {self.path}. Wait for it, or choose another.") from None
        try:
            yield
        finally:
            if not existed and os.listdir(self.path) == [LOCK]:
                shutil.rmtree(self.path)
            lock.release()

    def ledger(self) -> Ledger:
        if (self.path / LEDGER).is_file():
            ledger = read_ledger(self.path / LEDGER)
            # A name without a digest vouches for nothing once the run that listed it is gone.
            is_there = (self.path / RUN).is_file() or (self.path / INSIGHTS).is_file()
            return {name: digests for name, digests in ledger.items() if digests is not None or is_there}
        if not (self.path / RUN).is_file():
            return {}
        # A run that was copied without its hidden files.
        paths = [self.path / name for name in (*_BOOKKEEPING, JOB)]
        paths += [
            path
            for name in (START_ADAPTER, START_TOKENIZER, EXAMPLES, ROLLOUTS)
            for path in files_under(self.path / name)
        ]
        paths += [path for marker in self.path.glob(f"*/{CHECKPOINT_MARKER}") for path in _state_beside(marker)]
        names = (path.relative_to(self.path).as_posix() for path in paths if path.is_file())
        return dict.fromkeys(filter(is_output, names))

    def present(self, prefix: str = "") -> list[str]:
        """The listed files that exist, changed or not."""
        return [name for name in self.ledger() if name.startswith(prefix) and os.path.lexists(self.path / name)]

    def names_in(self, place: str) -> list[str]:
        """All that lies directly in one of its folders, or with "" at its top, whoever put it there."""
        here = [path.relative_to(self.path).as_posix() for path in (self.path / place).glob("*")]
        elsewhere = self.copy.others if self.copy else ()
        return sorted([*here, *(name for name in elsewhere if os.path.dirname(name) == place)])

    def changed(self, names: Collection[str]) -> list[str]:
        """Of `names`, those under which something now lies that is a user's."""
        ledger = self.ledger()
        holds_run = any(self._is_intact(name, ledger) for name in (RUN, INSIGHTS, JOB))

        def is_ours(name: str) -> bool:
            if name not in ledger or self._is_linked(name):
                return False
            is_never_edited = (holds_run and is_bookkeeping(name)) or os.path.basename(name) == EXPORT_MARKER
            is_damage = is_never_edited and (self.path / name).is_file()
            return is_damage or self._is_intact(name, ledger) or _is_cut_off(self.path / name)

        elsewhere = self.copy.others if self.copy else ()
        return [name for name in names if name in elsewhere or (self._is_taken(name) and not is_ours(name))]

    def is_altered(self, name: str) -> bool:
        """Whether a listed file has other contents than the run gave it, whoever's it is now."""
        ledger = self.ledger()
        return name in ledger and (self.path / name).is_file() and not self._is_intact(name, ledger)

    def _is_intact(self, name: str, ledger: Ledger) -> bool:
        if name not in ledger or not (self.path / name).is_file():
            return False
        digests = ledger[name]
        return digests is None or digest_files([self.path / name]) in digests

    def _is_linked(self, name: str) -> bool:
        return (self.path / name).resolve() != self.path.resolve() / name

    def _is_taken(self, name: str) -> bool:
        return os.path.lexists(self.path / name) or self._is_linked(name)

    def require_free(self, outputs: Collection[str], key: str = "output_dir") -> None:
        """Refuse where a user keeps a file, a folder or a link under the name of one of `outputs`."""
        listed = {top(name) for name in self.present()}
        is_run = (self.path / RUN).is_file()
        for name in sorted(outputs):
            path = self.path / name
            # A user's notes may outlast the export that they lay beside.
            inside = [file for file in files_under(path) if not is_run or file.suffix in _LOADED_SUFFIXES]
            if path.is_symlink() or (name not in listed and (path.is_file() or inside)):
                raise self.refusal(name, key)

    def require_unchanged(self, names: Collection[str], key: str = "output_dir") -> None:
        if changed := self.changed(names):
            raise self.refusal(changed[0], key)

    def refusal(self, name: str, key: str) -> Refused:
        link = "is a link, or lies behind one" if self._is_linked(name) else None
        cause = link or "was not written by a run" + ", or has been changed since" * (name in self.ledger())
        return Refused(f"{key}: {self.path / name} {cause}, and would be replaced. Move it, or choose another place.")

    def holds(self, path: str | Path) -> bool:
        """Whether `path` is a file that a run wrote here, or a folder directly of such files."""
        inner = os.path.relpath(os.path.realpath(path), os.path.realpath(self.path))
        return any(inner in (name, os.path.dirname(name) or ".") for name in self.present())

    @contextlib.contextmanager
    def writing(self, last: Collection[str] = (), key: str = "output_dir", wait: bool = False) -> Iterator[Path]:
        """Yield an empty folder whose files are then synced and moved in, those named in `last` after the others."""
        scratch = self.path / SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        try:
            yield scratch
            digests = {name: digest_files([scratch / name]) for name in names_under(scratch)}
            self.require_unchanged(digests, key)
            # safetensors makes files that only their owner can read.
            for name in digests:
                (scratch / name).chmod(scratch.stat().st_mode & 0o666)
            before = self.ledger()
            self._record(before | {name: self._either(name, digest) for name, digest in digests.items()})
            for name in sorted(digests, key=lambda name: (name in last, name == RUN)):
                move_synced(scratch / name, self.path / name)
            self._record(before | {name: [digest] for name, digest in digests.items()})
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        self._tell_copy(wait)

    def _either(self, name: str, new: str) -> list[str]:
        """So that a kill between the list's change and the file's leaves the file ours."""
        return [digest_files([self.path / name]), new] if (self.path / name).is_file() else [new]

    def remove(self, names: Collection[str], first: Collection[str] = (), wait: bool = False) -> None:
        """Remove those of `names` that are ours, starting with the files whose presence vouches for the rest."""
        ledger, changed = self.ledger(), self.changed(names)
        ours = [name for name in names if name in ledger and name not in changed]
        for name in sorted(ours, key=lambda name: name not in first):
            remove_under(self.path, self.path / name)
        if ours:
            self._record({name: digests for name, digests in ledger.items() if name not in ours})
            self._tell_copy(wait)

    def leave_changed(self, scratch: Path) -> None:
        """Take out of `scratch` each small file whose earlier version a user has edited."""
        replaced = [name for name in self.present() if (scratch / name).is_file()]
        for name in replaced:
            if _is_cut_off(self.path / name):
                console.warn(f"{self.path / name} is damaged or cut off, and is written again.")
        for name in self.changed([name for name in replaced if not name.endswith(".safetensors")]):
            console.warn(f"{self.path / name} was edited, so it stays as it is. Remove it to get a new one.")
            (scratch / name).unlink()

    def claim_outputs(self) -> None:
        """For a folder that only runs write to, and that was copied in any order: its list may be behind its files."""
        found: Ledger = {name: [digest_files([self.path / name])] for name in filter(is_output, names_under(self.path))}
        if found:
            self._record(self.ledger() | found)

    def _record(self, ledger: Ledger) -> None:
        write_json(self.path / LEDGER, dict(sorted(ledger.items())))

    def _tell_copy(self, wait: bool) -> None:
        if self.copy:
            self.copy.follow(self.ledger(), wait)


def _state_beside(marker: Path) -> list[Path]:
    """A checkpoint's own files: those that its marker names."""
    text = marker.read_text(encoding="utf-8", errors="replace")
    return [marker, *(path for path in marker.parent.iterdir() if f'"{path.name}"' in text)]


def _is_cut_off(path: Path) -> bool:
    """Weights that begin as a safetensors file and no longer open are damaged, and of use to nobody."""
    if path.suffix != ".safetensors" or not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(9)
    try:
        with safe_open(path, "np"):
            return False
    except SafetensorError:
        # Eight bytes give the header's length, and then its JSON begins.
        return opening == b"" or opening[8:] == b"{"
