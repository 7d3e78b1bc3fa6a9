"""How much of each prompt and answer is kept, and which of a prompt's tokens go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from neuron_po.job import Job

NO_LIMIT = 1 << 28
Spans = Sequence[tuple[int, int, bool]]
"""Where each turn's own text starts and ends among a prompt's tokens, and whether it opens an exchange."""


@dataclass(frozen=True)
class LengthLimits:
    """The limits that examples are cut to, in tokens. A run keeps its own, so it can resume at another shape."""

    row: int
    sequence: int
    prompt: int
    answer: int
    cuts_only_answers: bool = False
    kind: str = "trees"
    """A row holds a prompt and all its answers, or (`sequences`) with one answer, or (`encoder`) either alone."""
    positions: int | None = None
    """The longest sequence that the model can take."""
    cuts_to_row: bool = True
    """Otherwise `row` is no limit, and a longer example is left whole."""

    @classmethod
    def of(cls, job: Job, row: int, positions: int | None = None, kind: str = "trees") -> "LengthLimits":
        data = job.dataset
        cuts_to_row = data.cut_to_row
        if cuts_to_row is None:
            cuts_to_row = data.overlong is not None and data.max_length is None
        longest = row if cuts_to_row else NO_LIMIT
        if positions and (cuts_to_row or data.overlong or data.max_length):
            longest = min(longest, positions)
        if kind == "encoder":
            sequence = min(data.max_length or 2 * longest, 2 * longest)
        else:
            sequence = longest = min(data.max_length or longest, longest)
        prompt, answer = (
            min(limit or longest, longest) for limit in (data.max_prompt_length, data.max_completion_length)
        )
        return cls(row, sequence, prompt, answer, data.overlong == "cut_end", kind, positions, cuts_to_row)

    def within_positions(self) -> "LengthLimits":
        """For sequences of our own making, which cannot be dropped."""
        most = self.positions or NO_LIMIT
        sequence = min(self.sequence, 2 * most if self.kind == "encoder" else most)
        return replace(self, sequence=sequence, prompt=min(self.prompt, most), answer=min(self.answer, most))

    def sequence_lengths(self, prompts: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """The positions that each example takes."""
        return np.maximum(prompts, answers.max(1)) if self.kind == "encoder" else prompts + answers.max(1)

    def needed(self, prompts: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """The row that each example needs. `answers` is [examples, answers], with 0 where there is none."""
        return prompts + answers.sum(1) if self.kind == "trees" else self.sequence_lengths(prompts, answers)

    def fit(
        self, prompts: np.ndarray, answers: np.ndarray, markers: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cut the prompt first, down to its markers and half of the other room, then the longest answers."""
        answers = np.minimum(answers, self.answer)
        spare = self.sequence - answers.max(1)
        shares_row = self.kind == "trees" and self.cuts_to_row
        if shares_row:
            spare = np.minimum(spare, self.row - answers.sum(1))
        fair = self.sequence if self.cuts_only_answers else np.minimum((self.sequence + markers) // 2, self.sequence)
        prompts = np.minimum(np.minimum(prompts, self.prompt), np.maximum(spare, fair))
        longest = self.sequence - prompts
        if shares_row:
            longest = np.minimum(longest, _level(answers, self.row - prompts))
        return prompts, np.minimum(answers, longest[:, None])

    def fit_prompts(self, prompts: np.ndarray, new_tokens: int) -> np.ndarray:
        """Leave room for an answer that is yet to be sampled."""
        return np.minimum(prompts, max(min(self.prompt, self.sequence - new_tokens), 0))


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
