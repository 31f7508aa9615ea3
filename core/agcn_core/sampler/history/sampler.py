"""The history sampler's entry point, which turns queries and records into blocks of the network's inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int64Array
from agcn_core.config.model import MAX_HISTORY
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.graph.history import allocate_missing_keys, list_missing_keys
from agcn_core.sampler.features.attributes import AttributeEncoder
from agcn_core.sampler.history.blocks import BlockShape, get_block_shape, split_into_blocks
from agcn_core.sampler.history.cpu_driver import allocate_cpu_buffers, run_plan
from agcn_core.sampler.history.layout import FREQUENT_VALUE_COUNT, HistoryLayout
from agcn_core.sampler.history.planned_columns import build_column_encoder, fill_planned_columns
from agcn_core.sampler.history.planning import fill_plan, group_pairs
from agcn_core.sampler.history.types import (
    GROUP_DTYPE,
    HISTORY_NODE_DTYPE,
    SOURCE_DTYPE,
    TARGET_DTYPE,
    Allocator,
    GroupedPairs,
    HistoryLimits,
    HistoryParameters,
    SamplePlan,
)
from agcn_core.sampler.spec import SamplerSpec, build_sampler_limits
from agcn_core.sampler.types import HistoryInputs, InputBlock, Queries
from agcn_core.sampler.vocabulary import Vocabulary, build_key_index


class PlannedBlock(NamedTuple):
    plan: SamplePlan
    pair_indices: Int64Array  # [Q, C]: indices into `Queries.targets`, or NOT_FOUND for padding.

    @property
    def shape(self) -> BlockShape:
        return BlockShape(len(self.pair_indices), self.pair_indices.shape[1], self.plan.history_nodes.shape[1])


class HistoryBlock(NamedTuple):
    inputs: HistoryInputs
    pair_indices: Int64Array  # As in `PlannedBlock`.
    history_keys: Int64Array  # [Q, H]: NULL_KEY for padding.


class HistorySample(NamedTuple):
    blocks: list[HistoryBlock]
    pair_count: int


def build_history_limits(spec: SamplerSpec) -> HistoryLimits:
    """Derive from `spec` which nodes are history nodes. A `history` that is not yet chosen counts as MAX_HISTORY."""
    limits = build_sampler_limits(spec)
    neighbour_count = (spec.settings.history or MAX_HISTORY) if limits.has_3_hop_paths else 0
    return HistoryLimits(
        cap=spec.cap,
        includes_source=limits.has_2_hop_paths,
        max_history_count=limits.has_2_hop_paths + neighbour_count,
        has_several_edge_types=len(spec.graph.edges) > 1,
    )


class HistorySampler:
    """Computes the history network's inputs. It is not thread-safe, because it owns its scratch buffers.

    Args:
        spec: The schema, the task and the sampler's settings.
        vocabulary: The model's tokens.
    """

    def __init__(self, spec: SamplerSpec, vocabulary: Vocabulary) -> None:
        self.spec = spec
        self.vocabulary = vocabulary
        self.layout = HistoryLayout(spec.graph, spec.context, vocabulary, spec.candidate_features)
        encoder = AttributeEncoder(self.layout.attributes, build_key_index(vocabulary.values))
        frequent_values = vocabulary.get_most_frequent_values(len(spec.graph.edge_attributes), FREQUENT_VALUE_COUNT)
        missing_values = np.full(len(spec.graph.edge_attributes), MISSING_VALUE, np.int32)
        self.params = HistoryParameters(
            build_history_limits(spec), self.layout.offsets, encoder, frequent_values, missing_values
        )
        self._widths = {input_name: len(names) for input_name, names in self.layout.names.items()}
        self._planned_width = self._widths["target"] - self.layout.offsets.target_planned
        self._column_encoder = build_column_encoder(spec, vocabulary, self.params.limits.max_history_count)
        self._buffers = allocate_cpu_buffers(self.params, self._widths["path_stats"])
        self._history_nodes = np.zeros(self.params.limits.max_history_count, HISTORY_NODE_DTYPE)
        self._missing_keys = allocate_missing_keys()

    def allocate_inputs(
        self, group_count: int, target_count: int = 1, history_count: int = 1, allocate: Allocator = np.zeros
    ) -> HistoryInputs:
        """Return inputs for `group_count` sources, each with that many targets and history nodes."""
        widths = self._widths
        return HistoryInputs(
            source=allocate((group_count, widths["source"]), np.float32),
            source_tokens=allocate((group_count, widths["source_tokens"]), np.int32),
            history=allocate((group_count, history_count, widths["history"]), np.float32),
            history_tokens=allocate((group_count, history_count, widths["history_tokens"]), np.int32),
            target=allocate((group_count, target_count, widths["target"]), np.float32),
            target_tokens=allocate((group_count, target_count, widths["target_tokens"]), np.int32),
            path_stats=allocate((group_count, target_count, history_count, widths["path_stats"]), np.float32),
        )

    def allocate_plan(self, shape: BlockShape, allocate: Allocator = np.zeros) -> SamplePlan:
        """Return a plan of `shape`."""
        return SamplePlan(
            sources=allocate((shape.group_count,), SOURCE_DTYPE),
            contexts=allocate((shape.group_count, len(self.spec.graph.edge_attributes)), np.int32),
            history_nodes=allocate((shape.group_count, shape.history_count), HISTORY_NODE_DTYPE),
            targets=allocate((shape.group_count, shape.target_count), TARGET_DTYPE),
            target_columns=allocate((*shape[:2], self._planned_width), np.float32),
            path_columns=allocate(
                (*shape, self._widths["path_stats"] - self.layout.offsets.path_stats_planned), np.float32
            ),
        )

    def find_groups(self, graph: Graph, queries: Queries) -> GroupedPairs:
        """Group the pairs of `queries`. The result is incomplete unless `get_missing_keys` is empty."""
        groups, pair_indices = np.empty(len(queries.targets), GROUP_DTYPE), np.empty(len(queries.targets), np.int64)
        limits = self.params.limits
        count = group_pairs(graph, limits, queries, self._history_nodes, self._missing_keys, groups, pair_indices)
        return GroupedPairs(groups[:count], pair_indices)

    def plan_block(
        self, graph: Graph, queries: Queries, grouped: GroupedPairs, groups: NDArray[Any], shape: BlockShape
    ) -> PlannedBlock:
        """Resolve some groups to their rows.

        Args:
            graph: The graph of `find_groups`, unchanged.
            queries: The queries of `find_groups`.
            grouped: Its complete result.
            groups: Groups of `grouped`, or parts of them.
            shape: A shape that holds `groups`.

        Returns:
            The block, which is valid until the graph changes.
        """
        block = PlannedBlock(self.allocate_plan(shape), np.empty(shape[:2], np.int64))
        fill_plan(graph, self.params.limits, queries, groups, grouped.pair_indices, self._missing_keys, *block)
        if self._planned_width:
            fill_planned_columns(graph, self._column_encoder, queries, groups, *block)
        return block

    def run_plan(self, graph: Graph, plan: SamplePlan, inputs: HistoryInputs) -> None:
        """Fill the zeroed `inputs` on this thread."""
        run_plan(graph, self.params, self._buffers, plan, inputs)

    def sample(self, graph: Graph, queries: Queries) -> HistorySample:
        """Compute the network's inputs.

        Args:
            graph: A complete graph, or a cache of records.
            queries: The pairs, grouped by source.

        Returns:
            Blocks that hold each pair once. They are incomplete unless `get_missing_keys` is empty.
        """
        grouped = self.find_groups(graph, queries)
        blocks = []
        for groups in [] if self._missing_keys[0] else split_into_blocks(grouped.groups):
            shape = get_block_shape(groups)
            plan, pair_indices = self.plan_block(graph, queries, grouped, groups, shape)
            inputs = self.allocate_inputs(*shape)
            self.run_plan(graph, plan, inputs)
            blocks.append(HistoryBlock(inputs, pair_indices, plan.history_nodes["key"]))
        return HistorySample(blocks, len(queries.targets))

    @staticmethod
    def build_blocks(samples: Sequence[HistorySample]) -> list[InputBlock]:
        """List the blocks of results of `sample`, with pair indices that continue from one sample to the next."""
        blocks, offset = [], 0
        for sample in samples:
            for inputs, indices, _ in sample.blocks:
                blocks.append(InputBlock(inputs, indices + offset * (indices != NOT_FOUND) if offset else indices))
            offset += sample.pair_count
        return blocks

    def get_missing_keys(self) -> Int64Array:
        """Return the keys of the records that were absent or stale in the last `sample` or `find_groups`."""
        return list_missing_keys(self._missing_keys)
