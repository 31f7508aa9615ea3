"""The backend for the first visible CUDA device. It needs numba-cuda."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numpy.typing import DTypeLike, NDArray

from agcn_core.device.backend import DeviceArray, Operation, RowScatter, count_bytes, view_host_buffer
from agcn_core.device.cuda_scatter import list_scatter_launches
from agcn_core.graph.adjacency import Graph
from agcn_core.sampler.history.cuda_driver import BLOCK_SIZE, KernelLaunch, allocate_cuda_buffers, list_launches
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.history.types import Allocator, HistoryParameters, SamplePlan
from agcn_core.sampler.types import HistoryInputs


def _call_driver(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call a function of the CUDA driver, and return its first result, if it has one."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


class CudaBackend:
    """See `Backend`. With `uses_default_stream` its work is ordered with torch's, and cannot be captured."""

    name = "cuda"

    def __init__(self, uses_default_stream: bool = False) -> None:
        cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False  # One small request cannot fill a GPU.
        self._stream = cuda.default_stream() if uses_default_stream else cuda.stream()
        self._stream_handle = int(self._stream.handle)
        self._device_params = weakref.WeakKeyDictionary[HistorySampler, HistoryParameters]()

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        return self.view(cuda.device_array(max(count_bytes(shape, dtype), 1), np.uint8), shape, dtype)

    def allocate_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return view_host_buffer(cuda.pinned_array(max(count_bytes(shape, dtype), 1), np.uint8), shape, dtype)

    def view(self, buffer: Any, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        memory = (buffer if isinstance(buffer, DeviceNDArray) else cuda.as_cuda_array(buffer, sync=False)).gpu_data
        strides = [count_bytes(tuple(max(size, 1) for size in shape[axis + 1 :]), dtype) for axis in range(len(shape))]
        array = DeviceNDArray(shape, strides, dtype, gpu_data=memory)
        array.gpu_data = memory  # numba gives an empty array a null address, which it passes to a launch as None.
        return array

    def get_address(self, array: Any) -> int:
        return int(array.ctypes.data if isinstance(array, np.ndarray) else array.device_ctypes_pointer.value)

    def copy(self, destination: Any, source: Any) -> None:
        if not source.nbytes:
            return
        function = driver.cuMemcpyHtoDAsync if isinstance(source, np.ndarray) else driver.cuMemcpyDtoHAsync
        addresses = self.get_address(destination), self.get_address(source)
        _call_driver(function, *addresses, source.nbytes, self._stream_handle)

    def fill_zeros(self, array: DeviceArray) -> None:
        if array.nbytes:
            _call_driver(driver.cuMemsetD8Async, self.get_address(array), 0, array.nbytes, self._stream_handle)

    def scatter_rows(self, scatter: RowScatter) -> None:
        self._launch_kernels(list_scatter_launches(scatter))

    def prepare_sampling(
        self, sampler: HistorySampler, graph: Graph, plan: SamplePlan, inputs: HistoryInputs, allocate: Allocator
    ) -> Operation:
        if sampler not in self._device_params:
            self._device_params[sampler] = self._upload_arrays(sampler.params)
        buffers = allocate_cuda_buffers(sampler.params, inputs, allocate)
        launches = list_launches(graph, self._device_params[sampler], plan, buffers, inputs)

        def sample() -> None:
            for buffer in buffers:
                if buffer is not buffers.entries:
                    self.fill_zeros(buffer)
            self._launch_kernels(launches)

        return sample

    def _upload_arrays(self, value: Any) -> Any:
        """Return `value` with each array in it, at any depth of named tuples, on the device."""
        if isinstance(value, tuple):
            return type(value)(*map(self._upload_arrays, value))
        if not isinstance(value, np.ndarray):
            return value
        array, contiguous_value = self.allocate(value.shape, value.dtype), np.ascontiguousarray(value)
        self.copy(array, contiguous_value)
        self.synchronize()
        return array

    def _launch_kernels(self, launches: list[KernelLaunch]) -> None:
        for kernel, grid, arguments in launches:
            kernel[grid, BLOCK_SIZE, self._stream](*arguments)

    def capture(self, operation: Operation) -> Operation:
        operation()  # Compiles and loads its kernels, which a capture does not allow.
        self.synchronize()
        with cuda.defer_cleanup():  # Nor does it allow freeing memory.
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            _call_driver(driver.cuStreamBeginCapture, self._stream_handle, mode)
            operation()
            graph = _call_driver(driver.cuStreamEndCapture, self._stream_handle)
        executable = _call_driver(driver.cuGraphInstantiate, graph, 0)
        _call_driver(driver.cuGraphDestroy, graph)

        # The graph holds only addresses, so this function keeps `operation`, and with it the arrays, alive.
        def replay(_captured: Operation = operation) -> None:
            _call_driver(driver.cuGraphLaunch, executable, self._stream_handle)

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def synchronize(self) -> None:
        _call_driver(driver.cuStreamSynchronize, self._stream_handle)

    def get_provider_options(self, max_bytes: int) -> dict[str, str]:
        return {
            "user_compute_stream": str(self._stream_handle),
            "enable_cuda_graph": "1",
            "gpu_mem_limit": str(max_bytes),
            "arena_extend_strategy": "kSameAsRequested",
        }
