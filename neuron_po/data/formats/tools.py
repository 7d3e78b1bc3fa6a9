"""Tools and calls to them, as OpenAI, Anthropic, Vertex and Bedrock write them."""

import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.values import decoded
from neuron_po.data.sources.raw import BadRecord, is_blank

_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_ID_KEYS = ("id", "call_id", "toolUseId")
_CALL_TYPES = ("function", "function_call", "tool_call", "tool_use")


@dataclass(slots=True)
class Call:
    name: str
    arguments: Any
    """As an object, where that changes no value; else the row's own string."""
    written: str | None = field(default=None, compare=False)
    """The arguments, if the row has them as a string."""
    id: Any = field(default=None, compare=False)


def as_calls(value: Any, origin: Origin) -> list[Call]:
    return [_call(item, origin) for item in _objects(value)]


def as_tools(value: Any, origin: Origin) -> list[dict[str, Any]]:
    tools: list[dict[str, Any]] = []
    for item in _objects(value):
        tool = _without_nulls(item, []) if origin.from_arrow and not isinstance(value, str) else item
        group = next((key for key in ("functionDeclarations", "function_declarations") if key in tool), None)
        if group:
            origin.leave_keys("", {key: other for key, other in tool.items() if key != group})
        tools += _objects(tool[group]) if group else [tool]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _objects(value: Any) -> list[dict[str, Any]]:
    value = decoded(value)
    items = [decoded(item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord("a tool or tool call must be a JSON object")
    return items


def _call(item: dict[str, Any], origin: Origin) -> Call:
    outer = {key: value for key, value in item.items() if value is not None}
    nested = outer.pop("function", None)
    function = {key: value for key, value in nested.items() if value is not None} if isinstance(nested, dict) else outer
    name = function.pop("name", None)
    if not isinstance(name, str) or is_blank(name):
        raise BadRecord("a tool call has no name")
    arguments: Any = next((function.pop(key) for key in _ARGUMENT_KEYS if key in function), {})
    identity = next((outer.pop(key) for key in _ID_KEYS if key in outer), None)
    if outer.get("type") in _CALL_TYPES:
        del outer["type"]
    origin.leave_keys("tool_calls.", outer if isinstance(nested, dict) else outer | {"function": nested})
    if function is not outer:
        origin.leave_keys("tool_calls.function.", function)
    if isinstance(arguments, str):
        return Call(name, _parsed(arguments), arguments, identity)
    if origin.from_arrow:
        arguments = _without_nulls(arguments, nulls := list[str]())
        for key in nulls:
            origin.notes.leave_out(
                f"{origin.column}.tool_calls.arguments.{key} (null)",
                "A table gives every call the arguments of all the others, as nulls. To keep a null that is meant, "
                "store the arguments as a JSON string",
            )
    return Call(name, arguments, None, identity)


def _parsed(arguments: str) -> Any:
    """OpenAI writes arguments as a string, and most templates want the object. Faulty ones stay as they are."""

    def exact(number: str) -> float:
        if Decimal(repr(float(number))) != Decimal(number):
            raise ValueError(number)
        return float(number)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError(pairs)
        return dict(pairs)

    try:
        parsed = json.loads(arguments, parse_float=exact, object_pairs_hook=unique)
    except (ValueError, ArithmeticError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict | list) else arguments


def _without_nulls(value: Any, removed: list[str]) -> Any:
    if isinstance(value, dict):
        removed += [key for key, item in value.items() if item is None]
        return {key: _without_nulls(item, removed) for key, item in value.items() if item is not None}
    return [_without_nulls(item, removed) for item in value] if isinstance(value, list) else value
