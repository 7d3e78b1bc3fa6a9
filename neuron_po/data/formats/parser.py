"""From a row in any known layout to its examples, with all that they leave out."""

from dataclasses import dataclass, field, replace
from typing import Any

from neuron_po.data.formats import records
from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.notes import Notes
from neuron_po.data.formats.offers import Offers, RawExample
from neuron_po.data.formats.prompt_columns import add_context, read_history
from neuron_po.data.formats.rankings import best_first
from neuron_po.data.formats.records import Answer, Record
from neuron_po.data.formats.tools import as_tools
from neuron_po.data.formats.transcripts import Transcripts
from neuron_po.data.formats.turns import ASSISTANT, SYSTEM, SYSTEM_ROLES, USER, Turn, as_system
from neuron_po.data.formats.values import as_label, as_number, as_template_options, as_weight, spelling
from neuron_po.data.sources.raw import BadRecord, RawRecord, column_key, is_blank
from neuron_po.errors import Refused
from neuron_po.job import Job

EQUAL, TIED, UNANSWERED = "equal answers", "tied answers", "no answer to train on"
ALONE = "only one answer"


@dataclass(slots=True)
class Reading:
    """What one row gives."""

    records: list[Record]
    notes: Notes
    used: dict[str, str]
    """The column that each role was read from."""
    dropped: str | None = None
    """Why there are no records."""
    answers_left_out: int = 0
    could_be_chat: bool = False
    """Plain strings, which would be a user's and an assistant's turn in a file of chats."""
    guessed_prompt: bool = False
    """It has no prompt but the words that its answers open with."""
    mapped_roles: list[str] = field(default_factory=list)
    """The roles of `dataset.columns` that it has a value for."""


