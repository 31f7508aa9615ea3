"""The declaration of every input column of the subgraph sampler, and of those that the history sampler shares.

Each input row is a sequence of blocks. An enum lists a block's fixed columns, and the schema supplies those that exist
once for each attribute. `BlockOffsets` holds the start of each block, and `FeatureLayout.names` the name of each
column. Trained models depend on the order of the columns, but not on their names.
"""

from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.schema import Attribute, Schema
from agcn_core.sampler.vocabulary import Vocabulary
from agcn_core.timestamps import DAY, HOUR, MINUTE, SECOND

RECENCY_LAGS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)  # For each n, the age of the n-th newest edge.
ACTIVITY_WINDOWS_MS = (5 * MINUTE, HOUR, DAY, 7 * DAY, 30 * DAY)  # For each duration, the edge count within it.
# The bin bounds for the time between a path's last two edges. They apply with both signs.
GAP_BOUNDS_MS = (MINUTE, 5 * MINUTE, 30 * MINUTE, 6 * HOUR, 3 * DAY)
GAP_BIN_COUNT = 2 * len(GAP_BOUNDS_MS) + 3
SESSION_GAP_MS = 30 * MINUTE  # Edges that are closer than this belong to one session.
SESSION_GAP_SECONDS = SESSION_GAP_MS // SECOND
MAX_SHARE_ROWS = 256  # The number of a node's newest edges over which shares are computed.
MAX_MEAN_ROWS = 32  # The number of a node's newest edges over which numeric attributes are averaged.
DEGREE_BIN_COUNT = 8  # The bounds are powers of 3.
OVERLAP_BIN_COUNT = 5  # The bounds are powers of 2.


class ActivityFeature(IntEnum):
    """The activity of one node. The columns for RECENCY_LAGS and ACTIVITY_WINDOWS_MS follow."""

    has_edges = 0
    degree = 1
    age = 2


class PairFeature(IntEnum):
    """Scalar features that relate the source's history to the target's."""

    has_repeats = 0
    last_repeat_age = 1
    first_repeat_age = 2
    target_edges_since_source = 3  # "Source" is the time of the source's newest edge, here and in the next.
    target_edges_in_hour_before_source = 4
    source_edges_since_target_began = 5
    source_sessions_since_target_began = 6
    target_began_after_source = 7
    history_age = 8
    adamic_adar = 9
    resource_allocation = 10
    vector_cosine = 11
    history_degree = 12


class PathTimingFeature(IntEnum):
    """Counts over the last two edges of one PathClass. The gap bins follow, then the attribute and day matches.

    `followed`: the last edge is later than the penultimate edge, in the same session. `preceded`: it is earlier.
    Each of these counts only the paths whose named edge has a recency rank below the number.
    """

    paths = 0
    followed_last_32 = 1
    followed_last_128 = 2
    followed_penultimate_32 = 3
    followed_penultimate_128 = 4
    preceded_penultimate_128 = 5
    compared_paths = 6


class PathClass(IntEnum):
    """Paths of length 2, and paths of length 3 through the newest history node or through an older one."""

    length_2 = 0
    via_newest = 1
    via_older = 2


class Pooling(IntEnum):
    """Weightings of the history nodes."""

    newest = 0
    last_session = 1
    by_rank = 2
    uniform = 3


class SimilaritySignal(IntEnum):
    """The similarities between a history node and the target that each Pooling averages."""

    cosine = 0
    same_session = 1
    followed = 2


class PathFeature(IntEnum):
    """One path. The matches of its first two and last two edges follow, then context, numbers and row types."""

    present = 0
    length_3 = 1
    first_age = 2
    last_age = 3
    first_gap = 4
    last_gap = 5
    absolute_last_gap = 6
    first_rank = 7
    last_rank = 8
    neighbour_degree = 9
    overlap = 10
    history_path_count = 11
    history_cosine = 12
    history_same_session = 13
    history_followed = 14


