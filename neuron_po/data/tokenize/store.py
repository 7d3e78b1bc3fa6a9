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
from xxhash import xxh3_128_hexdigest

from neuron_po import console
from neuron_po.data.formats.columns import known_columns
from neuron_po.data.sources.rows import BadRow, Row
from neuron_po.data.sources.sources import Reader
from neuron_po.data.tokenize.encoding import Encoder
from neuron_po.data.tokenize.entries import ANSWER, ENTRY, SPAN, Encoded, Tally
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.files import digest_files, digest_json, home, read_json, sync, write_json
from neuron_po.job import Job

CHUNK_ROWS, CHUNK_CHARACTERS = 500, 1_000_000
MAX_DEFAULT_PROCESSES = 16
CHUNKS_WORTH_A_POOL = 8
Chunk = tuple[list[Row], int]
_ARRAYS = {"ids": np.dtype("<i4"), "entries": ENTRY, "answers": ANSWER, "spans": SPAN}
# These act on tokenized examples, or count by what they lead to. Any other key of `dataset` may change the tokens.
_LATER_SETTINGS = {
    *("train", "eval", "split_by", "exact_split", "drop", "num_proc", "tokenizer", "truncation_mode"),
    *("max_length", "max_prompt_length", "max_completion_length", "overlong", "cut_to_row"),
}


@dataclass
class Store:
    ids: np.ndarray
    entries: np.ndarray
    answers: np.ndarray
    spans: np.ndarray
    tallies: list[Tally]
    """For each source."""
    digest: str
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


def tokenize(job: Job, renderer: Renderer, reader: Reader, each_answer: bool = False) -> Store:
    data, objective = job.dataset, job.objective
    settings = [data.model_dump(exclude=_LATER_SETTINGS), isinstance(data.eval, float) and data.split_by, each_answer]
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
                _write_folder(folder, Encoder(job, renderer, each_answer), reader)
            except BaseException:
                shutil.rmtree(folder)
                raise
    about = read_json(folder / "about.json")
    ids, entries, answers, spans = (_mapped(folder / name, dtype) for name, dtype in _ARRAYS.items())
    return Store(ids, entries, answers, spans, [Tally(**one) for one in about["tallies"]], about["digest"], reused)


def tokenize_in_memory(job: Job, renderer: Renderer, reader: Reader, each_answer: bool = False) -> Store:
    """For a few records that will not be read again."""
    files = {name: BytesIO() for name in _ARRAYS}
    tallies = _write(files, Encoder(job, renderer, each_answer), reader, lambda records: None)
    ids, entries, answers, spans = (np.frombuffer(files[name].getvalue(), dtype) for name, dtype in _ARRAYS.items())
    digest = xxh3_128_hexdigest(b"".join(file.getvalue() for file in files.values()))
    return Store(ids, entries, answers, spans, tallies, digest, reused=False)


def _digest(folder: Path) -> str:
    return digest_files(folder / name for name in _ARRAYS)


def _is_whole(folder: Path) -> bool:
    try:
        return read_json(folder / "about.json")["digest"] == _digest(folder)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _write_folder(folder: Path, encoder: Encoder, reader: Reader) -> None:
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        advance = stack.enter_context(console.progress(f"Tokenizing {reader.key}", reader.expected_rows()))
        tallies = _write(files, encoder, reader, advance)
    for name in _ARRAYS:
        sync(folder / name)
    write_json(folder / "about.json", {"tallies": [vars(tally) for tally in tallies], "digest": _digest(folder)})


def _write(
    files: Mapping[str, IO[bytes]], encoder: Encoder, reader: Reader, advance: Callable[[int], None]
) -> list[Tally]:
    tally, ids, answers, spans = Tally(), 0, 0, 0
    with closing(_encode(encoder, reader)) as chunks:
        for chunk in chunks:
            tally.add(chunk.tally)
            if tally.chats and tally.could_be_chats:
                break
            chunk.entries["start"] += ids
            chunk.entries["first_answer"] += answers
            chunk.entries["first_span"] += spans
            ids, answers, spans = ids + len(chunk.ids), answers + len(chunk.answers), spans + len(chunk.spans)
            for name, file in files.items():
                file.write(getattr(chunk, name).tobytes())
            advance(chunk.tally.rows)
        else:
            return [tally]
    # One file has one format: where some records are chats, those of plain strings become chats too.
    for file in files.values():
        file.seek(0)
        file.truncate()
    wrapping = Encoder(encoder.job, replace(encoder.renderer, wraps_text=True), encoder.each_answer)
    return _write(files, wrapping, reader, advance)


def _chunks(rows: Iterator[Row]) -> Iterator[Chunk]:
    chunk, first, size = list[Row](), 0, 0
    for row in rows:
        chunk.append(row)
        size += row.size
        # A bad row ends its chunk, so that a refusal does not wait for the rest of a huge line to be read.
        if len(chunk) == CHUNK_ROWS or size > CHUNK_CHARACTERS or isinstance(row.content, BadRow):
            yield chunk, first
            chunk, first, size = [], first + len(chunk), 0
    if chunk:
        yield chunk, first


def _encode(encoder: Encoder, reader: Reader) -> Generator[Encoded, None, None]:
    data = encoder.job.dataset
    chunks = _chunks(reader.rows(known_columns(data)))
    processes = data.num_proc or min(os.cpu_count() or 1, MAX_DEFAULT_PROCESSES)
    for rows, first in islice(chunks, CHUNKS_WORTH_A_POOL if processes > 1 else None):
        yield encoder.encode(rows, first)
    if not (following := list(islice(chunks, 1))):
        return
    # Forked workers inherit the tokenizer, and do not import the user's script again.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (encoder,)) as pool:
        waiting: deque[Future[Encoded]] = deque()
        for rows, first in chain(following, chunks):
            waiting.append(pool.submit(_encode_in_worker, rows, first))
            while len(waiting) > 2 * processes or (waiting and isinstance(rows[-1].content, BadRow)):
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


def _encode_in_worker(rows: list[Row], first: int) -> Encoded:
    return _worker_encoder.encode(rows, first)
