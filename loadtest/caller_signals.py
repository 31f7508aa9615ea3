"""Reranking Trivago's real impressions, with and without the caller's features, beside LightGBM.

`--split valid` tests on the latest quarter of the training lists, whose hotels all have attributes; half of the
test's have none. Tune on it, and run `--split test` only to report.
"""

import argparse
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl

import agcn
from agcn_core.config.loader import load_config
from agcn_core.config.root import Config
from lightgbm_peer import SETTINGS, build_feature_matrix, index_log
from quality import compute_metric_estimates, read_pairs

SCENARIO = "search"
BLEND = 1.0


def read_split(directory: Path, split: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    training = pl.read_parquet(directory / "train_pairs.parquet")
    if split == "test":
        return training, pl.read_parquet(directory / "test_pairs.parquet")
    is_earlier = pl.col("at") < training["at"].sort()[len(training) * 3 // 4]
    return training.filter(is_earlier), training.filter(~is_earlier)


def build_peer_features(directory: Path, pairs: pl.DataFrame) -> np.ndarray:
    """The peer's graph features, the candidate features, the hotel's attributes, and the user's own edges to it."""
    events = (
        pl.read_csv(directory / "events.csv.gz", infer_schema=False)
        .select(
            "session_id",
            "city",
            "device",
            "kind",
            "action_type",
            user="user_id",
            item="reference",
            time=pl.col("time").str.to_datetime().dt.epoch("s").cast(pl.Float64),
        )
        .fill_null("")
    )
    pairs = pairs.with_row_index("row").with_columns(pl.col("at").dt.epoch("ms") / 1000)
    earlier = (
        pairs.select("case", "source", "at", "session_id")
        .unique("case")
        .join(events, left_on="source", right_on="user")
        .filter(pl.col("time") < pl.col("at"))
        .with_columns(recency=pl.col("time").rank("dense", descending=True).over("case"))
    )
    own_edges = earlier.group_by("case", "item").agg(
        count=pl.len(),
        clickouts=(pl.col("kind") == "clickout").sum(),
        in_session=(pl.col("session_id") == pl.col("session_id_right")).sum(),
        age=(pl.col("at") - pl.col("time")).min(),
        recency=pl.col("recency").min(),
        is_last_clickout=(pl.col("kind").sort_by("time").last() == "clickout"),
    )
    hotels = pl.read_csv(directory / "hotels.csv.gz", schema_overrides={"target": pl.String}).unique("target")
    table = pairs.join(own_edges, left_on=["case", "target"], right_on=["case", "item"], how="left")
    table = table.join(hotels, "target", how="left").sort("row")
    is_newest = pl.col("recency") == pl.col("recency").min().over("case")
    columns = table.select(
        "input_rank",
        "shown_price",
        "price",
        *own_edges.columns[2:],
        is_in_city=pl.col("town") == pl.col("city"),
        is_mobile=pl.col("device") == "mobile",
        # As the model does, it compares a candidate with the newest history item that is in the list.
        listed_recency=pl.col("recency").min().over("case"),
        rank_difference=pl.col("input_rank") - pl.col("input_rank").filter(is_newest).first().over("case"),
        price_ratio=pl.col("shown_price") / pl.col("shown_price").filter(is_newest).first().over("case"),
    )
    return np.column_stack(
        [build_feature_matrix(*index_log(events), "u2i", pairs), columns.cast(pl.Float32).to_numpy()]
    )


def predict_peer_scores(directory: Path, training: pl.DataFrame, cases: pl.DataFrame) -> dict[str, np.ndarray]:
    training, settings = training.sort("case", maintain_order=True), SETTINGS | {"verbose": -1, "n_jobs": 1}
    features, case_features = build_peer_features(directory, training), build_peer_features(directory, cases)
    labels, groups = training["label"].to_numpy(), training["case"].rle().struct.field("len").to_numpy()
    classifier = lightgbm.LGBMClassifier(**settings).fit(features, labels)
    ranker = lightgbm.LGBMRanker(**settings).fit(features, labels, group=groups)
    return {
        "LightGBM's classifier": classifier.predict_proba(case_features)[:, 1],
        "LightGBM's ranker": ranker.predict(case_features),
    }


def predict_model_scores(config: Config, training: pl.DataFrame, cases: pl.DataFrame, seed: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        until = cases["at"].min().isoformat()
        model = agcn.train(
            SCENARIO,
            config=config,
            pairs=training,
            until=until,
            seed=seed,
            output=Path(directory, "model"),
            ignore_deletions=True,
        )
        return agcn.score(SCENARIO, cases, config=config, model=model)["score"].to_numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory with the public data sets.")
    parser.add_argument("--split", choices=["valid", "test"], default="valid")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    directory = options.data / "trivago"
    config = load_config(directory / "agcn.yaml")
    training, cases = read_split(directory, options.split)
    pairs, ranks = read_pairs(config, config.scenarios[SCENARIO], cases), cases["input_rank"].to_numpy()

    def print_row(title: str, scores: np.ndarray) -> None:
        mrr = compute_metric_estimates(pairs, scores)["mrr"]
        print(f"| {title} | {mrr['value']:.3f} ± {(mrr['high'] - mrr['low']) / 2:.3f} |", flush=True)

    print(f"| Scorer ({options.split} split) | MRR |\n|---|---|")
    print_row("The site's order", 1 / ranks)
    for seed in range(options.seeds):
        print_row(f"The model with features, seed {seed}", predict_model_scores(config, training, cases, seed))
    scores = predict_model_scores(config, training.drop(config.scenarios[SCENARIO].candidate_features), cases, 0)
    print_row("The model without features", scores)
    print_row(f"The same with `blend: {BLEND:g}`", scores * ranks**-BLEND)
    for title, scores in predict_peer_scores(directory, training, cases).items():
        print_row(title, scores)


if __name__ == "__main__":
    main()
