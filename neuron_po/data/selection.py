"""Which examples are trained on, held out or dropped, with every drop counted."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from neuron_po.data.example_table import ExampleTable
from neuron_po.data.formats.parser import EQUAL
from neuron_po.data.repeats import Repeats, find_repeats
from neuron_po.data.split import held_out, held_out_exactly
from neuron_po.errors import Refused

TOO_LONG, DUPLICATES, CONTRADICTIONS, TRAINED_ON = "too long", "duplicates", "contradictions", "prompt is trained on"
TRAIN, EVAL, DROPPED = 0, 1, -1
KEYS = ("dataset.train", "dataset.eval")
"""The job's key for each store."""


@dataclass
class Selection:
    """What a job made of its tokenized records. A run stores it, so that no later change of rules reaches the run."""

    sides: np.ndarray
    """For each example: TRAIN, EVAL or DROPPED."""
    prompts: np.ndarray
    answers: np.ndarray
    """The most tokens that each prompt and each answer keeps. The answers of all examples follow each other."""
    dropped: list[dict[str, list[int]]]
    """For each store, the records dropped for each reason."""
    is_split: bool
    cut_prompts: tuple[np.ndarray, np.ndarray] | None = None
    """The ids of the prompts that were cut, and [examples + 1] where each example's start."""


def select(table: ExampleTable, overlong: str) -> Selection:
    by_store = [deepcopy(store.tally.dropped) for store in table.stores]
    data, kept = table.job.dataset, np.ones(len(table.counts), bool)

    def drop(reason: str, hit: np.ndarray) -> None:
        for place, dropped in enumerate(by_store):
            if rows := table.rows[hit & kept & (table.store_of == place)].tolist():
                dropped[reason] = sorted(dropped.get(reason, []) + rows)
        kept[hit] = False

    if overlong == "refuse" and table.was_cut.any():
        first = int(table.was_cut.argmax())
        raise Refused(
            f"{KEYS[table.store_of[first]]}: {table.was_cut.sum()} example(s) are over the length limit, "
            f"first record {table.rows[first]}. Raise the limit, or set dataset.overlong to truncate or drop."
        )
    for reason, hit in _unusable(table, overlong):
        drop(reason, hit)
    for place in range(len(table.stores)) if data.drop else ():
        repeats, numbers = repeats_in(table, place, overlong), np.flatnonzero(table.store_of == place)
        for reason, found in ((DUPLICATES, repeats.duplicates), (CONTRADICTIONS, repeats.contradictions)):
            if reason in data.drop:
                drop(reason, np.bincount(numbers[found], minlength=len(kept)) > 0)
    is_split = isinstance(data.eval, float) and not table.stores[1:]
    is_eval = _held_out(table, kept) if is_split else table.store_of == 1
    if table.stores[1:] and not data.exact_split:
        leaked = is_eval & np.isin(table.text_hashes, table.text_hashes[kept & ~is_eval])
        # A set of nothing but training prompts is meant as such.
        if (kept & is_eval & ~leaked).any():
            drop(TRAINED_ON, leaked)
    sides = np.where(kept, np.where(is_eval, EVAL, TRAIN), DROPPED)
    return Selection(sides, table.prompts, table.answers[table.present], by_store, is_split)


def repeats_in(table: ExampleTable, place: int, overlong: str) -> Repeats:
    """In one store, among the examples that could be trained on."""
    usable = ~np.any([hit for _, hit in _unusable(table, overlong)], 0)[table.store_of == place]
    store, has_labels = table.stores[place], table.job.objective.takes.value == "label"
    return find_repeats(store.entries, store.answers, np.flatnonzero(usable), has_labels)


def _unusable(table: ExampleTable, overlong: str) -> list[tuple[str, np.ndarray]]:
    """Each reason to drop an example for what it is by itself, and the examples that it holds for."""
    answers, present, markers = table.answers, table.present, table.entries["markers"]
    equal = (table.counts > 1) & (answers.max(1) <= table.entries["shared"])
    equal &= ((answers == answers[:, :1]) | ~present).all(1)
    if table.job.objective.is_reward_model:
        scored = answers + table.prompts[:, None]
    else:
        # With no prompt, an answer's first token is the context for the rest.
        scored = answers - np.maximum(table.of_answers("unscored"), table.prompts[:, None] == 0)
    keeps_no_text = (table.prompts < table.uncut[0]) & (table.prompts <= markers) & ((markers > 0) | table.prompts_only)
    return [
        (TOO_LONG, (table.was_cut & (overlong == "drop")) | keeps_no_text | table.past_positions),
        (EQUAL, equal & ~table.was_cut),
        (TOO_LONG, ((answers == 0) & (table.uncut[1] > 0)).any(1)),
        ("equal answers after the cut", equal),
        ("nothing to score", ((scored < 1) & present).any(1)),
        ("no prompt", (table.prompts == 0) & table.prompts_only),
    ]


def _held_out(table: ExampleTable, kept: np.ndarray) -> np.ndarray:
    data = table.job.dataset
    assert isinstance(data.eval, float)
    hashes = table.entries["group" if data.split_by else "prompt_hash" if data.exact_split else "text_hash"]
    if len(hashes) and (hashes == hashes[0]).all():
        by, unit = (data.split_by, f"values of {data.split_by!r}") if data.split_by else ("prompt", "prompts")
        raise Refused(f"dataset.eval: a fraction is split by {by}, and the data has fewer than two {unit}.")
    return held_out_exactly(hashes, data.eval) if data.exact_split else held_out(hashes, kept, data.eval)
