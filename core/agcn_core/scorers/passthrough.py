"""A scorer that preserves the order of the request's candidates."""

from collections.abc import Sequence

import numpy as np

from agcn_core.arrays import Int64Array, Scores
from agcn_core.graph.adjacency import Graph
from agcn_core.sampler.types import Queries


def build_rank_scores(count: int) -> Scores:
    """Return the `count` decreasing scores 1, 1/2, 1/3 and so on."""
    return 1 / np.arange(1, count + 1)


class PassthroughScorer:
    """The only scorer whose score depends on a candidate's rank, so callers must not split a candidate list."""

    name = "passthrough"
    device = "cpu"

    def sample(self, graph: Graph, queries: Queries) -> Scores:
        return np.concatenate([build_rank_scores(count) for count in np.diff(queries.headers["end"], prepend=0)])

    def get_missing_keys(self) -> Int64Array:
        return np.empty(0, np.int64)

    def predict(self, samples: Sequence[Scores]) -> Scores:
        return np.concatenate(samples)

    def clone(self) -> "PassthroughScorer":
        return self
