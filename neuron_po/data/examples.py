"""The examples that a job trains and evaluates on: tokenized, split, cut, with every loss counted."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from neuron_po.data.cutting import NO_LIMIT, LengthLimits, cut_prompt
from neuron_po.data.formats.parser import EQUAL
from neuron_po.data.repeats import Repeats, find_repeats
from neuron_po.data.sources.sources import as_reader
from neuron_po.data.split import held_out, held_out_exactly
from neuron_po.data.tokenize.encoding import Mode
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.store import Store, tokenize, tokenize_in_memory
from neuron_po.errors import Refused
from neuron_po.files import digest_json
from neuron_po.job import Job

TOO_LONG, DUPLICATES, CONTRADICTIONS, TRAINED_ON = "too long", "duplicates", "contradictions", "prompt is trained on"
MOST_PAST_POSITIONS = 0.1
TRAIN, EVAL, DROPPED = 0, 1, -1
_KEYS = ("dataset.train", "dataset.eval")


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


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays[1:] else arrays[0]


@dataclass
class Selection:
    """What a job made of its tokenized records. A run stores it, so that no later change of rules reaches the run."""

    sides: np.ndarray
    """For each example: TRAIN, EVAL or DROPPED."""
    prompts: np.ndarray
    answers: np.ndarray
    """The most tokens that each prompt and each answer keeps. The answers of all examples follow each other."""
    dropped: list[dict[str, list[int]]]
    is_split: bool
    cut_prompts: tuple[np.ndarray, np.ndarray] | None = None
    """The ids of the prompts that were cut, and [examples + 1] where each example's start."""


