"""A project with Globo's first seven days in a file, and its last three days as events."""

from pathlib import Path

import polars as pl

import agcn
from agcn.testing.service_process import update_config
from agcn_core.config.loader import load_config
from agcn_core.time_parsing import parse_time
from datasets import write_config

REPLAY_START = parse_time("2017-10-08")


def set_up_project(data_directory: Path, project_directory: Path, **sections: object) -> tuple[Path, list[dict], int]:
    """Write and load the project. Return its configuration file, the later events in order, and the file's rows."""
    config_path = write_config(data_directory, "globo", project_directory)
    table = load_config(config_path).edges["click"]
    clicks = pl.read_parquet(table.file).sort(table.time, maintain_order=True)
    earlier = clicks.filter(pl.col(table.time) < REPLAY_START)
    earlier.write_parquet(project_directory / "clicks.parquet")
    update_config(project_directory, edges={"click": {"file": "clicks.parquet"}}, scenarios={"i2i": None})
    update_config(project_directory, **sections)
    agcn.load(config=config_path)
    events = clicks[len(earlier) :].select(
        edge=pl.lit("click"),
        source=pl.col(table.source.column).cast(pl.String),
        target=pl.col(table.target.column).cast(pl.String),
        time=table.time,
        attributes=pl.struct(*table.attributes),
    )
    return config_path, events.to_dicts(), len(earlier)
