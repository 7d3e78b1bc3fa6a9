"""The examples that a job trains and evaluates on: tokenized, split and cut."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from neuron_po.data.cutting import LengthLimits, cut_prompt
from neuron_po.data.example_table import ExampleTable
from neuron_po.data.repeats import Repeats
from neuron_po.data.selection import DROPPED, EVAL, KEYS, TRAIN, Selection, repeats_in, select
from neuron_po.data.sources.sources import as_reader
from neuron_po.data.tokenize.encoding import Mode
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.store import Store, tokenize, tokenize_in_memory
from neuron_po.errors import Refused
from neuron_po.job import Job

MOST_PAST_POSITIONS = 0.1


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


class Examples(ExampleTable):
    """Every example of a job, by number. `train` and `eval` list those that were kept."""

    def __init__(
        self,
        job: Job,
        stores: list[Store],
        limits: LengthLimits,
        overlong: str | None = None,
        selection: Selection | None = None,
    ) -> None:
        super().__init__(job, stores, limits, (selection.prompts, selection.answers) if selection else None)
        self.overlong = overlong or job.dataset.overlong or job.objective.takes.overlong
        self.selection = selection or select(self, self.overlong)
        self.dropped, self.is_split = self.selection.dropped, self.selection.is_split
        self.train, self.eval = (np.flatnonzero(self.selection.sides == side) for side in (TRAIN, EVAL))

    @property
    def chats(self) -> bool:
        """Whether the training data went through the chat template."""
        return self.stores[0].tally.chats > 0

    @property
    def most_answers(self) -> int:
        """In one example that is kept."""
        return int(self.counts[self.selection.sides != DROPPED].max(initial=1))

    @cached_property
    def repeats(self) -> Repeats:
        """In `dataset.train`."""
        return repeats_in(self, 0, self.overlong)

    def whole(self, number: int) -> Example:
        entry = self.entries[number]
        ends = np.cumsum([entry["start"], entry["prompt"], *self.uncut[1][number, : self.counts[number]]]).tolist()
        ids = self.stores[self.store_of[number]].ids
        return Example(ids[ends[0] : ends[1]], [ids[start:end] for start, end in pairwise(ends[1:])])

    def record(self, number: int) -> dict[str, Any]:
        """Of a prompt that has no answers: `prompt`, as a string if it was given so, and its other columns."""
        return self._about(number)["record"]

    def is_plain(self, number: int) -> bool:
        """Whether a prompt that has no answers went through no template."""
        return self._about(number)["is_plain"]

    def _about(self, number: int) -> dict[str, Any]:
        entry = self.entries[number]
        return json.loads(self.stores[self.store_of[number]].columns[entry["first_byte"] :][: entry["bytes"]].tobytes())

    def by_source(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """For each source's name, the places in `numbers` of its examples. They must be on one side."""
        names = self.stores[self.store_of[numbers[0]]].names if len(numbers) else []
        places = {name: np.flatnonzero(self.sources[numbers] == source) for source, name in enumerate(names)}
        return {name: found for name, found in places.items() if len(found)}

    def __getitem__(self, number: int) -> Example:
        whole = self.whole(number)
        if self.selection.cut_prompts and self.prompts[number] < len(whole.prompt):
            ids, starts = self.selection.cut_prompts
            whole.prompt = ids[starts[number] : starts[number + 1]]
        return self._cut(whole, number, self.prompts[number], self.answers[number])

    def mismatched(self, number: int, partner: int) -> Example:
        """One example's prompt with another's answer, for KTO's baseline."""
        prompts, answers = self.limits.within_positions().fit(
            self.uncut[0][[number]], self.uncut[1][[partner]], self.entries["markers"][[number]]
        )
        mixed = Example(self.whole(number).prompt, self.whole(partner).answers)
        return self._cut(mixed, number, prompts[0], answers[0])

    def _cut(self, whole: Example, number: int, length: int, answers: np.ndarray) -> Example:
        prompt = whole.prompt
        if length < len(prompt):
            entry, keep_end = self.entries[number], self.job.dataset.truncation_mode == "keep_end"
            spans = self.stores[self.store_of[number]].spans[entry["first_span"] :][: entry["spans"]].tolist()
            text = (int(entry["bos"]), len(prompt), False)
            prompt = cut_prompt(prompt, int(length), keep_end, spans or [text])
        return Example(prompt, [answer[:kept] for answer, kept in zip(whole.answers, answers, strict=False)])

    def longest_row(self) -> int:
        """The row that the kept examples need, also where a baseline gives one's prompt another's answer."""
        kept = np.concatenate([self.train, self.eval])
        longest = int(self.needed[kept].max())
        if self.job.objective.needs_baseline and not self.prompts_only:
            prompts, answers = (lengths[kept].max(0, keepdims=True) for lengths in self.uncut)
            return max(longest, int(self.limits.needed(*self.limits.within_positions().fit(prompts, answers))[0]))
        return longest

    def dropped_counts(self, store: int = 0) -> dict[str, int]:
        return {reason: len(rows) for reason, rows in self.dropped[store].items()}

    def digest(self) -> str:
        """Of all that training and evaluation see: tokens, values, weights, ranks, cuts and the split."""
        digest = xxhash.xxh3_128()
        own = [self.entries[name] for name in ("row", "source", "prompt", "answers", "value", "weight")]
        ranks, lengths = self.ranks[self.present], self.uncut[1][self.present]
        chosen = [self.selection.sides, self.selection.prompts, self.selection.answers]
        for column in (*own, ranks, lengths, *chosen):
            digest.update(column.astype("<f8").data)
        for store in self.stores:
            digest.update(store.ids.data)
            digest.update(store.columns.data)
            digest.update(repr(store.weights).encode())
        return digest.hexdigest()

    def require_some(self) -> None:
        """Refuse data of which too little is left to stand for what the user gave."""
        for place in range(len(self.stores)):
            past = self.past_positions[self.store_of == place]
            if past.sum() > MOST_PAST_POSITIONS * len(past):
                lower = "lower rollout.max_new_tokens, or " if self.prompts_only else ""
                raise Refused(
                    f"{KEYS[place]}: {past.sum()} of {len(past)} examples are longer than the model's "
                    f"{self.limits.positions} positions. Either {lower}set dataset.max_length={self.limits.positions} "
                    "with dataset.overlong=drop to leave them out, or with dataset.overlong=truncate to cut them."
                )
        for place, kept in enumerate((self.train, self.eval)):
            if len(kept) == 0 and (place < len(self.stores) or self.job.dataset.eval):
                store = min(place, len(self.stores) - 1)
                why = ", ".join(f"{count} {reason}" for reason, count in self.dropped_counts(store).items())
                first = "".join(f"\n{problem}" for problem in self.stores[store].tally.problems[:1])
                cause = f"dropped: {why}" if why else "it has no records"
                raise Refused(f"{KEYS[place]}: no example is left ({cause}).{first}")
        if self.most_answers > self.job.answers:
            objective = self.job.objective
            objective.answers = self.most_answers
            try:
                objective.check()
            except ValueError as error:
                raise Refused(f"dataset.train has a ranking of {self.most_answers} answers.\n{error}") from None
        if self.stores[0].weights and (unused := set(self.stores[0].names) - set(self.by_source(self.train))):
            raise Refused(f"dataset.train: {min(unused)} has a weight, and none of its examples is left to train on.")


