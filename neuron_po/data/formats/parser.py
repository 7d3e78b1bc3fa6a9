"""From a raw record in any of the named formats to its examples, with all that they leave out."""

from dataclasses import dataclass, field, replace
from typing import cast

from neuron_po.data.formats import marks, records, table, unread
from neuron_po.data.formats.columns import Columns, column_value
from neuron_po.data.formats.notes import Notes
from neuron_po.data.formats.prompt_columns import add_context, read_history, read_template_options
from neuron_po.data.formats.rankings import best_first
from neuron_po.data.formats.records import Answer, RawExample, Record
from neuron_po.data.formats.transcripts import InferredTranscripts, Transcripts, split_turns
from neuron_po.data.formats.turns import ASSISTANT, SYSTEM, SYSTEM_ROLES, USER, Turn, as_system
from neuron_po.data.formats.values import as_number, as_weight, spelling
from neuron_po.data.sources.raw import BadRecord, RawRecord, column_key, is_blank
from neuron_po.errors import Refused
from neuron_po.job import Job

EQUAL, TIED, UNANSWERED = "equal answers", "tied answers", "no answer to train on"
ALONE, UNTRAINED = "only one answer", "marked not to be trained"


@dataclass(slots=True)
class Reading:
    """What one raw record gives."""

    format: str
    records: list[Record]
    notes: Notes
    used: dict[str, str]
    """The column that each role was read from."""
    mapped_roles: list[str] = field(default_factory=list)
    """The roles of `dataset.columns` that it has a value for."""
    dropped: str | None = None
    """Why there are no records."""
    answers_left_out: int = 0
    could_be_chat: bool = False
    """Plain strings, which would be a user's and an assistant's turn in a file of chats."""
    guessed_prompt: bool = False
    """It has no prompt but the words that its answers open with."""

    @property
    def layout(self) -> str:
        columns = ", ".join(role if role == name else f"{role} from {name}" for role, name in sorted(self.used.items()))
        return f"{self.format}: {columns}; {'as plain text' if self.records[0].is_plain else 'as chat turns'}"