class Examples:
    """Every example of a job, by number. `train` and `eval` list those that were kept."""

    def __init__(
        self,
        job: Job,
        stores: list[Store],
        limits: LengthLimits,
        overlong: str | None = None,
        selection: Selection | None = None,
    ) -> None:
        self.job, self.stores, self.limits = job, stores, limits
        self.entries = _joined([store.entries for store in stores])
        self.store_of = np.repeat(np.arange(len(stores), dtype=np.int8), [len(store.entries) for store in stores])
        self.rows, self.values, self.sources = self.entries["row"], self.entries["value"], self.entries["source"]
        self.weights, self.counts = np.ascontiguousarray(self.entries["weight"]), self.entries["answers"]
        self.text_hashes = self.entries["text_hash"]
        """Of each prompt's own text: the same with any template, tokenizer and `dataset.system`."""
        self._present = np.arange(self.counts.max(initial=1)) < self.counts[:, None]
        self.ranks = self.of_answers("rank", -1).astype(np.int64)
        """[examples, answers]: 0 for the best answer, equal for ties, and -1 where there is no answer."""
        self.places = self.of_answers("place", -1)
        """[examples, answers]: where each answer stood among its record's, and -1 where there is no answer."""
        self.uncut = self.entries["prompt"], self.of_answers("length")
        self.prompts_only = len(self.counts) > 0 and not self.counts.any()
        """The answers are yet to be sampled."""
        if selection:
            self.prompts, self.answers = selection.prompts, self._padded(selection.answers)
        elif self.prompts_only:
            self.prompts, self.answers = limits.fit_prompts(self.uncut[0], job.sampling.max_new_tokens), self.uncut[1]
        else:
            self.prompts, self.answers = limits.fit(*self.uncut, self.entries["markers"])
        """The most tokens that each keeps."""
        coming = np.full((len(self.counts), 1), job.sampling.max_new_tokens) if self.prompts_only else self.answers
        self.sizes, self.needed = self.prompts + self.answers.sum(1), limits.needed(self.prompts, coming)
        self.positions = limits.sequence_lengths(self.prompts, coming)
        self.past_positions = self.positions > (limits.positions or NO_LIMIT)
        self.was_cut = self.sizes < self.uncut[0] + self.uncut[1].sum(1)
        self.dropped = selection.dropped if selection else [deepcopy(store.tally.dropped) for store in stores]
        """For each store, the records dropped for each reason."""
        self.overlong = overlong or job.dataset.overlong or job.objective.takes.overlong
        self.selection = selection or self._select()
        self.is_split = self.selection.is_split
        self.train, self.eval = (np.flatnonzero(self.selection.sides == side) for side in (TRAIN, EVAL))

    @property
    def chats(self) -> bool:
        """Whether the training data went through the chat template."""
        return self.stores[0].tally.chats > 0

    @property
    def most_answers(self) -> int:
        """In one example that is kept."""
        return int(self.counts[self.selection.sides != DROPPED].max(initial=1))

    def of_answers(self, name: str, absent: int = 0) -> np.ndarray:
        """[examples, answers]: a field of `ANSWER`."""
        return self._padded(_joined([store.answers[name] for store in self.stores]), absent)

    def _padded(self, values: np.ndarray, absent: int = 0) -> np.ndarray:
        padded = np.full(self._present.shape, absent, values.dtype)
        padded[self._present] = values
        return padded

    @cached_property
    def repeats(self) -> Repeats:
        """In `dataset.train`, among the examples that could be trained on."""
        return self._repeats(0)

    def _repeats(self, place: int) -> Repeats:
        usable = ~np.any([hit for _, hit in self._unusable()], 0)[self.store_of == place]
        store, has_labels = self.stores[place], self.job.objective.takes.value == "label"
        return find_repeats(store.entries, store.answers, np.flatnonzero(usable), has_labels)

    def _select(self) -> Selection:
        data, kept = self.job.dataset, np.ones(len(self.counts), bool)

        def drop(reason: str, hit: np.ndarray) -> None:
            for place, dropped in enumerate(self.dropped):
                if rows := self.rows[hit & kept & (self.store_of == place)].tolist():
                    dropped[reason] = sorted(dropped.get(reason, []) + rows)
            kept[hit] = False

        if self.overlong == "refuse" and self.was_cut.any():
            first = int(self.was_cut.argmax())
            raise Refused(
                f"{_KEYS[self.store_of[first]]}: {self.was_cut.sum()} example(s) are over the length limit, "
                f"first record {self.rows[first]}. Raise the limit, or set dataset.overlong to truncate or drop."
            )
        for reason, hit in self._unusable():
            drop(reason, hit)
        for place in range(len(self.stores)) if data.drop else ():
            repeats, numbers = self._repeats(place) if place else self.repeats, np.flatnonzero(self.store_of == place)
            for reason, found in ((DUPLICATES, repeats.duplicates), (CONTRADICTIONS, repeats.contradictions)):
                if reason in data.drop:
                    drop(reason, np.bincount(numbers[found], minlength=len(kept)) > 0)
        is_split = isinstance(data.eval, float) and not self.stores[1:]
        is_eval = self._held_out(kept) if is_split else self.store_of == 1
        if self.stores[1:] and not data.exact_split:
            leaked = is_eval & np.isin(self.text_hashes, self.text_hashes[kept & ~is_eval])
            # A set of nothing but training prompts is meant as such.
            if (kept & is_eval & ~leaked).any():
                drop(TRAINED_ON, leaked)
        sides = np.where(kept, np.where(is_eval, EVAL, TRAIN), DROPPED)
        return Selection(sides, self.prompts, self.answers[self._present], self.dropped, is_split)

    def _unusable(self) -> list[tuple[str, np.ndarray]]:
        """Each reason to drop an example for what it is by itself, and the examples that it holds for."""
        answers, present, markers = self.answers, self._present, self.entries["markers"]
        equal = (self.counts > 1) & (answers.max(1) <= self.entries["shared"])
        equal &= ((answers == answers[:, :1]) | ~present).all(1)
        if self.job.objective.is_reward_model:
            scored = answers + self.prompts[:, None]
        else:
            # With no prompt, an answer's first token is the context for the rest.
            scored = answers - np.maximum(self.of_answers("unscored"), self.prompts[:, None] == 0)
        keeps_no_text = (self.prompts < self.uncut[0]) & (self.prompts <= markers) & ((markers > 0) | self.prompts_only)
        return [
            (TOO_LONG, (self.was_cut & (self.overlong == "drop")) | keeps_no_text | self.past_positions),
            (EQUAL, equal & ~self.was_cut),
            (TOO_LONG, ((answers == 0) & (self.uncut[1] > 0)).any(1)),
            ("equal answers after the cut", equal),
            ("nothing to score", ((scored < 1) & present).any(1)),
            ("no prompt", (self.prompts == 0) & self.prompts_only),
        ]

    def _held_out(self, kept: np.ndarray) -> np.ndarray:
        data = self.job.dataset
        assert isinstance(data.eval, float)
        hashes = self.entries["group" if data.split_by else "prompt_hash" if data.exact_split else "text_hash"]
        if len(hashes) and (hashes == hashes[0]).all():
            by, unit = (data.split_by, f"values of {data.split_by!r}") if data.split_by else ("prompt", "prompts")
            raise Refused(f"dataset.eval: a fraction is split by {by}, and the data has fewer than two {unit}.")
        return held_out_exactly(hashes, data.eval) if data.exact_split else held_out(hashes, kept, data.eval)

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
        ranks, lengths = self.ranks[self._present], self.uncut[1][self._present]
        chosen = [self.selection.sides, self.selection.prompts, self.selection.answers]
        for column in (*own, ranks, lengths, *chosen):
            digest.update(column.astype("<f8"))
        for store in self.stores:
            digest.update(store.ids)
            digest.update(store.columns)
            digest.update(repr(store.weights).encode())
        return digest.hexdigest()

    def digests(self) -> dict[str, str | None]:
        return format_1_digests(self)

    def require_some(self) -> None:
        """Refuse data of which too little is left to stand for what the user gave."""
        for place in range(len(self.stores)):
            past = self.past_positions[self.store_of == place]
            if past.sum() > MOST_PAST_POSITIONS * len(past):
                lower = "lower rollout.max_new_tokens, or " if self.prompts_only else ""
                raise Refused(
                    f"{_KEYS[place]}: {past.sum()} of {len(past)} examples are longer than the model's "
                    f"{self.limits.positions} positions. Either {lower}set dataset.max_length={self.limits.positions} "
                    "with dataset.overlong=drop to leave them out, or with dataset.overlong=truncate to cut them."
                )
        for place, kept in enumerate((self.train, self.eval)):
            if len(kept) == 0 and (place < len(self.stores) or self.job.dataset.eval):
                store = min(place, len(self.stores) - 1)
                why = ", ".join(f"{count} {reason}" for reason, count in self.dropped_counts(store).items())
                first = "".join(f"\n{problem}" for problem in self.stores[store].tally.problems[:1])
                cause = f"dropped: {why}" if why else "it has no records"
                raise Refused(f"{_KEYS[place]}: no example is left ({cause}).{first}")
        if self.most_answers > self.job.answers:
            objective = self.job.objective
            objective.answers = self.most_answers
            try:
                objective.check()
            except ValueError as error:
                raise Refused(f"dataset.train has a ranking of {self.most_answers} answers.\n{error}") from None
        if self.stores[0].weights and (unused := set(self.stores[0].names) - set(self.by_source(self.train))):
            raise Refused(f"dataset.train: {min(unused)} has a weight, and none of its examples is left to train on.")


