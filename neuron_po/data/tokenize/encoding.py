"""From records to token ids: where the prompt ends, and which tokens are scored."""

import json
from array import array
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate, islice
from operator import itemgetter
from typing import Literal

import numpy as np
from tokenizers import Encoding
from xxhash import xxh3_64_intdigest

from neuron_po.data.cutting import marker_tokens
from neuron_po.data.formats.columns import column_value, known_columns
from neuron_po.data.formats.marks import is_trained
from neuron_po.data.formats.parser import UNTRAINED, Reading, RecordParser
from neuron_po.data.formats.transcripts import Transcripts
from neuron_po.data.formats.values import as_weight, spelling
from neuron_po.data.sources.raw import TOO_LARGE, BadRecord, RawRecord, is_blank
from neuron_po.data.sources.sources import Reader
from neuron_po.data.tokenize.boundary import Segment
from neuron_po.data.tokenize.entries import ANSWER, ENTRY, SPAN, Encoded, Tally
from neuron_po.data.tokenize.prompt_record import prompt_record
from neuron_po.data.tokenize.prompt_spans import Span
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.text_hashes import answer_text_hash, options_hash, prompt_text_hash
from neuron_po.data.tokenize.texts import TextBuilder, Texts
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.job.data import Source

MALFORMED, EMPTY = "malformed", "empty"
FEW_TURNS, RECORDS_TRIED = 16, 200
Ids = list[int]
Mode = Literal["examples", "each_answer", "prompts"]
"""What a record gives: what the objective takes, an example for every answer that it lists, or its prompt alone."""


