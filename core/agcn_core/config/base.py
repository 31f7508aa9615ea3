"""The base class, the types and the limits that all configuration sections share."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints

from agcn_core.timestamps import parse_duration

MAX_ATTRIBUTES = 32
MAX_TEXT_LENGTH = 1024  # The maximum number of characters in an id or a value.

Scalar = str | int | float | bool | None
# Names are used in Redis keys, metric labels and URLs.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]{0,63}$")]


def _validate_duration(text: str) -> str:
    parse_duration(text)
    return text


Duration = Annotated[str, AfterValidator(_validate_duration)]


class ConfigSection(BaseModel):
    """An immutable section of `agcn.yaml` that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True)
