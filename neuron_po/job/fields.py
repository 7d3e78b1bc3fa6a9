"""The base class and value types that every section of a job shares."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number, not true or false")
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


AnyCase = BeforeValidator(_lower)
OneOrMany = BeforeValidator(_as_list)
Number = BeforeValidator(_not_a_boolean)
Count = Annotated[int, Field(ge=1), Number]
Whole = Annotated[int, Field(ge=0), Number]
Positive = Annotated[float, Field(gt=0), Number]
NotNegative = Annotated[float, Field(ge=0), Number]
Fraction = Annotated[float, Field(ge=0, lt=1), Number]
Share = Annotated[float, Field(ge=0, le=1), Number]
Text = Annotated[str, Field(min_length=1)]
Auto = Annotated[Literal["auto"], AnyCase]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_section_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value

    def given(self) -> dict[str, Any]:
        """The keys that were set, as nested JSON. Loading it gives this section again, with the same keys set."""
        # A list or dict that was filled in place counts as set.
        filled = {name for name, value in self if isinstance(value, list | dict) and value}
        values = self.model_dump(mode="json", include=self.model_fields_set | filled)
        for name, value in self:
            if isinstance(value, Section) and (value.given() or name in values):
                values[name] = value.given()
            elif isinstance(value, list) and name in values:
                pairs = zip(value, values[name], strict=True)
                values[name] = [item.given() if isinstance(item, Section) else dumped for item, dumped in pairs]
        return {name: values[name] for name in type(self).model_fields if name in values}

    def _fill(self, name: str, default: Any) -> None:
        """Give a key a default that depends on other keys. It still counts as not set."""
        if name not in self.model_fields_set:
            self.__dict__[name] = default