class Encoder:
    def __init__(self, job: Job, renderer: Renderer, mode: Mode = "examples") -> None:
        self.job, self.renderer, self.mode = job, renderer, mode
        self.is_reward_model = job.objective.is_reward_model
        if renderer.for_encoder and mode == "examples" and job.dataset.score_prompts != "never":
            raise Refused("dataset.score_prompts: this model's encoder reads the prompt and predicts none of it.")
        transcripts = Transcripts(renderer.assistant_marker)
        self.parser = RecordParser(
            job, transcripts, renderer.name is not None, renderer.wraps_text, mode == "each_answer"
        )
        self.text_builder = TextBuilder(renderer, transcripts, self.is_reward_model)
        tokenizer = renderer.tokenizer
        self.eos, self.eos_id, self.pad_id = tokenizer.eos_token, tokenizer.eos_token_id, renderer.reward_pad_id
        self.unknown, self.unknown_id = tokenizer.unk_token, tokenizer.unk_token_id
        if self.unknown_id in (self.eos_id, *renderer.bos):
            self.unknown_id = None

    def encode(self, records: list[RawRecord], first_number: int) -> Encoded:
        tally, pending = Tally(len(records)), list[tuple[int, Texts]]()
        for number, raw in enumerate(records, first_number):
            if raw.is_empty:
                tally.drop(number, EMPTY)
                continue
            try:
                pending += [(number, texts) for texts in self._read(raw, number, tally)]
            except BadRecord as error:
                tally.problems.append(skip_or_refuse(self.job, raw, error))
                tally.drop(number, MALFORMED)
        return self._tokenize(pending, tally)

    def _read(self, raw: RawRecord, number: int, tally: Tally) -> list[Texts]:
        if self.mode == "prompts":
            return self._read_prompt(raw, number, tally)
        reading = self.parser.read(raw)
        made = [self.text_builder.example(record, reading.notes) for record in reading.records]
        scope = self.job.dataset.score_prompts
        if self.mode == "examples" and (
            scope == "always" or (scope == "conversations" and "prompt" not in reading.used)
        ):
            for texts in made:
                texts.score_prompt()
        _count(reading, number, tally)
        return made

    def _read_prompt(self, raw: RawRecord, number: int, tally: Tally) -> list[Texts]:
        """Its other columns go to the reward, so none is unused."""
        (record, columns), data = self.parser.read_prompt(raw), self.job.dataset
        tally.mapped_roles.update(role for role in columns.mapped if columns.find(role))
        if not is_trained(columns):
            tally.drop(number, UNTRAINED)
            return []
        weight = columns.optional("weight", lambda value, _: as_weight(value))
        record.weight = 1.0 if weight is None else weight
        if data.split_by and isinstance(data.eval, float):
            if is_blank(group := column_value(raw, data.split_by)):
                raise BadRecord("is missing or blank, and dataset.split_by names it", data.split_by)
            record.group = spelling(group)
        texts = self.text_builder.prompt(record, columns.notes)
        about = {"record": prompt_record(record, columns, with_system=False), "is_plain": record.is_plain}
        texts.record, texts.columns = replace(record, answers=[]), json.dumps(about, default=str).encode()
        tally.layouts[f"prompts; as {'plain text' if record.is_plain else 'chat turns'}"] += 1
        tally.chats += not record.is_plain
        tally.note(columns.notes)
        return [texts]

    def reads(self, raw: RawRecord) -> bool:
        try:
            return not raw.is_empty and bool(self._read(raw, 0, Tally()))
        except (BadRecord, Refused):
            return False

    def _tokenize(self, pending: list[tuple[int, Texts]], tally: Tally) -> Encoded:
        encodings = iter(self.renderer.encode([text for _, one in pending for text in self._to_encode(one)]))
        ids, entries, answer_entries, spans = array("i"), [], list[tuple[int, ...]](), list[Span]()
        with_unknown, columns, system = set(), bytearray(), self.job.dataset.system
        for row, one in pending:
            record, asked = one.record, next(encodings)
            prompt, length, answers = self._split(one, asked, [next(encodings) for _ in one.answers])
            own_spans = self._token_spans(one, asked, len(prompt), length)
            if one.scores_prompt:
                answers = [prompt[:length] + [max(token, ~token) for token in answers[0]]]
                length, own_spans = 0, []
            if self._has_unknown(one, [prompt, *answers]):
                with_unknown.add(row)
            entries.append(
                (
                    *(row, 0, len(ids), length, len(answer_entries), len(answers), len(spans), len(own_spans)),
                    min((_shared_length(answers[0], other) for other in answers[1:]), default=0),
                    length > 0 and prompt[:1] == self.renderer.bos,
                    *(marker_tokens(length, own_spans), record.value, record.weight),
                    xxh3_64_intdigest(record.group.encode(errors="replace")) if record.group else 0,
                    hash_ids(prompt if one.prompt or not answers else answers[0]),
                    *(prompt_text_hash(record, system), options_hash(record, system), len(columns), len(one.columns)),
                )
            )
            spans += own_spans
            columns += one.columns
            ids.fromlist(prompt[:length])
            for answer, tokens in zip(record.answers, answers, strict=True):
                ids.fromlist(tokens)
                hashes = hash_ids(tokens), answer_text_hash(answer)
                answer_entries.append((len(tokens), answer.rank, answer.place, _unscored(tokens), *hashes))
        if with_unknown:
            caution = f"the tokenizer has no token for some characters, which are trained as {self.unknown}"
            tally.cautions[caution] += len(with_unknown)
        arrays = np.array(entries, ENTRY), np.array(answer_entries, ANSWER)
        return Encoded(
            np.array(ids, np.int32),
            *arrays,
            np.array(list(map(tuple, spans)), SPAN),
            np.frombuffer(columns, np.uint8),
            tally,
        )

    def _to_encode(self, one: Texts) -> Iterator[str]:
        """An answer is tokenized after its prompt, unless an encoder reads that."""
        yield one.prompt
        for segments in one.answers:
            yield ("" if self.renderer.for_encoder else one.prompt) + "".join(segment.text for segment in segments)

    def _split(self, one: Texts, asked: Encoding, wholes: list[Encoding]) -> tuple[Ids, int, list[Ids]]:
        """The prompt's ids, how many of them open every sequence, and the rest of each sequence."""
        renderer, plain = self.renderer, one.record.is_plain
        prompt = renderer.prompt_ids(asked.ids, plain)
        sequences = [
            renderer.opened(whole.ids, plain) if ids is None else ids if renderer.for_encoder else prompt + ids
            for whole, ids in zip(wholes, one.sampled, strict=True)
        ]
        # The prompt's last token may fuse with an answer's first.
        lengths = (_shared_length(prompt, sequence) for sequence in sequences)
        shared = 0 if renderer.for_encoder else min(lengths, default=len(prompt))
        answers = []
        for place, (answer, segments, whole) in enumerate(zip(one.record.answers, one.answers, wholes, strict=True)):
            ids = sequences[place][shared:]
            if plain and one.sampled[place] is None and (answer.finished or self.is_reward_model):
                ids = self._closed(ids, segments[0].text)
            elif len(segments) > 1 or not segments[0].scored:
                ids = _masked(ids, whole.offsets, 0 if renderer.for_encoder else len(one.prompt), segments)
            # transformers reads a reward at the last token that is not padding, also where padding is EOS.
            answers.append(_without_trailing(ids, self.pad_id) if self.is_reward_model else ids)
        return prompt, len(prompt) if renderer.for_encoder else shared, answers

    def _closed(self, answer: Ids, text: str) -> Ids:
        """End in exactly one EOS. A rendered transcript keeps the newline that follows its own."""
        if not text.endswith(self.eos) and text.rstrip().endswith(self.eos) and self.eos_id in answer:
            return answer
        return [*_without_trailing(answer, self.eos_id), self.eos_id]

    def _token_spans(self, one: Texts, asked: Encoding, size: int, length: int) -> list[Span]:
        """`size` is the prompt's tokens with those that were added to `asked`, and `length` those that it keeps."""
        closed = self.renderer.for_encoder
        if not one.spans:
            return [Span(len(self.renderer.bos), length - 1, False)] if closed else []
        shift, spans, previous = size - len(asked) - closed, [], 0
        token_at = _token_finder(asked) if len(one.spans) > FEW_TURNS else asked.char_to_token
        for start, end, opens_exchange in one.spans:
            first, last = token_at(start), token_at(end - 1)
            if first is not None and last is not None:
                span = Span(max(first + shift, previous), min(last + 1 + shift, length), opens_exchange)
                if span.start < span.end:
                    spans.append(span)
                    previous = span.end
        return spans

    def _has_unknown(self, one: Texts, sequences: list[Ids]) -> bool:
        if self.unknown_id is None or not any(self.unknown_id in ids for ids in sequences):
            return False
        return not any(self.unknown in text for text in self._to_encode(one))


