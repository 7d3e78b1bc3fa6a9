"""What a backend that tolerates changing shapes leaves out of a batch: padding, and keys that a query cannot see."""

import numpy as np

from neuron_po.data.pack.batches import Batch, Entries, Tokens

# A CPU's matmul library generates and keeps code for each shape that it meets, so sizes are rounded up.
TOKEN_STEP, KEY_STEP = 16, 32


def without_padding(batch: Batch) -> Batch:
    _, height, width = batch.tokens.shape
    rows, places = np.nonzero(Tokens(*batch.tokens).copies)
    used_width = min(rounded_up(places.max(initial=0) + 1, TOKEN_STEP), width)
    used_height, prompts = rows.max(initial=0) + 1, batch.prompts
    if prompts is not None:
        answers = height // prompts.shape[1]
        used_height = rounded_up(used_height, answers)
        _, present = prompts
        prompts = prompts[:, : used_height // answers, : rounded_up(max(present.sum(1).max(), 1), TOKEN_STEP)]
    row, place = np.divmod(batch.entries.token, width)
    entries = batch.entries._replace(token=row * used_width + place)
    return Batch(batch.tokens[:, :used_height, :used_width], entries, batch.answer_positions, prompts)


def scored_tokens_only(entries: Entries, size: int = 0) -> tuple[np.ndarray, Entries]:
    """The tokens that the head must see, padded to `size`, and entries that count among those."""
    tokens, among_them = np.unique(entries.token, return_inverse=True)
    padding = (size or rounded_up(max(len(tokens), 1), TOKEN_STEP)) - len(tokens)
    return np.pad(tokens, (0, padding)), entries._replace(token=among_them)


def attention_blocks(row: Tokens, queries: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Cut a row into stretches of queries. Return each one's keys in turn, with -1 for padding, and its two sizes.

    In depth-first order a stretch sees only itself and the ancestors of its first token.
    """
    # Longer stretches on deep paths, whose ancestors would otherwise be copied again and again.
    queries *= 1 + row.position.max() // (8 * queries)
    keys, sizes = [], []
    for start in range(0, len(row.dfs_index), queries):
        own = row.dfs_index[start : start + queries]
        seen = np.concatenate([np.flatnonzero(row.subtree_end[:start] >= start), own])
        keys.append(np.pad(seen, (0, -len(seen) % KEY_STEP), constant_values=-1))
        sizes.append((len(own), len(keys[-1])))
    return np.concatenate(keys), sizes


def rounded_up(size: int, step: int) -> int:
    return size + -size % step
