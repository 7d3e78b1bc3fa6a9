"""A prompt written out again as a record, for `generate`'s file and for reward functions."""

from typing import Any

from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.records import Record
from neuron_po.data.formats.turns import ASSISTANT, Turn
from neuron_po.data.sources.raw import column_key
from neuron_po.data.tokenize.dialect import Dialect, Message

_AS_GIVEN = Dialect(arguments="either", reasoning_key="reasoning_content")


def prompt_record(record: Record, columns: Columns, with_system: bool = True) -> dict[str, Any]:
    """It needs no `dataset.columns`, and has every other column under its own name.

    A prompt that is one string stays one. `with_system` writes in the turn that `dataset.system` adds.
    """
    prompt = record.prompt
    if not record.is_plain:
        turns = [turn for turn in prompt_turns(record) if with_system or turn.column != "dataset.system"]
        given = columns.get(columns.used["prompt"]) if "prompt" in columns.used else None
        # With `literal`, a string would not be read as a turn again.
        stays_string = [turn.text for turn in turns] == [given] and not (with_system and columns.notes.data.literal)
        prompt = given if stays_string else [_AS_GIVEN.message(turn) for turn in turns]
    output, variables = {"prompt": prompt}, dict(record.template_options)
    if tools := variables.pop("tools", None):
        output["tools"] = tools
    if variables:
        output["chat_template_kwargs"] = variables
    assert isinstance(columns.raw.content, dict)
    return output | {name: value for name, value in columns.raw.content.items() if column_key(name) not in output}


def prefill_turn(record: Record) -> Turn:
    """The parser gives its reasoning to the answers, as it does its words."""
    first = record.answers[0].content[0]
    return Turn(ASSISTANT, record.prefill, first.column, first.reasoning, first.reasoning_key)


def prompt_turns(record: Record) -> list[Turn]:
    return [*record.prompt, *([prefill_turn(record)] if record.prefill else [])]


def server_messages(record: Record) -> list[Message]:
    """As an OpenAI-compatible server takes them."""
    dialect = Dialect(arguments="string", reasoning_key="reasoning_content")
    return [dialect.message(turn) for turn in prompt_turns(record)]
