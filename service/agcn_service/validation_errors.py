"""pydantic's errors as errors that name one field of a request."""

from pydantic import ValidationError

from agcn_core.errors import FieldError

_MAX_PATH_PART_LENGTH = 64


def build_field_error(validation_error: ValidationError) -> FieldError:
    """Convert pydantic's first error. Its input is omitted, since it may be as large as the body."""
    first_error = validation_error.errors(include_url=False, include_input=False, include_context=False)[0]
    return FieldError(format_field_path(first_error["loc"]), first_error["msg"].removeprefix("Value error, "))


def format_field_path(location: tuple[int | str, ...]) -> str:
    """Join a pydantic error location into a path such as `events.3.time`. An empty location is `body`."""
    # pydantic includes the members of a union in the location, as `bool` or `list[str]`.
    parts = [str(part)[:_MAX_PATH_PART_LENGTH] for part in location if part != "bool" and "[" not in str(part)]
    return ".".join(parts) or "body"