class RecordParser:
    def __init__(
        self, job: Job, transcripts: Transcripts, has_template: bool, as_chat: bool, each_answer: bool = False
    ) -> None:
        """`as_chat`: a prompt and its answers become turns even where they are plain strings.

        `each_answer`: every answer that a record lists is an example, and no order is needed.
        """
        self.data, self.takes, self.each_answer = job.dataset, job.objective.takes, each_answer
        self.has_template, self.as_chat = has_template, as_chat
        self.transcripts = transcripts if self.data.literal else InferredTranscripts(transcripts.own_marker)

    def read(self, raw: RawRecord) -> Reading:
        whole = Columns(raw, self.data)
        columns = table.columns_to_read(whole)
        mapped = [role for role in whole.mapped if whole.find(role)]
        if not marks.is_trained(columns):
            return Reading("", [], columns.notes, columns.used, mapped, UNTRAINED)
        chosen = table.UNORDERED_LIST if self.each_answer else table.choose(columns, self.takes)
        example = chosen.parse(columns)
        reading = Reading(chosen.name, [], columns.notes, columns.used, mapped)
        if not example.answers:
            return replace(reading, dropped=UNANSWERED)
        if not self.each_answer:
            marks.mark_unfinished(columns, example.answers)
        if self.takes.every_turn and example.is_ranking and not self.each_answer:
            _keep_the_best(example, columns)
        record = self._record(columns, example, is_trained=not self.each_answer)
        if not record.is_plain:
            marks.add_reasoning(columns, record)
        reading.could_be_chat = record.is_plain and self.has_template and self._can_wrap(columns, example, record)
        self._weigh(columns, record)
        if self.data.split_by and isinstance(self.data.eval, float):
            record.group = _group(columns, raw, self.data.split_by)
        if self.each_answer:
            reading.records = [replace(record, answers=[replace(answer, rank=0)]) for answer in record.answers]
        elif self.takes.answers == 2:
            self._add_ranking(reading, record, columns)
        elif example.is_ranking:
            self._add_each(reading, record, columns)
        else:
            reading.records = [replace(record, value=self._value(columns))]
        if not self.each_answer:
            self._review(columns, example, record, reading)
        return reading

    def read_prompt(self, raw: RawRecord) -> tuple[Record, Columns]:
        """The prompt that training would give the record's answers. It need not have any."""
        columns = table.columns_to_read(Columns(raw, self.data))
        chosen = table.first_match(columns, table.WITH_A_PROMPT)
        if chosen is None:
            raise columns.missing("prompt" if "messages" not in columns.mapped else "messages")
        example = chosen.parse(columns)
        record = self._record(columns, example, is_trained=False)
        unread.review_prompt(columns, record, self._has_prompt(columns, example, record))
        self._require_prompt(columns, example, record)
        return record, columns

    def _review(self, columns: Columns, example: RawExample, record: Record, reading: Reading) -> None:
        has_prompt = self._has_prompt(columns, example, record)
        reading.guessed_prompt = not has_prompt and "text" not in columns.used
        unread.review(columns, record, self.takes, has_prompt)
        if self.data.literal:
            return
        self._require_prompt(columns, example, record)
        if not record.is_plain and len(record.answers) == 1:
            marks.refuse_marked_turns(columns, record.answers[0].content, is_imitated=self.takes.every_turn)
        # A model that was sampled may have stopped at once.
        for one in () if example.is_sampled else reading.records:
            best, opening = one.answers[0], "" if has_prompt else one.prompt
            is_empty = not (opening + best.content).strip() if one.is_plain else any(map(_says_nothing, best.content))
            if is_empty and (self.takes.value in (None, "margin") or (self.takes.value == "label" and one.value)):
                self._refuse_empty(best.column, "the model would learn to say nothing")

    def _has_prompt(self, columns: Columns, example: RawExample, record: Record) -> bool:
        """More than the words that plain answers open with."""
        is_given = example.prompt is not None and "text" not in columns.used
        return is_given or not record.is_plain or self.transcripts.is_rendered(record.prompt)

    def _require_prompt(self, columns: Columns, example: RawExample, record: Record) -> None:
        if self.data.literal or "text" in columns.used:
            return
        if not self._has_prompt(columns, example, record):
            if self.as_chat and "prompt" not in columns.mapping:
                raise Refused(
                    f"{columns.raw.where}: the answers have no prompt, so they cannot go through the chat template. "
                    f"If a column holds it, set {columns.setting({'prompt': columns.likely('prompt') or 'NAME'})}\n"
                    "To train them as plain text, after the words that they open with, set dataset.chat_template: none"
                )
        elif record.is_plain and not record.prompt.strip():
            self._refuse_empty(columns.used.get("prompt", "prompt"), "the answer would have no question")
        elif not record.is_plain and (last := record.prompt[-1]).role == USER and last.is_empty:
            self._refuse_empty(last.column, "the answer would have no question")

    def _refuse_empty(self, column: str, consequence: str) -> None:
        if not self.data.allow_empty:
            remedy = "Fill it in or, if that is meant, set dataset.allow_empty: true"
            raise BadRecord(f"has an empty text, so {consequence}. {remedy}", column)

    def _record(self, columns: Columns, example: RawExample, is_trained: bool) -> Record:
        options = read_template_options(columns)
        system, history = columns.optional("system", as_system), read_history(columns)
        if isinstance(example.prompt, str | None) and all(isinstance(one.content, str) for one in example.answers):
            record = self._split_strings(columns, example)
            needs_turns = system or history or options or self.data.system or self.data.chat_template_kwargs
            if not self._becomes_turns(columns, example, record, bool(needs_turns)):
                self._require_in_text(record.prompt, system, history, bool(options), columns)
                add_context(columns, record, self.transcripts.is_rendered(record.prompt))
                return record
            example = self._as_turns(columns, example, record)
        record = self._split_chats(columns, example, system, history, is_trained)
        record.template_options = options
        add_context(columns, record, is_transcript=False)
        return record

    def _split_strings(self, columns: Columns, example: RawExample) -> Record:
        prompt, answers = cast(str | None, example.prompt), example.answers
        texts = [answer.content for answer in answers]
        # Whole transcripts beside a prompt column hold the prompt already.
        whole = all(self.transcripts.is_whole(text) and (prompt or "").strip() in text for text in texts)
        if prompt is not None and (example.is_sampled or not (whole and (prompt or len(answers) > 1))):
            return Record(prompt, answers)
        shared, rests = self.transcripts.split(texts)
        expected = "prompt" if columns.is_null("prompt") else "messages" if "messages" in columns.mapped else None
        if prompt is None and expected and not self.transcripts.is_rendered(shared):
            raise columns.missing(expected)
        return Record(shared, [replace(answer, content=rest) for answer, rest in zip(answers, rests, strict=True)])

    def _becomes_turns(self, columns: Columns, example: RawExample, record: Record, needs_turns: bool) -> bool:
        if self.transcripts.is_foreign(record.prompt):
            return self.as_chat
        is_instruction = self.has_template and columns.used.get("prompt") == "instruction"
        is_wanted = needs_turns or is_instruction or self.as_chat or "reasoning" in columns.mapped
        return is_wanted and self._can_wrap(columns, example, record)

    def _can_wrap(self, columns: Columns, example: RawExample, record: Record) -> bool:
        has_question = example.prompt is not None or (self.data.literal and bool(record.prompt))
        return has_question and "text" not in columns.used and not self.transcripts.is_rendered(record.prompt)

    def _as_turns(self, columns: Columns, example: RawExample, record: Record) -> RawExample:
        prompt, texts = record.prompt, [answer.content for answer in record.answers]
        if self.transcripts.is_rendered(prompt):
            prompt, replies = split_turns(prompt, texts, columns.used.get("prompt", record.answers[0].column))
            is_continued = prompt[-1].role == ASSISTANT
            texts = [text if is_continued else text.lstrip() for text in texts] if example.is_sampled else replies
        elif example.prompt is None:  # The space at the split is the boundary, and neither side's.
            texts = [text.lstrip() for text in texts]
        answers = [replace(answer, content=text) for answer, text in zip(record.answers, texts, strict=True)]
        return replace(example, prompt=prompt, answers=answers)

    def _split_chats(
        self, columns: Columns, example: RawExample, system: Turn | None, history: list[Turn], is_trained: bool
    ) -> Record:
        asked = records.as_chat(example.prompt, USER, columns.used.get("prompt", "prompt"))
        is_vote = not example.is_ranking and self.takes.value in ("label", "score")
        answers = [replace(one, content=records.as_chat(one.content, ASSISTANT, one.column)) for one in example.answers]
        every_turn = is_trained and self.takes.every_turn
        is_whole = records.is_whole_chat(answers[0])
        if is_trained and not example.is_ranking:
            marks.apply_masks(columns, ([] if is_whole else asked) + answers[0].content)
        if is_vote and is_whole:
            answers[0].content = marks.through_rated_turn(columns, answers[0].content)
        chats = records.whole_chats(system, history, asked, answers, columns.notes)
        if every_turn or (is_vote and not chats[0][-1].trained and not self.data.literal):
            chats = [records.through_last_trained(chats[0], columns.notes)]
        given = len(asked) + len(history) + bool(system and asked[0].role not in SYSTEM_ROLES) if asked else 0
        length = records.prompt_length(chats, given, every_turn, is_vote and not self.data.literal)
        turns = chats[0][:length]
        for chat in chats[1:]:
            records.note_dropped_copies(chat[:length], turns, columns.notes)
        record = Record(turns, [replace(one, content=chat[length:]) for one, chat in zip(answers, chats, strict=True)])
        if not self.data.literal:
            if asked and "messages" in columns.used:
                _refuse_own_answer(columns, record)
            records.continue_prefill(record, columns.notes, example.is_sampled)
        if self.data.system and not any(turn.role in SYSTEM_ROLES for turn in turns):
            turns.insert(0, Turn(SYSTEM, self.data.system, "dataset.system"))
        return record

    def _require_in_text(
        self, prompt: str, system: Turn | None, history: list[Turn], has_options: bool, columns: Columns
    ) -> None:
        """A transcript or a bare text is trained as it is, so it must hold whatever else would go before it."""
        texts = [turn.text for turn in history] + [system.text if system else self.data.system or ""]
        if any(text not in prompt for text in texts):
            raise BadRecord("the record is a transcript or a bare text, and would lose the system prompt or history")
        for role in ("tools", "template_options") if has_options else ():
            if name := columns.used.get(role):
                problem = "needs a chat template, and a transcript or a bare text goes through none. Give turns"
                columns.notes.refuse(columns.origin(name).column, problem)

    def _weigh(self, columns: Columns, record: Record) -> None:
        if (weight := columns.optional("weight", lambda value, _: as_weight(value))) is not None:
            record.weight = weight
        turns = [] if record.is_plain else [turn for answer in record.answers for turn in answer.content]
        scored = [turn for turn in turns if turn.role == ASSISTANT and turn.trained]
        if len({turn.weight for turn in scored}) > 1:
            problem = "differs between trained turns, and an example has one weight. Give them all the same, or 0"
            columns.notes.refuse(f"{scored[0].column}.assistant.weight", problem)
        elif scored and not self.data.literal:
            record.weight *= scored[0].weight

    def _value(self, columns: Columns) -> float:
        """Of a record with one answer."""
        if self.takes.value == "label" and self.data.threshold is None:
            return marks.read_label(columns)
        if self.takes.value is None:
            return 0.0
        name = columns.find("score")
        if name and self.takes.value == "label" and str(columns.get(name)).replace(" ", "").isalpha():
            remedy = f"For labels, remove dataset.threshold, and {marks.label_settings(columns, name)}"
            raise BadRecord(f"{columns.get(name)!r:.40} is no number. {remedy}", name)
        score = columns.read("score", lambda value, _: as_number(value))
        return score if self.data.threshold is None else score >= self.data.threshold

    def _add_ranking(self, reading: Reading, record: Record, columns: Columns) -> None:
        if self.takes.value == "margin":
            record.value = columns.optional("margin", lambda value, _: as_number(value)) or 0.0
        distinct = _distinct(record.answers)
        if len({answer.rank for answer in distinct}) < 2:
            reading.dropped = TIED if distinct[1:] else EQUAL if record.answers[1:] else ALONE
            return
        if len(distinct) < len(record.answers):
            reading.notes.leave_out(f"{distinct[-1].column} (repeated answers)")
        kept = best_first(distinct, self.data.answers)
        reading.records = [replace(record, answers=kept)]
        if left_out := len(distinct) - len(kept):
            reading.answers_left_out = left_out
            advice = f"An example keeps {len(kept)} answers. Set dataset.answers={len(distinct)} to keep more"
            reading.notes.leave_out(f"{distinct[-1].column} (answers beyond dataset.answers)", advice)

    def _add_each(self, reading: Reading, record: Record, columns: Columns) -> None:
        """An example for each answer of a pair or ranking."""
        answers, threshold = record.answers, self.data.threshold
        scores = [answer.score for answer in answers if answer.score is not None]
        if self.takes.value == "score" or threshold is not None:
            if len(scores) < len(answers):
                raise columns.missing("scores")
            values = scores if threshold is None else [float(score >= threshold) for score in scores]
        elif scores or any(answer.rank > 1 for answer in answers):
            raise Refused(
                f"{columns.raw.where}: nothing says which of these answers are desirable. "
                + ("Set" if scores else "Give each a score, and set")
                + " dataset.threshold to the lowest score that is."
            )
        elif len({answer.rank for answer in answers}) < 2 or len(_distinct(answers)) < 2:
            reading.dropped = EQUAL if len(_distinct(answers)) < 2 else TIED
            return
        else:
            values = [float(answer.rank == 0) for answer in answers]
        reading.records = [
            replace(record, answers=[replace(answer, rank=0)], value=value)
            for answer, value in zip(answers, values, strict=True)
        ]


