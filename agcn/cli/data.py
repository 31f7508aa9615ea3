"""The commands that set up a project and move its data."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import agcn
from agcn.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    Engine,
    OutputOption,
    PortOption,
    UntilOption,
    app,
    events_app,
)
from agcn_core.errors import AgcnError, require_extra


@app.command()
def demo(
    port: PortOption = 8000,
    config: Annotated[Path, Option(metavar="FILE", help="The demo's configuration.")] = Path("agcn-demo/agcn.yaml"),
) -> None:
    """Generate a small shop, train on it, and serve it."""
    from agcn.demo.runner import run_demo

    run_demo(config, port)


@app.command()
def init(
    file: Annotated[Path, Argument(metavar="FILE")],
    user: Annotated[str, Option(metavar="COL")],
    item: Annotated[str, Option(metavar="COL")],
    time: Annotated[str | None, Option(metavar="COL")] = None,
    items: Annotated[Path | None, Option(metavar="FILE", help="A table of the items' attributes.")] = None,
    event: Annotated[str | None, Option(metavar="COL", help="Event types, if they are not detected.")] = None,
    format: Annotated[str | None, Option(help="csv, tsv, jsonl, parquet or xlsx, if the suffix does not say.")] = None,
    sheet: str | None = None,
    columns: Annotated[str | None, Option(metavar="A,B,C", help="The columns of a file without a header.")] = None,
    separator: str | None = None,
    quote: Annotated[str | None, Option(help="A character, or none.")] = None,
    escape: str | None = None,
    encoding: Annotated[str | None, Option(help="Such as utf-16 or cp1252.")] = None,
    decimal: Annotated[str | None, Option(help="point or comma.")] = None,
    time_format: Annotated[str | None, Option(help="day-first, month-first, a unit, or a strptime pattern.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write an agcn.yaml for a log of clicks or sales."""
    from agcn.api.project import write_config

    file_format = {"separator": separator, "encoding": encoding, "decimal": decimal, "time_format": time_format}
    file_format |= {"format": format, "sheet": sheet, "quote": quote, "escape": escape}
    notes = write_config(
        file, user, item, time, items, event, config, file_format | {"columns": columns and columns.split(",")}
    )
    print(*notes, f"Wrote {config}. Next: agcn train feed, and then agcn serve.", sep="\n")


@app.command()
def load(
    until: UntilOption = None,
    engine: Engine = Engine.local,
    force: Annotated[bool, Option("--force", help="Continue even if received events would be lost.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Build the graph in the store."""
    engine_name: Any = engine.value
    report = agcn.load(config=config, until=until, engine=engine_name, force=force)
    counts = f"{report.edges:,} edges, {report.nodes:,} nodes and {report.replayed:,} events"
    print(f"Loaded {counts} in {report.seconds:.1f} s.")


@events_app.command("export")
def export_events(
    output: OutputOption,
    edge: Annotated[str | None, Option(metavar="TYPE", help="Write an edge type's events as an edge file.")] = None,
    pairs: Annotated[str | None, Option(metavar="SCENARIO", help="Write impressions as labelled pairs.")] = None,
    only_new: Annotated[bool, Option("--only-new", help="With --edge: only events since the last export.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write logged events or impressions to a file."""
    from agcn_core.config.loader import load_config
    from agcn_service.experiments.export import export_pairs
    from agcn_service.store import export
    from agcn_service.store.embedded.launcher import open_server

    if (edge is None) == (pairs is None):
        raise AgcnError("Pass either --edge TYPE or --pairs SCENARIO.")
    loaded_config = load_config(config)
    with open_server(loaded_config) as url:
        if edge is not None:
            row_count = export.export_events(loaded_config, url, edge, output, only_new)
        else:
            row_count = export_pairs(loaded_config, url, str(pairs), output)
    print(f"Wrote {row_count:,} rows to {output}.")


@events_app.command("consume")
def consume_events(stream: Annotated[str, Argument(metavar="STREAM")], config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Read events from Kafka, until interrupted."""
    require_extra("kafka", "confluent_kafka")
    from agcn.store_access import open_loaded_store
    from agcn_service.jobs.kafka_consumer import consume_stream

    with open_loaded_store(config) as (loaded_config, url):
        consume_stream(loaded_config, url, stream)
