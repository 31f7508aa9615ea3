"""The arguments of the history sampler's kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.graph.history import EdgeWindow
from agcn_core.sampler.features.attributes import AttributeEncoder
from agcn_core.sampler.history.layout import HistoryOffsets

Allocator = Callable[[tuple[int, ...], DTypeLike], Any]  # Like `np.zeros`, on any device.


def _build_int64_dtype(*names: str) -> np.dtype[Any]:
    # Without `align`, numba reads a field on a GPU one byte at a time.
    return np.dtype([(name, np.int64) for name in names], align=True)


# A group is a query's targets that see the same source. A target with an untimed edge to the source has its own group,
# in which that edge is masked. Any other query is one group.
GROUP_DTYPE = _build_int64_dtype(
    "query_index",
    "masked_key",  # The source's untimed edges to this node are masked.
    "start",  # The group's range in the grouped order of the pairs.
    "end",
    "history_count",
)
_NODE_FIELDS = ("key", "version", *EdgeWindow._fields)  # `version` is a row of `Graph.version_values`, or NOT_FOUND.
# Those fields are last, since numba treats a record as a subtype of another that it starts with, and warns about it.
SOURCE_DTYPE = _build_int64_dtype("now", "history_count", "history_row_count", "target_count", *_NODE_FIELDS)
HISTORY_NODE_DTYPE = _build_int64_dtype(
    "source_row",  # The source's newest edge to the node, or NOT_FOUND if the node is the source.
    "source_rank",
    "edge_time",  # Of that edge, or the query's `now` if the node is the source.
    *_NODE_FIELDS,
)
TARGET_DTYPE = _build_int64_dtype(*_NODE_FIELDS)
JOIN_ENTRY_DTYPE = np.dtype(
    [
        ("key", np.int64),  # The middle node.
        ("reference_row", np.int64),  # The source's edge on the path.
        ("matches", np.uint32),  # A bit for each attribute in which the penultimate edge matches the source's edge.
        ("day", np.int32),  # The day of both those edges, or NO_DAY.
        ("age", np.int32),  # In seconds, of the penultimate edge.
        ("rank", np.int16),
        ("history_index", np.int16),
    ],
    align=True,
)


class HistoryLimits(NamedTuple):
    cap: int
    includes_source: bool  # The source is history node 0, because paths of length 2 exist.
    max_history_count: int  # The source included.
    has_several_edge_types: bool


class HistoryParameters(NamedTuple):
    limits: HistoryLimits
    offsets: HistoryOffsets
    encoder: AttributeEncoder
    frequent_values: Int32Array  # [FREQUENT_VALUE_COUNT, attributes]
    missing_values: Int32Array  # MISSING_VALUE for each attribute.


class GroupedPairs(NamedTuple):
    groups: NDArray[Any]  # Of GROUP_DTYPE.
    pair_indices: Int64Array  # Into `Queries.targets`, in the order of the groups.


class SamplePlan(NamedTuple):
    """The nodes of Q groups, resolved to their rows. A driver needs no other lookup, so a device needs only the rows.

    Elements beyond a source's `history_count` and `target_count` are padding. So is a source without targets.
    """

    sources: NDArray[Any]  # [Q] of SOURCE_DTYPE
    contexts: Int32Array  # [Q, attributes]
    history_nodes: NDArray[Any]  # [Q, H] of HISTORY_NODE_DTYPE, newest first.
    targets: NDArray[Any]  # [Q, C] of TARGET_DTYPE
    target_columns: Float32Array  # [Q, C, columns]: the last columns of the input `target`.
    path_columns: Float32Array  # [Q, C, H, columns]: the last columns of the input `path_stats`.


class SourceSide(NamedTuple):
    """The part of a group that all of its targets share."""

    key: int
    version: int
    now: int
    window: EdgeWindow
    context: Int32Array
    history_nodes: NDArray[Any]


class JoinTable(NamedTuple):
    """A hash table of the history nodes' rows by neighbour. The entries of one bucket are contiguous."""

    bucket_bounds: Int32Array  # Bucket b holds the entries from element 2b to element 2b + 1.
    entries: NDArray[Any]  # Of JOIN_ENTRY_DTYPE.
