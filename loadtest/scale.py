"""The time, peak memory and Redis memory of a load, on a generated power-law graph or on any configuration.

With --serve it also trains the generated graph's model, and times requests over HTTP.

python loadtest/scale.py generate /tmp/tenth --fraction 0.1
python loadtest/scale.py measure /tmp/tenth/agcn.yaml --serve
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import cast

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import redis
from numpy.typing import NDArray

import agcn
from agcn.testing.service_process import ServiceProcess
from agcn_core.config.loader import load_config
from agcn_core.item_index.builder import ItemIndexBuilder
from agcn_core.timestamps import DAY
from agcn_service.store.embedded.launcher import open_server
from agcn_service.store.layout import ITEM_INDEX_TABLE, LABELS_TABLE, OLDER_ROWS_TABLE
from agcn_service.store.load.loader import Engine, LoadReport, load_graph
from harness import TrafficSampler, time_warm_reranks
from peak_memory import get_peak_memory_bytes, run_in_fresh_process

# The size of the production graph in the AGCN paper.
USER_COUNT = 2_400_000
ITEM_COUNT = 1_850_000
EDGE_COUNT = 20_300_000
_START_TIME = 1_700_000_000_000
_DURATION_MS = 30 * DAY
_CHUNK_ROWS = 500_000
_CONFIG = """\
edges:
  click:
    file: clicks.parquet
    source: {type: user, column: user}
    target: {type: item, column: item}
    time: time
    attributes: {session: category, query: category, surface: category, dwell: number}
scenarios:
  u2i: {task: u2i, model: models/u2i}
"""
_NESTED_CONFIG = """\
edges:
  click:
    file: events.json.gz
    source: {type: user, column: user_pseudo_id}
    target: {type: item, column: items.item_id}
    time: event_timestamp
    where: event_name = 'view_item'
    attributes:
      {event_params.session: category, event_params.query: category, device.category: category, items.price: number}
scenarios:
  u2i: {task: u2i, model: models/u2i}
"""


def _sample_power_law(rng: np.random.Generator, node_count: int, count: int, exponent: float) -> NDArray[np.int64]:
    """Return `count` ranks with probability proportional to rank ** -exponent. `exponent` must be below 1."""
    return (node_count * rng.random(count) ** (1 / (1 - exponent))).astype(np.int64)


def _sample_endpoints(rng: np.random.Generator, node_count: int, edge_count: int, exponent: float) -> NDArray[np.int64]:
    """Return one endpoint for each edge. Every node gets at least one edge."""
    extra_endpoints = _sample_power_law(rng, node_count, edge_count - node_count, exponent)
    return rng.permutation(np.concatenate([np.arange(node_count), extra_endpoints]))


def generate_graph(output_directory: Path, fraction: float) -> None:
    rng = np.random.default_rng(0)
    user_count, item_count, edge_count = (round(count * fraction) for count in (USER_COUNT, ITEM_COUNT, EDGE_COUNT))
    sources = _sample_endpoints(rng, user_count, edge_count, exponent=0.5)
    targets = _sample_endpoints(rng, item_count, edge_count, exponent=0.8)

    def build_chunk(start: int) -> pa.Table:
        users = sources[start : start + _CHUNK_ROWS]
        items = targets[start : start + _CHUNK_ROWS]
        row_count = len(users)
        times = _START_TIME + (np.arange(start, start + row_count) * (_DURATION_MS / edge_count)).astype(np.int64)
        columns = {
            "user": users,
            "item": items,
            "time": times,
            "session": users * 1000 + (times - _START_TIME) // DAY,
            "query": (items + _sample_power_law(rng, 100, row_count, exponent=0.8)) % max(1, item_count // 20),
            "surface": rng.integers(8, size=row_count),
            "dwell": rng.lognormal(3, 1, row_count).round(1),
        }
        return pa.table(columns)

    output_directory.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(output_directory / "clicks.parquet", build_chunk(0).schema) as writer:
        for start in range(0, edge_count, _CHUNK_ROWS):
            writer.write_table(build_chunk(start))
    (output_directory / "agcn.yaml").write_text(_CONFIG)
    print(f"{user_count:,} users, {item_count:,} items and {edge_count:,} edges in {output_directory}")


def nest_clicks(directory: Path) -> None:
    """Replace a generated graph's Parquet file by gzipped JSON Lines in the shape of a GA4 export."""
    query = """
        SELECT 'view_item' AS event_name, time * 1000 AS event_timestamp, 'u' || "user" AS user_pseudo_id,
            {'category': surface, 'language': 'en'} AS device,
            [{'item_id': 'i' || item, 'price': dwell}] AS items,
            [
                {'key': 'session', 'value': {'string_value': NULL::TEXT, 'int_value': session}},
                {'key': 'query', 'value': {'string_value': 'q' || query, 'int_value': NULL::BIGINT}}
            ] AS event_params
        FROM read_parquet($source)
    """
    paths = {"source": str(directory / "clicks.parquet"), "target": str(directory / "events.json.gz")}
    duckdb.execute(f"COPY ({query}) TO $target (FORMAT json)", paths)
    (directory / "clicks.parquet").unlink()
    (directory / "agcn.yaml").write_text(_NESTED_CONFIG)


