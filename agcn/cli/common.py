"""The application object, and the options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from agcn_core.errors import AgcnError

_TYPER_OPTIONS: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
app = typer.Typer(
    help="Recommendations from a click log, scored by an attributed graph network.",
    add_completion=False,
    pretty_exceptions_enable=False,
    **_TYPER_OPTIONS,
)
events_app = typer.Typer(help="What the service received.", **_TYPER_OPTIONS)
app.add_typer(events_app, name="events")

DEFAULT_CONFIG = Path("agcn.yaml")
_VARIANT_NAMES = (
    "default",
    "history",
    "no-messages",
    "no-path-unit",
    "pooled",
    "published",
    "path-only",
    "concat",
    "seal",
)
Variant = StrEnum("Variant", {name: name for name in _VARIANT_NAMES})  # type: ignore[misc]
Engine = StrEnum("Engine", ["local", "spark"])
ConfigOption = Annotated[Path, Option("--config", metavar="FILE", help="The configuration.")]
ScenarioArgument = Annotated[str, Argument(metavar="SCENARIO")]
OutputOption = Annotated[
    Path, Option("--output", "-o", metavar="FILE", help="CSV, TSV, Parquet or JSON Lines, by its name.")
]
ModelOption = Annotated[  # A list, since Typer would silently keep only the last of several values.
    list[str] | None, Option(help="A model directory or a built-in scorer, in place of the scenario's.")
]
UntilOption = Annotated[str | None, Option(metavar="TIME", help="Use only the edges strictly before this time.")]
PortOption = Annotated[int, Option(min=0, max=65535)]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def get_only_model(models: list[str] | None) -> str | None:
    """Return the value of a `ModelOption`, or raise AgcnError if it was given more than once."""
    if models and len(models) > 1:
        raise AgcnError("This command takes one --model; only evaluate compares several.")
    return models[0] if models else None


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("agcn-serve"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
