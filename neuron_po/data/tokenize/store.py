"""Tokenized data: made once, in parallel, kept under NEURON_PO_HOME and memory-mapped.

Nothing here is cut yet, so one store serves every shape and length limit.
"""

import multiprocessing
import os
import shutil
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from neuron_po import console
from neuron_po.data.formats.columns import known_columns
from neuron_po.data.sources.raw import BadRecord, RawRecord
from neuron_po.data.sources.sources import Reader
from neuron_po.data.tokenize.encoding import Encoder, Mode, advising_to_skip, with_source
from neuron_po.data.tokenize.entries import ANSWER, ENTRY, SPAN, Encoded, Tally
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.errors import Refused
from neuron_po.files import digest_files, digest_json, home, read_json, sync, write_json
from neuron_po.job import Job
from neuron_po.job.data import Source

CHUNK_RECORDS, CHUNK_CHARACTERS = 500, 1_000_000
MAX_DEFAULT_PROCESSES = 16
CHUNKS_WORTH_A_POOL = 8
Chunk = tuple[list[RawRecord], int]
_ARRAYS = {"ids": np.dtype("<i4"), "entries": ENTRY, "answers": ANSWER, "spans": SPAN, "columns": np.dtype("u1")}
# The field of an entry that points into each array.
_OFFSETS = {"ids": "start", "answers": "first_answer", "spans": "first_span", "columns": "first_byte"}
# These act on tokenized examples, or count by what they lead to. Any other key of `dataset` may change the tokens.
_LATER_SETTINGS = {
    *("train", "eval", "split_by", "exact_split", "epoch", "drop", "num_proc", "tokenizer", "truncation_mode"),
    *("max_length", "max_prompt_length", "max_completion_length", "overlong", "cut_to_row"),
}


@dataclass
class Store:
    ids: np.ndarray
    entries: np.ndarray
    answers: np.ndarray
    spans: np.ndarray
    columns: np.ndarray
    """JSON, for prompts that have no answers."""
    tallies: list[Tally]
    names: list[str]
    weights: list[float] | None
    """These three are by source."""
    reused: bool

    @cached_property
    def tally(self) -> Tally:
        return Tally.total(self.tallies)

    @property
    def rows(self) -> int:
        return self.tally.rows

    @property
    def layouts(self) -> dict[str, int]:
        return dict(self.tally.layouts)


def tokenize(job: Job, renderer: Renderer, reader: Reader, mode: Mode = "examples") -> Store:
    data, objective = job.dataset, job.objective
    settings = [data.for_source(source).model_dump(exclude=_LATER_SETTINGS) for source, _ in reader.per_source()]
    settings.append({"split_by": isinstance(data.eval, float) and data.split_by, "mode": mode})
    # The reading code is part of the key, so a release that corrects it never meets its own old results.
    code = digest_files(sorted(Path(__file__).parents[1].rglob("*.py")))
    key = digest_json(
        [code, objective.takes, not objective.is_reward_model, settings, renderer.fingerprint(), reader.fingerprint()]
    )
    folder = home() / "tokens" / key
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    # The first rank of a node to get the lock tokenizes; the others find the result.
    with FileLock(f"{folder}.lock"):
        reused = _is_whole(folder)
        if not reused:
            folder.mkdir(exist_ok=True)
            try:
                _write_folder(folder, job, renderer, reader, mode)
            except BaseException:
                shutil.rmtree(folder)
                raise
    arrays = {name: _mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()}
    return _store(arrays, [Tally(**one) for one in read_json(folder / "about.json")["tallies"]], reader, reused)


def tokenize_in_memory(job: Job, renderer: Renderer, reader: Reader, mode: Mode = "examples") -> Store:
    """For a few records that will not be read again."""
    files = {name: BytesIO() for name in _ARRAYS}
    tallies = _write(files, job, renderer, reader, mode, lambda records: None)
    arrays = {name: np.frombuffer(files[name].getvalue(), dtype) for name, dtype in _ARRAYS.items()}
    return _store(arrays, tallies, reader, reused=False)


def _store(arrays: dict[str, np.ndarray], tallies: list[Tally], reader: Reader, reused: bool) -> Store:
    sources = [source for source, _ in reader.per_source()]
    weights = [source.weight for source in sources if source and source.weight]
    return Store(**arrays, tallies=tallies, names=source_names(sources), weights=weights or None, reused=reused)


