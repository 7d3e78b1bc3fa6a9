"""From a round's examples to device batches: small integer vectors, from which the device builds its mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neuron_po.data.examples import Example
from neuron_po.data.pack.format import BatchFormat
from neuron_po.data.pack.paths import Path, paths_of, places_in_trie


class Tokens(NamedTuple):
    """Arrays on the host and tensors on the device, each [rows, tokens]."""

    ids: Any
    position: Any
    """Its depth in the trie, which is its position in each sequence that it belongs to."""
    dfs_index: Any
    """Its number in depth-first order, counted on from the rows before."""
    subtree_end: Any
    """The index of its last descendant. It is seen by the tokens from its own index up to there."""
    target: Any
    copies: Any
    """The sequences that it belongs to; 0 for padding."""


class Entries(NamedTuple):
    """One for each token of a batch and answer that scores it."""

    token: Any
    """Its index in the flattened batch."""
    slot: Any
    """member * answers + answer"""
    weight: Any
    """Its weight in the answer's score."""


_NO_ENTRIES = Entries(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))


@dataclass
class Batch:
    tokens: np.ndarray
    """`Tokens`, stacked."""
    entries: Entries
    answer_positions: np.ndarray
    """For each entry, its number among the scored tokens of its answer."""
    prompts: np.ndarray | None = None
    """For an encoder, [2, examples, tokens]: ids, and 1 where there is one. Example n has rows n * answers on."""


@dataclass
class Chain:
    """Batches whose rows each go on from the same row of the one before. Usually there is one."""

    batches: list[Batch]
    members: list[int]
    """Its examples, in the order of their slots."""
    answers: int
    """The slots that each example has."""
    is_long: bool = False
    """Whether its examples are longer than a row, so that the host must take their losses."""
    temperature: float = 1.0
    """What its logits are divided by."""


def build_chain(
    format: BatchFormat,
    examples: Sequence[Example],
    rows: list[list[int]],
    length: int = 1,
    is_long: bool = False,
    tail_weight: float = 1.0,
) -> Chain:
    """`rows` lists each row's examples. Tokens past the length of an example's shortest answer get `tail_weight`."""
    height, width = format.shape
    stacked = np.zeros((len(Tokens._fields), height, length * width), np.int64)
    tokens = Tokens(*stacked)
    # Until a path is laid on it, a token is padding, which only itself sees.
    tokens.dfs_index[:] = tokens.subtree_end[:] = np.arange(length * width)
    members = [member for row in rows for member in row]
    paths = [paths_of(examples[member], format) for member in members]
    shortest = [min(len(path.scored) for path in own) for own in paths]
    # For each of the chain's batches, the entries of each answer.
    entries = [[_NO_ENTRIES] for _ in range(length)]
    positions = [[_NO_ENTRIES.token] for _ in range(length)]
    for row, slots in enumerate(_slots_by_row(format, rows, paths)):
        in_row = [paths[slot // format.answers][slot % format.answers] for slot in slots]
        for slot, path, places in zip(slots, in_row, places_in_trie(in_row), strict=True):
            _lay(Tokens(*stacked[:, row]), path, places)
            is_tail = np.arange(len(path.scored)) >= shortest[slot // format.answers]
            weights = np.where(is_tail, tail_weight, 1).astype(np.float32)
            batch_of, column = np.divmod(places[path.scored], width)
            for batch in np.unique(batch_of):
                here = batch_of == batch
                entries[batch].append(Entries(row * width + column[here], np.full(here.sum(), slot), weights[here]))
                positions[batch].append(np.flatnonzero(here))
    prompts = _encoder_prompts(format, [examples[member] for member in members]) if format.kind == "encoder" else None
    parts = zip(np.split(stacked, length, axis=2), entries, positions, strict=True)
    batches = [Batch(part.copy(), _joined(listed), np.concatenate(own), prompts) for part, listed, own in parts]
    return Chain(batches, members, format.answers, is_long)


def _joined(listed: list[Entries]) -> Entries:
    return Entries(*(np.concatenate(field) for field in zip(*listed, strict=True)))


def _slots_by_row(format: BatchFormat, rows: list[list[int]], paths: list[list[Path]]) -> list[list[int]]:
    """The answer slots whose paths lie in each row of the batch."""
    slots = [[member * format.answers + answer for answer in range(len(own))] for member, own in enumerate(paths)]
    if format.kind != "trees":
        return [own[answer : answer + 1] for own in slots for answer in range(format.answers)]
    remaining = iter(slots)
    return [[slot for _ in row for slot in next(remaining)] for row in rows]


def _lay(row: Tokens, path: Path, places: np.ndarray) -> None:
    row.ids[places] = path.ids
    row.target[places] = path.targets
    row.position[places] = np.arange(len(places))
    row.subtree_end[places] = np.maximum(row.subtree_end[places], places.max(initial=0))
    row.copies[places] += 1


def _encoder_prompts(format: BatchFormat, examples: list[Example]) -> np.ndarray:
    prompts = np.zeros((2, format.rows, format.tokens), np.int64)
    ids, present = prompts
    for row, example in enumerate(examples):
        ids[row, : len(example.prompt)] = example.prompt
        present[row, : len(example.prompt)] = 1
    return prompts