def _says_nothing(turn: Turn) -> bool:
    return turn.role == ASSISTANT and turn.trained and turn.is_empty


def _keep_the_best(example: RawExample, columns: Columns) -> None:
    """Of equally good answers, the first that was finished."""
    best = min(example.answers, key=lambda answer: (answer.rank, not answer.finished))
    if example.answers[1:]:
        columns.notes.leave_out(f"{best.column} (all but the best answer)")
    example.answers, example.is_ranking = [replace(best, rank=0)], False


def _refuse_own_answer(columns: Columns, record: Record) -> None:
    """A conversation beside other answers may end in a whole answer of its own, which is no prefill."""
    last, texts = record.prompt[-1], [answer.content[0].text for answer in record.answers]
    is_whole = last.role == ASSISTANT and not last.calls and last.text.endswith((".", "!", "?", "。"))
    if is_whole and last.text not in texts and not all(text.startswith((" ", "\n", last.text)) for text in texts):
        setting = columns.setting({"prompt": last.column}, without=("messages",))
        problem = f"is the assistant's, and other columns hold answers too. If they continue it, set {setting}"
        columns.notes.refuse(f"{last.column}.last_turn", problem)
        record.prompt.pop()


def _group(columns: Columns, raw: RawRecord, name: str) -> str:
    if is_blank(value := column_value(raw, name)):
        has = ", ".join(columns.values)
        raise BadRecord(f"is missing or blank, and dataset.split_by names it. The record has: {has}", name)
    columns.take("split_by", column_key(name))
    return spelling(value)


def _distinct(answers: list[Answer]) -> list[Answer]:
    """Best first. Of equal answers, the best ranked stays."""
    kept: list[Answer] = []
    for answer in sorted(answers, key=lambda answer: answer.rank):
        if all(answer.content != other.content for other in kept):
            kept.append(answer)
    return kept
