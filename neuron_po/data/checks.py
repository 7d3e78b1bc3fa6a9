"""What `plan` tells about the data: counts, examples as they will be trained, and what looks wrong."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from neuron_po.data.examples import Examples, unmarked
from neuron_po.data.mixture import Mixture
from neuron_po.data.selection import CONTRADICTIONS, DUPLICATES, TOO_LONG, TRAINED_ON
from neuron_po.data.tokenize.entries import Tally
from neuron_po.errors import Refused
from neuron_po.job import Job

RECORDS_LISTED, PLACES_WARNED_OF = 10, 10
NEARLY_ALWAYS, ENOUGH_PAIRS = 0.9, 20
ROW_MULTIPLE = 128
BINS = 8


def summary(examples: Examples) -> dict[str, Any]:
    job, train, store = examples.job, examples.train, examples.stores[0]
    cut, sizes, counts = train[examples.was_cut[train]], examples.sizes[train], np.maximum(examples.counts[train], 1)
    has_answers = not examples.prompts_only
    width = -(-int(sizes.max()) // BINS)
    sequences = int((examples.prompts[train] * counts + examples.answers[train].sum(1)).sum())
    desirable, takes = int(examples.values[train].sum()), job.objective.takes
    tally, repeats = Tally.total(one.tally for one in examples.stores), examples.repeats
    return {
        "rows": store.rows,
        "layouts": store.layouts,
        "unused": dict(tally.unused),
        "tokens_reused": all(one.reused for one in examples.stores),
        "examples": len(train),
        "eval_examples": len(examples.eval),
        "sources": _sources(examples),
        "duplicates": examples.rows[repeats.duplicates].tolist(),
        "duplicate_of": examples.rows[repeats.originals].tolist(),
        "contradictions": examples.rows[repeats.contradictions].tolist(),
        "rankings": _rankings(examples) if takes.answers == 2 and has_answers else None,
        "dropped": examples.dropped_counts(),
        "dropped_rows": {
            reason: rows if reason in job.dataset.drop else rows[:RECORDS_LISTED]
            for reason, rows in examples.dropped[0].items()
        },
        "eval_dropped": examples.dropped_counts(1) if examples.stores[1:] else {},
        "eval_truncated": int(examples.was_cut[examples.eval].sum()),
        "malformed": [problem for one in examples.stores for problem in one.tally.problems],
        "truncated": len(cut),
        "truncated_rows": examples.rows[cut[:RECORDS_LISTED]].tolist(),
        "labels": {"desirable": desirable, "undesirable": len(train) - desirable}
        if takes.value == "label" and has_answers
        else None,
        "lengths": {"bin_width": width, "counts": np.bincount((sizes - 1) // width).tolist()},
        "padded_fill": sequences / (int(counts.sum()) * job.shape[1]),
    }


def _sources(examples: Examples) -> list[dict[str, Any]]:
    """`examples` are those that it has for training, and `share` is of an epoch."""
    store, mixture = examples.stores[0], Mixture(examples)
    held_out = examples.by_source(examples.eval) if examples.is_split else {}
    first_rows = np.cumsum([0, *(tally.rows for tally in store.tallies)])
    return [
        {
            "name": name,
            "rows": tally.rows,
            "first_row": int(first_rows[source]),
            "layouts": dict(tally.layouts),
            "examples": len(mixture.members[source]),
            "eval_examples": len(held_out.get(name, ())),
            "examples_per_epoch": int(mixture.quotas[source]),
            "share": float(mixture.quotas[source] / mixture.size),
        }
        for source, (name, tally) in enumerate(zip(store.names, store.tallies, strict=True))
    ]


def _rankings(examples: Examples) -> dict[str, int]:
    ranks = examples.ranks[examples.train]
    pairs = sum(((ranks[:, [place]] >= 0) & (ranks > ranks[:, [place]])).sum() for place in range(ranks.shape[1]))
    left_out = examples.stores[0].tally.answers_left_out
    return {"answers": int((ranks >= 0).sum()), "pairs": int(pairs), "answers_left_out": left_out}


def show(examples: Examples, number: int, tokenizer: Any) -> dict[str, Any]:
    """An example decoded from the ids that are trained on. Runs are decoded whole, so that characters survive."""
    example, whole, value = examples[number], examples.whole(number), float(examples.values[number])
    names = examples.job.objective.answer_names(value, len(example.answers))
    answers = []
    for slot, (ids, uncut) in enumerate(zip(example.answers, whole.answers, strict=True)):
        scored = ids >= 0
        scored[:1] &= len(example.prompt) > 0
        plain = unmarked(ids)
        runs = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(scored)) + 1) if len(ids) else []
        answers.append(
            {
                "name": names[slot],
                "rank": int(examples.ranks[number, slot]),
                "place": int(examples.places[number, slot]),
                "ids": plain.tolist(),
                "parts": [{"text": tokenizer.decode(plain[run]), "scored": bool(scored[run[0]])} for run in runs],
                "cut": len(uncut) - len(ids),
            }
        )
    prompt = {
        "ids": example.prompt.tolist(),
        "text": tokenizer.decode(example.prompt),
        "cut": len(whole.prompt) - len(example.prompt),
        "cut_from": "start" if examples.job.dataset.truncation_mode == "keep_end" else "end",
    }
    row, weight = int(examples.rows[number]), float(examples.weights[number])
    return {"row": row, "value": value, "weight": weight, "prompt": prompt, "answers": answers}


def warnings(examples: Examples, can_chain_rows: bool) -> list[str]:
    """About data that is to be trained on; a setting that found nothing in it is refused."""
    tally = Tally.total(store.tally for store in examples.stores)
    checks = (
        _missing_columns(examples, tally),
        _unused(examples, tally),
        _formats(tally),
        _cuts(examples, can_chain_rows),
        _repeats(examples),
        _length_bias(examples),
    )
    return [warning for check in checks for warning in check]


def _unused(examples: Examples, tally: Tally) -> Iterator[str]:
    for name, remedy in list(tally.remedies.items())[:PLACES_WARNED_OF]:
        yield f"{name} is not trained on, in {tally.unused[name]} record(s). {remedy}."
    if others := list(tally.remedies)[PLACES_WARNED_OF:]:
        yield f"{len(others)} more places are not trained on; `plan --json` lists them under `unused`."
    for caution, rows in tally.cautions.items():
        yield f"in {rows} record(s), {caution}."
    if examples.job.dataset.split_by and not examples.is_split:
        yield "dataset.split_by has no effect, because dataset.eval is no fraction."


def _missing_columns(examples: Examples, tally: Tally) -> Iterator[str]:
    data = examples.job.dataset
    for role, name in data.columns.items():
        if name and role not in tally.mapped_roles:
            problem = f"dataset.columns.{role} names {name!r}, which no record has. Mend the name, or remove it."
            if not data.literal:
                raise Refused(problem)
            yield problem


def _formats(tally: Tally) -> Iterator[str]:
    if tally.chats and (plain := tally.layouts.total() - tally.chats):
        yield f"{tally.chats} record(s) go through the chat template, and {plain} are trained as plain text."


def _cuts(examples: Examples, can_chain_rows: bool) -> Iterator[str]:
    data, limits = examples.job.dataset, examples.limits
    if data.max_length and data.max_length > limits.sequence:
        by_row = limits.cuts_to_row and limits.sequence >= limits.row
        limit = "a row of `shape` (or `context`) holds" if by_row else "the model takes"
        yield f"dataset.max_length is {data.max_length}, but {limit} only {limits.sequence} tokens."
    total = len(examples.was_cut)
    dropped = sum(len(by_reason.get(TOO_LONG, [])) for by_reason in examples.dropped)
    counts = {"cut": int((examples.was_cut | examples.past_positions).sum()) - dropped, "dropped as too long": dropped}
    fates = [
        f"{count} of {total} examples ({_percent(count / total)}) are {fate}" for fate, count in counts.items() if count
    ]
    if fates:
        yield f"{', and '.join(fates)}. {_settings_that_fit(examples, can_chain_rows)}"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _settings_that_fit(examples: Examples, can_chain_rows: bool) -> str:
    data, limits, (prompts, answers) = examples.job.dataset, examples.limits, examples.uncut
    if examples.prompts_only:
        answers = np.full((len(prompts), 1), examples.job.sampling.max_new_tokens)
    sequence, row = int((prompts + answers.max(1)).max()), int(limits.needed(prompts, answers).max())
    needs = {"max_length": sequence, "max_prompt_length": prompts.max(), "max_completion_length": answers.max()}
    changes = [f"dataset.{key}={need}" for key, need in needs.items() if (getattr(data, key) or need) < need]
    if limits.cuts_to_row and row > limits.row:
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
    found = (
        (DUPLICATES, examples.repeats.duplicates, "repeat an earlier one"),
        (CONTRADICTIONS, examples.repeats.contradictions, "contradict each other"),
    )
    for reason, numbers, what in found:
        if len(numbers) and reason not in examples.job.dataset.drop:
            yield (
                f"{len(numbers)} example(s) {what} ({_listed(examples, numbers)}). "
                f"dataset.drop={reason} leaves them out, and `plan --json` lists all."
            )
    if left_out := examples.dropped[-1].get(TRAINED_ON):
        yield f"{len(left_out)} example(s) of dataset.eval are left out, because their prompts are trained on."
    if len(seen := examples.train[np.isin(examples.text_hashes[examples.train], examples.text_hashes[examples.eval])]):
        yield (
            f"{len(seen)} training example(s) have a prompt that is also in dataset.eval ({_listed(examples, seen)}), "
            "so its figures are not those of unseen prompts."
        )


def _listed(examples: Examples, numbers: np.ndarray) -> str:
    return f"records {', '.join(map(str, examples.rows[numbers[:RECORDS_LISTED]]))}"


def _length_bias(examples: Examples) -> Iterator[str]:
    train = examples.train
    if examples.most_answers > 1 and len(train) >= ENOUGH_PAIRS:
        share = (examples.answers[train, 0] > examples.answers[train, examples.counts[train] - 1]).mean()
        if share >= NEARLY_ALWAYS:
            yield f"the chosen answer is the longer in {share:.0%} of pairs, so the model may learn only to write more."
