"""Triangles of the co-occurrence graph. One has order k for an item when its nearest corner is k hops away.

Each item's own triangles are found once. Those of higher orders are drawn from the own triangles of the items at that
distance, so the work for an item depends on the settings alone, and not on the degree of any hub.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.config.root import TriangleSettings
from agcn_core.item_index.ragged_array import (
    NEIGHBOUR_DTYPE,
    RaggedArray,
    build_ragged_array,
    get_row_slice,
    insert_top_k,
)
from agcn_core.jit.decorators import inline, kernel

TRIANGLE_DTYPE = np.dtype([("a", np.int32), ("b", np.int32), ("c", np.int32), ("score", np.float32)])  # a < b < c
# The state of an item in one search. It is valid only while `root` is the item from which that search started.
_VISIT_DTYPE = np.dtype(
    [("root", np.int32), ("hops", np.int32), ("strength", np.float32), ("neighbour_index", np.int32)]
)
SHARED_CORNER_DISCOUNT = 0.25  # Multiplies a triangle's score for each corner shared with a selected triangle.
POOL_SIZE_FACTOR = 6  # The pool of a higher order stops growing at this multiple of `keep`.


class SearchBuffers(NamedTuple):
    visits: NDArray[Any]  # For each item.
    reached: Int32Array  # The items at the current distance.
    frontier: NDArray[Any]  # The reached items with the greatest strength.
    pair_weights: Float32Array  # [neighbours, neighbours]: the weights among an item's neighbours.
    pool: NDArray[Any]
    gains: Float32Array  # For each triangle of the pool.
    corners: Int32Array  # [3, pool]: a copy in the layout that vector instructions need.


def allocate_search_buffers(item_count: int, settings: TriangleSettings) -> SearchBuffers:
    max_neighbours = settings.neighbours
    pool_size = max(max_neighbours * max_neighbours, (POOL_SIZE_FACTOR + 1) * settings.keep)
    return SearchBuffers(
        visits=np.full(item_count, -1, _VISIT_DTYPE),
        reached=np.zeros(max_neighbours * max_neighbours, np.int32),
        frontier=np.zeros(max_neighbours, NEIGHBOUR_DTYPE),
        pair_weights=np.zeros((max_neighbours, max_neighbours), np.float32),
        pool=np.zeros(pool_size, TRIANGLE_DTYPE),
        gains=np.zeros(pool_size, np.float32),
        corners=np.zeros((3, pool_size), np.int32),
    )


def find_own_triangles(adjacency: RaggedArray, settings: TriangleSettings) -> RaggedArray:
    """Return each item's selected triangles of order 0. A score is the harmonic mean of the three edge weights."""
    item_count = len(adjacency.starts) - 1
    search = allocate_search_buffers(item_count, settings)
    return build_ragged_array(
        item_count, settings.keep, TRIANGLE_DTYPE, lambda *chunk: _find_own_in_chunk(adjacency, search, *chunk)
    )


@kernel
def _find_own_in_chunk(
    adjacency: RaggedArray, search: SearchBuffers, first_item: int, rows: NDArray[Any], counts: Int64Array
) -> None:
    for row in range(len(rows)):
        item = first_item + row
        pool_size = 0
        neighbours = adjacency.rows[get_row_slice(adjacency, item)]
        _fill_pair_weights(adjacency, search, item)
        for i in range(len(neighbours)):
            for j in range(i):
                if search.pair_weights[i, j] > 0:
                    triangle = search.pool[pool_size]
                    x, y = neighbours[i].item, neighbours[j].item
                    triangle.a, triangle.c = min(item, x, y), max(item, x, y)
                    triangle.b = item + x + y - triangle.a - triangle.c
                    inverse_sum = 1 / neighbours[i].weight + 1 / neighbours[j].weight + 1 / search.pair_weights[i, j]
                    triangle.score = 3 / inverse_sum
                    pool_size += 1
        counts[row] = _select_diverse(search, pool_size, rows[row])


@inline
def _fill_pair_weights(adjacency: RaggedArray, search: SearchBuffers, item: int) -> None:
    """Fill `search.pair_weights` for the neighbours of `item`. Two are adjacent if either one lists the other."""
    neighbours = adjacency.rows[get_row_slice(adjacency, item)]
    for i in range(len(neighbours)):
        search.visits[neighbours[i].item].root = item
        search.visits[neighbours[i].item].neighbour_index = i
        search.pair_weights[i, :i] = 0
    for i in range(len(neighbours)):
        for edge in adjacency.rows[get_row_slice(adjacency, neighbours[i].item)]:
            visit = search.visits[edge.item]
            if visit.root == item:
                search.pair_weights[max(i, visit.neighbour_index), min(i, visit.neighbour_index)] = edge.weight


