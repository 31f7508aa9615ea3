"""A short list for each item, such as its neighbours, and the functions that build such lists."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.jit.decorators import inline

NEIGHBOUR_DTYPE = np.dtype([("item", np.int32), ("weight", np.float32)])
_MAX_CHUNK_CELLS = 1 << 18


class RaggedArray(NamedTuple):
    starts: Int64Array  # Item i has rows[starts[i] : starts[i + 1]].
    rows: NDArray[Any]


def split_into_chunks(item_count: int, max_length: int) -> Iterator[tuple[int, int]]:
    """Yield the first item and the item count of each chunk, sized so that lists of `max_length` take little memory."""
    size = max(1, _MAX_CHUNK_CELLS // max_length)
    return ((first_item, min(size, item_count - first_item)) for first_item in range(0, item_count, size))


def build_ragged_array(
    item_count: int, max_length: int, dtype: np.dtype[Any], fill_chunk: Callable[[int, NDArray[Any], Int64Array], None]
) -> RaggedArray:
    """Build one list for each item, a chunk at a time.

    `fill_chunk(first_item, rows, counts)` writes the list of item `first_item + i` to `rows[i]`, and its length to
    `counts[i]`.
    """
    counts = np.zeros(item_count + 1, np.int64)
    content = bytearray()
    for first_item, size in split_into_chunks(item_count, max_length):
        rows = np.empty((size, max_length), dtype)
        sizes = counts[first_item + 1 : first_item + 1 + size]
        fill_chunk(first_item, rows, sizes)
        content += rows[np.arange(max_length) < sizes[:, None]].tobytes()
    return RaggedArray(counts.cumsum(), np.frombuffer(content, dtype))


@inline
def get_row_slice(array: RaggedArray, item: int) -> slice:
    return slice(array.starts[item], array.starts[item + 1])


@inline
def insert_top_k(top: NDArray[Any], count: int, item: int, weight: np.float32) -> int:
    """Insert into `top`, sorted by descending weight, and return its new count. The more frequent item wins ties."""
    rank = count
    while rank and ((weight > top[rank - 1].weight) | (weight == top[rank - 1].weight) & (item < top[rank - 1].item)):
        if rank < len(top):
            top[rank] = top[rank - 1]
        rank -= 1
    if rank < len(top):
        top[rank].item, top[rank].weight = item, weight
    return min(count + 1, len(top))
