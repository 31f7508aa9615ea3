"""Embeddings of frequent items, from their neighbours. Any other item, such as a new one, gets the zero vector."""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from agcn_core.arrays import Float32Array, Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.schema import Schema

MIN_EDGES = 5
MAX_ITEMS = 100_000


def fit_item_vectors(schema: Schema, graph: Graph, before: int, dimension: int) -> tuple[Int64Array, Float32Array]:
    """Fit unit vectors of `dimension` by a truncated SVD of the edges earlier than the timestamp `before`.

    Returns the keys of the frequent items, and their vectors after a first row of zeros.
    """
    no_vectors = np.empty(0, np.int64), np.zeros((1, 0), np.float32)
    if dimension == 0 or "item" not in schema.types:
        return no_vectors
    item_type = schema.types.index("item")
    is_item_row_type = np.array([owner_type == item_type for owner_type, _ in schema.row_types])
    rows = np.flatnonzero(is_item_row_type[graph.row_type] & (graph.time < before))
    owners = np.searchsorted(graph.nodes["start"], rows, "right") - 1
    degrees = np.bincount(owners, minlength=len(graph.nodes))
    slots = np.argsort(-degrees, kind="stable")[: min(MAX_ITEMS, np.sum(degrees >= MIN_EDGES))]
    matrix_rows = np.full(len(graph.nodes), NOT_FOUND)
    matrix_rows[slots] = np.arange(len(slots))
    if len(slots) <= 2 * dimension:
        return no_vectors
    is_frequent = matrix_rows[owners] != NOT_FOUND
    columns = np.unique(graph.neighbour[rows[is_frequent]], return_inverse=True)[1]
    coordinates = matrix_rows[owners[is_frequent]], columns
    matrix = sparse.csr_array((np.ones(len(columns), np.float32), coordinates)).sign()
    matrix = matrix.multiply(matrix.sum(axis=1)[:, None] ** -0.5).multiply(matrix.sum(axis=0) ** -0.5).tocsr()
    # With this normalisation, the first component only encodes the degrees.
    vectors = randomized_svd(matrix, dimension + 1, n_iter=8, random_state=0)[0][:, 1:]
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    return graph.nodes["key"][slots], np.vstack([np.zeros(dimension), vectors]).astype(np.float32)
