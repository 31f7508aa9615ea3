"""Nodes' attributes as terms: a category, a tag or a word, with the column that it is in."""

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array, expand_ranges
from agcn_core.graph.adjacency import NOT_FOUND, Graph


def find_latest_versions(graph: Graph, slots: Int64Array) -> Int64Array:
    """Return the latest version of the node in each of `slots`. Either may be NOT_FOUND."""
    ends = graph.nodes["version_end"][slots].astype(np.int64)
    return np.where((slots != NOT_FOUND) & (ends > graph.nodes["version_start"][slots]), ends - 1, NOT_FOUND)


def read_values(graph: Graph, versions: Int64Array) -> Int32Array:
    """Return the codes of `versions`, with a row of missing values for NOT_FOUND."""
    if not len(graph.version_values):
        return np.zeros((len(versions), graph.version_values.shape[1]), np.int32)
    return np.asarray(graph.version_values[versions] * (versions != NOT_FOUND)[:, None])


def read_tokens(graph: Graph, versions: Int64Array, content_index: int) -> tuple[Int64Array, Int32Array]:
    """Read one content attribute of `versions`.

    Returns:
        For each token, its index in `versions`, in ascending order; and the tokens.
    """
    indices = np.flatnonzero(versions != NOT_FOUND)
    starts = graph.version_content[versions[indices], 0]
    for _ in range(content_index):
        starts += 1 + graph.tokens[starts]
    counts = graph.tokens[starts]
    return indices.repeat(counts), graph.tokens[expand_ranges(starts + 1, counts)]


def pack_terms(column: int, codes: Int32Array) -> Int64Array:
    """Return a 64-bit key for each of one column's `codes`."""
    return column << 32 | codes.view(np.uint32).astype(np.int64)


def compute_term_weights(node_count: int, frequencies: NDArray[np.signedinteger]) -> NDArray[np.float32]:
    """Return the inverse document frequency of terms that `frequencies` of `node_count` nodes have."""
    return np.log((node_count + 1) / frequencies).astype(np.float32)
