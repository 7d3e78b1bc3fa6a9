"""From rows to token ids: where the prompt ends, and which tokens are scored."""

from array import array
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from tokenizers import Encoding
from xxhash import xxh3_64_intdigest

from neuron_po.data.cutting import marker_tokens
from neuron_po.data.formats.layouts import Layouts, Reading
from neuron_po.data.formats.transcripts import Transcripts
from neuron_po.data.formats.turns import USUAL_ROLES
from neuron_po.data.sources.rows import BadRow, Row
from neuron_po.data.tokenize.boundary import Stretch
from neuron_po.data.tokenize.entries import ANSWER, ENTRY, SPAN, Encoded, Tally
from neuron_po.data.tokenize.prompt_spans import Span
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.text_hashes import prompt_text_hash, text_hash
from neuron_po.data.tokenize.texts import Texter, Texts
from neuron_po.errors import Refused
from neuron_po.job import Job

MALFORMED, EMPTY = "malformed", "empty"
Ids = list[int]


class Encoder:
    def __init__(self, job: Job, renderer: Renderer, each_answer: bool = False) -> None:
        """`each_answer` makes an example of every answer that a row lists, whatever the objective takes."""
        self.job, self.renderer, self.each_answer = job, renderer, each_answer
        self.is_reward_model = job.objective.is_reward_model
        transcripts = Transcripts(renderer.assistant_marker)
        self.layouts = Layouts(job, transcripts, renderer.name is not None, renderer.wraps_text, each_answer)
        self.texter = Texter(renderer, transcripts, self.is_reward_model)
        tokenizer = renderer.tokenizer
        self.eos, self.eos_id, self.pad_id = tokenizer.eos_token, tokenizer.eos_token_id, tokenizer.pad_token_id
        self.unknown, self.unknown_id = tokenizer.unk_token, tokenizer.unk_token_id
        if self.unknown_id in (self.eos_id, *renderer.bos):
            self.unknown_id = None

    def encode(self, rows: list[Row], first_row: int) -> Encoded:
        tally, pending = Tally(len(rows)), list[tuple[int, Texts]]()
        for number, row in enumerate(rows, first_row):
            if row.is_empty:
                tally.drop(number, EMPTY)
                continue
            try:
                reading = self.layouts.read(row)
                pending += [(number, self.texter.example(record, reading.notes)) for record in reading.records]
            except BadRow as error:
                tally.problems.append(skip_or_refuse(self.job, row, error))
                tally.drop(number, MALFORMED)
            else:
                _count(reading, number, tally)
        if self.renderer.name:
            tally.foreign_transcripts = len({row for row, one in pending if self._is_foreign(one)})
        return self._tokenize(pending, tally)

    def _is_foreign(self, one: Texts) -> bool:
        return one.record.is_plain and bool(one.spans) and self.renderer.assistant_marker.strip() not in one.prompt

    def _tokenize(self, pending: list[tuple[int, Texts]], tally: Tally) -> Encoded:
        encodings = iter(self.renderer.encode([text for _, one in pending for text in self._to_encode(one)]))
        ids, entries, answer_entries, spans = array("i"), [], list[tuple[int, ...]](), list[Span]()
        rows_with_unknown = set()
        for row, one in pending:
            record, asked = one.record, next(encodings)
            prompt, length, answers = self._split(one, asked, [next(encodings) for _ in one.answers])
            own_spans = self._token_spans(one, asked, len(prompt), length)
            if self._has_unknown(one, [prompt, *answers]):
                rows_with_unknown.add(row)
            entries.append(
                (
                    *(row, 0, len(ids), length, len(answer_entries), len(answers), len(spans), len(own_spans)),
                    min((_shared_length(answers[0], other) for other in answers[1:]), default=0),
                    length > 0 and prompt[:1] == self.renderer.bos,
                    *(marker_tokens(length, own_spans), record.value, record.weight),
                    xxh3_64_intdigest(record.group.encode(errors="replace")) if record.group else 0,
                    hash_ids(prompt if one.prompt else answers[0]),
                    prompt_text_hash(record),
                )
            )
            spans += own_spans
            ids.fromlist(prompt[:length])
            for answer, tokens in zip(record.answers, answers, strict=True):
                ids.fromlist(tokens)
                hashes = hash_ids(tokens), text_hash(answer.content)
                answer_entries.append((len(tokens), answer.rank, answer.place, _unscored(tokens), *hashes))
        if rows_with_unknown:
            caution = f"the tokenizer has no token for some characters, which are trained as {self.unknown}"
            tally.cautions[caution] += len(rows_with_unknown)
        arrays = np.array(entries, ENTRY), np.array(answer_entries, ANSWER)
        return Encoded(np.array(ids, np.int32), *arrays, np.array(list(map(tuple, spans)), SPAN), tally)

    def _to_encode(self, one: Texts) -> Iterator[str]:
        """An answer is tokenized after its prompt, unless an encoder reads that."""
        yield one.prompt
        for stretches in one.answers:
            yield ("" if self.renderer.for_encoder else one.prompt) + "".join(stretch.text for stretch in stretches)

    def _split(self, one: Texts, asked: Encoding, wholes: list[Encoding]) -> tuple[Ids, int, list[Ids]]:
        """The prompt's ids, how many of them open every sequence, and the rest of each sequence."""
        renderer, plain = self.renderer, one.record.is_plain
        prompt = renderer.prompt_ids(asked.ids, plain)
        sequences = [renderer.opened(whole.ids, plain) for whole in wholes]
        # The prompt's last token may fuse with an answer's first.
        shared = 0 if renderer.for_encoder else min(_shared_length(prompt, sequence) for sequence in sequences)
        answers = []
        for answer, stretches, whole, sequence in zip(one.record.answers, one.answers, wholes, sequences, strict=True):
            ids = sequence[shared:]
            if plain and (answer.finished or self.is_reward_model):
                ids = self._closed(ids, stretches[0].text)
            elif len(stretches) > 1 or not stretches[0].scored:
                ids = _masked(ids, whole.offsets, 0 if renderer.for_encoder else len(one.prompt), stretches)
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
        for start, end, opens_exchange in one.spans:
            first, last = asked.char_to_token(start), asked.char_to_token(end - 1)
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


