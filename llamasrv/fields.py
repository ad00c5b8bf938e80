"""Field types for JSON as real clients send it: lenient about spelling, strict about meaning."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, ValidationError, model_validator

_SURROGATE = re.compile("[\ud800-\udfff]")


def _whole_float_to_int(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _bit_to_bool(value: object) -> object:
    return bool(value) if value in (0, 1) else value


def _replace_surrogates(value: object) -> object:
    """The JSON parser has joined every pair, so a surrogate that is left stands alone."""
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) and not value.isascii() else value


Integer = Annotated[int, Strict(), BeforeValidator(_whole_float_to_int)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Boolean = Annotated[bool, Strict(), BeforeValidator(_bit_to_bool)]
Text = Annotated[str, Strict(), BeforeValidator(_replace_surrogates)]


class Fields(BaseModel):
    """A JSON object in which unknown fields are ignored and null means absent."""

    model_config = ConfigDict(frozen=True, extra="ignore", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


def describe(error: ValidationError) -> str:
    """The first fault and the field that has it, without the user's value."""
    first = error.errors(include_url=False, include_input=False)[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}".removeprefix(": ")
