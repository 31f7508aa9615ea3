"""Counting a node's rows that hold given attribute values, with the vector instructions of a CPU."""

from agcn_core.arrays import Int32Array
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.graph.history import EdgeWindow
from agcn_core.jit.decorators import inline
from agcn_core.jit.vectors import add_equal_counts


@inline
def count_matching_rows(
    graph: Graph, window: EdgeWindow, first_rank: int, end_rank: int, values: Int32Array, match_counts: Int32Array
) -> None:
    """Count, by attribute, the rows in a range of ranks that hold `values`. A missing value matches nothing."""
    end_rank = min(window.size, end_rank)
    match_counts[:] = 0
    unmasked_rank_count, older_end = window.end - window.masked_end, window.end - window.masked_count
    newer_start = window.end - min(end_rank, unmasked_rank_count)
    add_equal_counts(graph.values, newer_start, window.end - first_rank, values, match_counts)
    if end_rank > unmasked_rank_count:
        older_rank = max(first_rank, unmasked_rank_count)
        add_equal_counts(graph.values, older_end - end_rank, older_end - older_rank, values, match_counts)
    for column in range(len(values)):
        match_counts[column] *= values[column] != MISSING_VALUE