def skip_or_refuse(job: Job, row: Row, error: BadRow) -> str:
    """The message for a malformed row that may be skipped."""
    if job.dataset.on_error == "refuse":
        raise Refused(f"{row.where}: {error}\n(dataset.on_error=skip drops such rows.)") from None
    return f"{row.where}: {error}"


def _count(reading: Reading, number: int, tally: Tally) -> None:
    tally.note(reading.notes)
    for role in reading.mapped_roles:
        tally.mapped_roles[role] += 1
    if reading.dropped:
        tally.drop(number, reading.dropped)
        return
    record = reading.records[0]
    columns = ", ".join(role if role == name else f"{role} from {name}" for role, name in sorted(reading.used.items()))
    form = "as plain text" if record.is_plain else "as chat turns"
    chats = [] if record.is_plain else [record.prompt, *(answer.content for answer in record.answers)]
    if any(turn.role not in USUAL_ROLES for turns in chats for turn in turns):
        form += ", with a role that is not system, user, assistant or tool"
    tally.layouts[f"{columns}; {form}"] += 1
    tally.chats += not record.is_plain
    tally.could_be_chats += reading.could_be_chat
    tally.guessed_prompts += reading.guessed_prompt
    tally.answers_left_out += reading.answers_left_out


def _masked(ids: Ids, offsets: list[tuple[int, int]], start: int, stretches: list[Stretch]) -> Ids:
    """A token belongs to the stretch that it ends in. `ids` are the last of the tokens that have these `offsets`."""
    bounds = list(accumulate((len(stretch.text) for stretch in stretches), initial=start))
    ends = ([0] * len(ids) + [end for _, end in offsets])[len(offsets) :]
    scored = np.array([False, *(stretch.scored for stretch in stretches)])[np.searchsorted(bounds, ends)]
    return np.where(scored, ids, np.invert(np.array(ids, np.int32))).tolist()


def _unscored(answer: Ids) -> int:
    return next((place for place, token in enumerate(answer) if token >= 0), len(answer))


def _without_trailing(ids: Ids, token: int) -> Ids:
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
