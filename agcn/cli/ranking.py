"""The commands that score: the service, and its batch jobs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import agcn
from agcn.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    ModelOption,
    OutputOption,
    PortOption,
    ScenarioArgument,
    app,
    get_only_model,
)


@app.command()
def serve(
    host: str = "127.0.0.1",
    port: PortOption = 8000,
    workers: Annotated[int, Option(min=1, max=256)] = 1,
    log_requests: Annotated[bool, Option("--log-requests", help="Log each request.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Serve the HTTP API."""
    from agcn.store_access import open_loaded_store
    from agcn_service.http import server

    with server.bind_listener(host, port) as listener, open_loaded_store(config) as (loaded_config, url):
        server.serve(loaded_config, url, listener, workers, log_requests)


@app.command()
def score(
    scenario: ScenarioArgument,
    pairs: Annotated[Path, Argument(metavar="PAIRS")],
    output: OutputOption,
    model: ModelOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Score a file of pairs from the edge files."""
    from agcn_core.tables.writer import get_output_format, write_table

    get_output_format(output)
    table = agcn.score(scenario, pairs, config=config, model=get_only_model(model))
    write_table(table, output)
    print(f"Wrote {len(table):,} rows to {output}.")


@app.command()
def recommend(
    scenario: ScenarioArgument,
    sources: Annotated[Path, Argument(metavar="SOURCES")],
    output: OutputOption,
    top_k: Annotated[int, Option(min=1, max=1000)] = 10,
    request: Annotated[
        str | None, Option(metavar="JSON", help='Fields of /v1/recommend for every list, such as {"explore": 0.1}.')
    ] = None,
    model: ModelOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write the top items for each source in a file."""
    from agcn.inputs import resolve_model_name
    from agcn.store_access import open_loaded_store
    from agcn_service.jobs.batch_recommend import recommend_file

    with open_loaded_store(config) as (loaded_config, url):
        row_count = recommend_file(
            loaded_config, url, scenario, sources, output, top_k, resolve_model_name(get_only_model(model)), request
        )
    print(f"Wrote {row_count:,} rows to {output}.")
