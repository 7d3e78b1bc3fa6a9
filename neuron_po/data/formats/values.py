"""Single values: texts, labels, numbers, and cells that hold a list or an object."""

import ast
import json
import math
from typing import Any

from neuron_po.data.sources.raw import BadRecord, ClassName
from neuron_po.job.data import RESERVED_VARIABLES, Labels

_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_LABELS = _BOOLEANS | {"desirable": True, "undesirable": False}
LARGEST_NUMBER = 1e30


def checked_text(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRecord("holds half of a character (a lone surrogate)") from None
    return text


def decode_cell(text: str) -> Any:
    """A list or object that was written out as JSON or, as pandas does, as Python. None for other text."""
    if text.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(text.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return None


def decoded(value: Any) -> Any:
    """For a role that only a list or an object can play."""
    inner = decode_cell(value) if isinstance(value, str) else None
    return value if inner is None else inner


def spelling(value: Any) -> str:
    """One spelling for what a table and a JSON file write differently: `1`, `1.0` and `" 1"`."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().lower()


def as_label(value: Any, labels: Labels | None) -> bool:
    spellings = _LABELS
    if labels:
        spellings = {spelling(item): True for item in labels.desirable}
        spellings |= {spelling(item): False for item in labels.undesirable}
        if isinstance(value, ClassName) and spelling(value) not in spellings and str(value.number) in spellings:
            value = value.number
    if spelling(value) not in spellings:
        remedy = "is not in dataset.labels" if labels else "is not true, false, 1 or 0"
        raise BadRecord(
            f"{value!r:.40} {remedy}. List it under dataset.labels: {{desirable: [...], undesirable: [...]}}"
        )
    return spellings[spelling(value)]


def as_number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not abs(number) < LARGEST_NUMBER:
        raise BadRecord(f"{value!r:.40} is not a finite number, such as 0.5")
    return number


def as_weight(value: Any) -> float:
    try:
        if (number := as_number(value)) >= 0:
            return number
    except BadRecord:
        pass
    raise BadRecord(
        f"{value!r:.40} is not a number of 0 or more. If this is not the example's weight in the loss, "
        "set dataset.columns: {weight: null}"
    )


def as_turn_weight(key: str, value: Any) -> float:
    """1 for a turn that is trained, and 0 for one that is not."""
    try:
        if (number := float(_BOOLEANS[word]) if (word := spelling(value)) in _BOOLEANS else as_number(value)) >= 0:
            return number
    except BadRecord:
        pass
    raise BadRecord(f"a turn's {key} must be 1, 0, true or false, not {value!r:.40}")


def as_template_options(value: Any) -> dict[str, Any]:
    options = decoded(value)
    if not isinstance(options, dict):
        raise BadRecord("needs an object of template variables")
    if reserved := RESERVED_VARIABLES & options.keys():
        raise BadRecord(f"{min(reserved)} is not a template variable that can be set")
    return {key: item for key, item in options.items() if item is not None}
