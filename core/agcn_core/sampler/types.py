"""The arguments of the sampler's kernels: queries, parameters, scratch buffers and outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import NO_KEYS, Float32Array, Int32Array, Int64Array
from agcn_core.graph.history import NULL_KEY, EdgeWindow, TimeContext
from agcn_core.sampler.features.attributes import AttributeEncoder
from agcn_core.sampler.features.layout import BlockOffsets
from agcn_core.sampler.vocabulary import KeyIndex
from agcn_core.timestamps import MAX_TIMESTAMP

QUERY_DTYPE = np.dtype(
    [
        ("source", np.int64),
        ("cutoff", np.int64),  # Only edges strictly before this timestamp are visible.
        ("now", np.int64),
        ("end", np.int64),  # The query's end offset in `Queries.targets`. It starts at the previous query's end.
        # In an untimed log, training masks the edges from the source, and from the targets, to these nodes.
        ("source_ignores", np.int64),
        ("targets_ignore", np.int64),
        ("source_alias", np.int64),  # Unless it is NULL_KEY, other records have this key for the source.
        ("listed_end", np.int64),  # Like `end`, in `Queries.listed_keys`.
        ("hides_target_edges", np.int64),  # If not 0, each target that has attributes is read without edges.
        ("attribute_dropout_seed", np.int64),  # If not 0, it selects a fifth of the nodes to read without attributes.
    ]
)
NO_CONTEXT_TOKENS = np.zeros((0, 0, 0), np.int32)
NO_FEATURES = np.zeros((0, 0), np.float32)


class Queries(NamedTuple):
    """A batch of sources, each with a timestamp, a context and a contiguous range of `targets`."""

    headers: NDArray[Any]  # [queries] of QUERY_DTYPE
    context: Int32Array  # [queries, edge attributes]
    targets: Int64Array
    # [queries, `Schema.edge_content_columns`, tokens], padded with zeros. It counts only where `context` has a value.
    context_tokens: Int32Array = NO_CONTEXT_TOKENS
    features: Float32Array = NO_FEATURES  # [targets, candidate features], with NaN for a missing value.
    # The caller's whole lists, of which `targets` may be a part, with their features.
    listed_keys: Int64Array = NO_KEYS
    listed_features: Float32Array = NO_FEATURES

    @classmethod
    def from_single_source(
        cls,
        source: int,
        targets: Int64Array,
        at: int | None,
        now: int,
        context: Int32Array,
        source_alias: int = NULL_KEY,
    ) -> "Queries":
        """Build a batch of one query.

        Args:
            source: The source's node key.
            targets: The targets' node keys.
            at: The cutoff, from which ages are also measured. None makes every edge visible.
            now: The timestamp from which ages are measured if `at` is None.
            context: One value code for each edge attribute.
            source_alias: The key of the node that the record of `source` extends, if there is one.
        """
        cutoff, now = (MAX_TIMESTAMP, now) if at is None else (at, at)
        headers = np.array(
            [(source, cutoff, now, len(targets), NULL_KEY, NULL_KEY, source_alias, 0, 0, 0)], QUERY_DTYPE
        )
        return cls(headers, context[None], targets)

    def with_features(
        self, features: Float32Array, listed_keys: Int64Array, listed_features: Float32Array
    ) -> "Queries":
        """Set these fields of a batch of one query."""
        self.headers["listed_end"] = len(listed_keys)
        return self._replace(features=features, listed_keys=listed_keys, listed_features=listed_features)

    def with_missing_features(self, feature_count: int) -> "Queries":
        """Give each target of a batch of one query `feature_count` missing features, and no list."""
        features = np.full((len(self.targets), feature_count), np.nan, np.float32)
        return self.with_features(features, NO_KEYS, features[:0])

    @classmethod
    def concatenate(cls, parts: Sequence["Queries"]) -> "Queries":
        """Join batches of one query each. All or none have `context_tokens`, and likewise `features`."""
        if len(parts) == 1:
            return parts[0]
        # NumPy's own concatenation compares the fields of every part's dtype, which takes far longer.
        headers = np.frombuffer(bytearray().join([part.headers.tobytes() for part in parts]), QUERY_DTYPE)
        headers["end"], headers["listed_end"] = headers["end"].cumsum(), headers["listed_end"].cumsum()
        _, *columns = zip(*parts, strict=True)
        return cls(headers, *(np.concatenate(arrays) for arrays in columns))


class NetworkInputs(NamedTuple):
    """A subgraph network's inputs for B pairs. `FeatureLayout.names` names the last axis of the first seven."""

    pair: Float32Array  # [B, columns]
    pair_tokens: Int32Array  # [B, columns]
    paths: Float32Array  # [B, P, columns]
    nodes: Float32Array  # [B, N, columns]; node 0 is the source and node 1 the target.
    node_tokens: Int32Array  # [B, N, columns]
    edges: Float32Array  # [B, E, columns]
    edge_tokens: Int32Array  # [B, E, columns]
    senders: Float32Array  # [B, 2E, N], one-hot: message e follows edge e, and message E + e is its reverse.
    receivers: Float32Array  # [B, N, 2E], one-hot.