def format_1_digests(examples: Examples) -> dict[str, str | None]:
    """What a run of format 1 knows its data by."""
    own = [_format_1_digest(examples, place) for place in range(len(examples.stores))]
    return {"dataset.train": own[0], "dataset.eval": digest_json([own[1] if own[1:] else None, len(examples.eval)])}


def _format_1_digest(examples: Examples, place: int) -> str:
    store, own, slots = examples.stores[place], examples.store_of == place, examples.job.dataset.answers or 2

    def by_slot(name: str, absent: int, dtype: str) -> np.ndarray:
        table = np.full((len(store.entries), slots), absent, dtype)
        table[np.arange(slots) < store.entries["answers"][:, None]] = store.answers[name]
        return table

    head = [("row", "<i8"), ("start", "<i8"), ("prompt", "<i4"), ("answers", "<i4", slots), ("shared", "<i4")]
    tail = [("bos", "<i4"), ("value", "<f8"), ("prompt_hash", "<u8"), ("answer_hashes", "<u8", slots)]
    entries = np.zeros(len(store.entries), np.dtype([*head, *tail]))
    for name in ("row", "start", "prompt", "shared", "bos", "value", "prompt_hash"):
        entries[name] = store.entries[name]
    entries["answers"] = by_slot("length", 0, "<i4")
    entries["answer_hashes"] = by_slot("hash", xxhash.xxh3_64_intdigest(b""), "<u8")
    digest = xxhash.xxh3_128(store.ids)
    digest.update(entries.tobytes())
    # Weights, groups, ranks and cuts by turns count only where they occur.
    weights, groups, ranks = store.entries["weight"], store.entries["group"], by_slot("rank", -1, "<i2")
    in_use = ((weights, (weights != 1).any()), (groups, groups.any()), (ranks, slots > 2))
    beyond = [xxhash.xxh3_64_hexdigest(column.tobytes()) for column, is_used in in_use if is_used]
    if examples.overlong != "drop" and store.entries["spans"][(examples.prompts < examples.uncut[0])[own]].any():
        beyond.append("cut by turns")
    return digest_json([digest.hexdigest(), beyond]) if beyond else digest.hexdigest()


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
