"""Errors that are reported to users as one line."""

import importlib.util


class AgcnError(Exception):
    """An error that the user can correct. Commands print it without a traceback."""


class FieldError(AgcnError):
    """An invalid value in a request. `field` is its path, such as `events.3.time`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field = field
        self.message = message


def require_extra(extra: str, *modules: str) -> None:
    """Check that the modules of an optional extra are installed.

    Args:
        extra: The name of the extra, for the install command in the error message.
        *modules: The top-level modules that must be importable.

    Raises:
        AgcnError: If a module is not installed.
    """
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise AgcnError(f'This needs {module}. In the checkout of agcn-serve, run: pip install ".[{extra}]"')


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or the name of its class if the message is empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
