"""The latency of filters, rules and features on Trivago, and of a selective filter on a generated catalogue."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import psutil

import agcn
from agcn.testing.service_process import END, ServiceProcess, update_config
from agcn_core.timestamps import DAY
from harness import WARM_UP_REQUESTS, RequestBody, time_requests

ROUND_COUNT = 10
PAGE_SIZE = 20
SELLER_COUNT = 10_000
# The filter passes every hotel, so that both requests score the same number.
RULES = {
    "filter": {"town": {"not": ["Atlantis", "Utopia"]}},
    "boost": [{"filter": {"price": {"max": 60}}, "factor": 1.5}, {"filter": {"town": "Paris, France"}, "factor": 2}],
    "max_per": {"price": 2},
}


def time_interleaved(port: int, endpoint: str, bodies: dict[str, list[RequestBody]]) -> dict[str, float]:
    """Return each kind's median in milliseconds. The kinds alternate, after a pass that caches their records."""
    for kind_bodies in bodies.values():
        time_requests(port, endpoint, [body | {"budget_ms": 5000} for body in kind_bodies])
    latencies = {title: [] for title in bodies}
    for index in range(ROUND_COUNT):
        for title, kind_bodies in bodies.items():
            latencies[title].append(time_requests(port, endpoint, kind_bodies[index::ROUND_COUNT]))
    return {title: float(np.median(np.concatenate(parts))) for title, parts in latencies.items()}


