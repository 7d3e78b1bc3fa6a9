"""A turn's content: a string, or parts that hold text, reasoning, tool calls and their results."""

import json
from dataclasses import dataclass, field
from typing import Any

from neuron_po.data.formats.notes import Origin
from neuron_po.data.formats.tools import Call, as_calls
from neuron_po.data.formats.values import checked_text
from neuron_po.data.sources.raw import BadRecord

_TEXT_TYPES = (None, "text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
_RESULT_TYPES = ("tool_result", "tool_response")
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning")
# Vertex and Bedrock give a part no type, and one key that says what it is.
_CALL_KEYS = ("functionCall", "function_call", "toolUse")
_RESULT_KEYS = ("functionResponse", "function_response", "toolResult")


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
        if not _take(parts, fields, origin):
            raise _not_text(value)
        origin.leave_keys("content.", fields)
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
