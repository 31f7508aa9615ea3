"""One history model on a device: planned blocks go in, and logits come out."""

import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agcn_core.arrays import Float32Array
from agcn_core.config.model import NetworkSettings
from agcn_core.cost_model import CostModel
from agcn_core.device.backend import Backend, Operation, count_bytes, view_host_buffer
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.model.onnx_session import BoundSession
from agcn_core.sampler.history.blocks import BlockShape, split_groups
from agcn_core.sampler.history.join import get_max_bound_count
from agcn_core.sampler.history.sampler import HistorySampler, PlannedBlock
from agcn_core.sampler.history.types import JOIN_ENTRY_DTYPE, SamplePlan
from agcn_core.sampler.types import Queries

# A captured graph has fixed shapes. So a block has a power of two of groups, each padded to one of these target counts.
TARGET_COUNTS = (16, 128)
MAX_GROUP_COUNT = 128
_LOGIT_TOLERANCE = 4e-4  # The slope of the sigmoid is at most 1/4.
_PROVIDER_BYTES = 64 << 20  # For the network's weights, and the workspaces of the libraries that ONNX Runtime calls.


def check_agreement(logits: Float32Array, cpu_logits: Float32Array) -> None:
    """Raise AgcnError unless a device's logits are so near the CPU's that scores differ by at most 1e-4."""
    difference = np.abs(logits - cpu_logits).max()
    if not difference <= _LOGIT_TOLERANCE:  # Also true for NaN.
        raise AgcnError(f"The device's logits differ from the CPU's by {difference:.2g}.")


class _BufferPool:
    """Buffers that the first user allocates. Later users ask for no more, in the same order, and get views."""

    def __init__(self, allocate: Callable[..., Any], view: Callable[..., Any]) -> None:
        self._allocate, self._view = allocate, view
        self._buffers: list[Any] = []
        self._used_count = 0

    def rewind(self) -> None:
        self._used_count = 0

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        byte_count = count_bytes(shape, dtype)
        if self._used_count == len(self._buffers):
            self._buffers.append(self._allocate((max(byte_count, 1),), np.uint8))
        buffer = self._buffers[self._used_count]
        assert byte_count <= buffer.nbytes
        self._used_count += 1
        return self._view(buffer, shape, dtype)


class _Pipeline(NamedTuple):
    """The work for one shape."""

    host_plan: SamplePlan
    sample: Operation
    predict: Operation
    logits: Any
    host_logits: Float32Array


def _estimate_group_bytes(sampler: HistorySampler, settings: NetworkSettings) -> tuple[int, int]:
    """Return upper bounds of the device memory for one group of the widest shape: the sampler's and the network's."""
    target_count, history_count = TARGET_COUNTS[-1], sampler.params.limits.max_history_count
    row_count = history_count * sampler.spec.cap
    input_bytes = sum(array.nbytes for array in sampler.allocate_inputs(1, target_count, history_count))
    join_bytes = row_count * JOIN_ENTRY_DTYPE.itemsize + 4 * get_max_bound_count(row_count)
    # The network holds a few tensors of each kind at once. The factors include as much again for fragmentation.
    activation_bytes = 4 * target_count * (8 * history_count * settings.width + 16 * settings.hidden)
    return 2 * input_bytes + join_bytes + (64 << 10), input_bytes + activation_bytes