@inline
def find_triangles(
    adjacency: RaggedArray,
    own_triangles: RaggedArray,
    search: SearchBuffers,
    item: int,
    rows: NDArray[Any],
    counts: Int64Array,
) -> None:
    """Write the selected triangles of `item` for each order to `rows[order]`, and their count to `counts[order]`."""
    counts[0] = own_triangles.starts[item + 1] - own_triangles.starts[item]
    for i in range(counts[0]):
        rows[0, i] = own_triangles.rows[own_triangles.starts[item] + i]
    search.visits[item].root, search.visits[item].hops = item, 0
    search.frontier[0].item, search.frontier[0].weight = item, np.inf
    frontier_size = 1
    for order in range(1, len(rows)):
        frontier_size = _advance_frontier(adjacency, search, item, order, frontier_size)
        pool_size = _fill_pool(own_triangles, search, item, order, frontier_size, POOL_SIZE_FACTOR * rows.shape[1])
        counts[order] = _select_diverse(search, pool_size, rows[order])


@inline
def _advance_frontier(adjacency: RaggedArray, search: SearchBuffers, item: int, hops: int, frontier_size: int) -> int:
    """Advance the frontier by one hop. An item's strength is the minimum weight on its best shortest path."""
    reached_count = 0
    for frontier_node in search.frontier[:frontier_size]:
        for edge in adjacency.rows[get_row_slice(adjacency, frontier_node.item)]:
            visit = search.visits[edge.item]
            if visit.root != item:
                visit.root = item
                visit.hops = hops
                visit.strength = 0
                search.reached[reached_count] = edge.item
                reached_count += 1
            if visit.hops == hops:
                visit.strength = max(visit.strength, min(frontier_node.weight, edge.weight))
    frontier_size = 0
    for other in search.reached[:reached_count]:
        frontier_size = insert_top_k(search.frontier, frontier_size, other, search.visits[other].strength)
    return frontier_size


@inline
def _fill_pool(
    own_triangles: RaggedArray, search: SearchBuffers, item: int, order: int, frontier_size: int, max_pool_size: int
) -> int:
    """Collect the triangles of `order` from the frontier, and return their count.

    A score is the harmonic mean of the triangle's own score and the mean strength of its corners.
    """
    pool_size = 0
    for frontier_node in search.frontier[:frontier_size]:
        if pool_size >= max_pool_size:
            break
        for triangle in own_triangles.rows[get_row_slice(own_triangles, frontier_node.item)]:
            total_strength = 0.0
            min_hops = order
            for corner in (triangle.a, triangle.b, triangle.c):
                visit = search.visits[corner]
                if visit.root == item:
                    total_strength += visit.strength
                    min_hops = min(min_hops, visit.hops)
            if min_hops == order:
                search.pool[pool_size] = triangle
                search.pool[pool_size].score = 2 / (1 / triangle.score + 3 / total_strength)
                pool_size += 1
    return pool_size


@inline
def _select_diverse(search: SearchBuffers, pool_size: int, selected: NDArray[Any]) -> int:
    """Greedily select the best triangles of the pool, discounting corners that are already selected."""
    pool, gains = search.pool, search.gains
    first_corners, second_corners, third_corners = search.corners[0], search.corners[1], search.corners[2]
    for i in range(pool_size):
        gains[i], first_corners[i], second_corners[i], third_corners[i] = pool[i].score, pool[i].a, pool[i].b, pool[i].c
    discount = np.float32(SHARED_CORNER_DISCOUNT)
    for count in range(len(selected)):
        best, best_gain = 0, np.float32(-1)
        for i in range(pool_size):
            if gains[i] > best_gain:
                best, best_gain = i, gains[i]
        if best_gain < 0:
            return count
        selected[count] = pool[best]
        a, b, c = pool[best].a, pool[best].b, pool[best].c
        for i in range(pool_size):
            has_first = _is_corner(first_corners[i], a, b, c)
            has_second = _is_corner(second_corners[i], a, b, c)
            has_third = _is_corner(third_corners[i], a, b, c)
            gain = gains[i] * discount if has_first else gains[i]
            gain = gain * discount if has_second else gain
            gain = gain * discount if has_third else gain
            # The pool holds a triangle once for each of its corners on the frontier.
            gains[i] = -np.inf if has_first & has_second & has_third else gain
    return len(selected)


@inline
def _is_corner(item: int, a: int, b: int, c: int) -> bool:
    return (item == a) | (item == b) | (item == c)
