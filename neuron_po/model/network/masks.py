"""Who sees whom in a trie that is laid down depth first: a token sees itself and its ancestors."""

import torch
from torch import Tensor

from neuron_po.data.pack.batches import Tokens

# Finite, because trn1 transposes by matmul, which turns an infinity into NaN.
HIDDEN = -1e9


def tree_mask(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """From stacked `Tokens` to an additive mask, [rows, 1, queries, keys]."""
    query, key = Tokens(*queries[:, :, None, :, None]), Tokens(*keys[:, :, None, None, :])
    # A token's descendants lie right after it, up to its reach.
    visible = (key.dfs_index <= query.dfs_index) & (query.dfs_index <= key.subtree_end)
    if window is not None:
        visible = visible & (query.position - key.position < window)
    return (~visible).to(dtype) * HIDDEN
