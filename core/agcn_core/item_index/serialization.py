"""The binary format of an item's index entry in the store. It consists of little-endian cells of 12 bytes:

    header     format u32, and u16 counts of members, of neighbours and of triangles
    members    key i64, weight f32: the item, its neighbours (by descending weight), and the other corners (weight 0)
    triangles  three corners u16 (indices into the members), order u16, score f32

A page of the catalogue is a header and members.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.background import iterate_ahead
from agcn_core.config.root import TriangleSettings
from agcn_core.errors import AgcnError
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.item_index.ragged_array import RaggedArray, get_row_slice, split_into_chunks
from agcn_core.item_index.triangles import TRIANGLE_DTYPE, SearchBuffers, allocate_search_buffers, find_triangles
from agcn_core.jit.decorators import inline, kernel

INDEX_FORMAT = 1
CATALOGUE_PAGE_SIZE = 256
CELL_BYTES = 12
_HEADER_DTYPE = np.dtype(
    [("format", "<u4"), *((name, "<u2") for name in ("members", "neighbours", "triangles", "spare"))]
)
_MEMBER_DTYPE = np.dtype([("key", "<i8"), ("weight", "<f4")])
_TRIANGLE_CELL_DTYPE = np.dtype([*((name, "<u2") for name in ("a", "b", "c", "order")), ("score", "<f4")])
EMPTY_INDEX_ENTRY = np.array([(INDEX_FORMAT, 0, 0, 0, 0)], _HEADER_DTYPE).tobytes()


class IndexCells(NamedTuple):
    """Concatenated index entries, as one view of the same buffer for each cell type."""

    headers: NDArray[Any]
    members: NDArray[Any]
    triangles: NDArray[Any]

    @classmethod
    def from_buffer(cls, content: bytearray) -> Self:
        """Create the views of `content` without copying it."""
        return cls(
            np.frombuffer(content, _HEADER_DTYPE),
            np.frombuffer(content, _MEMBER_DTYPE),
            np.frombuffer(content, _TRIANGLE_CELL_DTYPE),
        )

    @classmethod
    def from_entries(cls, entries: Sequence[bytes]) -> Self:
        """Concatenate `entries`, which must have passed `validate_index_entry`."""
        return cls.from_buffer(bytearray().join(entries))


@inline
def locate_entry(cells: IndexCells, offset: int) -> tuple[slice, slice]:
    """Return the member and triangle slices of the entry at cell `offset`. The next entry starts where they end."""
    triangles_start = offset + 1 + np.int64(cells.headers[offset].members)
    return slice(offset + 1, triangles_start), slice(
        triangles_start, triangles_start + np.int64(cells.headers[offset].triangles)
    )


def validate_index_entry(index_entry: bytes | None) -> bytes:
    """Validate an entry from the store before a kernel reads it, since kernels do not check bounds.

    Args:
        index_entry: The stored bytes, or None if the item has no entry.

    Returns:
        `index_entry`, or EMPTY_INDEX_ENTRY for None.

    Raises:
        AgcnError: If the entry has another format or is corrupt.
    """
    if index_entry is None:
        return EMPTY_INDEX_ENTRY
    if (version := int.from_bytes(index_entry[:4], "little")) != INDEX_FORMAT:
        raise AgcnError(
            f"The stored triangles have format {version}, and this version reads {INDEX_FORMAT}. Run: agcn load"
        )
    if len(index_entry) % CELL_BYTES or not _is_valid_entry(IndexCells.from_entries([index_entry])):
        raise AgcnError("The stored triangles are damaged. Run: agcn load")
    return index_entry


@kernel
def _is_valid_entry(cells: IndexCells) -> bool:
    header = cells.headers[0]
    _, triangles = locate_entry(cells, 0)
    is_valid = triangles.stop == len(cells.headers) and header.neighbours < max(1, header.members)
    for triangle in cells.triangles[triangles]:
        is_valid &= max(triangle.a, triangle.b, triangle.c) < header.members
    return bool(is_valid)


class Triangle(NamedTuple):
    corners: tuple[int, ...]  # Keys. The item itself comes first.
    order: int
    score: float


def read_triangles(index_entry: bytes) -> list[Triangle]:
    """Return the triangles of `index_entry`, sorted by order and then by descending score."""
    keys = read_member_keys(index_entry).tolist()
    rows = np.frombuffer(index_entry, _TRIANGLE_CELL_DTYPE, offset=CELL_BYTES * (1 + len(keys))).tolist()
    triangles = [
        Triangle(tuple(keys[index] for index in sorted(member_indices)), order, score)
        for *member_indices, order, score in rows
    ]
    return sorted(triangles, key=lambda triangle: (triangle.order, -triangle.score))


def read_member_keys(index_entry: bytes) -> Int64Array:
    """Return the node keys of the members of an index entry or a catalogue page."""
    member_count = int(np.frombuffer(index_entry, _HEADER_DTYPE, count=1)["members"][0])
    return np.frombuffer(index_entry, _MEMBER_DTYPE, count=member_count, offset=CELL_BYTES)["key"].copy()


def read_neighbour_cells(index_entry: bytes, max_count: int) -> bytes:
    """Return the member cells of the item's `max_count` highest-weighted neighbours, for `parse_member_cells`."""
    neighbour_count = min(max_count, int(np.frombuffer(index_entry, _HEADER_DTYPE, count=1)["neighbours"][0]))
    return index_entry[2 * CELL_BYTES : (2 + neighbour_count) * CELL_BYTES]  # After the header and the item itself.


