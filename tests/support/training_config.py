"""A configuration of one scenario, "s", on a log that is given as columns."""

import pyarrow as pa

from agcn_core.config.loader import parse_config
from agcn_core.tables.writer import write_table


def build_config(directory, columns, task="u2i", attributes=None, nodes=None, **scenario):
    write_table(pa.table(columns), directory / "log.parquet")
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    edge = {
        "file": "log.parquet",
        **endpoints,
        "time": "time" if "time" in columns else None,
        "attributes": attributes or {},
    }
    scenarios = {"s": {"task": task, "model": "model", "training": {"epochs": 4}} | scenario}
    return parse_config(
        {"edges": {"click": edge}, "nodes": nodes, "scenarios": scenarios, "device": "cpu"}, directory / "agcn.yaml"
    )