class NodeFeature(IntEnum):
    """A node of the subgraph: its activity, then its distance labels. Its type and numeric attributes follow."""

    degree = 0
    idle = 1  # The age of its newest edge.
    is_source = 2
    source_distance_1 = 3
    source_distance_2 = 4
    is_target = 5
    target_distance_1 = 6
    target_distance_2 = 7


class EdgeFeature(IntEnum):
    """An edge of the subgraph. Its row type and numeric attributes follow."""

    age = 0


# numba cannot take the length of an enum.
ACTIVITY_FEATURE_COUNT = len(ActivityFeature)
PATH_TIMING_FEATURE_COUNT = len(PathTimingFeature)
PATH_FEATURE_COUNT = len(PathFeature)
NODE_FEATURE_COUNT = len(NodeFeature)
EDGE_FEATURE_COUNT = len(EdgeFeature)
POOLING_COUNT = len(Pooling)
SIGNAL_COUNT = len(SimilaritySignal)


class BlockOffsets(NamedTuple):
    """The first column of each block of `pair`. The blocks before `source` hold counts, and are log-scaled together."""

    path_sums: int  # The paper's path unit.
    path_timing: int
    overlaps: int  # A histogram of the target's neighbours by their number of adjacent history nodes.
    common_neighbour_degrees: int
    repeat_row_types: int
    context_paths: int
    source: int  # This block and the next two hold ActivityFeature columns.
    newest_neighbour: int
    target: int
    pair: int
    pooled_similarity: int
    value_shares: int  # The share of the target's edges that match the source's newest edge.
    context: int
    row_type_shares: int
    means: int
    node_matches: int
    node_numbers: int
    vectors: int


class AttributeColumns(NamedTuple):
    """The columns of `Graph.values` and `Graph.version_values` that feed each group of inputs."""

    edge_numbers: Int64Array
    edge_tokens: Int64Array
    node_numbers: Int64Array
    node_tokens: Int64Array
    context: Int64Array


def list_members(enum: type[IntEnum]) -> list[str]:
    return [member.name for member in enum]


def prefix_names(prefixes: list[str], names: list[str]) -> list[str]:
    return [f"{prefix}.{name}" for prefix in prefixes for name in names]


def lay_out_blocks(blocks: dict[str, list[str]]) -> tuple[list[str], dict[str, int]]:
    """Return the column names of a row that consists of `blocks`, and the first column of each block."""
    names = [f"{block}.{name}" for block, columns in blocks.items() for name in columns]
    return names, dict(zip(blocks, accumulate(map(len, blocks.values()), initial=0), strict=False))


def _find_number_columns(attributes: tuple[Attribute, ...]) -> Int64Array:
    return np.flatnonzero([attribute.kind == "number" for attribute in attributes])


class AttributeNames(NamedTuple):
    """The names of the columns that exist once for each attribute or row type."""

    edge: list[str]
    node: list[str]
    context: list[str]
    edge_numbers: list[str]
    edge_tokens: list[str]
    node_numbers: list[str]  # Two for each attribute.
    node_tokens: list[str]
    row_types: list[str]
    optional_row_types: list[str]  # Empty if there is only one edge type.


ACTIVITY_NAMES = [
    *list_members(ActivityFeature),
    *(f"lag_{lag}" for lag in RECENCY_LAGS),
    *(f"within_{duration // MINUTE}m" for duration in ACTIVITY_WINDOWS_MS),
]


def find_attribute_columns(schema: Schema, context: tuple[str, ...], vocabulary: Vocabulary) -> AttributeColumns:
    """Find the attributes that are numbers, that have tokens in `vocabulary`, and that `context` names."""
    token_columns = vocabulary.get_token_columns()
    edge_count, node_count = len(schema.edge_attributes), len(schema.node_attributes)
    return AttributeColumns(
        edge_numbers=_find_number_columns(schema.edge_attributes),
        edge_tokens=np.intersect1d(token_columns, np.arange(edge_count)),
        node_numbers=_find_number_columns(schema.node_attributes),
        node_tokens=np.intersect1d(token_columns - edge_count, np.arange(node_count)),
        context=np.flatnonzero([attribute.name in context for attribute in schema.edge_attributes]),
    )


