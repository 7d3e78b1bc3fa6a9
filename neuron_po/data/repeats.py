"""Examples that repeat or contradict each other, found by hashes that ignore letter case and spacing."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Repeats:
    """Numbers of examples, ascending."""

    duplicates: np.ndarray
    originals: np.ndarray
    """For each duplicate, the earliest example that it repeats."""
    contradictions: np.ndarray


def find_repeats(entries: np.ndarray, answers: np.ndarray, among: np.ndarray, has_labels: bool) -> Repeats:
    """`entries` and `answers` are a store's. `among` are the examples to compare."""
    prompts = _mixed(entries["text_hash"][among], entries["options_hash"][among])
    is_shared = _occurs_again(prompts)
    numbers, prompts = among[is_shared], prompts[is_shared]
    counts, values = entries["answers"][numbers], entries["value"][numbers]
    owner, firsts = np.repeat(np.arange(len(numbers)), counts), np.cumsum(counts) - counts
    own = answers[np.arange(len(owner)) + (entries["first_answer"][numbers] - firsts)[owner]]
    # Where a record's own answers differ only in case or spacing, that is its lesson.
    is_lesson = _occurs_again(_mixed(own["text_hash"], entries["row"][numbers][owner]))
    texts = _mixed(prompts[owner], np.where(is_lesson, own["hash"], own["text_hash"]))

    whole = _mixed(prompts, values.view(np.uint64))
    np.add.at(whole, owner, _mixed(texts, own["rank"]))
    _, first, kind = np.unique(whole, return_index=True, return_inverse=True)
    is_duplicate = first[kind] != np.arange(len(numbers))

    if has_labels:
        is_good = values[owner] > 0
        opposed = owner[np.isin(texts, texts[is_good]) & np.isin(texts, texts[~is_good])]
    else:
        opposed = _in_swapped_pairs(texts, own["rank"], owner)
    return Repeats(numbers[is_duplicate], numbers[first[kind]][is_duplicate], numbers[np.unique(opposed)])


def _in_swapped_pairs(texts: np.ndarray, ranks: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """The owners of pairs that another example orders the other way. An example's answers stand best first."""
    again = _occurs_again(texts)
    texts, ranks, owner = texts[again], ranks[again], owner[again]
    better, worse = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    starts, distance = np.arange(len(texts)), 1
    while len(starts := starts[starts + distance < len(texts)]):
        starts = starts[owner[starts] == owner[starts + distance]]
        better.append(starts[ranks[starts] < ranks[starts + distance]])
        worse.append(better[-1] + distance)
        distance += 1
    first, second = np.concatenate(better), np.concatenate(worse)
    return owner[first[np.isin(_mixed(texts[first], texts[second]), _mixed(texts[second], texts[first]))]]


def _occurs_again(keys: np.ndarray) -> np.ndarray:
    _, kind, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[kind] > 1


def _mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A hash of each ordered pair, by SplitMix64's steps."""
    mixed = first * np.uint64(0x9E3779B97F4A7C15) + second.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
