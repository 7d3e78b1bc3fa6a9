"""How much of each prompt and answer is kept, and which of a prompt's tokens go."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from neuron_po.job import Job

Spans = Sequence[tuple[int, int, bool]]
"""Where each turn's own text starts and ends among a prompt's tokens, and whether it opens an exchange."""


@dataclass(frozen=True)
class LengthLimits:
    """The limits that examples are cut to. A run keeps its own, so it can resume at another shape."""

    row: int
    sequence: int
    prompt: int
    answer: int
    cuts_only_answers: bool = False
    kind: str = "trees"
    """A row holds a prompt and all its answers, or (`sequences`) with one answer, or (`encoder`) either alone."""
    positions: int | None = None
    """The longest sequence that the model can take."""

    @classmethod
    def of(cls, job: Job, row: int, positions: int | None = None, kind: str = "trees") -> "LengthLimits":
        data = job.dataset
        longest = min(row, positions or row)
        if kind == "encoder":
            sequence = min(data.max_length or 2 * longest, 2 * longest)
        else:
            sequence = longest = min(data.max_length or row, longest)
        prompt, answer = (min(limit or row, row) for limit in (data.max_prompt_length, data.max_completion_length))
        return cls(
            row, sequence, min(prompt, longest), min(answer, longest), data.overlong == "cut_end", kind, positions
        )

    def needed(self, prompts: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """The row that each example needs. `answers` is [examples, answers], with 0 where there is none."""
        if self.kind == "encoder":
            return np.maximum(prompts, answers.max(1))
        return prompts + (answers.sum(1) if self.kind == "trees" else answers.max(1))

    def fit(
        self, prompts: np.ndarray, answers: np.ndarray, markers: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cut the prompt first, down to its markers and half of the other room, then the longest answers."""
        answers = np.minimum(answers, self.answer)
        spare = self.sequence - answers.max(1)
        if self.kind == "trees":
            spare = np.minimum(spare, self.row - answers.sum(1))
        fair = self.sequence if self.cuts_only_answers else np.minimum((self.sequence + markers) // 2, self.sequence)
        prompts = np.minimum(np.minimum(prompts, self.prompt), np.maximum(spare, fair))
        longest = self.sequence - prompts
        if self.kind == "trees":
            longest = np.minimum(longest, _level(answers, self.row - prompts))
        return prompts, np.minimum(answers, longest[:, None])


def _level(lengths: np.ndarray, total: np.ndarray | int) -> np.ndarray:
    """The greatest length that the last axis can be capped at, to add up to at most `total`."""
    ordered = np.sort(lengths)
    shorter = ordered.cumsum(-1) - ordered
    return ((np.asarray(total)[..., None] - shorter) // np.arange(lengths.shape[-1], 0, -1)).max(-1)


def marker_tokens(length: int, spans: Spans) -> int:
    """What is left of a prompt with no earlier exchange and no text."""
    if not spans:
        return 0
    starts = [start for start, _, opens in spans if opens] or [0]
    texts = sum(end - start for start, end, _ in spans if not starts[0] <= start < starts[-1])
    return length - (starts[-1] - starts[0]) - texts


def cut_prompt(ids: np.ndarray, length: int, keep_end: bool, spans: Spans) -> np.ndarray:
    """Earlier exchanges go first, whole, and then the longest texts shrink. So fewer than `length` tokens may stay."""
    keep = np.ones(len(ids), bool)
    starts = [start for start, _, opens in spans if opens]
    exchanges = list(pairwise(starts))
    excess = len(ids) - length
    for start, end in exchanges if keep_end else reversed(exchanges):
        if excess > 0:
            keep[start:end] = False
            excess -= end - start
    if excess > 0:
        texts = [(start, end) for start, end, _ in spans if keep[start]]
        sizes = np.array([end - start for start, end in texts])
        level = max(int(_level(sizes, sizes.sum() - excess)), 0)
        for start, end in texts:
            keep[slice(start, max(end - level, start)) if keep_end else slice(start + level, end)] = False
    return ids[keep]
