"""The choice of the history length from the training data."""

from collections.abc import Sequence

import numpy as np

from agcn_core.config.model import MAX_HISTORY
from agcn_core.graph.adjacency import Graph
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.sampler.vocabulary import Vocabulary

MIN_HISTORY = 16
_COVERED_SHARE = 2 / 3


def choose_history_length(spec: SamplerSpec, graph: Graph, batches: Sequence[Queries]) -> int:
    """Choose the shortest length that holds the whole history of two thirds of the queries.

    Args:
        spec: A spec whose `settings.history` is None.
        graph: The training graph.
        batches: A sample of queries.

    Returns:
        A power of two from MIN_HISTORY to MAX_HISTORY.
    """
    sampler = HistorySampler(spec.model_copy(update={"candidate_features": ()}), Vocabulary.empty())
    counts = np.concatenate([sampler.find_groups(graph, queries).groups["history_count"] for queries in batches])
    length = int(np.quantile(counts - sampler.params.limits.includes_source, _COVERED_SHARE))
    return min(1 << (max(length, MIN_HISTORY) - 1).bit_length(), MAX_HISTORY)
