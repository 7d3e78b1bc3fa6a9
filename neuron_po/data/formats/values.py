"""Single values: texts, labels, flags, numbers, and cells that hold a list or an object."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from neuron_po.data.sources.raw import BadRecord, ClassName, check_limits
from neuron_po.job.data import RESERVED_VARIABLES, Labels

_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_LABELS = _BOOLEANS | {"desirable": True, "undesirable": False}
_THUMBS = {
    **dict.fromkeys(("up", "thumbsup", "thumbup", "upvote", "like", "liked", "good", "👍"), True),
    **dict.fromkeys(("down", "thumbsdown", "thumbdown", "downvote", "dislike", "disliked", "bad", "👎"), False),
}
_FLAGS = _LABELS | {"yes": True, "y": True, "no": False, "n": False, "-1": False}
_LONGEST_WORD = 20
LARGEST_NUMBER = 1e30


def checked_text(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRecord("holds half of a character (a lone surrogate)") from None
    return text


def decoded(value: Any) -> Any:
    """A list or object that was written out as JSON or, as pandas does, as Python. Any other value stays."""
    text = value.strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] in ("[]", "{}"):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, BadRecord):
                check_limits(inner := parse(text))
                return inner
    return value


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of backslashes in the user's text
        return ast.literal_eval(text)


def spelling(value: Any) -> str:
    """One spelling for what a table and a JSON file write differently: `1`, `1.0` and `" 1"`."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().lower()


def word_of(value: Any) -> str:
    """The spelling of a number or a word or two. "" for anything longer."""
    is_short = isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_WORD)
    return spelling(value) if is_short else ""


def thumb_of(value: Any) -> bool | None:
    """True for a word for a thumb up, False for a thumb down."""
    return _THUMBS.get(re.sub(r"[\s_-]", "", word_of(value)))


def flag_of(value: Any) -> bool | None:
    word = word_of(value)
    return _FLAGS[word] if word in _FLAGS else thumb_of(word) if word else None


def as_label(value: Any, labels: Labels | None, takes_thumbs: bool = False) -> bool:
    spellings = _LABELS
    if labels:
        spellings = {spelling(item): True for item in labels.desirable}
        spellings |= {spelling(item): False for item in labels.undesirable}
        if isinstance(value, ClassName) and spelling(value) not in spellings and str(value.number) in spellings:
            value = value.number
    elif takes_thumbs and (thumb := thumb_of(value)) is not None:
        return thumb
    if not spelling(value) and "" not in spellings:
        raise BadRecord("is blank")
    if spelling(value) not in spellings:
        problem = "is not in dataset.labels" if labels else "is not true, false, 1 or 0"
        remedy = "List it under dataset.labels: {desirable: [...], undesirable: [...]}"
        raise BadRecord(f"{value!r:.40} {problem}. {remedy}")
    return spellings[spelling(value)]


def number_of(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) < LARGEST_NUMBER and not isinstance(value, bool) else None


def as_number(value: Any) -> float:
    if (number := number_of(value)) is None:
        raise BadRecord(f"{value!r:.40} is not a finite number, such as 0.5")
    return number


def as_weight(value: Any) -> float:
    if (number := number_of(value)) is None or number < 0:
        raise BadRecord(
            f"{value!r:.40} is not a number of 0 or more. If this is not the example's weight in the loss, "
            "set dataset.columns: {weight: null}"
        )
    return number


def as_turn_weight(key: str, value: Any) -> float:
    """1 for a turn that is trained, and 0 for one that is not."""
    word = spelling(value)
    number = float(_BOOLEANS[word]) if word in _BOOLEANS else number_of(value)
    if number is None or number < 0:
        raise BadRecord(f"a turn's {key} must be 1, 0, true or false, not {value!r:.40}")
    return number


def as_template_options(value: Any) -> dict[str, Any]:
    options = decoded(value)
    if not isinstance(options, dict):
        raise BadRecord("needs an object of template variables")
    if reserved := RESERVED_VARIABLES & options.keys():
        raise BadRecord(f"{min(reserved)} is not a template variable that can be set")
    return {key: item for key, item in options.items() if item is not None}


def as_yaml(value: Any) -> str:
    """For a setting that a message gives, to be pasted."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_yaml(key)}: {as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    is_word = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w.]*", value)
    is_keyword = str(value).lower() in ("true", "false", "yes", "no", "on", "off", "null")
    return value if is_word and not is_keyword else json.dumps(value, ensure_ascii=False)
