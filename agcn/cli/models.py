"""The commands that make and switch the versions of a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import agcn
from agcn.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    ModelOption,
    ScenarioArgument,
    UntilOption,
    Variant,
    app,
    get_only_model,
)
from agcn_core.errors import AgcnError


@app.command()
def train(
    scenario: ScenarioArgument,
    until: UntilOption = None,
    pairs: Annotated[Path | None, Option(metavar="FILE", help="Labelled pairs, such as an impression log.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    variant: Annotated[Variant | None, Option(help="The network, in place of the scenario's.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIRECTORY")] = None,
    ignore_deletions: Annotated[bool, Option("--ignore-deletions", help="Do not read the store's deletions.")] = False,
    force: Annotated[bool, Option("--force", help="Serve it even if it fails the gate.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Train a new version of a scenario's model, and serve it if it passes the gate."""
    from agcn.api.training import train_from_inputs

    variant_name: Any = variant and variant.value
    version = train_from_inputs(
        scenario, config, None, until, pairs, seed, variant_name, output, ignore_deletions, force
    )
    print(version.describe())


@app.command()
def retrain(
    scenarios: Annotated[list[str] | None, Argument(metavar="[SCENARIO]...", help="The default is all.")] = None,
    every: Annotated[str | None, Option(metavar="DURATION", help="Repeat at this interval, such as 1d.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Train on the files and the received events, gate, promote, and refresh the item index."""
    from agcn.api.retraining import run_retraining
    from agcn.retraining_loop import run_retraining_loop
    from agcn_core.config.loader import load_config
    from agcn_core.timestamps import SECOND, parse_duration

    if every is None:
        run_retraining(load_config(config), scenarios or (), lambda text: print(text, flush=True))
        return
    try:
        interval_ms = parse_duration(every)
    except ValueError as error:
        raise AgcnError(f"--every {error}.") from None
    run_retraining_loop(load_config(config), scenarios or (), interval_ms / SECOND)


@app.command()
def models(
    scenario: ScenarioArgument,
    model: ModelOption = None,
    json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """List a model's versions, their figures, and which one is live."""
    from pydantic_core import to_json

    from agcn_core.lifecycle.listing import format_versions

    versions = agcn.list_models(scenario, config=config, model=get_only_model(model))
    if json:
        print(to_json(versions, indent=1).decode())
    else:
        print(format_versions(versions) if versions else f"{scenario} has no model yet; make one with `agcn train`.")


@app.command()
def promote(
    scenario: ScenarioArgument,
    version: Annotated[str, Argument(metavar="VERSION", help="A number or a name from `agcn models`.")],
    model: ModelOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Make a version live."""
    live = agcn.promote(scenario, version, config=config, model=get_only_model(model))
    print(f"Version {live.version} ({live.model}) is live.")


@app.command()
def rollback(scenario: ScenarioArgument, model: ModelOption = None, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Return to the version that was live before."""
    live = agcn.rollback(scenario, config=config, model=get_only_model(model))
    print(f"Version {live.version} ({live.model}) is live again.")


@app.command()
def export(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIRECTORY")],
    config: Annotated[
        Path, Option(metavar="FILE", help="Not read: a checkpoint holds all that is needed.")
    ] = DEFAULT_CONFIG,
) -> None:
    """Turn trained weights into a model directory."""
    print(f"Wrote the model to {agcn.export(checkpoint, output)}.")
