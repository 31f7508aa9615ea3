"""`boost` and `max_per`, compiled against a schema."""

from typing import NamedTuple

import numpy as np

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.config.rules import Boosts, ValueLimits
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.schema import Schema
from agcn_core.graph.terms import find_latest_versions, read_tokens
from agcn_core.jit.decorators import kernel
from agcn_core.retrieval.attribute_filter import (
    AttributePredicate,
    Check,
    compile_filter,
    find_matchable_columns,
    get_latest_version,
)


class CompiledBoost(NamedTuple):
    predicate: AttributePredicate
    factor: float


class CompiledLimit(NamedTuple):
    name: str
    max_count: int
    column: int  # This and the next are as in `Check`.
    content_index: int

    def read_codes(self, graph: Graph, slots: Int64Array) -> list[list[int]]:
        """Return the value or the tags of the node in each of `slots`. A missing value is left out."""
        if self.content_index == NOT_FOUND:
            values = np.zeros(len(slots), np.int32)
            _read_column(graph, slots, self.column, values)
            return [[code] if code else [] for code in values.tolist()]
        versions = find_latest_versions(graph, slots)
        codes: list[list[int]] = [[] for _ in range(len(slots))]
        for index, token in zip(
            *(array.tolist() for array in read_tokens(graph, versions, self.content_index)), strict=True
        ):
            codes[index].append(token)
        return codes

    def build_exclusion(self, codes: list[int]) -> Check:
        """Return the check that a node has none of `codes`."""
        return Check(self.column, self.content_index, np.array(sorted(codes), np.int32), is_negated=True)


@kernel
def _read_column(graph: Graph, slots: Int64Array, column: int, codes: Int32Array) -> None:
    for index, slot in enumerate(slots):
        version = get_latest_version(graph, slot)
        if version != NOT_FOUND:
            codes[index] = graph.version_values[version, column]


def compile_rules(
    schema: Schema, boosts: Boosts | None, max_per: ValueLimits | None
) -> tuple[list[CompiledBoost], list[CompiledLimit]]:
    """Resolve the attributes that the rules name.

    Raises:
        FieldError: If an attribute is unknown, or does not fit its rule.
    """
    return (
        [
            CompiledBoost(compile_filter(schema, boost.filter, f"boost.{index}.filter"), boost.factor)
            for index, boost in enumerate(boosts or ())
        ],
        [
            CompiledLimit(name, max_count, *find_matchable_columns(schema, name, f"max_per.{name[:64]}"))
            for name, max_count in (max_per or {}).items()
        ],
    )
