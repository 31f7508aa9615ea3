"""The declaration of the history network's input columns.

A row is a sequence of blocks, as in `features.layout`. Trained models depend on the order of the columns.
"""

from enum import IntEnum
from typing import NamedTuple

from agcn_core.graph.schema import Schema
from agcn_core.sampler.features.layout import (
    ACTIVITY_NAMES,
    GAP_BOUNDS_MS,
    PairFeature,
    find_attribute_columns,
    get_attribute_names,
    lay_out_blocks,
    list_members,
    prefix_names,
)
from agcn_core.sampler.vocabulary import Vocabulary
from agcn_core.timestamps import DAY, SECOND

# The inclusive upper bounds of the bins for the absolute time between a path's last two edges.
GAP_BOUNDS_SECONDS = tuple(bound // SECOND for bound in (*GAP_BOUNDS_MS, 30 * DAY))
GAP_MAGNITUDE_COUNT = len(GAP_BOUNDS_SECONDS) + 1
SHARE_ROW_COUNTS = (32, 128, 512)  # The numbers of a target's newest edges over which shares are computed.
FREQUENT_VALUE_COUNT = 3  # For each attribute, the most frequent values whose share of a target's edges is computed.
RECENT_ROW_COUNT = 128
# The columns of a target for each content attribute, for each such attribute and context, and for each feature.
CONTENT_COLUMNS = ["token_count", "norm", "max_overlap", "recent_overlap"]
CONTEXT_CONTENT_COLUMNS = ["coverage", "overlap"]
FEATURE_COLUMNS = ["present", "quantile", "value"]
LISTED_FEATURE_COLUMNS = ["closeness", "difference"]  # Between a target and a history node that is in its list.


class HistoryFeature(IntEnum):
    """A history node and the source's newest edge to it. "Newest" alone means the source's newest edge of all."""

    present = 0
    is_source = 1
    rank = 2
    edge_age = 3
    gap_to_newest = 4
    is_in_newest_step = 5  # A step is a set of the source's edges with one timestamp.
    steps_to_newest = 6
    repeats = 7
    node_age_at_edge = 8


class PathStat(IntEnum):
    """The fixed columns for one target and one history node.

    A path runs from the history node by its penultimate edge to a middle node, and by its last edge to the target.
    `followed`: the last edge is later than the penultimate edge, in the same session. `recent`: the named edge is among
    its node's newest RECENT_ROW_COUNT. "The edge" is the source's edge to the history node.
    """

    paths = 0
    recent_last = 1
    followed_recent_last = 2
    followed_recent_penultimate = 3
    cosine = 4
    is_target = 5
    # These three tell whether the source could have chosen the target, when it chose the history node.
    target_edges_since_edge = 6
    target_edges_in_session_before_edge = 7
    target_began_after_edge = 8
    age_difference = 9


class HistoryOffsets(NamedTuple):
    """The first column of each block. The prefix of a field is the input that holds the block."""

    source_activity: int
    source_context: int
    source_context_shares: int
    source_means: int
    source_row_type_shares: int
    source_node_numbers: int
    history_edge: int
    history_activity: int
    history_same_as_newest: int
    history_same_as_context: int
    history_edge_numbers: int
    history_row_type: int
    history_node_numbers: int
    target_activity: int
    target_pair: int
    target_repeats: int
    target_shares: int  # The share of the target's edges that match the source's newest edge.
    target_context_shares: int
    target_means: int
    target_row_type_shares: int
    target_node_numbers: int
    target_same_as_source: int
    target_frequent_value_shares: int
    target_planned: int  # This block and `path_stats_planned` are those of `planned_columns`.
    path_stats_fixed: int
    path_stats_gap: int
    path_stats_same: int  # The paper's path unit.
    path_stats_context: int  # The paths whose last edge holds the context's value.
    path_stats_last_row_type: int
    path_stats_same_node_value: int
    path_stats_node_distance: int
    path_stats_planned: int


class HistoryLayout:
    """The names and offsets of the input columns.

    Args:
        schema: The node types, edge types and attributes.
        context: The names of the edge attributes that a request may provide.
        vocabulary: The source of the token columns.
        candidate_features: The names of the numbers that a request may provide for each candidate.
    """

    def __init__(
        self, schema: Schema, context: tuple[str, ...], vocabulary: Vocabulary, candidate_features: tuple[str, ...] = ()
    ) -> None:
        self.attributes = find_attribute_columns(schema, context, vocabulary)
        names = get_attribute_names(schema, self.attributes)
        magnitudes = [str(magnitude) for magnitude in range(GAP_MAGNITUDE_COUNT)]
        shares = prefix_names(names.edge, ["share", "log_share"])
        contents = [names.node[column] for column in schema.node_content_columns]
        contexts = [names.edge[column] for column in schema.edge_content_columns if names.edge[column] in context]
        endpoint_blocks = {
            "context_shares": names.context,
            "means": names.edge_numbers,
            "row_type_shares": names.optional_row_types,
            "node_numbers": names.node_numbers,
        }
        blocks_by_input = {
            "source": {
                "activity": ACTIVITY_NAMES,
                "context": prefix_names(names.context, ["present", "value"]),
                **endpoint_blocks,
            },
            "history": {
                "edge": list_members(HistoryFeature),
                "activity": ACTIVITY_NAMES,
                "same_as_newest": names.edge,
                "same_as_context": names.context,
                "edge_numbers": names.edge_numbers,
                "row_type": names.optional_row_types,
                "node_numbers": names.node_numbers,
            },
            "target": {
                "activity": ACTIVITY_NAMES,
                "pair": list_members(PairFeature)[: PairFeature.history_age],
                "repeats": names.row_types,
                "shares": prefix_names([f"last_{row_count}" for row_count in SHARE_ROW_COUNTS], shares),
                **endpoint_blocks,
                "same_as_source": names.node,
                "frequent_value_shares": prefix_names([str(i) for i in range(FREQUENT_VALUE_COUNT)], names.edge_tokens),
                "planned": [
                    *prefix_names(contents, [*CONTENT_COLUMNS, *prefix_names(contexts, CONTEXT_CONTENT_COLUMNS)]),
                    *prefix_names([*candidate_features], FEATURE_COLUMNS),
                ],
            },
            "path_stats": {
                "fixed": list_members(PathStat),
                "gap": ["0", *prefix_names(["later", "earlier"], magnitudes)],
                "same": [*names.edge, "day"],
                "context": names.context,
                "last_row_type": names.optional_row_types,
                "same_node_value": names.node,
                "node_distance": [names.node[column] for column in self.attributes.node_numbers],
                "planned": [
                    *prefix_names(contents, ["overlap"]),
                    *prefix_names([*candidate_features], LISTED_FEATURE_COLUMNS),
                ],
            },
        }
        self.names = {
            "source_tokens": [*prefix_names(["context"], names.context), *prefix_names(["node"], names.node_tokens)],
            "history_tokens": [*prefix_names(["edge"], names.edge_tokens), *prefix_names(["node"], names.node_tokens)],
            "target_tokens": prefix_names(["node"], names.node_tokens),
        }
        offsets: dict[str, int] = {}
        for input_name, blocks in blocks_by_input.items():
            self.names[input_name], block_starts = lay_out_blocks(blocks)
            offsets |= {f"{input_name}_{block}": start for block, start in block_starts.items()}
        self.offsets = HistoryOffsets(**offsets)