def measure_rules(data: Path, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for file in (data / "trivago").iterdir():
        shutil.copyfile(file, directory / file.name)
    config = directory / "agcn.yaml"
    if not (directory / "models").exists():
        agcn.train("search", config=config, pairs=directory / "train_pairs.parquet")
    pairs = pl.read_parquet(directory / "test_pairs.parquet")
    lists = (
        pairs.group_by("case", maintain_order=True)
        .agg(pl.first("source"), "target", "shown_price")
        .sample(2000, seed=0, shuffle=True)
    )
    print("| Request | Plain, ms | With rules, ms | Ratio |\n|---|---|---|---|")
    with ServiceProcess(directory) as service:
        for list_count in (1, 4):  # Four of the site's lists together have about 100 candidates.
            plain, with_rules = [], []
            for group in lists.iter_slices(list_count):
                rows = group.explode("target", "shown_price").unique("target", maintain_order=True)
                body = {"scenario": "search", "source": rows["source"][0], "top_k": PAGE_SIZE}
                plain.append(body | {"candidates": rows["target"].to_list()})
                with_rules.append(plain[-1] | RULES | {"features": {"shown_price": rows["shown_price"].to_list()}})
            mean_length = np.mean([len(body["candidates"]) for body in plain])
            print_ratio(service, "rerank", f"Rerank of {mean_length:.0f}", plain, with_rules)
        plain = [{"scenario": "search", "source": source, "top_k": PAGE_SIZE} for source in lists["source"][:500]]
        print_ratio(service, "recommend", "Recommend", plain, [body | RULES for body in plain])


def print_ratio(
    service: ServiceProcess, endpoint: str, title: str, plain: list[RequestBody], with_rules: list[RequestBody]
) -> None:
    plain_ms, rules_ms = time_interleaved(service.port, endpoint, {"plain": plain, "rules": with_rules}).values()
    print(f"| {title} | {plain_ms:.2f} | {rules_ms:.2f} | {rules_ms / plain_ms:.2f} |", flush=True)


def write_catalogue(directory: Path, item_count: int) -> Path:
    """Write items with a seller, a price, three tags and a title, and as many clicks. Most items have no click."""
    rng = np.random.default_rng(0)

    def sample_power_law(value_count: int) -> pl.Series:
        return pl.Series((value_count * rng.random(item_count) ** 3).astype(np.int64))

    pl.select(
        item=pl.int_range(item_count),
        seller=pl.Series(rng.integers(SELLER_COUNT, size=item_count)),
        price=pl.Series(rng.lognormal(3, 1, item_count).round(2)),
        labels=pl.concat_str([sample_power_law(2000) for _ in range(3)], separator="|"),
        title=pl.concat_str([sample_power_law(50_000) for _ in range(6)], separator=" "),
    ).write_parquet(directory / "items.parquet")
    clicks = {"user": rng.integers(item_count // 10, size=item_count), "item": sample_power_law(item_count)}
    pl.DataFrame(clicks | {"time": END - rng.integers(30 * DAY, size=item_count)}).write_parquet(
        directory / "log.parquet"
    )
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    attributes = {"seller": "category", "price": "number", "labels": "tags", "title": "text"}
    return update_config(
        directory,
        edges={"click": {"file": "log.parquet", "time": "time", **endpoints}},
        nodes={"item": {"file": "items.parquet", "column": "item", "attributes": attributes}},
        scenarios={"feed": {"task": "u2i", "model": "model", "training": {"samples": 3000}}},
    )


def measure_listing_seconds(service: ServiceProcess, index: int) -> float:
    """Return the time from sending a new item until a filter on its seller recommends it."""
    started, seller = time.perf_counter(), f"new-seller-{index}"
    service.post("nodes", nodes=[{"type": "item", "id": f"new-{index}", "attributes": {"seller": seller}}])
    while not service.post("recommend", scenario="feed", source="1", filter={"seller": seller})["items"]:
        assert time.perf_counter() < started + 60
    return time.perf_counter() - started


def measure_catalogue(directory: Path, item_count: int) -> None:
    directory.mkdir(exist_ok=True)
    config = write_catalogue(directory, item_count)
    if not (directory / "model").exists():
        agcn.train("feed", config=config)
        print(f"\n{item_count:,} items. The load took {agcn.load(config=config).seconds:.0f} s.")
    started = time.perf_counter()
    with ServiceProcess(directory) as service:
        print(f"Start to ready: {time.perf_counter() - started:.1f} s.\n")
        print("| Recommend | Median, ms | p99, ms | Full pages from the model |\n|---|---|---|---|")
        filters = {
            "No filter": lambda _: None,
            f"One seller of {SELLER_COUNT:,}": lambda index: {"seller": index},
            "A price range as narrow": lambda index: {"price": {"min": 40 + index / 10, "max": 40.02 + index / 10}},
        }
        for offset, (title, build_filter) in enumerate(filters.items()):
            latencies, full_count, count = [], 0, 2 * WARM_UP_REQUESTS
            for index in range(count):  # No user or filter repeats, so that few of the items are cached.
                body = {"scenario": "feed", "source": offset * count + index, "filter": build_filter(index)}
                started = time.perf_counter()
                response = service.post("recommend", **body)
                latencies.append(1000 * (time.perf_counter() - started))
                full_count += len(response["items"]) == 10 and response["degraded"] is None
            median, p99 = np.percentile(latencies, [50, 99])
            print(f"| {title} | {median:.1f} | {p99:.1f} | {full_count / count:.1%} |", flush=True)
        seconds = max(measure_listing_seconds(service, index + time.time_ns()) for index in range(10))
        print(f"\nThe slowest of 10 new listings was recommended after {seconds:.2f} s.")
        print(f"A worker's memory: {psutil.Process(service.process.pid).memory_info().rss >> 20} MiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory with the public data sets.")
    parser.add_argument("--parts", nargs="+", choices=["rules", "catalogue"], default=["rules", "catalogue"])
    parser.add_argument("--items", type=int, default=1_000_000, help="The size of the catalogue.")
    parser.add_argument("--project", type=Path, help="Keeps the models and the stores for the next run.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = options.project or Path(temp_directory)
        directory.mkdir(parents=True, exist_ok=True)
        if "rules" in options.parts:
            measure_rules(options.data, directory / "trivago")
        if "catalogue" in options.parts:
            measure_catalogue(directory / f"catalogue-{options.items}", options.items)


if __name__ == "__main__":
    main()