class RecordParser:
    def __init__(
        self, job: Job, transcripts: Transcripts, has_template: bool, as_chat: bool, each_answer: bool = False
    ) -> None:
        """`as_chat`: a prompt and its answers become turns even where they are plain strings.

        `each_answer`: every answer that a row lists is an example, and no order is needed.
        """
        self.each_answer = each_answer
        self.data, self.takes, self.most_answers = job.dataset, job.objective.takes, job.answers
        self.transcripts, self.has_template, self.as_chat = transcripts, has_template, as_chat
        self.input_joint = "\n\n### Input:\n" if job.dataset.chat_template == "alpaca" else "\n"
        self.offers = Offers(job, self.input_joint)

    def read(self, row: RawRecord) -> Reading:
        columns = Columns(row, self.data.columns)
        options = self._template_options(columns)
        offer = self.offers.read_unordered(columns, options) if self.each_answer else self.offers.read(columns, options)
        if not offer.answers:
            return Reading([], columns.notes, columns.used, UNANSWERED)
        record = self._record(columns, offer, options, self.takes.every_turn and not self.each_answer)
        _note_oddities(record, columns)
        reading = Reading([], columns.notes, columns.used, mapped_roles=columns.mapped_roles_found())
        if record.is_plain and offer.prompt is None:
            reading.guessed_prompt = not self.transcripts.is_rendered(record.prompt)
        reading.could_be_chat = record.is_plain and self.has_template and self._can_wrap(columns, offer, record)
        if (weight := columns.optional("weight", lambda value, _: as_weight(value))) is not None:
            record.weight = weight
        if self.data.split_by and isinstance(self.data.eval, float):
            record.group = self._group(columns, column_key(self.data.split_by))
        if self.each_answer:
            reading.records += [replace(record, answers=[replace(answer, rank=0)]) for answer in record.answers]
        elif self.takes.answers == 2:
            self._add_ranking(reading, record, columns)
        elif offer.is_ranking:
            self._add_each(reading, record, columns)
        else:
            record.value = self._value(columns)
            reading.records.append(record)
        columns.note_unread(has_prompt=not reading.guessed_prompt)
        return reading

    def read_prompt(self, row: RawRecord) -> tuple[Record, Columns]:
        """The prompt of a row's last answer. The row need not have one."""
        columns = Columns(row, self.data.columns)
        options = self._template_options(columns)
        return self._record(columns, self.offers.read_any(columns, options), options, every_turn=False), columns

    def _template_options(self, columns: Columns) -> dict[str, Any]:
        options = columns.optional("template_options", lambda value, _: as_template_options(value)) or {}
        if tools := columns.optional("tools", as_tools):
            options["tools"] = tools
        return options

    def _record(self, columns: Columns, offer: RawExample, options: dict[str, Any], every_turn: bool) -> Record:
        system, history = columns.optional("system", as_system), read_history(columns)
        prompt, answers = offer.prompt, offer.answers
        if isinstance(prompt, str | None) and all(isinstance(answer.content, str) for answer in answers):
            record = self._from_strings(prompt, answers)
            is_transcript = self.transcripts.is_rendered(record.prompt)
            if prompt is None and columns.is_null("prompt") and not is_transcript:
                raise columns.missing("prompt")
            if prompt is None and columns.mapping.get("messages") and not is_transcript:
                raise columns.missing("messages")
            needs_turns = system or history or options or self.data.system or self.data.chat_template_kwargs
            is_instruction = self.has_template and columns.used.get("prompt") == "instruction"
            if not ((needs_turns or is_instruction or self.as_chat) and self._can_wrap(columns, offer, record)):
                self._require_in_text(record.prompt, system, history, options, columns)
                add_context(columns, record, self.input_joint, is_transcript)
                return record
            if prompt is None:  # The space at the split is the boundary, and neither side's.
                record.answers = [replace(answer, content=answer.content.lstrip()) for answer in record.answers]
            prompt, answers = record.prompt, record.answers
        asked = records.as_chat(prompt, USER, columns.used.get("prompt", "prompt"))
        chats = records.whole_chats(system, history, asked, answers, columns.notes)
        if every_turn:
            chats = [records.through_last_trained(chats[0], columns.notes)]
        given = len(asked) + len(history) + bool(system and asked[0].role not in SYSTEM_ROLES) if asked else 0
        length = records.prompt_length(chats, given, every_turn)
        turns = chats[0][:length]
        for renderer in chats[1:]:
            records.note_dropped_copies(renderer[:length], turns, columns.notes)
        if self.data.system and not any(turn.role in SYSTEM_ROLES for turn in turns):
            turns.insert(0, Turn(SYSTEM, self.data.system, "dataset.system"))
        answers = [replace(answer, content=renderer[length:]) for answer, renderer in zip(answers, chats, strict=True)]
        record = Record(turns, answers, template_options=options)
        add_context(columns, record, self.input_joint, is_transcript=False)
        return record

    def _from_strings(self, prompt: str | None, answers: list[Answer]) -> Record:
        texts = [answer.content for answer in answers]
        # Whole transcripts beside a prompt column hold the prompt already.
        whole = all(self.transcripts.is_rendered(text) and (prompt or "").strip() in text for text in texts)
        if prompt is not None and not (whole and (prompt or len(answers) > 1)):
            return Record(prompt, answers)
        prompt, rests = self.transcripts.split(texts)
        return Record(prompt, [replace(answer, content=rest) for answer, rest in zip(answers, rests, strict=True)])

    def _can_wrap(self, columns: Columns, offer: RawExample, record: Record) -> bool:
        has_question = "text" not in columns.used and (offer.prompt is not None or record.prompt)
        return bool(has_question) and not self.transcripts.is_rendered(record.prompt)

    def _require_in_text(
        self, prompt: str, system: Turn | None, history: list[Turn], options: dict[str, Any], columns: Columns
    ) -> None:
        """A transcript or a bare text is trained as it is, so it must hold whatever else would go before it."""
        texts = [turn.text for turn in history] + [system.text if system else self.data.system or ""]
        if any(text not in prompt for text in texts):
            raise BadRecord("the row is a transcript or a bare text, and would lose the system prompt or history")
        for role in ("tools", "template_options") if options else ():
            if role in columns.used:
                name = columns.origin(columns.used.pop(role)).column
                columns.notes.leave_out(name, "A transcript goes through no template; give the row as turns")

    def _group(self, columns: Columns, name: str) -> str:
        if is_blank(columns.get(name)):
            raise BadRecord(
                f"is missing or blank, and dataset.split_by names it. The row has: {', '.join(columns.values)}", name
            )
        return columns.read("split_by", lambda value, _: spelling(value), name)

    def _value(self, columns: Columns) -> float:
        """Of a row with one answer."""
        if self.takes.value == "label" and self.data.threshold is not None:
            return columns.read("score", lambda value, _: as_number(value)) >= self.data.threshold
        if self.takes.value == "label":
            if not columns.find("label") and (score := columns.find("score")):
                raise BadRecord(f"{columns.missing('label')}. To make labels of {score!r}, set dataset.threshold")
            return columns.read("label", lambda value, _: as_label(value, self.data.labels))
        return columns.read("score", lambda value, _: as_number(value)) if self.takes.value == "score" else 0.0

    def _add_ranking(self, reading: Reading, record: Record, columns: Columns) -> None:
        if self.takes.value == "margin":
            record.value = columns.optional("margin", lambda value, _: as_number(value)) or 0.0
        distinct = _distinct(record.answers)
        if len({answer.rank for answer in distinct}) < 2:
            reading.dropped = TIED if distinct[1:] else EQUAL if record.answers[1:] else ALONE
            return
        if len(distinct) < len(record.answers):
            reading.notes.leave_out(f"{distinct[-1].column} (repeated answers)")
        record.answers = best_first(distinct, self.most_answers)
        reading.records.append(record)
        if left_out := len(distinct) - len(record.answers):
            reading.answers_left_out = left_out
            remedy = f"An example keeps {self.most_answers} answers. Set dataset.answers={len(distinct)} to keep more"
            reading.notes.leave_out(f"{distinct[-1].column} (answers beyond dataset.answers)", remedy)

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
                f"{columns.row.where}: nothing says which of these answers are desirable. "
                + ("Set" if scores else "Give each a score, and set")
                + " dataset.threshold to the lowest score that is."
            )
        elif len({answer.rank for answer in answers}) < 2 or len(_distinct(answers)) < 2:
            reading.dropped = EQUAL if len(_distinct(answers)) < 2 else TIED
            return
        else:
            values = [float(answer.rank == 0) for answer in answers]
        reading.records += [
            replace(record, answers=[replace(answer, rank=0)], value=value)
            for answer, value in zip(answers, values, strict=True)
        ]


