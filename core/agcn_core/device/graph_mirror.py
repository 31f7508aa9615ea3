"""A copy on the device of the arrays of a graph that the drivers read. It is updated by row."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.device.backend import Backend, RowScatter, count_bytes, view_host_buffer
from agcn_core.graph.adjacency import ROW_ARRAYS, Graph

_STAGED_ROWS = 4096  # Each transfer copies this many, so that it can be captured once.


class RowChanges(NamedTuple):
    """Rows of some arrays of a graph, copied so that the graph may change meanwhile."""

    indices: Int64Array
    arrays: list[NDArray[Any]]


class _MirroredArrays:
    """Arrays of one length on the device, and the staging buffers through which their rows are replaced."""

    def __init__(self, backend: Backend, graph: Graph, names: Iterable[str]) -> None:
        self._backend = backend
        self._host_arrays = {name: getattr(graph, name) for name in names}
        self.arrays = {name: backend.allocate(array.shape, array.dtype) for name, array in self._host_arrays.items()}
        self._host_arrays = {name: array for name, array in self._host_arrays.items() if array.size}
        self._staged_indices = backend.allocate_host((1 + _STAGED_ROWS,), np.int64)
        self._staged_indices[0] = 0
        indices = backend.allocate(self._staged_indices.shape, np.int64)
        self._staged_rows, copies, scatters = [], [(indices, self._staged_indices)], []
        for name, array in self._host_arrays.items():
            row_bytes = count_bytes(array.shape[1:], array.dtype)
            staged_bytes = backend.allocate_host((_STAGED_ROWS, row_bytes), np.uint8)
            self._staged_rows.append(view_host_buffer(staged_bytes, (_STAGED_ROWS, *array.shape[1:]), array.dtype))
            destination = backend.view(self.arrays[name], (len(array), row_bytes), np.uint8)
            scatters.append(RowScatter(destination, backend.allocate(staged_bytes.shape, np.uint8), indices))
            copies.append((scatters[-1].rows, staged_bytes))

        def transfer() -> None:
            for destination, source in copies:
                backend.copy(destination, source)
            for scatter in scatters:
                backend.scatter_rows(scatter)

        self._transfer = backend.capture(transfer)

    def read_changes(self, indices: Int64Array) -> RowChanges:
        return RowChanges(indices, [array[indices] for array in self._host_arrays.values()])

    def apply_changes(self, changes: RowChanges) -> None:
        for start in range(0, len(changes.indices) if changes.arrays else 0, _STAGED_ROWS):
            self._backend.synchronize()  # The previous transfer may still be reading the staging buffers.
            indices = changes.indices[start : start + _STAGED_ROWS]
            self._staged_indices[0] = len(indices)
            self._staged_indices[1 : 1 + len(indices)] = indices
            for staged_rows, rows in zip(self._staged_rows, changes.arrays, strict=True):
                staged_rows[: len(indices)] = rows[start : start + _STAGED_ROWS]
            self._transfer()


class GraphChanges(NamedTuple):
    rows: RowChanges
    versions: RowChanges


class GraphMirror:
    """The rows and the node attributes of `host_graph` on a device, at the same indices. They start undefined.

    Attributes:
        graph: The device's arrays. It has no nodes, since a `SamplePlan` holds all that a driver needs of them.
    """

    def __init__(self, backend: Backend, host_graph: Graph) -> None:
        self._rows = _MirroredArrays(backend, host_graph, ROW_ARRAYS)
        self._versions = _MirroredArrays(backend, host_graph, ["version_values"])
        self.graph = host_graph._replace(**_allocate_unused_arrays(backend, host_graph))._replace(
            **self._rows.arrays, **self._versions.arrays
        )

    def read_changes(self, rows: Int64Array, versions: Int64Array) -> GraphChanges:
        """Copy rows and node versions of the host's graph. It does not use the device."""
        return GraphChanges(self._rows.read_changes(rows), self._versions.read_changes(versions))

    def apply_changes(self, changes: GraphChanges) -> None:
        """Queue the transfer of `changes`."""
        self._rows.apply_changes(changes.rows)
        self._versions.apply_changes(changes.versions)


def _allocate_unused_arrays(backend: Backend, host_graph: Graph) -> dict[str, Any]:
    names = ("table", "nodes", "version_time", "version_content", "tokens", "context_tokens")
    arrays = {name: getattr(host_graph, name) for name in names}
    return {name: backend.allocate((0, *array.shape[1:]), array.dtype) for name, array in arrays.items()}


def upload_graph(backend: Backend, host_graph: Graph) -> Graph:
    """Return a copy on the device of a graph that does not change, in the form of `GraphMirror.graph`."""
    arrays = _allocate_unused_arrays(backend, host_graph)
    for name in (*ROW_ARRAYS, "version_values"):
        host_array = getattr(host_graph, name)
        arrays[name] = backend.allocate(host_array.shape, host_array.dtype)
        backend.copy(arrays[name], host_array)
    backend.synchronize()
    return host_graph._replace(**arrays)
