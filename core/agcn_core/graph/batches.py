"""Batches of edges, nodes and pairs read from a table, as NumPy arrays. Strings stay in Arrow arrays."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import AdjacencyRows, NodeVersions, build_adjacency_rows
from agcn_core.graph.event_identity import hash_event_ids
from agcn_core.graph.fingerprints import Fingerprints, build_fingerprints


class EdgeBatch(NamedTuple):
    """Edges of one type, in file order."""

    edge_type: int  # The index in `Schema.edges`.
    source: Int64Array
    target: Int64Array
    time: Int64Array  # NO_TIMESTAMP in a log without timestamps.
    values: Int32Array  # A column for each of `Schema.edge_attributes`.
    source_ids: pa.Array
    target_ids: pa.Array
    event_ids: pa.Array | None
    labels: dict[int, str]  # The text of each category code in `values`.
    log_positions: Int64Array | None = None  # Of exported events; 0 for any other row.

    def build_rows(self) -> tuple[AdjacencyRows, AdjacencyRows]:
        """Return the adjacency rows that the sources own, and those that the targets own."""
        return build_adjacency_rows(self.edge_type, self.source, self.target, self.time, self.values)

    def build_fingerprints(self, edge_name: str) -> Fingerprints:
        """Return the fingerprint of each row. `edge_name` seeds the hashes of the event ids."""
        ids = None if self.event_ids is None else hash_event_ids(edge_name, self.event_ids.to_pylist())
        columns = {"position": self.log_positions, "time": self.time, "source": self.source, "target": self.target}
        return build_fingerprints(self.values, id=ids, **columns)

    def drop_rows(self, mask: NDArray[np.bool_]) -> "EdgeBatch":
        """Return the batch without the rows in `mask`, and without the labels that only they use."""
        if not mask.any():
            return self
        kept = ~mask
        return EdgeBatch(
            edge_type=self.edge_type,
            source=self.source[kept],
            target=self.target[kept],
            time=self.time[kept],
            values=self.values[kept],
            source_ids=self.source_ids.filter(kept),
            target_ids=self.target_ids.filter(kept),
            event_ids=None if self.event_ids is None else self.event_ids.filter(kept),
            labels=_select_labels(self.labels, self.values[kept]),
            log_positions=None if self.log_positions is None else self.log_positions[kept],
        )


class NodeBatch(NamedTuple):
    versions: NodeVersions  # Its time is NO_TIMESTAMP in a table without timestamps.
    ids: pa.Array
    labels: dict[int, str]

    def drop_rows(self, mask: NDArray[np.bool_]) -> "NodeBatch":
        """Return the batch without the rows in `mask`, and without the labels that only they use."""
        if not mask.any():
            return self
        versions = NodeVersions._make(array[~mask] for array in self.versions)
        return NodeBatch(versions, self.ids.filter(~mask), _select_labels(self.labels, versions.values))


def _select_labels(labels: dict[int, str], values: Int32Array) -> dict[int, str]:
    return {code: labels[code] for code in np.unique(values).tolist() if code in labels} if labels else {}


class Pairs(NamedTuple):
    """The rows of a pairs file that name both a source and a target."""

    source: Int64Array
    target: Int64Array
    at: Int64Array | None
    context: Int32Array  # A column per `Schema.edge_attributes`; MISSING_VALUE outside the scenario's context.
    label: NDArray[np.bool_] | None = None
    case: Int64Array | None = None  # Rows with the same case number are ranked together.
    baseline: NDArray[np.float64] | None = None
    context_tokens: Int32Array | None = None  # As in `Queries`, for each pair.
    features: Float32Array | None = None  # A column for each of the scenario's `candidate_features`, sorted by name.

    def take_rows(self, rows: Int64Array) -> "Pairs":
        """Return the pairs at the indices in `rows`."""
        return Pairs(*(None if column is None else column[rows] for column in self))  # type: ignore[arg-type]

    def validate_labelled(self, has_timestamps: bool) -> None:
        """Check that the pairs have the columns that training and evaluation require.

        Args:
            has_timestamps: Whether the graph's edges have timestamps.

        Raises:
            AgcnError: If `label` is missing, or if `has_timestamps` is true and `at` is missing.
        """
        if self.label is None:
            raise AgcnError('The table of pairs needs a "label" column: 1 for a link, and 0 for none.')
        if has_timestamps and self.at is None:
            raise AgcnError(
                'The edges have timestamps, so the pairs need an "at" column; without it they would see their labels.'
            )
