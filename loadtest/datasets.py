"""The public data sets as configurations. Benchmarks take the directory that holds them as an argument."""

from pathlib import Path
from typing import NamedTuple

import yaml

_GLOBO_COLUMNS = ["environment", "deviceGroup", "os", "country", "region", "referrer_type"]
_EDGE_TABLES = {
    "globo": {
        "file": "globo/clicks.parquet",
        "source": {"type": "user", "column": "user_id"},
        "target": {"type": "item", "column": "click_article_id"},
        "time": "click_timestamp",
        "attributes": dict.fromkeys(["session_id", *(f"click_{name}" for name in _GLOBO_COLUMNS)], "category"),
    },
    "retail": {
        "file": "retail/sales.csv.gz",
        "source": {"type": "user", "column": "CustomerID"},
        "target": {"type": "item", "column": "StockCode"},
        "time": "InvoiceDate",
        "where": "Quantity > 0",
        "attributes": {"InvoiceNo": "category", "Country": "category", "Quantity": "number", "UnitPrice": "number"},
    },
    "epinions": {
        "file": "epinions/ratings.csv.gz",
        "source": {"type": "user", "column": "user"},
        "target": {"type": "item", "column": "item"},
        "attributes": {"rating": "category"},
    },
    "toys": {
        "file": "toys/reviews.csv.gz",
        "source": {"type": "user", "column": "user"},
        "target": {"type": "item", "column": "item"},
        "time": "time",
    },
}
_EDGE_TABLES["toys-tags"] = _EDGE_TABLES["toys"]
_ITEM_TABLES = {"toys-tags": {"file": "toys/items.jsonl.gz", "column": "item", "attributes": {"labels": "tags"}}}


class Benchmark(NamedTuple):
    dataset: str
    task: str
    metric: str
    valid_until: str | None = None
    test_until: str | None = None


BENCHMARKS = {
    "globo-u2i": Benchmark("globo", "u2i", "mrr", "2017-10-09", "2017-10-10"),
    "globo-i2i": Benchmark("globo", "i2i", "mrr", "2017-10-09", "2017-10-10"),
    "retail-u2i": Benchmark("retail", "u2i", "mrr", "2011-08-15", "2011-10-16"),
    "epinions-u2u": Benchmark("epinions", "u2u", "auc"),
    "toys-u2i": Benchmark("toys", "u2i", "ndcg"),
    "toys-tags-u2i": Benchmark("toys-tags", "u2i", "ndcg"),
}


def write_config(data_directory: Path, dataset: str, project_directory: Path, **sections: object) -> Path:
    """Write an `agcn.yaml` for `dataset`, with default settings and one scenario named after each of its tasks."""
    edge_table = _EDGE_TABLES[dataset] | {"file": str(data_directory.absolute() / _EDGE_TABLES[dataset]["file"])}
    tasks = [benchmark.task for benchmark in BENCHMARKS.values() if benchmark.dataset == dataset]
    scenarios = {task: {"task": task, "model": f"models/{task}"} for task in tasks}
    if item_table := _ITEM_TABLES.get(dataset):
        sections = {
            "nodes": {"item": item_table | {"file": str(data_directory.absolute() / item_table["file"])}}
        } | sections
    project_directory.mkdir(parents=True, exist_ok=True)
    (project_directory / "agcn.yaml").write_text(
        yaml.safe_dump({"edges": {"click": edge_table}, "scenarios": scenarios} | sections)
    )
    return project_directory / "agcn.yaml"