def source_names(sources: list[Source | None]) -> list[str]:
    """They appear in logs and reports, so they hold no folder. Equal ones are numbered."""
    names = [(source.name or Path(source.path).name) if source else "python" for source in sources]
    return [
        f"{name}-{names[: place + 1].count(name)}" if names.count(name) > 1 else name
        for place, name in enumerate(names)
    ]


def _digest(folder: Path) -> str:
    return digest_files(folder / name for name in _ARRAYS)


def _is_whole(folder: Path) -> bool:
    try:
        return read_json(folder / "about.json")["digest"] == _digest(folder)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _write_folder(folder: Path, job: Job, renderer: Renderer, reader: Reader, mode: Mode) -> None:
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        advance = stack.enter_context(console.progress(f"Tokenizing {reader.key}", reader.expected_records()))
        tallies = _write(files, job, renderer, reader, mode, advance)
    for name in _ARRAYS:
        sync(folder / name)
    write_json(folder / "about.json", {"tallies": [vars(tally) for tally in tallies], "digest": _digest(folder)})


def _write(
    files: Mapping[str, IO[bytes]],
    job: Job,
    renderer: Renderer,
    reader: Reader,
    mode: Mode,
    advance: Callable[[int], None],
) -> list[Tally]:
    tallies, written = list[Tally](), dict.fromkeys(_OFFSETS, 0)
    for number, (source, own_reader) in enumerate(reader.per_source()):
        encoder = Encoder(with_source(job, source), renderer, mode)
        first_record, tally = sum(tally.rows for tally in tallies), Tally()
        tallies.append(tally)
        chunks = _encode(encoder, own_reader, first_record)
        with advising_to_skip(job, renderer, reader, mode), closing(chunks):
            for chunk in chunks:
                tally.add(chunk.tally)
                if not renderer.wraps_text and _are_mixed(tallies):
                    for file in files.values():
                        file.seek(0)
                        file.truncate()
                    return _write(files, job, replace(renderer, wraps_text=True), reader, mode, advance)
                chunk.entries["source"] = number
                for name, offset in _OFFSETS.items():
                    chunk.entries[offset] += written[name]
                    written[name] += len(getattr(chunk, name))
                for name, file in files.items():
                    file.write(getattr(chunk, name).tobytes())
                advance(chunk.tally.rows)
        if 0 < tally.guessed_prompts < tally.layouts.total() and mode == "examples" and not job.dataset.literal:
            raise Refused(
                f"{reader.key}: {tally.guessed_prompts} record(s) have no prompt, unlike the others. Add it, or remove "
                "them. If the words that their answers open with are the prompt, make them a source of their own."
            )
        for role, column in ((source and source.columns) or {}).items():
            if source and column and tally.layouts and role not in tally.mapped_roles:
                raise Refused(f"{reader.key}: columns.{role} names {column!r}, which no record of {source.path} has.")
    return tallies


def _are_mixed(tallies: list[Tally]) -> bool:
    """With `dataset.literal`, plain strings become turns only beside records that are chats."""
    return any(tally.chats for tally in tallies) and any(tally.could_be_chats for tally in tallies)


def _chunks(records: Iterator[RawRecord], first: int) -> Iterator[Chunk]:
    chunk, size = list[RawRecord](), 0
    for record in records:
        chunk.append(record)
        size += record.size
        # A bad record ends its chunk, so that a refusal does not wait for the rest of a huge line to be read.
        if len(chunk) == CHUNK_RECORDS or size > CHUNK_CHARACTERS or isinstance(record.content, BadRecord):
            yield chunk, first
            chunk, first, size = [], first + len(chunk), 0
    if chunk:
        yield chunk, first


def _encode(encoder: Encoder, reader: Reader, first_record: int) -> Generator[Encoded, None, None]:
    data = encoder.job.dataset
    chunks = _chunks(reader.records(known_columns(data)), first_record)
    processes = data.num_proc or min(os.cpu_count() or 1, MAX_DEFAULT_PROCESSES)
    for records, first in islice(chunks, CHUNKS_WORTH_A_POOL if processes > 1 else None):
        yield encoder.encode(records, first)
    if not (following := list(islice(chunks, 1))):
        return
    # Forked workers inherit the tokenizer, and do not import the user's script again.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (encoder,)) as pool:
        waiting: deque[Future[Encoded]] = deque()
        for records, first in chain(following, chunks):
            waiting.append(pool.submit(_encode_in_worker, records, first))
            while len(waiting) > 2 * processes or (waiting and isinstance(records[-1].content, BadRecord)):
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode_in_worker(records: list[RawRecord], first: int) -> Encoded:
    return _worker_encoder.encode(records, first)
