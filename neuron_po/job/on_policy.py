"""The keys `rollout` and `reward`, for training on the model's own answers."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, field_serializer

from neuron_po.job.data import MAX_ANSWERS
from neuron_po.job.fields import Count, NotNegative, Number, OneOrMany, Positive, Section, Text

MAX_REWARDS = 32
FUNCTION_IN_FILE = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)")
FUNCTION_IN_MODULE = re.compile(r"[A-Za-z_][\w.]*:\w+")
PYTHON_PREFIX = "python:"
"""In a stored job, this and a name stand for a reward function that was passed from Python."""


class Rollout(Section):
    n: Annotated[Count, Field(le=MAX_ANSWERS)] = 8
    """Answers sampled for each prompt."""
    max_new_tokens: Annotated[Count, Field(le=1 << 17)] = 256
    """The most tokens in a sampled answer."""
    temperature: NotNegative = 1.0
    """The sampling temperature."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Nucleus sampling; 1 is off."""
    stop: Annotated[list[Text], OneOrMany] = Field(default_factory=list)
    """Strings that end an answer."""
    slots: Annotated[Count, Field(le=4096)] = 32
    """Answers that are sampled at once."""


def _reward_source(value: Any) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str) or not value or value.endswith((".py", ".py:")):
        raise ValueError("needs a function as file.py:name, a reward run, or a classifier's folder or hub id")
    return value


class RewardSource(Section):
    source: Annotated[str | Callable[..., Any], PlainValidator(_reward_source), WithJsonSchema({"type": "string"})]
    """file.py:name, module:name, a Python function, a reward run, or a classifier with one label."""
    weight: Annotated[float, Number] = 1.0
    """Its weight in the sum."""
    timeout: Positive = 600
    """The seconds that one call of a function may take."""

    @property
    def is_function(self) -> bool:
        source = self.source
        if callable(source) or source.startswith(PYTHON_PREFIX):
            return True
        return bool(FUNCTION_IN_FILE.fullmatch(source) or FUNCTION_IN_MODULE.fullmatch(source))

    @field_serializer("source", when_used="json")
    def _as_text(self, source: Any) -> str:
        return source if isinstance(source, str) else PYTHON_PREFIX + function_name(source)


def function_name(function: Any) -> str:
    """As TRL names a reward in its log: a partial goes by its function, and an object by its class."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def _as_entries(value: Any) -> list[Any]:
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry if isinstance(entry, dict | RewardSource) else {"source": entry} for entry in entries]


Rewards = Annotated[
    list[RewardSource],
    Field(min_length=1, max_length=MAX_REWARDS),
    BeforeValidator(_as_entries, json_schema_input_type=str | RewardSource | list[str | RewardSource]),
]
