"""What looks wrong with a data set, each with its remedy."""

import math
from collections.abc import Iterator

import numpy as np

from neuron_po.data.examples import TOO_LONG, Examples
from neuron_po.data.tokenize.entries import Tally
from neuron_po.job import Job

ROWS_LISTED, PLACES_WARNED_OF = 10, 10
NEARLY_ALWAYS, ENOUGH_PAIRS = 0.9, 20
ROW_MULTIPLE = 128


def warnings(examples: Examples, can_chain_rows: bool) -> list[str]:
    """`can_chain_rows`: the job may set `context`."""
    tally = Tally.total(store.tally for store in examples.stores)
    checks = (
        _unused(examples, tally),
        _missing_columns(examples, tally),
        _formats(examples, tally),
        _cuts(examples, can_chain_rows),
        _repeats(examples),
        _length_bias(examples),
    )
    return [warning for check in checks for warning in check]


def _unused(examples: Examples, tally: Tally) -> Iterator[str]:
    for name, remedy in list(tally.remedies.items())[:PLACES_WARNED_OF]:
        yield f"{name} is not trained on, in {tally.unused[name]} row(s). {remedy}."
    if others := list(tally.remedies)[PLACES_WARNED_OF:]:
        yield f"{len(others)} more places are not trained on; `plan --json` lists them under `unused`."
    for caution, rows in tally.cautions.items():
        yield f"in {rows} row(s), {caution}."
    if examples.job.dataset.split_by and not examples.is_split:
        yield "dataset.split_by has no effect, because dataset.eval is no fraction."


def _missing_columns(examples: Examples, tally: Tally) -> Iterator[str]:
    for role, name in examples.job.dataset.columns.items():
        if name and role not in tally.mapped_roles:
            yield f"dataset.columns.{role} names {name!r}, and no row has a value there. Mend the name, or remove it."
    if 0 < tally.guessed_prompts < tally.layouts.total():
        yield (
            f"{tally.guessed_prompts} row(s) have no prompt, unlike the others, so the words that their answers open "
            "with are taken for one. If it is missing, add it or remove the row."
        )


def _formats(examples: Examples, tally: Tally) -> Iterator[str]:
    plain = tally.layouts.total() - tally.chats
    if tally.chats and plain:
        yield (
            f"{tally.chats} row(s) go through the chat template, and {plain} are trained as plain text. "
            "Give all as turns, or set dataset.chat_template=model if they are strings."
        )
    elif tally.could_be_chats and examples.job.dataset.chat_template == "auto":
        yield (
            "the data is plain strings, trained as they are, but the model has a chat template. Set "
            "dataset.chat_template=model to make them a user's and an assistant's turn, or none to keep them plain."
        )
    elif tally.foreign_transcripts:
        yield (
            f"{tally.foreign_transcripts} row(s) are transcripts in another format than the chat template's, and are "
            "trained as they are. Give them as turns, or set dataset.chat_template=none to keep them so."
        )


def _cuts(examples: Examples, can_chain_rows: bool) -> Iterator[str]:
    data, limits = examples.job.dataset, examples.limits
    if data.max_length and data.max_length > limits.sequence:
        limit = "a row of `shape` (or `context`) holds" if limits.sequence >= limits.row else "the model takes"
        yield f"dataset.max_length is {data.max_length}, but {limit} only {limits.sequence} tokens."
    if not examples.was_cut.any():
        return
    dropped = sum(len(by_reason.get(TOO_LONG, [])) for by_reason in examples.dropped)
    counts = {"cut": int(examples.was_cut.sum()) - dropped, "dropped as too long": dropped}
    total = len(examples.was_cut)
    fates = [
        f"{count} of {total} examples ({_percent(count / total)}) are {fate}" for fate, count in counts.items() if count
    ]
    yield f"{', and '.join(fates)}. {_room_that_fits(examples, can_chain_rows)}"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _room_that_fits(examples: Examples, can_chain_rows: bool) -> str:
    data, limits, (prompts, answers) = examples.job.dataset, examples.limits, examples.uncut
    sequence, row = int((prompts + answers.max(1)).max()), int(limits.needed(prompts, answers).max())
    needs = {"max_length": sequence, "max_prompt_length": prompts.max(), "max_completion_length": answers.max()}
    changes = [f"dataset.{key}={need}" for key, need in needs.items() if (getattr(data, key) or need) < need]
    if row > limits.row:
        changes.append(_longer_row(examples.job, row, can_chain_rows))
    longest = row if limits.kind == "encoder" else sequence
    if limits.positions and longest > limits.positions:
        return f"The longest has {longest} tokens, and the model takes {limits.positions}."
    return f"All would fit with {' and '.join(changes)}."


def _longer_row(job: Job, needed: int, can_chain_rows: bool) -> str:
    # A model with experts takes a token more for each further answer.
    (rows, tokens), needed = job.shape, needed + job.answers - 1
    shape = f"shape=[{rows},{math.ceil(needed / ROW_MULTIPLE) * ROW_MULTIPLE}]"
    context = f"context={math.ceil(needed / tokens) * tokens}"
    if not can_chain_rows:
        return shape
    return context if job.context else f"{shape} (or {context} in the same shape)"


def _repeats(examples: Examples) -> Iterator[str]:
    train, takes = examples.train, examples.job.objective.takes
    prompts, answers = examples.entries["prompt_hash"], examples.of_answers("hash")[train]
    # Odd multipliers make the order count; the sums wrap around.
    order = np.arange(3, 3 + 2 * answers.shape[1], 2, dtype=np.uint64)
    asked, values = prompts[train], examples.values[train].view(np.uint64)
    own = asked + answers @ order
    repeats = np.ones(len(train), bool)
    repeats[np.unique(own + values, return_index=True)[1]] = False
    checks = [(repeats, "repeat an earlier one")]
    if takes.answers == 2:
        best, worst = answers[:, 0], answers[np.arange(len(train)), examples.counts[train] - 1]
        swapped = np.isin(asked + best * order[0] + worst * order[1], asked + worst * order[0] + best * order[1])
        checks.append((swapped, "contradict each other: the same pair, swapped"))
    elif takes.value == "label":
        both = np.isin(own, own[values > 0]) & np.isin(own, own[values == 0])
        checks.append((both, "contradict each other: both labels"))
    checks.append((np.isin(asked, prompts[examples.eval]), "have a prompt that is also in dataset.eval"))
    for hit, what in checks:
        if hit.any():
            rows = ", ".join(map(str, examples.rows[train[hit][:ROWS_LISTED]]))
            yield f"{hit.sum()} training example(s) {what} (rows {rows})."


def _length_bias(examples: Examples) -> Iterator[str]:
    train = examples.train
    if examples.job.objective.takes.answers == 2 and len(train) >= ENOUGH_PAIRS:
        share = (examples.answers[train, 0] > examples.answers[train, examples.counts[train] - 1]).mean()
        if share >= NEARLY_ALWAYS:
            yield f"the chosen answer is the longer in {share:.0%} of pairs, so the model may learn only to write more."
