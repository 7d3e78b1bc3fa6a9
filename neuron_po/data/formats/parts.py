"""A turn's content: a string, or parts that hold text, reasoning, tool calls and their results.

Tools and calls are read as OpenAI, Anthropic, Vertex and Bedrock write them.
"""

import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.values import checked_text, decoded
from neuron_po.data.sources.raw import BadRecord, is_blank

_TEXT_TYPES = (None, "text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
_RESULT_TYPES = ("tool_result", "tool_response")
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning")
# Vertex and Bedrock give a part no type, and one key that says what it is.
_CALL_KEYS = ("functionCall", "function_call", "toolUse")
_RESULT_KEYS = ("functionResponse", "function_response", "toolResult")
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_ID_KEYS = ("id", "call_id", "toolUseId")


@dataclass(slots=True)
class Call:
    name: str
    arguments: Any
    """As an object, where that changes no value; else the record's own string."""
    written: str | None = field(default=None, compare=False)
    """The arguments, if the record has them as a string."""
    id: Any = field(default=None, compare=False)


@dataclass(slots=True)
class ToolResult:
    text: str
    keys: dict[str, Any]


@dataclass(slots=True)
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)


def as_parts(value: Any, origin: Origin) -> Parts:
    if isinstance(value, str):
        return Parts(checked_text(value))
    parts = Parts()
    _add(parts, value, origin)
    return parts


def text_of(value: Any, origin: Origin) -> str:
    """For a place where nothing but text can stand."""
    parts = as_parts(value, origin)
    if parts.reasoning or parts.calls or parts.results:
        raise _not_text(value)
    return parts.text


def result_text(value: Any, origin: Origin) -> str:
    """A tool may answer with any JSON."""
    is_parts = isinstance(value, list) and all(
        isinstance(part, dict) and ("text" in part or part.get("type") in ("text", "image", "image_url"))
        for part in value
    )
    if isinstance(value, str) or (value and is_parts):
        return text_of(value, origin)
    return checked_text(json.dumps(value, ensure_ascii=False, default=str))


def _add(parts: Parts, value: Any, origin: Origin) -> None:
    if isinstance(value, str):
        parts.text += checked_text(value)
    elif isinstance(value, list):
        for item in value:
            _add(parts, item, origin)
    elif isinstance(value, dict):
        fields = {key: item for key, item in value.items() if item is not None}
        kind = fields.get("type") or next(iter(fields), "")
        if _take(parts, fields, origin):
            origin.leave_keys("content.", fields)
        elif origin.notes.ignores(place := f"{origin.column}.content.{kind}"):
            origin.notes.leave_out(place)
        else:
            raise BadRecord(f"{_not_text(value)}\nTo leave such parts out, set {origin.notes.ignoring(place)}")
    else:
        raise _not_text(value)


def _take(parts: Parts, fields: dict[str, Any], origin: Origin) -> bool:
    """Move what one part holds from `fields` into `parts`."""
    kind = fields.pop("type", None)
    if "parts" in fields:
        _add(parts, fields.pop("parts"), origin)
    elif kind in _CALL_TYPES or any(key in fields for key in _CALL_KEYS):
        parts.calls += as_calls(_payload(fields, (*_CALL_KEYS, "value")), origin)
    elif kind in _RESULT_TYPES or any(key in fields for key in _RESULT_KEYS):
        result = _payload(fields, _RESULT_KEYS)
        keys = dict(result) if isinstance(result, dict) else {"content": result}
        content = next((keys.pop(key) for key in ("response", "content", "value") if key in keys), "")
        keys = {"tool_call_id" if key in ("tool_use_id", "toolUseId") else key: item for key, item in keys.items()}
        parts.results.append(ToolResult(result_text(content, origin), keys))
    elif kind in (*_TEXT_TYPES, *_REASONING_TYPES) and (key := next((k for k in _TEXT_KEYS if k in fields), None)):
        text = text_of(fields.pop(key), origin)
        if kind in _REASONING_TYPES or key in _REASONING_TYPES or fields.pop("thought", False):
            parts.reasoning += text
        else:
            parts.text += text
    else:
        return False
    return True


def _payload(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """What lies under one of the keys, or else the part itself."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    payload = dict(fields)
    fields.clear()
    return payload


def _not_text(value: Any) -> BadRecord:
    return BadRecord(f"only text can be trained on, not {value!r:.60}")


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
    if outer.get("type") in ("function", *_CALL_TYPES):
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