def parse_member_cells(content: bytes) -> tuple[Int64Array, Float32Array]:
    """Return the keys and the weights of concatenated member cells."""
    members = np.frombuffer(content, _MEMBER_DTYPE)
    return members["key"].copy(), members["weight"].copy()


def get_catalogue_page_key(node_type: str, page_number: int) -> int:
    """Return the key under which page `page_number` (from 0) of the catalogue of `node_type` is stored."""
    return int(hash_node_ids(f"catalogue of {node_type}", [str(page_number)])[0])


def pack_catalogue(node_type: str, keys: Int64Array) -> Iterator[tuple[int, bytes]]:
    """Yield the key and the bytes of each page of the catalogue that lists `keys`."""
    members = np.zeros(len(keys), _MEMBER_DTYPE)
    members["key"] = keys
    for page_number, start in enumerate(range(0, len(keys), CATALOGUE_PAGE_SIZE)):
        page = members[start : start + CATALOGUE_PAGE_SIZE]
        header = np.array([(INDEX_FORMAT, len(page), 0, 0, 0)], _HEADER_DTYPE)
        yield get_catalogue_page_key(node_type, page_number), header.tobytes() + page.tobytes()


class _EntryBuffers(NamedTuple):
    """Scratch arrays that hold one item's entry before it is written to the cells."""

    triangles: NDArray[Any]  # [orders, keep]
    counts: Int64Array  # For each order.
    members: Int32Array  # Item indices.
    member_indices: Int32Array  # For each item, its index in `members` if it is there.


def pack_items(
    keys: Int64Array, adjacency: RaggedArray, own_triangles: RaggedArray, settings: TriangleSettings
) -> Iterator[tuple[int, bytes]]:
    """Yield the key and the index entry of each item that has a neighbour."""
    search = allocate_search_buffers(len(keys), settings)
    max_cells = 2 + settings.neighbours + 4 * settings.orders * settings.keep
    buffers = _EntryBuffers(
        triangles=np.zeros((settings.orders, settings.keep), TRIANGLE_DTYPE),
        counts=np.zeros(settings.orders, np.int64),
        members=np.zeros(max_cells, np.int32),
        member_indices=np.zeros(len(keys), np.int32),
    )

    def pack_chunk(first_item: int, size: int) -> tuple[Int64Array, bytearray, Int64Array]:
        content, ends = bytearray(CELL_BYTES * size * max_cells), np.zeros(size + 1, np.int64)
        _pack_chunk(keys, adjacency, own_triangles, search, buffers, first_item, IndexCells.from_buffer(content), ends)
        return keys[first_item : first_item + size], content, ends

    for chunk_keys, content, ends in iterate_ahead(starmap(pack_chunk, split_into_chunks(len(keys), max_cells))):
        for key, (start, end) in zip(chunk_keys.tolist(), pairwise(ends.tolist()), strict=True):
            if end > start:
                yield key, bytes(content[CELL_BYTES * start : CELL_BYTES * end])


@kernel
def _pack_chunk(
    keys: Int64Array,
    adjacency: RaggedArray,
    own_triangles: RaggedArray,
    search: SearchBuffers,
    buffers: _EntryBuffers,
    first_item: int,
    cells: IndexCells,
    ends: Int64Array,
) -> None:
    for row in range(len(ends) - 1):
        item = first_item + row
        offset = ends[row]
        neighbours = adjacency.rows[get_row_slice(adjacency, item)]
        if len(neighbours):
            find_triangles(adjacency, own_triangles, search, item, buffers.triangles, buffers.counts)
            header = cells.headers[offset]
            header.format = INDEX_FORMAT
            header.neighbours = len(neighbours)
            header.triangles = buffers.counts.sum()
            header.members = _collect_members(buffers, item, neighbours)
            members, triangles = locate_entry(cells, offset)
            for index, member in enumerate(cells.members[members]):
                member.key = keys[buffers.members[index]]
                member.weight = neighbours[index - 1].weight if 0 < index <= len(neighbours) else 0
            _write_triangles(buffers, cells.triangles[triangles])
            offset = triangles.stop
        ends[row + 1] = offset


@inline
def _collect_members(buffers: _EntryBuffers, item: int, neighbours: NDArray[Any]) -> int:
    count = _add_member(buffers, 0, item)
    for neighbour in neighbours:
        count = _add_member(buffers, count, neighbour.item)
    for order in range(len(buffers.counts)):
        for triangle in buffers.triangles[order, : buffers.counts[order]]:
            for corner in (triangle.a, triangle.b, triangle.c):
                count = _add_member(buffers, count, corner)
    return count


@inline
def _add_member(buffers: _EntryBuffers, count: int, item: int) -> int:
    if buffers.member_indices[item] < count and buffers.members[buffers.member_indices[item]] == item:
        return count
    buffers.member_indices[item] = count
    buffers.members[count] = item
    return count + 1


@inline
def _write_triangles(buffers: _EntryBuffers, cells: NDArray[Any]) -> None:
    offset = 0
    for order in range(len(buffers.counts)):
        for triangle in buffers.triangles[order, : buffers.counts[order]]:
            cell = cells[offset]
            cell.a = buffers.member_indices[triangle.a]
            cell.b = buffers.member_indices[triangle.b]
            cell.c = buffers.member_indices[triangle.c]
            cell.order, cell.score = order, triangle.score
            offset += 1
