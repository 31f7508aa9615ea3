"""The interface of all scorers, so that each can be a scenario's model, a bucket's model, a fallback or a baseline."""

from collections.abc import Sequence
from typing import Any, Protocol

from agcn_core.arrays import Int64Array, Scores
from agcn_core.graph.adjacency import Graph
from agcn_core.sampler.types import Queries


class Scorer(Protocol):
    name: str

    @property
    def device(self) -> str:
        """The device on which `predict` runs."""

    def sample(self, graph: Graph, queries: Queries) -> Any:
        """Read from the graph all that `predict` needs.

        Args:
            graph: A complete graph, or a cache of records.
            queries: The pairs, grouped by source.

        Returns:
            A sample that no longer depends on `graph`. It is incomplete unless `get_missing_keys` is empty.
        """

    def get_missing_keys(self) -> Int64Array:
        """Return the keys of the records that were absent or stale in the last `sample`. Fetch them and resample."""

    def predict(self, samples: Sequence[Any]) -> Scores:
        """Compute scores.

        Args:
            samples: One or more results of `sample`.

        Returns:
            One score for each pair, concatenated in the order of `samples`.
        """

    def clone(self) -> "Scorer":
        """Return an equivalent scorer with its own scratch buffers, for use in another thread."""