def _note_oddities(record: Record, columns: Columns) -> None:
    """What can be trained as it is, but is seldom meant."""
    cautions = columns.notes.cautions
    if record.is_plain:
        is_unasked = not record.prompt and "text" not in columns.used
        is_unanswered = not all(answer.content for answer in record.answers)
    else:
        question, replies = record.prompt[-1], [answer.content[-1] for answer in record.answers]
        is_unasked = question.role == USER and not question.text
        is_unanswered = not all(turn.text or turn.calls or turn.reasoning for turn in replies)
        if question.role == ASSISTANT and not question.calls:
            cautions.add(
                "the prompt ends in an assistant's turn, and the answer is trained as another. "
                "If the answer goes on from it, join their texts"
            )
    if is_unasked:
        cautions.add("the prompt is empty, so the answer is trained with no question. Fill it in, or remove the row")
    if is_unanswered and "finish_reason" not in columns.used:
        cautions.add("an answer is empty, and is trained as such. If its text is missing, remove the row")


def _distinct(answers: list[Answer]) -> list[Answer]:
    """Best first. Of equal answers, the best ranked stays."""
    kept: list[Answer] = []
    for answer in sorted(answers, key=lambda answer: answer.rank):
        if all(answer.content != other.content for other in kept):
            kept.append(answer)
    return kept