class DeviceExecutor:
    """Samples and scores on one stream. `plan_blocks` uses only the host, and may run beside `compute_logits`.

    Args:
        backend: The device.
        graph: The device's copy of the graph that is passed to `plan_blocks`.
        sampler: The model's sampler, which this object then owns.
        network: The serialised ONNX model.
        settings: The network's sizes.
        max_bytes: The device memory for all buffers and for ONNX Runtime.

    Raises:
        AgcnError: If `max_bytes` does not hold one group, or the backend's provider is unavailable.
    """

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        sampler: HistorySampler,
        network: bytes,
        settings: NetworkSettings,
        max_bytes: int,
    ) -> None:
        self._backend, self._graph, self.sampler = backend, graph, sampler
        sampler_bytes, network_bytes = _estimate_group_bytes(sampler, settings)
        group_count = min(MAX_GROUP_COUNT, (max_bytes - _PROVIDER_BYTES) // (sampler_bytes + network_bytes))
        if group_count < 1:
            needed_mb = (_PROVIDER_BYTES + sampler_bytes + network_bytes >> 20) + 1
            raise AgcnError(f"The model needs {needed_mb} MB on the device, and has {max_bytes >> 20}.")
        self.max_group_count = 1 << group_count.bit_length() - 1
        provider_options = backend.get_provider_options(max_bytes - self.max_group_count * sampler_bytes)
        self._session = BoundSession(network, backend.name, provider_options)
        self._host_pool = _BufferPool(backend.allocate_host, view_host_buffer)
        self._device_pool = _BufferPool(backend.allocate, backend.view)
        self._pipelines: dict[BlockShape, _Pipeline] = {}
        self._get_pipeline(self._get_shape(self.max_group_count, TARGET_COUNTS[-1]))  # It sizes the pools.

    def _get_shape(self, group_count: int, target_count: int) -> BlockShape:
        padded_count = 1 << (group_count - 1).bit_length()
        return BlockShape(padded_count, target_count, self.sampler.params.limits.max_history_count)

    def prepare_all_shapes(self) -> CostModel:
        """Capture the work for every shape, so that no later block waits for that. Return a lower bound of its cost."""
        for target_count in reversed(TARGET_COUNTS):
            for exponent in reversed(range(self.max_group_count.bit_length())):
                self._get_pipeline(self._get_shape(1 << exponent, target_count))
        largest = self._get_shape(self.max_group_count, TARGET_COUNTS[-1])
        return CostModel(
            fixed_seconds=self._time_padding(self._get_shape(1, TARGET_COUNTS[0])),
            seconds_per_pair=self._time_padding(largest) / (largest.group_count * largest.target_count),
        )

    def _time_padding(self, shape: BlockShape) -> float:
        block = PlannedBlock(self.sampler.allocate_plan(shape), np.full(shape[:2], NOT_FOUND))
        return min(timeit.repeat(lambda: self.compute_logits([block], 0), number=1, repeat=2))

    def _get_pipeline(self, shape: BlockShape) -> _Pipeline:
        if shape not in self._pipelines:
            self._pipelines[shape] = self._build_pipeline(shape)
        return self._pipelines[shape]

    def _build_pipeline(self, shape: BlockShape) -> _Pipeline:
        backend, sampler, allocate = self._backend, self.sampler, self._device_pool.allocate
        self._host_pool.rewind()
        self._device_pool.rewind()
        host_plan, plan = sampler.allocate_plan(shape, self._host_pool.allocate), sampler.allocate_plan(shape, allocate)
        host_logits, logits = self._host_pool.allocate(shape[:2], np.float32), allocate(shape[:2], np.float32)
        inputs = sampler.allocate_inputs(*shape, allocate)
        run_plan = backend.prepare_sampling(sampler, self._graph, plan, inputs, allocate)

        def sample() -> None:
            for array, host_array in zip(plan, host_plan, strict=True):
                backend.copy(array, host_array)
            for array in inputs:
                backend.fill_zeros(array)
            run_plan()

        for host_array in host_plan:
            host_array.fill(0)  # The run before the capture then has only padding.
        sample_captured = backend.capture(sample)
        predict = self._session.bind(inputs, logits, backend.get_address)
        backend.synchronize()
        return _Pipeline(host_plan, sample_captured, predict, logits, host_logits)

    def plan_blocks(self, host_graph: Graph, queries: Queries) -> list[PlannedBlock] | None:
        """Resolve `queries` to blocks of the fixed shapes, or return None if `sampler.get_missing_keys` has any."""
        grouped = self.sampler.find_groups(host_graph, queries)
        if len(self.sampler.get_missing_keys()):
            return None
        return [
            self.sampler.plan_block(host_graph, queries, grouped, groups, shape)
            for groups, shape in self._assign_shapes(split_groups(grouped.groups, TARGET_COUNTS[-1]))
        ]

    def _assign_shapes(self, groups: NDArray[Any]) -> Iterator[tuple[NDArray[Any], BlockShape]]:
        is_narrow = groups["end"] - groups["start"] <= TARGET_COUNTS[0]
        if len(groups) <= self.max_group_count and not is_narrow.all():
            is_narrow[:] = False  # Their padding costs less than a second block.
        for selected, target_count in zip((groups[is_narrow], groups[~is_narrow]), TARGET_COUNTS, strict=True):
            for start in range(0, len(selected), self.max_group_count):
                block_groups = selected[start : start + self.max_group_count]
                yield block_groups, self._get_shape(len(block_groups), target_count)

    def compute_logits(self, blocks: Sequence[PlannedBlock], pair_count: int) -> Float32Array:
        """Return the logit of each of the `pair_count` pairs that `blocks` hold. It waits for the device."""
        logits = np.empty(pair_count, np.float32)
        for block in blocks:
            pipeline = self._get_pipeline(block.shape)
            for host_array, array in zip(pipeline.host_plan, block.plan, strict=True):
                host_array.view(np.uint8)[...] = array.view(np.uint8)  # NumPy copies a record one field at a time.
            pipeline.sample()
            pipeline.predict()
            self._backend.copy(pipeline.host_logits, pipeline.logits)
            self._backend.synchronize()
            is_pair = block.pair_indices != NOT_FOUND
            logits[block.pair_indices[is_pair]] = pipeline.host_logits[is_pair]
        return logits