class Malformed(Refused):
    """A record that `dataset.on_error: skip` would drop."""


def skip_or_refuse(job: Job, raw: RawRecord, error: BadRecord) -> str:
    """The message for a malformed record that is skipped."""
    if job.dataset.on_error == "refuse":
        raise Malformed(f"{raw.where}: {error}") from None
    return f"{raw.where}: {error}"


@contextmanager
def advising_to_skip(job: Job, renderer: Renderer, reader: Reader, mode: Mode) -> Iterator[None]:
    """Name `dataset.on_error` in the refusal of a record, unless skipping would seem to leave none."""
    try:
        yield
    except Malformed as refusal:
        with suppress(Refused):
            # Looking past a huge line would mean reading it.
            is_huge = TOO_LARGE in str(refusal)
            records = islice(encoders_and_records(job, renderer, reader, mode), RECORDS_TRIED)
            if is_huge or any(encoder.reads(raw) for encoder, raw in records):
                refusal.args = (f"{refusal}\n(dataset.on_error=skip drops such records.)",)
        raise


def encoders_and_records(
    job: Job, renderer: Renderer, reader: Reader, mode: Mode
) -> Iterator[tuple[Encoder, RawRecord]]:
    for source, own_reader in reader.per_source():
        encoder = Encoder(with_source(job, source), renderer, mode)
        yield from ((encoder, raw) for raw in own_reader.records(known_columns(encoder.job.dataset)))


def with_source(job: Job, source: Source | None) -> Job:
    """The job that one source is read with."""
    return job.model_copy(update={"dataset": job.dataset.for_source(source)})


def _count(reading: Reading, number: int, tally: Tally) -> None:
    tally.note(reading.notes)
    for role in reading.mapped_roles:
        tally.mapped_roles[role] += 1
    if reading.dropped:
        tally.drop(number, reading.dropped)
        return
    tally.layouts[reading.layout] += 1
    tally.chats += not reading.records[0].is_plain
    tally.could_be_chats += reading.could_be_chat
    tally.guessed_prompts += reading.guessed_prompt
    tally.answers_left_out += reading.answers_left_out


def _masked(ids: Ids, offsets: list[tuple[int, int]], start: int, segments: list[Segment]) -> Ids:
    """A token belongs to the segment that it ends in. `ids` are the last of the tokens that have these `offsets`."""
    bounds = list(accumulate((len(segment.text) for segment in segments), initial=start))
    ends = ([0] * len(ids) + [end for _, end in offsets])[len(offsets) :]
    scored = np.array([False, *(segment.scored for segment in segments)])[np.searchsorted(bounds, ends)]
    return np.where(scored, ids, np.invert(np.array(ids, np.int32))).tolist()


def _token_finder(encoding: Encoding) -> Callable[[int], int | None]:
    """`Encoding.char_to_token`, without its scan of all tokens at each call."""
    offsets = encoding.offsets

    def token_at(character: int) -> int | None:
        token = bisect(offsets, character, key=itemgetter(1))
        return token if token < len(offsets) and offsets[token][0] <= character else None

    return token_at


def _unscored(answer: Ids) -> int:
    return next((place for place, token in enumerate(answer) if token >= 0), len(answer))


def _without_trailing(ids: Ids, token: int | None) -> Ids:
    end = len(ids)
    while end and ids[end - 1] == token:
        end -= 1
    return ids[:end]


def _shared_length(first: Ids, second: Ids) -> int:
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), len(second))


def hash_ids(ids: Ids) -> int:
    return xxh3_64_intdigest(array("i", ids))
