"""Which prompts a fraction in `dataset.eval` holds out. Each function takes a hash for each example."""

import numpy as np


def held_out(hashes: np.ndarray, kept: np.ndarray, share: float) -> np.ndarray:
    """A prompt's own hash decides, so it stays on its side when the data grows.

    If that leaves a side empty, the lowest hash is held out, or the highest is not. More data can undo that, but never
    moves a prompt with a higher hash in.
    """
    below = hashes < np.uint64(int(share * 2**64))
    if kept.any() and not below[kept].any():
        return hashes == hashes[kept].min()
    if kept.any() and below[kept].all():
        return hashes != hashes[kept].max()
    return below


def held_out_exactly(hashes: np.ndarray, share: float) -> np.ndarray:
    """Whole prompts in the order of their hashes, until they make up the share."""
    groups, counts = np.unique(hashes, return_counts=True)
    wanted = np.searchsorted(np.cumsum(counts), round(share * len(hashes)))
    return np.isin(hashes, groups[: min(int(wanted) + 1, len(groups) - 1)])
