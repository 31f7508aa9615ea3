"""What a sampler is built from, and the limits that follow from it."""

from agcn_core.config.base import ConfigSection
from agcn_core.config.model import (
    DEFAULT_FANOUT,
    DEFAULT_INDEXED_HISTORY,
    MAX_INDEXED_HISTORY,
    TASK_TYPES,
    SamplerSettings,
    Task,
)
from agcn_core.graph.schema import Schema
from agcn_core.sampler.types import SamplerLimits


class SamplerSpec(ConfigSection):
    """The settings that, together with the vocabulary, determine a pair's inputs."""

    graph: Schema
    task: Task
    cap: int
    context: tuple[str, ...] = ()
    candidate_features: tuple[str, ...] = ()
    settings: SamplerSettings = SamplerSettings()
    has_format_1_masking: bool = False  # Set for a model of format 1. See `convert_to_format_1`.

    @property
    def indexed_history(self) -> int:
        """The number of history nodes in a `SourceIndex`."""
        return min(self.settings.history or DEFAULT_INDEXED_HISTORY, MAX_INDEXED_HISTORY)


def _has_paths(schema: Schema, task: Task, length: int) -> bool:
    source_type, target_type = map(schema.types.index, TASK_TYPES[task])
    reachable_types = {source_type}
    for _ in range(length):
        reachable_types = {neighbour for owner, neighbour in schema.row_types if owner in reachable_types}
    return target_type in reachable_types


def build_sampler_limits(spec: SamplerSpec) -> SamplerLimits:
    """Derive from `spec` which paths can exist, which records are read, and the sizes that the kernels need."""
    schema = spec.graph
    source_type, target_type = map(schema.types.index, TASK_TYPES[spec.task])
    return SamplerLimits(
        cap=spec.cap,
        hops=spec.settings.hops,
        fanout=spec.settings.fanout or DEFAULT_FANOUT,
        max_3_hop_paths=spec.settings.walks,
        has_2_hop_paths=_has_paths(schema, spec.task, 2),
        has_3_hop_paths=_has_paths(schema, spec.task, 3),  # False between two items of a click log, for example.
        # Two users share items, which are few and cached. Two items share users, which are many and rarely cached.
        reads_common_neighbours=spec.task == "u2u",
        has_format_1_masking=spec.has_format_1_masking,
        source_type=source_type,
        target_type=target_type,
        row_type_count=2 * len(schema.edges),
        node_type_count=len(schema.types),
    )