def get_attribute_names(schema: Schema, columns: AttributeColumns) -> AttributeNames:
    """Return the names of `columns`, and of the row types."""
    edge = [attribute.name for attribute in schema.edge_attributes]
    node = [attribute.name for attribute in schema.node_attributes]
    row_types = [f"{edge_type.name}{direction}" for edge_type in schema.edges for direction in (">", "<")]
    return AttributeNames(
        edge=edge,
        node=node,
        context=[edge[column] for column in columns.context],
        edge_numbers=[edge[column] for column in columns.edge_numbers],
        edge_tokens=[edge[column] for column in columns.edge_tokens],
        node_numbers=prefix_names([node[column] for column in columns.node_numbers], ["present", "value"]),
        node_tokens=[node[column] for column in columns.node_tokens],
        row_types=row_types,
        optional_row_types=row_types if len(schema.edges) > 1 else [],
    )


class FeatureLayout:
    """The names and offsets of the input columns.

    Args:
        schema: The node types, edge types and attributes.
        context: The names of the edge attributes that a request may provide.
        vocabulary: The source of the token columns and of the vector size.
    """

    def __init__(self, schema: Schema, context: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self.attributes = find_attribute_columns(schema, context, vocabulary)
        names = get_attribute_names(schema, self.attributes)
        endpoints = ["source", "target"]
        compared_names = [*names.edge, "day"]
        matches = prefix_names(["same"], compared_names)
        path_timing = [*list_members(PathTimingFeature), *(f"gap_{i}" for i in range(GAP_BIN_COUNT)), *matches]
        blocks = {
            "path_sums": ["length_1.paths", *prefix_names(["length_2", "length_3"], ["paths", *matches])],
            "path_timing": prefix_names(list_members(PathClass), path_timing),
            "overlaps": [str(2**i) for i in range(OVERLAP_BIN_COUNT)],
            "common_neighbour_degrees": [str(3**i) for i in range(DEGREE_BIN_COUNT)],
            "repeat_row_types": names.row_types,
            "context_paths": names.context,
            "source": ACTIVITY_NAMES,
            "newest_neighbour": ACTIVITY_NAMES,
            "target": ACTIVITY_NAMES,
            "pair": list_members(PairFeature),
            "pooled_similarity": prefix_names(list_members(Pooling), list_members(SimilaritySignal)),
            "value_shares": prefix_names(names.edge, ["share", "log_share"]),
            "context": prefix_names(names.context, ["present", "value", "source_share", "target_share"]),
            "row_type_shares": prefix_names(endpoints, names.optional_row_types),
            "means": prefix_names(endpoints, names.edge_numbers),
            "node_matches": prefix_names(names.node, ["source", "newest", "history"]),
            "node_numbers": prefix_names([*endpoints, "history"], names.node_numbers),
            "vectors": prefix_names(["product", *endpoints], [str(i) for i in range(vocabulary.vectors.shape[1])]),
        }
        pair_names, block_starts = lay_out_blocks(blocks)
        self.offsets = BlockOffsets(**block_starts)
        path_edge = [*prefix_names(["context"], names.context), *names.edge_numbers, *names.optional_row_types]
        self.names = {
            "pair": pair_names,
            "pair_tokens": [
                *prefix_names(["newest"], names.edge_tokens),
                *prefix_names(["context"], names.context),
                *prefix_names(endpoints, names.node_tokens),
            ],
            "paths": [
                *list_members(PathFeature),
                *prefix_names(["first_same", "last_same"], compared_names),
                *prefix_names(["first", "last"], path_edge),
            ],
            "nodes": [*list_members(NodeFeature), *schema.types, *names.node_numbers],
            "node_tokens": names.node_tokens,
            "edges": [*list_members(EdgeFeature), *names.row_types, *names.edge_numbers],
            "edge_tokens": names.edge_tokens,
        }
