"""The truth about a data set: counts, lengths, likely mistakes, and examples as they will be trained."""

from typing import Any

import numpy as np

from neuron_po.data.examples import Examples, unmarked

ROWS_LISTED, BINS = 10, 8
NEARLY_ALWAYS, ENOUGH_PAIRS = 0.9, 20


def summary(examples: Examples) -> dict[str, Any]:
    job, train, store = examples.job, examples.train, examples.stores[0]
    cut, sizes = train[examples.was_cut[train]], examples.sizes[train]
    width = -(-int(sizes.max()) // BINS)
    sequences = int((examples.prompts[train] * job.answers + examples.answers[train].sum(1)).sum())
    desirable = int(examples.values[train].sum())
    return {
        "rows": store.rows,
        "layouts": store.layouts,
        "tokens_reused": all(one.reused for one in examples.stores),
        "examples": len(train),
        "eval_examples": len(examples.eval),
        "dropped": examples.dropped_counts(),
        "dropped_rows": {reason: rows[:ROWS_LISTED] for reason, rows in examples.dropped[0].items()},
        "eval_dropped": examples.dropped_counts(1) if examples.stores[1:] else {},
        "eval_truncated": int(examples.was_cut[examples.eval].sum()),
        "malformed": [problem for one in examples.stores for problem in one.problems],
        "truncated": len(cut),
        "truncated_rows": examples.rows[cut[:ROWS_LISTED]].tolist(),
        "labels": {"desirable": desirable, "undesirable": len(train) - desirable} if job.type == "kto" else None,
        "lengths": {"bin_width": width, "counts": np.bincount((sizes - 1) // width).tolist()},
        "padded_fill": sequences / (len(train) * job.answers * job.shape[1]),
    }


def warnings(examples: Examples) -> list[str]:
    job, train = examples.job, examples.train
    prompts, (first, second) = examples.entries["prompt_hash"], examples.entries["answer_hashes"][train].T
    # Odd multipliers make the order count; the sums wrap around.
    asked, values = prompts[train] * np.uint64(7), examples.values[train].view(np.uint64)
    own = asked + first * np.uint64(3) + second
    repeats = np.ones(len(train), bool)
    repeats[np.unique(own + values, return_index=True)[1]] = False
    checks = [(repeats, "repeat an earlier one")]
    if job.answers == 2:
        checks.append(
            (np.isin(own, asked + second * np.uint64(3) + first), "contradict each other: the same pair, swapped")
        )
    elif job.type == "kto":
        checks.append(
            (np.isin(own, own[values > 0]) & np.isin(own, own[values == 0]), "contradict each other: both labels")
        )
    checks.append((np.isin(prompts[train], prompts[examples.eval]), "have a prompt that is also in dataset.eval"))
    found = [
        f"{hit.sum()} training example(s) {what} (rows {', '.join(map(str, examples.rows[train[hit][:ROWS_LISTED]]))})."
        for hit, what in checks
        if hit.any()
    ]
    lengths = examples.answers[train]
    if (
        job.answers == 2
        and len(train) >= ENOUGH_PAIRS
        and (share := (lengths[:, 0] > lengths[:, 1]).mean()) >= NEARLY_ALWAYS
    ):
        found.append(
            f"the chosen answer is the longer in {share:.0%} of pairs, so the model may learn only to write more."
        )
    return found


def show(examples: Examples, number: int, tokenizer: Any) -> dict[str, Any]:
    """An example decoded from the ids that are trained on. Runs are decoded whole, so that characters survive."""
    example, whole = examples[number], examples.whole(number)
    answers = []
    for ids, uncut in zip(example.answers, whole.answers, strict=True):
        scored = ids >= 0
        scored[:1] &= len(example.prompt) > 0
        plain = unmarked(ids)
        runs = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(scored)) + 1) if len(ids) else []
        parts = [{"text": tokenizer.decode(plain[run]), "scored": bool(scored[run[0]])} for run in runs]
        answers.append({"ids": plain.tolist(), "parts": parts, "cut": len(uncut) - len(ids)})
    prompt = {
        "ids": example.prompt.tolist(),
        "text": tokenizer.decode(example.prompt),
        "cut": len(whole.prompt) - len(example.prompt),
    }
    side = "start" if examples.job.dataset.truncation_mode == "keep_end" else "end"
    return {
        "row": int(examples.rows[number]),
        "value": float(examples.values[number]),
        "prompt": prompt | {"cut_from": side},
        "answers": answers,
    }