def concatenate_inputs(parts: Sequence[NetworkInputs]) -> NetworkInputs:
    """Join inputs along their first axis. A single part is not copied."""
    return parts[0] if len(parts) == 1 else NetworkInputs(*map(np.concatenate, zip(*parts, strict=True)))


class HistoryInputs(NamedTuple):
    """The history network's inputs for Q queries, each padded to H history nodes and C targets.

    `HistoryLayout.names` names the last axis of each.
    """

    source: Float32Array  # [Q, columns]
    source_tokens: Int32Array  # [Q, columns]
    history: Float32Array  # [Q, H, columns]; a padding row is all zeros.
    history_tokens: Int32Array  # [Q, H, columns]
    target: Float32Array  # [Q, C, columns]
    target_tokens: Int32Array  # [Q, C, columns]
    path_stats: Float32Array  # [Q, C, H, columns]


AnyInputs = NetworkInputs | HistoryInputs


class InputBlock(NamedTuple):
    """The inputs of one run of a network."""

    inputs: AnyInputs
    pair_indices: Int64Array  # In the shape of the logits: the index of each logit's pair, or NOT_FOUND for padding.


def get_logit_order(blocks: Sequence[InputBlock]) -> Int64Array:
    """Return, for each pair, the position of its logit in the flattened and concatenated logits of `blocks`."""
    pair_indices = np.concatenate([block.pair_indices for block in blocks], None)
    order = pair_indices.argsort(kind="stable")
    return order[np.count_nonzero(pair_indices < 0) :]


class SamplerLimits(NamedTuple):
    cap: int
    hops: int
    fanout: int
    max_3_hop_paths: int  # The setting `sampler.walks`.
    has_2_hop_paths: bool  # The schema allows paths of length 2 from the source to the target.
    has_3_hop_paths: bool  # The schema allows paths of length 3.
    reads_common_neighbours: bool  # The records of common neighbours are read.
    has_format_1_masking: bool
    source_type: int
    target_type: int
    row_type_count: int
    node_type_count: int


class SamplerParameters(NamedTuple):
    limits: SamplerLimits
    offsets: BlockOffsets
    encoder: AttributeEncoder
    neighbour_types: Int64Array  # The neighbour's node type for each row type.
    item_index: KeyIndex  # From a node key to its row of `item_vectors`.
    item_vectors: Float32Array


class NodePair(NamedTuple):
    time_context: TimeContext
    source_key: int
    target_key: int
    source: EdgeWindow
    target: EdgeWindow


ENUMERATED_PATH_DTYPE = np.dtype(
    [
        ("first_row", np.int64),  # The source's row.
        ("middle_row", np.int64),  # The history node's row, or NOT_FOUND for length 2.
        ("last_row", np.int64),  # The target's row.
        ("entry_index", np.int64),  # The target's neighbour, in `SourceIndex.entries`.
        ("history_index", np.int64),  # In `SourceIndex.history_nodes`, or NOT_FOUND for length 2.
        ("first_rank", np.int64),  # The recency rank of `first_row` for length 2, and `history_index` for length 3.
        ("last_rank", np.int64),
        ("neighbour_degree", np.int64),  # Of the source's neighbour, or 0 if its record is not read.
    ]
)
HISTORY_PATH_STATS_DTYPE = np.dtype(
    [(name, np.float32) for name in ("path_count", "same_session", "followed", "cosine")]
)
SUBGRAPH_NODE_DTYPE = np.dtype(
    [(name, np.int64) for name in ("key", "type", "target_row", "slot", "degree", "last_time")]
)


class ScratchBuffers(NamedTuple):
    source_features: Float32Array  # The columns of `pair` that are equal for all targets of a source.
    source_tokens: Int32Array
    pooling_weights: Float32Array  # [poolings, history nodes]
    history_versions: Int64Array  # Each history node's row of `Graph.version_values`.
    profiles: Float32Array  # [2, vector size]: the source's and the target's.
    comparison: Int32Array  # [3, edge attributes]: the source's newest values, the context, and match counts.
    history_path_stats: NDArray[Any]  # For each history node, the statistics of its paths to the target.
    hit_history_masks: Int64Array  # For each of `SourceIndex.hits`, the adjacent history nodes other than the target.
    path_timings: Int32Array  # [PathClass, TimingField, path]
    paths: NDArray[Any]  # Of ENUMERATED_PATH_DTYPE.
    selected_paths: Int64Array  # Indices into `paths`.
    subgraph_nodes: NDArray[Any]
    adjacency: NDArray[np.bool_]  # [N, N]
