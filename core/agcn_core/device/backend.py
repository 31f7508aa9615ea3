"""The operations that differ between devices, and their implementation in host memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agcn_core.graph.adjacency import Graph
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.history.types import Allocator, SamplePlan
from agcn_core.sampler.types import HistoryInputs

DeviceArray = Any
Operation = Callable[[], None]  # It is queued on the backend's stream, and is complete after `synchronize`.


class RowScatter(NamedTuple):
    """The arguments of `Backend.scatter_rows`, all on the device."""

    destination: DeviceArray  # [rows, bytes] of uint8
    rows: DeviceArray  # [capacity, bytes] of uint8
    indices: DeviceArray  # [1 + capacity] of int64: a count, and then each row's index in `destination`.


class Backend(Protocol):
    """One device and one stream. Use it from one thread."""

    name: str

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Allocate device memory, whose content is undefined."""

    def allocate_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocate host memory that `copy` can read and write asynchronously. Its content is undefined."""

    def view(self, buffer: Any, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """View the start of `buffer`, which is a device array, or a torch tensor on the device, that is not empty."""

    def get_address(self, array: Any) -> int:
        """Return the address of a host or device array."""

    def copy(self, destination: Any, source: Any) -> None:
        """Queue a copy between contiguous arrays of one size, on the host or the device."""

    def fill_zeros(self, array: DeviceArray) -> None:
        """Queue the zeroing of `array`."""

    def scatter_rows(self, scatter: RowScatter) -> None:
        """Queue a copy of rows to their indices."""

    def prepare_sampling(
        self, sampler: HistorySampler, graph: Graph, plan: SamplePlan, inputs: HistoryInputs, allocate: Allocator
    ) -> Operation:
        """Return the operation that fills the zeroed `inputs`. Scratch buffers come from `allocate`."""

    def capture(self, operation: Operation) -> Operation:
        """Run `operation`, and return one that repeats its work, on the same addresses, with less overhead."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def get_provider_options(self, max_bytes: int) -> dict[str, str]:
        """Return the options of an ONNX Runtime provider that runs on this stream, in `max_bytes` of memory."""


def count_bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """Return the size of a contiguous array."""
    return math.prod(shape) * np.dtype(dtype).itemsize


def view_host_buffer(buffer: Any, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """View the start of a contiguous host array."""
    return np.ndarray(shape, dtype, np.asarray(buffer).reshape(-1).view(np.uint8).data)


class CpuBackend:
    """Runs everything synchronously, in host memory and with the CPU's driver."""

    name = "cpu"

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return np.zeros(shape, dtype)

    allocate_host = allocate
    view = staticmethod(view_host_buffer)

    def get_address(self, array: NDArray[Any]) -> int:
        return array.ctypes.data

    def copy(self, destination: NDArray[Any], source: NDArray[Any]) -> None:
        destination[...] = source

    def fill_zeros(self, array: NDArray[Any]) -> None:
        array.fill(0)

    def scatter_rows(self, scatter: RowScatter) -> None:
        count = scatter.indices[0]
        scatter.destination[scatter.indices[1 : 1 + count]] = scatter.rows[:count]

    def prepare_sampling(
        self, sampler: HistorySampler, graph: Graph, plan: SamplePlan, inputs: HistoryInputs, allocate: Allocator
    ) -> Operation:
        return partial(sampler.run_plan, graph, plan, inputs)

    def capture(self, operation: Operation) -> Operation:
        operation()
        return operation

    def synchronize(self) -> None:
        pass

    def get_provider_options(self, max_bytes: int) -> dict[str, str]:
        return {}
