"""A prompt written out again as a record, for `generate`'s file and for reward functions."""

from typing import Any

from neuron_po.data.formats.records import Record
from neuron_po.data.sources.raw import RawRecord, column_key
from neuron_po.data.tokenize.dialect import Dialect, Message

_AS_GIVEN = Dialect(arguments="either", reasoning_key="reasoning_content")


def prompt_record(record: Record, raw: RawRecord) -> dict[str, Any]:
    """It needs no `dataset.columns`, and has every other column under its own name."""
    assert isinstance(raw.content, dict)
    output = {"prompt": record.prompt if record.is_plain else messages(record, _AS_GIVEN)}
    variables = dict(record.template_options)
    if tools := variables.pop("tools", None):
        output["tools"] = tools
    if variables:
        output["chat_template_kwargs"] = variables
    return output | {name: value for name, value in raw.content.items() if column_key(name) not in output}


def messages(record: Record, dialect: Dialect) -> list[Message]:
    return [dialect.message(turn) for turn in record.prompt]
