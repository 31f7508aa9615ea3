"""The attributes that `/v1/nodes` has set, applied to the rows of the node tables for training."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agcn_core.graph.adjacency import NodeVersions
from agcn_core.graph.encoding import encode_attribute
from agcn_core.graph.schema import Schema
from agcn_core.timestamps import NO_TIMESTAMP


class UpdatedNode(NamedTuple):
    type: str
    texts: Mapping[str, str]  # The stored text of each attribute that was set.


NodeUpdates = Mapping[int, UpdatedNode]  # By node key.


def apply_node_updates(schema: Schema, versions: list[NodeVersions], updates: NodeUpdates) -> list[NodeVersions]:
    """Return `versions` with `updates` in every version of their nodes, and with a version for each other node."""
    keys = np.array(sorted(key for key, node in updates.items() if node.type in schema.types), np.int64)
    new_keys = np.setdiff1d(keys, np.concatenate([keys[:0], *(part.node for part in versions)]))
    new_versions = NodeVersions(
        node=new_keys,
        type=np.array([schema.types.index(updates[key].type) for key in new_keys.tolist()], np.uint8),
        time=np.full(len(new_keys), NO_TIMESTAMP),
        values=np.zeros((len(new_keys), len(schema.node_attributes)), np.int32),
        hidden=np.zeros(len(new_keys), np.bool_),
        texts=np.full((len(new_keys), len(schema.node_content_columns)), "", np.object_),
    )
    merged = NodeVersions(*map(np.concatenate, zip(*versions, new_versions, strict=True)))
    rows = np.flatnonzero(np.isin(merged.node, keys))
    nodes = {row: updates[key].texts for row, key in zip(rows.tolist(), merged.node[rows].tolist(), strict=True)}
    for column, attribute in enumerate(schema.node_attributes):
        texts = {row: node[attribute.name] for row, node in nodes.items() if attribute.name in node}
        merged.values[[*texts], column] = encode_attribute(attribute, [*texts.values()])
        if column in schema.node_content_columns:
            merged.texts[[*texts], schema.node_content_columns.index(column)] = [*texts.values()]
    return [merged]