def load_examples(
    job: Job,
    renderer: Renderer,
    limits: LengthLimits,
    train: Any = None,
    evaluation: Any = None,
    each_answer: bool = False,
    cache: bool = True,
    prompts_only: bool | None = None,
) -> Examples:
    """`train` and `evaluation` are data from Python or Readers, which take the place of what the job names.

    `each_answer` makes an example of every answer that a record lists, and cuts what is over a limit.
    `prompts_only` reads no answers, and is the default for a job with `reward`.
    Without `cache`, nothing is left on disk.
    """
    readers = [as_reader(job.dataset.train if train is None else train, "dataset.train")]
    if evaluation is not None or not isinstance(job.dataset.eval, float | None):
        readers.append(as_reader(job.dataset.eval if evaluation is None else evaluation, "dataset.eval"))
    # The held-out data has the training data's format.
    read = tokenize if cache else tokenize_in_memory
    prompts_only = bool(job.reward) if prompts_only is None else prompts_only
    mode: Mode = "each_answer" if each_answer else "prompts" if prompts_only else "examples"
    stores = [read(job, renderer, readers[0], mode)]
    renderer = replace(renderer, wraps_text=True) if stores[0].tally.chats else renderer
    stores += [read(job, renderer, reader, mode) for reader in readers[1:]]
    return Examples(job, stores, limits, "truncate" if each_answer else None)
