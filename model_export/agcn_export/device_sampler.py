"""The history sampler's second stage on the training device, which writes straight into torch's tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from agcn_core.device.backend import Backend, DeviceArray, count_bytes
from agcn_core.device.graph_mirror import upload_graph
from agcn_core.graph.adjacency import Graph
from agcn_core.sampler.history.blocks import get_block_shape, split_into_blocks
from agcn_core.sampler.history.sampler import HistorySampler, PlannedBlock
from agcn_core.sampler.history.types import SamplePlan
from agcn_core.sampler.types import HistoryInputs, InputBlock, Queries

_BLOCK_COST = 400_000  # In rows of `path_stats`. On a GPU, padding costs far less than another run of the network.


def plan_blocks(sampler: HistorySampler, graph: Graph, queries: Queries) -> list[PlannedBlock]:
    """Do the host's part of sampling `queries` from a complete graph."""
    grouped = sampler.find_groups(graph, queries)
    return [
        sampler.plan_block(graph, queries, grouped, groups, get_block_shape(groups))
        for groups in split_into_blocks(grouped.groups, _BLOCK_COST)
    ]


class DeviceSampler:
    """Runs plans of `graph` on `backend`, whose stream must be torch's. It owns `sampler`."""

    def __init__(self, backend: Backend, graph: Graph, sampler: HistorySampler) -> None:
        self._backend, self._sampler = backend, sampler
        self._graph = upload_graph(backend, graph)

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """torch reuses freed memory in the order of its stream, so the array need not outlive the queued kernels."""
        buffer = torch.empty(max(count_bytes(shape, dtype), 1), dtype=torch.uint8, device=self._backend.name)
        return self._backend.view(buffer, shape, dtype)

    def run_block(self, block: PlannedBlock) -> InputBlock:
        """Return the inputs of `block`, as tensors on the device."""
        backend, tensors = self._backend, list[Any]()

        def allocate_input(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
            element_count = int(np.prod(shape))
            buffer = torch.zeros(max(element_count, 1), dtype=getattr(torch, np.dtype(dtype).name), device=backend.name)
            tensors.append(buffer[:element_count].view(shape))
            return backend.view(buffer, shape, dtype)

        inputs = self._sampler.allocate_inputs(*block.shape, allocate_input)
        plan: SamplePlan = self._sampler.allocate_plan(block.shape, self._allocate)
        for array, host_array in zip(plan, block.plan, strict=True):
            backend.copy(array, host_array)  # CUDA has read unpinned memory by the time that the call returns.
        backend.prepare_sampling(self._sampler, self._graph, plan, inputs, self._allocate)()
        return InputBlock(HistoryInputs(*tensors), block.pair_indices)