def _run_load(config_path: Path, url: str, engine: Engine) -> tuple[LoadReport, int]:
    """Return the load's report, and this process's peak memory in bytes."""
    config = load_config(config_path)
    report = load_graph(config, url, engine=engine, index_builder=ItemIndexBuilder(config))
    return report, get_peak_memory_bytes()


def _run_training(config_path: Path) -> tuple[float, int]:
    """Return the training time in seconds, and this process's peak memory in bytes."""
    started = time.perf_counter()
    agcn.train("u2i", config=config_path)
    return time.perf_counter() - started, get_peak_memory_bytes()


def _measure_training_and_serving(config_path: Path, url: str) -> dict[str, float]:
    seconds, peak_bytes = run_in_fresh_process(_run_training, config_path)
    traffic = TrafficSampler(config_path)
    with ServiceProcess(config_path.parent, env={"AGCN_STORE__URL": url}) as service:
        median_ms = float(np.median(time_warm_reranks(service.port, traffic, "u2i")))
    return {
        "train_seconds": round(seconds),
        "train_peak_mib": peak_bytes >> 20,
        "rerank_median_ms": round(median_ms, 2),
    }


def _read_used_bytes(client: redis.Redis) -> int:
    memory = client.info("memory")
    return int(memory["used_memory"] - memory["mem_not_counted_for_evict"] - memory["mem_clients_normal"])


def _measure_non_record_bytes(client: redis.Redis) -> dict[str, int]:
    """Return the memory of all keys other than records, by table."""
    tables = {OLDER_ROWS_TABLE: "older", ITEM_INDEX_TABLE: "related", LABELS_TABLE: "labels"}
    sizes = dict.fromkeys([*tables.values(), "rest"], 0)
    cursor = None
    while cursor != 0:
        cursor, names = client.scan(cursor or 0, count=10_000)
        categories = []
        pipeline = client.pipeline(transaction=False)
        for name in cast(list[bytes], names):
            # After the hash tag, a record's name has an 8-byte key, and other tables have one letter before that key.
            prefix, _, suffix = name.partition(b"}")
            has_key = not prefix.endswith(b"events") and len(suffix) >= 8
            if not has_key or len(suffix) > 8:
                categories.append(tables.get(suffix[:1], "rest") if has_key else "rest")
                pipeline.memory_usage(name, samples=0)
        for category, size in zip(categories, pipeline.execute(), strict=True):
            sizes[category] += size
    return sizes


def measure_load(config_path: Path, engine: Engine, serve: bool) -> None:
    """Load into a new embedded server and print the measurements. The configured store is not modified."""
    config = load_config(config_path)
    embedded_config = config.model_copy(update={"store": config.store.model_copy(update={"url": None})})
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        open_server(embedded_config.with_file(Path(temp_directory, "agcn.yaml"))) as url,
        redis.from_url(url) as client,
    ):
        baseline_bytes = _read_used_bytes(client)
        report, peak_bytes = run_in_fresh_process(_run_load, config_path, url, engine)
        total_bytes = _read_used_bytes(client) - baseline_bytes
        non_record_bytes = _measure_non_record_bytes(client)
        serving_results = _measure_training_and_serving(config_path, url) if serve else {}
    sizes = {"records": total_bytes - sum(non_record_bytes.values()), **non_record_bytes, "total": total_bytes}
    load_results = {
        "edges": report.edges,
        "nodes": report.nodes,
        "load_seconds": round(report.seconds, 1),
        "peak_mib": peak_bytes >> 20,
        "redis_bytes_per_edge": {name: round(size / report.edges, 1) for name, size in sizes.items()},
    }
    print(json.dumps(load_results | serving_results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    generate_parser = commands.add_parser("generate")
    generate_parser.add_argument("output_directory", type=Path)
    generate_parser.add_argument("--fraction", type=float, default=1.0, help="of the paper's graph")
    generate_parser.add_argument("--nested", action="store_true", help="as nested JSON Lines")
    measure_parser = commands.add_parser("measure")
    measure_parser.add_argument("config", type=Path)
    measure_parser.add_argument("--engine", choices=["local", "spark"], default="local")
    measure_parser.add_argument("--serve", action="store_true", help="also train, and time requests")
    options = parser.parse_args()
    if options.command == "generate":
        generate_graph(options.output_directory, options.fraction)
        if options.nested:
            nest_clicks(options.output_directory)
    else:
        measure_load(options.config, options.engine, options.serve)


if __name__ == "__main__":
    main()
