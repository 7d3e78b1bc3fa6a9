"""Prompts to generate from, with exactly the tokens that training gives them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from neuron_po import console
from neuron_po.data.formats.columns import ANSWER_ROLES, Columns, known_columns
from neuron_po.data.formats.records import Record
from neuron_po.data.formats.turns import Turn
from neuron_po.data.sources.raw import BadRecord, RawRecord, column_key
from neuron_po.data.sources.sources import Reader, as_reader
from neuron_po.data.tokenize.dialect import Dialect, Message
from neuron_po.data.tokenize.encoding import Encoder, hash_ids, skip_or_refuse
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.text_hashes import prompt_text_hash
from neuron_po.errors import Refused
from neuron_po.job import Job

_OPENAI = Dialect(arguments="string", reasoning_key="reasoning_content")
_AS_GIVEN = replace(_OPENAI, arguments="either")


@dataclass
class Prompt:
    row: int
    ids: list[int]
    text: str
    messages: list[Message] | None
    """As an OpenAI-compatible server takes them; None for plain text."""
    options: dict[str, Any]
    """The template's variables and tools, the job's and the row's."""
    columns: dict[str, Any]
    """The row as it was read."""
    output: dict[str, Any]
    """A row of this prompt and the columns that had no role, which needs no `dataset.columns`."""
    text_hash: int = 0
    """As in `Examples.text_hashes`."""

    @property
    def hash(self) -> int:
        """As an example with this prompt has it."""
        return hash_ids(self.ids)


def read_prompts(job: Job, renderer: Renderer, source: Any, key: str = "--prompts") -> Iterator[Prompt]:
    """A row may be in any layout that training reads, or have no answer."""
    reader = as_reader(source, key)
    encoder = Encoder(job, renderer)
    if not renderer.wraps_text and _has_chats(job, encoder, reader):
        encoder = Encoder(job, replace(renderer, wraps_text=True))
    for number, row in enumerate(reader.records(known_columns(job.dataset))):
        try:
            if not row.is_empty:
                yield _prompt(encoder, row, number)
        except BadRecord as error:
            console.warn(f"skipped {skip_or_refuse(job, row, error)}")


def prompt_ids(job: Job, renderer: Renderer, prompt: str | list[Message]) -> list[int]:
    job = job.model_copy(update={"dataset": job.dataset.model_copy(update={"columns": {}})})
    try:
        return _prompt(Encoder(job, renderer), RawRecord("the prompt", {"prompt": prompt}), 0).ids
    except BadRecord as error:
        raise Refused(f"The prompt cannot be used: {error}") from None


def _has_chats(job: Job, encoder: Encoder, reader: Reader) -> bool:
    """One file has one format, as in training."""
    for row in reader.records(known_columns(job.dataset)):
        try:
            if not encoder.parser.read_prompt(row)[0].is_plain:
                return True
        except BadRecord:
            continue
    return False


def _prompt(encoder: Encoder, row: RawRecord, number: int) -> Prompt:
    renderer = encoder.renderer
    record, columns = encoder.parser.read_prompt(row)
    text, _ = encoder.texter.prompt(record, columns.notes)
    return Prompt(
        row=number,
        ids=renderer.prompt_ids(renderer.encode([text])[0].ids, record.is_plain),
        text=text,
        messages=None if record.is_plain else [_OPENAI.message(turn) for turn in record.prompt],
        options=renderer.variables | record.template_options,
        columns=columns.content,
        output=_output(record, columns),
        text_hash=prompt_text_hash(record),
    )


def _output(record: Record, columns: Columns) -> dict[str, Any]:
    turns: list[Turn] = [] if record.is_plain else record.prompt
    output = {"prompt": record.prompt if record.is_plain else [_AS_GIVEN.message(turn) for turn in turns]}
    variables = dict(record.template_options)
    if tools := variables.pop("tools", None):
        output["tools"] = tools
    if variables:
        output["chat_template_kwargs"] = variables
    # What judged the old answers would be taken to judge the new ones.
    spent = {name.partition(".")[0] for name in columns.consumed} | columns.names_of(ANSWER_ROLES) | set(output)
    return output | {name: value for name, value in columns.content.items() if column_key(name) not in spent}
