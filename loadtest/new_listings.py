"""Recall of new listings on Toys, through HTTP, beside TF-IDF similarity to the user's history.

A random tenth of the items lose all their edges, are absent from training and from the load, and are then created
through `/v1/nodes`. A case is a user whose held-out review is of such an item. Tune on `--split valid`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.feature_extraction.text import TfidfVectorizer

import agcn
from agcn.testing.service_process import ServiceProcess, update_config
from datasets import write_config

LIST_SIZE = 20
NEW_SHARE = 0.1
RECENCY_EXPONENTS = {"equal weights": 0, "recent items first": 1}


def compute_tf_idf_recall(items: pl.DataFrame, cases: pl.DataFrame, is_candidate: np.ndarray, exponent: float) -> float:
    """Rank the candidates by their cosine to the sum of the history's vectors. Ties are broken at random."""
    vectors = TfidfVectorizer(analyzer=list).fit_transform(items["labels"].to_list())
    rows, rng, hit_count = {item: row for row, item in enumerate(items["item"])}, np.random.default_rng(0), 0
    for positive, history in cases.select("item", "history").iter_rows():
        history_rows = [rows[item] for item in history or ()]
        profile = vectors[history_rows].T @ np.arange(len(history_rows), 0, -1.0) ** -exponent
        scores = np.where(is_candidate, vectors @ profile + 1e-9 * rng.random(len(rows)), -1)
        scores[history_rows] = -1
        hit_count += np.count_nonzero(scores > scores[rows[positive]]) < LIST_SIZE
    return hit_count / len(cases)


def write_project(data: Path, directory: Path, items: pl.DataFrame, reviews: pl.DataFrame, case_rank: int) -> Path:
    """Train on the reviews before each user's last two, and load those before the case. `reviews` has no new item."""
    items.write_ndjson(directory / "items.jsonl")
    reviews.filter(pl.col("later_count") > case_rank).write_csv(directory / "graph.csv")
    write_config(data, "toys-tags", directory)
    config = update_config(directory, edges={"click": {"file": "graph.csv"}}, nodes={"item": {"file": "items.jsonl"}})
    if not (directory / "models/u2i").exists():
        agcn.train("u2i", config=config, edges={"click": reviews.filter(pl.col("later_count") > 1)})
    agcn.load(config=config)
    return config


def measure_recall(directory: Path, new_items: pl.DataFrame, cases: pl.DataFrame, explore: float) -> float:
    """Start a service, so that no earlier list counts as an impression, and request each case's list at its time."""
    with ServiceProcess(directory) as service:
        nodes = [
            {"type": "item", "id": item, "attributes": {"labels": labels}} for item, labels in new_items.iter_rows()
        ]
        service.post("nodes", nodes=nodes)
        hit_count = 0
        for user, positive, time in cases.select("user", "item", "time").iter_rows():
            response = service.post(
                "recommend", scenario="u2i", source=user, at=time, top_k=LIST_SIZE, explore=explore, budget_ms=5000
            )
            assert response["degraded"] is None
            hit_count += str(positive) in [item["id"] for item in response["items"]]
    return hit_count / len(cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory with the public data sets.")
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--project", type=Path, help="Keeps the model, which both splits share.")
    options = parser.parse_args()
    items = pl.read_ndjson(options.data / "toys/items.jsonl.gz")
    is_new = np.random.default_rng(0).random(len(items)) < NEW_SHARE
    reviews = pl.read_csv(options.data / "toys/reviews.csv.gz").sort("user", "time")
    reviews = reviews.with_columns(
        later_count=pl.int_range(pl.len()).reverse().over("user"),
        is_new=pl.col("item").is_in(items["item"].filter(is_new).to_list()),
    )
    case_rank, known_reviews = int(options.split == "valid"), reviews.filter(~pl.col("is_new"))
    histories = known_reviews.filter(pl.col("later_count") > case_rank).group_by("user").agg(history="item")
    cases = reviews.filter("is_new", later_count=case_rank).join(histories, "user", how="left")
    cases = cases.sample(fraction=1, shuffle=True, seed=0)
    print(f"{is_new.sum():,} new items, {len(cases):,} cases.\n")
    print(f"| List ({options.split} split) | Recall@{LIST_SIZE} |\n|---|---|")
    for scope, is_candidate in (("the new items", is_new), ("the whole catalogue", np.ones_like(is_new))):
        for title, exponent in RECENCY_EXPONENTS.items():
            print(
                f"| TF-IDF of {scope}, {title} | {compute_tf_idf_recall(items, cases, is_candidate, exponent):.3f} |",
                flush=True,
            )
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = options.project or Path(temp_directory)
        directory.mkdir(parents=True, exist_ok=True)
        write_project(options.data, directory, items.filter(~is_new), known_reviews, case_rank)
        for explore in (1, 0.25, 0.1, 0):
            recall = measure_recall(directory, items.filter(is_new), cases, explore)
            print(f"| `/v1/recommend` with `explore: {explore}` | {recall:.3f} |", flush=True)


if __name__ == "__main__":
    main()
