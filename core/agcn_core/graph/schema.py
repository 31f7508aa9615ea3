"""The node types, edge types and attributes of a graph."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

from pydantic import BaseModel, ConfigDict

from agcn_core.config.root import Config
from agcn_core.config.tables import CONTENT_TYPES, AttributeType, TableSettings


class Attribute(BaseModel):
    model_config = ConfigDict(frozen=True)
    name: str
    kind: AttributeType  # The field name is stored in `model.json` and in Redis.


class EdgeType(BaseModel):
    model_config = ConfigDict(frozen=True)
    name: str
    source: str
    target: str
    timed: bool
    attributes: tuple[str, ...]


class Schema(BaseModel):
    """The structure on which records and models must agree. Each tuple is sorted by name and referenced by index.

    Row type `2 * k` is an edge of `edges[k]` seen from its source, and `2 * k + 1` is that edge seen from its target.
    """

    model_config = ConfigDict(frozen=True)
    types: tuple[str, ...]
    edges: tuple[EdgeType, ...]
    edge_attributes: tuple[Attribute, ...]
    node_attributes: tuple[Attribute, ...]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Derive the schema from the edge and node tables of `config`."""
        edges = tuple(
            EdgeType(
                name=name,
                source=edge.source.type,
                target=edge.target.type,
                timed=edge.time is not None,
                attributes=tuple(sorted(edge.attributes)),
            )
            for name, edge in sorted(config.edges.items())
        )
        return cls(
            types=tuple(sorted({node_type for edge in edges for node_type in (edge.source, edge.target)})),
            edges=edges,
            edge_attributes=_collect_attributes(config.edges.values()),
            node_attributes=_collect_attributes(config.nodes.values()),
        )

    @property
    def has_timestamps(self) -> bool:
        """Whether any edge type has timestamps."""
        return any(edge.timed for edge in self.edges)

    @cached_property
    def node_content_columns(self) -> list[int]:
        """The indices in `node_attributes` of the tags and texts. A node has a set of tokens for each."""
        return [column for column, attribute in enumerate(self.node_attributes) if attribute.kind in CONTENT_TYPES]

    @cached_property
    def edge_content_columns(self) -> list[int]:
        """The indices in `edge_attributes` of the tags and texts. A context has a set of tokens for each."""
        return [column for column, attribute in enumerate(self.edge_attributes) if attribute.kind in CONTENT_TYPES]

    @property
    def row_types(self) -> list[tuple[int, int]]:
        """For each row type, the indices in `types` of the owner's type and of the neighbour's type."""
        endpoint_types = [(self.types.index(edge.source), self.types.index(edge.target)) for edge in self.edges]
        return [pair for source, target in endpoint_types for pair in ((source, target), (target, source))]

    def get_edge_type_index(self, name: str) -> int:
        """Return the index in `edges` of the edge type `name`, or raise ValueError if there is none."""
        return [edge.name for edge in self.edges].index(name)

    def describe_difference(self, configured: "Schema") -> str | None:
        """Compare this stored schema with the configured one.

        Args:
            configured: The schema of the current configuration.

        Returns:
            A description of the first difference, or None if there is none.
        """
        stored_elements = self._describe_elements()
        configured_elements = configured._describe_elements()
        for element in stored_elements:
            if element not in configured_elements:
                return f"it has {element}, and the configuration does not"
        return next((f"it lacks {element}" for element in configured_elements if element not in stored_elements), None)

    def _describe_elements(self) -> list[str]:
        return [
            *(f'the edge attribute "{attribute.name}" as a {attribute.kind}' for attribute in self.edge_attributes),
            *(f'the node attribute "{attribute.name}" as a {attribute.kind}' for attribute in self.node_attributes),
            *(
                f'{edge.source}-{edge.target} edges "{edge.name}" {"with" if edge.timed else "without"} times'
                for edge in self.edges
            ),
            *(f'the attribute "{name}" on "{edge.name}"' for edge in self.edges for name in edge.attributes),
        ]


def _collect_attributes(tables: Iterable[TableSettings]) -> tuple[Attribute, ...]:
    attribute_types = {name: attribute_type for table in tables for name, attribute_type in table.attributes.items()}
    return tuple(Attribute(name=name, kind=attribute_types[name]) for name in sorted(attribute_types))
