"""What is known of each tokenized example, as arrays, and how many of its tokens the length limits keep."""

import numpy as np

from neuron_po.data.cutting import NO_LIMIT, LengthLimits
from neuron_po.data.tokenize.store import Store
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.job.data import MAX_ANSWERS

# The most entries in an array of [examples, answers], where a ranking has more answers than a job can name.
MAX_CELLS = 1 << 26


class ExampleTable:
    def __init__(
        self, job: Job, stores: list[Store], limits: LengthLimits, kept: tuple[np.ndarray, np.ndarray] | None = None
    ) -> None:
        """`stores` are of `dataset.train` and perhaps `dataset.eval`. `kept` are lengths that a run has settled."""
        self.job, self.stores, self.limits = job, stores, limits
        self.entries = _joined([store.entries for store in stores])
        self.store_of = np.repeat(np.arange(len(stores), dtype=np.int8), [len(store.entries) for store in stores])
        self.rows, self.values, self.sources = self.entries["row"], self.entries["value"], self.entries["source"]
        self.weights, self.counts = np.ascontiguousarray(self.entries["weight"]), self.entries["answers"]
        self.text_hashes = self.entries["text_hash"]
        """Of each prompt's own text: the same with any template, tokenizer and `dataset.system`."""
        width = int(self.counts.max(initial=1))
        if width > MAX_ANSWERS and width * len(self.counts) > MAX_CELLS:
            raise Refused(
                f"dataset.answers: a ranking of {width} answers is too large beside {len(self.counts):,} examples. "
                f"Set dataset.answers={MAX_ANSWERS} or less."
            )
        self.present = np.arange(width) < self.counts[:, None]
        self.ranks = self.of_answers("rank", -1).astype(np.int64)
        """[examples, answers]: 0 for the best answer, equal for ties, and -1 where there is no answer."""
        self.places = self.of_answers("place", -1)
        """[examples, answers]: where each answer stood among its record's, and -1 where there is no answer."""
        self.uncut = self.entries["prompt"], self.of_answers("length")
        self.prompts_only = len(self.counts) > 0 and not self.counts.any()
        """The answers are yet to be sampled."""
        if kept:
            self.prompts, self.answers = kept[0], self._padded(kept[1])
        elif self.prompts_only:
            self.prompts, self.answers = limits.fit_prompts(self.uncut[0], job.sampling.max_new_tokens), self.uncut[1]
        else:
            self.prompts, self.answers = limits.fit(*self.uncut, self.entries["markers"])
        """The most tokens that each keeps."""
        coming = np.full((len(self.counts), 1), job.sampling.max_new_tokens) if self.prompts_only else self.answers
        self.sizes, self.needed = self.prompts + self.answers.sum(1), limits.needed(self.prompts, coming)
        self.past_positions = limits.sequence_lengths(self.prompts, coming) > (limits.positions or NO_LIMIT)
        self.was_cut = self.sizes < self.uncut[0] + self.uncut[1].sum(1)

    def of_answers(self, name: str, absent: int = 0) -> np.ndarray:
        """[examples, answers]: a field of `ANSWER`."""
        return self._padded(_joined([store.answers[name] for store in self.stores]), absent)

    def _padded(self, values: np.ndarray, absent: int = 0) -> np.ndarray:
        padded = np.full(self.present.shape, absent, values.dtype)
        padded[self.present] = values
        return padded


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays[1:] else arrays[0]
