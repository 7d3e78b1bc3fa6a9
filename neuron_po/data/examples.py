"""The examples that a job trains and evaluates on: tokenized, split, cut, with every loss counted."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from neuron_po.data.cutting import LengthLimits, cut_prompt
from neuron_po.data.formats.layouts import EQUAL
from neuron_po.data.sources.sources import as_reader
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.store import Store, tokenize
from neuron_po.errors import Refused
from neuron_po.files import digest_json
from neuron_po.job import Job

TOO_LONG = "too long"


@dataclass(slots=True)
class Example:
    prompt: np.ndarray
    answers: list[np.ndarray]
    """Token ids; a token that is context only is stored as `~id`."""

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(map(len, self.answers))

    def scored_tokens(self, needs_context: bool = True) -> list[int]:
        """For each answer. `needs_context`: with no prompt, nothing predicts an answer's first token."""
        first = int(needs_context and len(self.prompt) == 0)
        return [int((answer[first:] >= 0).sum()) for answer in self.answers]


def unmarked(answer: np.ndarray) -> np.ndarray:
    """An answer's token ids, scored or not."""
    return np.where(answer < 0, ~answer, answer)


class Examples:
    """Every example of a job, by number. `train` and `eval` list those that were kept."""

    def __init__(self, job: Job, stores: list[Store], limits: LengthLimits, overlong: str | None = None) -> None:
        self.job, self.stores, self.limits = job, stores, limits
        self.entries = np.concatenate([store.entries for store in stores]) if stores[1:] else stores[0].entries
        self.details = np.concatenate([store.details for store in stores]) if stores[1:] else stores[0].details
        self.store_of = np.repeat(np.arange(len(stores), dtype=np.int8), [len(store.entries) for store in stores])
        self.rows, self.values = self.entries["row"], self.entries["value"]
        self.weights = np.ascontiguousarray(self.details["weight"])
        self.ranks = self.details["ranks"][:, : job.answers].astype(np.int64)
        """[examples, answers]: 0 for the best answer, equal for ties, and -1 where there is no answer."""
        self.places = self.details["places"][:, : job.answers]
        """[examples, answers]: where each answer stood among its row's, and -1 where there is no answer."""
        self.counts = (self.ranks >= 0).sum(1)
        self.uncut = self.entries["prompt"], self.entries["answers"][:, : job.answers]
        self.prompts, self.answers = limits.fit(*self.uncut, self.details["markers"])
        """The most tokens that each keeps."""
        self.sizes, self.needed = self.prompts + self.answers.sum(1), limits.needed(self.prompts, self.answers)
        self.was_cut = self.sizes < self.uncut[0] + self.uncut[1].sum(1)
        self.dropped: list[dict[str, list[int]]] = [dict(store.tally.dropped) for store in stores]
        """For each store, the rows dropped for each reason."""
        self.overlong = overlong or job.dataset.overlong or job.objective.takes.overlong
        kept = self._drop()
        share = job.dataset.eval
        self.is_split = isinstance(share, float) and not stores[1:]
        held_out = self._held_out(share) if isinstance(share, float) and self.is_split else self.store_of == 1
        self.train, self.eval = np.flatnonzero(kept & ~held_out), np.flatnonzero(kept & held_out)

    def _drop(self) -> np.ndarray:
        answers, present, markers = self.answers, self.ranks >= 0, self.details["markers"]
        equal = (self.counts > 1) & (answers.max(1) <= self.entries["shared"])
        equal &= ((answers == answers[:, :1]) | ~present).all(1)
        if not self.job.objective.is_reward_model:
            # With no prompt, an answer's first token is the context for the rest.
            scored = answers - np.maximum(self.details["unscored"][:, : self.job.answers], self.prompts[:, None] == 0)
        else:
            scored = answers + self.prompts[:, None]
        keeps_no_text = (self.prompts < self.uncut[0]) & (self.prompts <= markers) & (markers > 0)
        kept = np.ones(len(answers), bool)
        for reason, hit in (
            (TOO_LONG, (self.was_cut & (self.overlong == "drop")) | keeps_no_text),
            (EQUAL, equal & ~self.was_cut),
            (TOO_LONG, ((answers == 0) & (self.uncut[1] > 0)).any(1)),
            ("equal answers after the cut", equal),
            ("nothing to score", ((scored < 1) & present).any(1)),
        ):
            for place, dropped in enumerate(self.dropped):
                if rows := self.rows[hit & kept & (self.store_of == place)].tolist():
                    dropped[reason] = sorted(dropped.get(reason, []) + rows)
            kept &= ~hit
        return kept

    def _held_out(self, share: float) -> np.ndarray:
        """Whole prompts or groups, in the order of their hashes: the same whatever the seed, shape or row order."""
        column = self.job.dataset.split_by
        hashes = self.details["group"] if column else self.entries["prompt_hash"]
        groups, counts = np.unique(hashes, return_counts=True)
        if len(groups) < 2 and len(hashes):
            unit = f"values of {column!r}" if column else "prompts"
            raise Refused(
                f"dataset.eval: a fraction is split by {column or 'prompt'}, and the data has fewer than two {unit}."
            )
        wanted = np.searchsorted(np.cumsum(counts), round(share * len(hashes)))
        return np.isin(hashes, groups[: min(int(wanted) + 1, len(groups) - 1)])

    def whole(self, number: int) -> Example:
        entry = self.entries[number]
        ends = np.cumsum([entry["start"], entry["prompt"], *entry["answers"][: self.counts[number]]]).tolist()
        ids = self.stores[self.store_of[number]].ids
        return Example(ids[ends[0] : ends[1]], [ids[start:end] for start, end in pairwise(ends[1:])])

    def __getitem__(self, number: int) -> Example:
        return self._cut(self.whole(number), number, self.prompts[number], self.answers[number])

    def mismatched(self, number: int, partner: int) -> Example:
        """One example's prompt with another's answer, for KTO's baseline."""
        prompts, answers = self.limits.fit(
            self.uncut[0][[number]], self.uncut[1][[partner]], self.details["markers"][[number]]
        )
        mixed = Example(self.whole(number).prompt, self.whole(partner).answers)
        return self._cut(mixed, number, prompts[0], answers[0])

    def _cut(self, whole: Example, number: int, length: int, answers: np.ndarray) -> Example:
        prompt = whole.prompt
        if length < len(prompt):
            detail, keep_end = self.details[number], self.job.dataset.truncation_mode == "keep_end"
            spans = self.stores[self.store_of[number]].spans[detail["first_span"] :][: detail["spans"]].tolist()
            text = (int(self.entries["bos"][number]), len(prompt), False)
            prompt = cut_prompt(prompt, int(length), keep_end, spans or [text])
        return Example(prompt, [answer[:kept] for answer, kept in zip(whole.answers, answers, strict=False)])

    def longest_row(self) -> int:
        """The row that the kept examples need, also where a baseline gives one's prompt another's answer."""
        kept = np.concatenate([self.train, self.eval])
        longest = int(self.needed[kept].max())
        if self.job.objective.needs_baseline:
            prompts, answers = (lengths[kept].max(0, keepdims=True) for lengths in self.uncut)
            return max(longest, int(self.limits.needed(*self.limits.fit(prompts, answers))[0]))
        return longest

    def dropped_counts(self, store: int = 0) -> dict[str, int]:
        return {reason: len(rows) for reason, rows in self.dropped[store].items()}

    def digests(self) -> dict[str, str | None]:
        held_out = self._digest(1) if self.stores[1:] else None
        return {"dataset.train": self._digest(0), "dataset.eval": digest_json([held_out, len(self.eval)])}

    def _digest(self, store: int) -> str:
        """Weights, groups, ranks and cuts by turns count only where they occur, so that older runs still resume."""
        details = self.stores[store].details
        in_use = {
            "weight": (details["weight"] != 1).any(),
            "group": details["group"].any(),
            "ranks": self.job.answers > 2,
        }
        beyond = [xxhash.xxh3_64_hexdigest(details[name].tobytes()) for name, is_used in in_use.items() if is_used]
        is_cut = (self.prompts < self.uncut[0])[self.store_of == store]
        if self.overlong != "drop" and details["spans"][is_cut].any():
            beyond.append("cut by turns")
        return digest_json([self.stores[store].digest, beyond]) if beyond else self.stores[store].digest

    def require_some(self) -> None:
        for place, (key, kept) in enumerate((("dataset.train", self.train), ("dataset.eval", self.eval))):
            if len(kept) == 0 and (place < len(self.stores) or self.job.dataset.eval):
                store = min(place, len(self.stores) - 1)
                why = ", ".join(f"{count} {reason}" for reason, count in self.dropped_counts(store).items())
                first = "".join(f"\n{problem}" for problem in self.stores[store].tally.problems[:1])
                raise Refused(f"{key}: no example is left ({'dropped: ' + why if why else 'it has no rows'}).{first}")


def load_examples(
    job: Job,
    renderer: Renderer,
    limits: LengthLimits,
    train: Any = None,
    evaluation: Any = None,
    each_answer: bool = False,
) -> Examples:
    """`train` and `evaluation` are data from Python or Readers, which take the place of what the job names.

    `each_answer` makes an example of every answer that a row lists, and cuts what is too long.
    """
    readers = [as_reader(job.dataset.train if train is None else train, "dataset.train")]
    if evaluation is not None or not isinstance(job.dataset.eval, float | None):
        readers.append(as_reader(job.dataset.eval if evaluation is None else evaluation, "dataset.eval"))
    # The held-out data has the training data's format.
    stores = [tokenize(job, renderer, readers[0], each_answer)]
    renderer = replace(renderer, wraps_text=True) if stores[0].tally.chats else renderer
    stores += [tokenize(job, renderer, reader, each_answer) for reader in readers[1:]]
    return Examples(job, stores, limits, "truncate" if each_answer else None)
