"""Pairs of users with a known number of common items, and labels that the edges' attributes decide."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from agcn_core.config.loader import parse_config
from agcn_core.evaluation.evaluator import evaluate
from agcn_core.graph.batches import Pairs
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.scorers.factory import open_scorer
from agcn_core.tables.graph_reader import read_graph
from agcn_core.time_parsing import parse_time
from agcn_core.timestamps import DAY

START = parse_time("2024-01-01")
PAIRS_BY_PATHS = {0: 40, 1: 240, 2: 20, 3: 20, 5: 30}


def build_synthetic_evaluation(directory, moods=("glad", "sad"), attribute="mood", name="common-neighbours"):
    """Evaluate common-neighbours on synthetic pairs of users.

    Two users are a link if their moods are equal. Every third pair's edges are on the same day. The baseline is the
    label itself.
    """
    path_counts = np.repeat(list(PAIRS_BY_PATHS), list(PAIRS_BY_PATHS.values()))
    pair_indices = np.arange(len(path_counts))
    label = pair_indices % 2 == pair_indices // 2 % 2
    edges = [
        {
            "user": f"{side}{index}",
            "item": f"{index}-{path}",
            "time": START + day * DAY,
            attribute: moods[mood],
            "stars": mood,
        }
        for index in pair_indices.tolist()
        for path in range(path_counts[index])
        for side, mood, day in (("a", index % 2, 0), ("b", index // 2 % 2, index % 3))
    ]
    pq.write_table(pa.Table.from_pylist(edges), directory / "edges.parquet")
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    edge = endpoints | {
        "file": "edges.parquet",
        "time": "time",
        "attributes": {attribute: "category", "stars": "number"},
    }
    scenario = {"task": "u2u", "model": "common-neighbours"}
    config = parse_config({"edges": {"rated": edge}, "scenarios": {"friends": scenario}}, directory / "agcn.yaml")
    source, target = (hash_node_ids("user", [f"{side}{index}" for index in pair_indices]) for side in "ab")
    pairs = Pairs(
        source=source,
        target=target,
        at=np.full(len(path_counts), START + 9 * DAY),
        context=np.zeros((len(path_counts), 2), np.int32),
        label=label,
        baseline=label.astype(float),
    )
    scorers = {name: open_scorer(config, config.get_scenario("friends"))}
    return evaluate(config, "friends", read_graph(config), scorers, pairs)
