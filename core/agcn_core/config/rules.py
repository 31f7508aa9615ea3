"""Filters and business rules, which requests and `agcn.yaml` write in the same form."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from agcn_core.config.base import MAX_ATTRIBUTES, MAX_TEXT_LENGTH, ConfigSection, Scalar

MAX_VALUES = 1000
MAX_BOOSTS = 32
MAX_PINS = 100
MAX_RANK = 50_000


def _validate_scalar(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() <= 3 * MAX_TEXT_LENGTH:
        return value  # It has fewer than MAX_TEXT_LENGTH digits, and `str` takes quadratic time.
    # Not pydantic's union, which reports one error for each of its members.
    if value is not None and not isinstance(value, str | int | float):
        raise ValueError("must be a text, a number, a boolean or null")
    if len(str(value).encode().decode()) > MAX_TEXT_LENGTH:  # Encoding rejects a lone surrogate.
        raise ValueError(f"must have at most {MAX_TEXT_LENGTH} characters")
    return value


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _expand_shorthand(value: Any) -> Any:
    return value if isinstance(value, Mapping | Condition) else {"in": value}


_Value = Annotated[Scalar, PlainValidator(_validate_scalar, json_schema_input_type=Scalar)]
_ScalarList = Annotated[list[Scalar], Field(max_length=MAX_VALUES)]
_Choices = Annotated[
    list[_Value],
    Field(max_length=MAX_VALUES, fail_fast=True),
    BeforeValidator(_wrap_in_list, json_schema_input_type=Scalar | _ScalarList),
]


class Condition(BaseModel):
    """Tests of one attribute. `null` stands for no value."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True)
    among: _Choices = Field([], alias="in", description="The value is one of these.")
    without: _Choices = Field([], alias="not", description="The value is none of these.")
    min: float | None = Field(default=None, description="The number is at least this.")
    max: float | None = Field(default=None, description="The number is at most this.")


Filter = Annotated[
    dict[str, Annotated[Condition, BeforeValidator(_expand_shorthand, Scalar | _ScalarList | Condition)]],
    Field(max_length=MAX_ATTRIBUTES, examples=[{"section": ["sport", "news"], "price": {"max": 20}}]),
]


class Boost(ConfigSection):
    """Multiplies the scores of the items that pass a filter."""

    filter: Filter
    factor: float = Field(ge=0, le=1e6)


def _convert_integer_id(value: Any) -> Any:
    return str(_validate_scalar(value)) if type(value) is int else value


class Pin(ConfigSection):
    """Puts an item at a rank, from 1."""

    id: Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH), BeforeValidator(_convert_integer_id, str | int)]
    rank: int = Field(ge=1, le=MAX_RANK)


def _validate_distinct_pins(pins: list[Pin]) -> list[Pin]:
    for name in ("rank", "id"):
        values = [getattr(pin, name) for pin in pins]
        for index, value in enumerate(values):
            if value in values[:index]:
                raise ValueError(f"pins {values.index(value)} and {index} have the same {name}")
    return pins


Boosts = Annotated[list[Boost], Field(max_length=MAX_BOOSTS, fail_fast=True)]
Pins = Annotated[list[Pin], Field(max_length=MAX_PINS, fail_fast=True), AfterValidator(_validate_distinct_pins)]
ValueLimits = Annotated[dict[str, Annotated[int, Field(ge=1, le=MAX_RANK)]], Field(max_length=MAX_ATTRIBUTES)]


class Rules(ConfigSection):
    """The defaults of the request fields with these names. A bucket's take precedence over its scenario's."""

    boost: Boosts | None = None
    pin: Pins | None = None
    max_per: ValueLimits | None = None
    explore: float | None = Field(default=None, ge=0, le=1)
    blend: float | None = Field(default=None, ge=0, le=10)

    def override(self, other: "Rules") -> "Rules":
        """Return these rules with each field that `other` sets replaced."""
        return self.model_copy(update={name: value for name, value in other if value is not None})
