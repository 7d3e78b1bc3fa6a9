"""Prompts to generate from, with exactly the tokens that training gives them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from neuron_po import console
from neuron_po.data.formats.table import GENERATED_COLUMNS
from neuron_po.data.sources.raw import BadRecord, RawRecord, column_key
from neuron_po.data.sources.sources import as_reader
from neuron_po.data.tokenize.dialect import Message
from neuron_po.data.tokenize.encoding import (
    Encoder,
    advising_to_skip,
    encoders_and_records,
    hash_ids,
    skip_or_refuse,
)
from neuron_po.data.tokenize.prompt_record import prompt_record, server_messages
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.data.tokenize.text_hashes import prompt_text_hash
from neuron_po.errors import Refused
from neuron_po.job import Job


@dataclass
class Prompt:
    row: int
    ids: list[int]
    text: str
    messages: list[Message] | None
    """As an OpenAI-compatible server takes them; None for plain text. A prefill is a last turn of the assistant."""
    options: dict[str, Any]
    """The template's variables and tools, the job's and the record's."""
    columns: dict[str, Any]
    """The record as it was read."""
    output: dict[str, Any]
    """What `generate` writes beside the answers: the prompt, and every other column but earlier answers."""
    text_hash: int = 0
    """As in `Examples.text_hashes`."""
    prefill: str = ""
    """The words of the assistant's that an answer continues."""

    @property
    def hash(self) -> int:
        """As an example with this prompt has it."""
        return hash_ids(self.ids)


def read_prompts(job: Job, renderer: Renderer, source: Any, key: str = "--prompts") -> Iterator[Prompt]:
    """A record may be in any format that training reads, or have no answer."""
    reader = as_reader(source, key)
    records = encoders_and_records(job, renderer, reader, "prompts")
    if renderer.name and not renderer.wraps_text and any(_is_chat(*one) for one in records):
        renderer = replace(renderer, wraps_text=True)
    with advising_to_skip(job, renderer, reader, "prompts"):
        for number, (encoder, raw) in enumerate(encoders_and_records(job, renderer, reader, "prompts")):
            try:
                if not raw.is_empty:
                    yield _prompt(encoder, raw, number)
            except BadRecord as error:
                console.warn(f"skipped {skip_or_refuse(job, raw, error)}")


def prompt_ids(job: Job, renderer: Renderer, prompt: str | list[Message]) -> list[int]:
    job = job.model_copy(update={"dataset": job.dataset.model_copy(update={"columns": {}})})
    try:
        return _prompt(Encoder(job, renderer, "prompts"), RawRecord("the prompt", {"prompt": prompt}), 0).ids
    except BadRecord as error:
        raise Refused(f"The prompt cannot be used: {error}") from None


def _is_chat(encoder: Encoder, raw: RawRecord) -> bool:
    """With `dataset.literal`, plain strings become turns only beside records that are chats, as in training."""
    try:
        return not encoder.parser.read_prompt(raw)[0].is_plain
    except BadRecord:
        return False


def _prompt(encoder: Encoder, raw: RawRecord, number: int) -> Prompt:
    renderer = encoder.renderer
    record, columns = encoder.parser.read_prompt(raw)
    text = encoder.text_builder.prompt(record, columns.notes).prompt
    output = prompt_record(record, columns)
    assert isinstance(raw.content, dict)
    return Prompt(
        row=number,
        ids=renderer.prompt_ids(renderer.encode([text])[0].ids, record.is_plain),
        text=text,
        messages=None if record.is_plain else server_messages(record),
        options=renderer.variables | record.template_options,
        columns=raw.content,
        output={name: value for name, value in output.items() if column_key(name) not in GENERATED_COLUMNS},
        text_hash=prompt_text_hash(record, encoder.job.dataset.system),
        prefill=record.prefill,
    )
