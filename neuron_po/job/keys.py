"""A job's dotted keys."""

import functools
import typing

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from neuron_po.job.schema import Job


@functools.cache
def job_keys(model: type[BaseModel] = Job, prefix: str = "") -> dict[str, FieldInfo]:
    """Every dotted key of a job, with its pydantic field."""
    keys = {}
    for name, field in model.model_fields.items():
        options = typing.get_args(field.annotation) or (field.annotation,)
        sections = [option for option in options if isinstance(option, type) and issubclass(option, BaseModel)]
        if sections and len(options) <= 2:
            keys.update(job_keys(sections[0], f"{prefix}{name}."))
        else:
            keys[prefix + name] = field
    return keys


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in job_keys())
