"""The prompts' keys and values while sampling: computed once, as tries, and read by every slot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from neuron_po.data.examples import Example
from neuron_po.data.pack.batches import Chain, Tokens, build_chain
from neuron_po.data.pack.format import BatchFormat
from neuron_po.data.pack.packing import Packer
from neuron_po.data.pack.trimming import without_padding
from neuron_po.engine.key_values import KeyValues
from neuron_po.model.network.decoding import PoolKeys

# Where shapes may change: the tokens of a wave beyond its opening, and the least gap worth leaving out of the pool.
WAVE_TOKENS, LEAST_GAP = 4096, 128
NO_ANCHOR, _NO_KEY = -2, -1


@dataclass
class Wave:
    """Prompts that are scored together, in one chain."""

    format: BatchFormat
    prompts: list[Example]
    """Each with its last token as the answer: a slot feeds that one itself, and the pool holds the others."""
    numbers: list[list[int]]
    """For each row of the batch, which of the caller's prompts it holds."""
    length: int
    """The batches that it spans."""

    def chain(self, length: int) -> Chain:
        return build_chain(self.format, self.prompts, self.numbers, length)


def waves_of(prompts: Sequence[Sequence[int]], format: BatchFormat, skips_padding: bool) -> list[Wave]:
    examples = [Example(np.array(prompt[:-1], np.int64), [np.array(prompt[-1:])]) for prompt in prompts]
    format = replace(format, answers=1, keeps_last_token=False)
    if skips_padding:
        format = replace(format, rows=1, tokens=max(map(len, prompts), default=0) + WAVE_TOKENS, context_rows=1)
    whole_chain = replace(format, tokens=format.example_tokens, context_rows=1)
    rounds = Packer(whole_chain, preferred_tokens=WAVE_TOKENS if skips_padding else math.inf).rounds(examples)
    lengths = [max(math.ceil(one.bins[0].tokens / format.tokens), 1) for one in rounds]
    return [Wave(format, examples, one.rows_of(0, 1), length) for one, length in zip(rounds, lengths, strict=True)]


@dataclass(eq=False)
class Pooled:
    """A wave on the device."""

    key_values: KeyValues
    keys: np.ndarray
    """`PoolKeys`, stacked: [3, batches, rows, tokens]. Each row's trie has indices of its own."""
    anchors: dict[int, int]
    """By prompt."""
    size: int
    """All of its indices lie below this."""

    @classmethod
    def of(cls, chain: Chain, key_values: KeyValues, skips_padding: bool) -> "Pooled":
        rows, width = chain.batches[0].tokens.shape[1:]
        stride, anchors = len(chain.batches) * width, dict.fromkeys(chain.members, NO_ANCHOR)
        for number, batch in enumerate(chain.batches):
            for token, slot in zip(batch.entries.token.tolist(), batch.entries.slot.tolist(), strict=True):
                anchors[chain.members[slot]] = token // width * stride + number * width + token % width
        batches = [without_padding(batch) if skips_padding else batch for batch in chain.batches]
        tokens, offsets = Tokens(*np.stack([batch.tokens for batch in batches], 1)), np.arange(rows)[:, None] * stride
        keys = np.stack([tokens.dfs_index + offsets, tokens.subtree_end + offsets, tokens.position])
        return cls(key_values, keys, anchors, rows * stride)

    def whole_keys(self, offset: int) -> np.ndarray:
        """[3, keys] for all of its buffers. Those that this wave did not fill are seen by nothing."""
        unfilled = len(self.key_values.buffers) - self.keys.shape[1]
        keys = np.pad(self._shifted(offset), ((0, 0), (0, unfilled), (0, 0), (0, 0)), constant_values=_NO_KEY)
        return keys.reshape(len(PoolKeys._fields), -1)

    def seen_keys(self, offset: int, anchors: list[int]) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """For a wave of one row: the stretches that some anchor sees, as their keys and their starts and ends."""
        key, anchor = PoolKeys(*self.keys[:, 0, 0]), np.array(anchors)[:, None]
        seen = np.flatnonzero(((key.dfs_index <= anchor) & (anchor <= key.subtree_end)).any(0))
        runs = np.split(seen, np.flatnonzero(np.diff(seen) > LEAST_GAP) + 1)
        spans = [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
        places = np.concatenate([seen[:0], *(np.arange(*span) for span in spans)])
        return self._shifted(offset)[:, 0, 0, places], spans

    def _shifted(self, offset: int) -> np.ndarray:
        return self.keys + np.array(PoolKeys(offset, offset, 0))[:, None, None, None]
