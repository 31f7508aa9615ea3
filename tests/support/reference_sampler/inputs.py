"""All network inputs of one pair."""

import numpy as np

from support.reference_sampler.pair_features import PairFeatures
from support.reference_sampler.subgraph import Subgraph
from support.reference_sampler.transforms import (
    encode_log_age,
    encode_log_gap,
    is_match,
    is_row_match,
    log2p,
    prefix_blocks,
)


class ReferenceInputs:
    """The expected inputs of one pair.

    Args:
        pair: A Neighbourhood.
        now: The timestamp from which ages are measured.
        context: The context values by attribute name.
        tokens: The token of each (attribute name, value).
        item_vectors: The vector of each node that has one.

    Attributes:
        rows: For each input with named columns, its rows without padding. A row maps names to values, in order.
        row_capacities: For each of those inputs, its row count with padding.
        senders: The one-hot matrix of that name.
        receivers: Likewise.
    """

    def __init__(self, pair, now, context, tokens, item_vectors):
        self._pair, self._now, self._context, self._tokens = pair, now, context, tokens
        self._features = PairFeatures(pair, now, context, item_vectors)
        self._subgraph = subgraph = Subgraph(pair)
        schema = pair.spec.graph
        token_attributes = {name for name, _ in tokens}
        self._edge_tokens = [item.name for item in schema.edge_attributes if item.name in token_attributes]
        self._node_tokens = [item.name for item in schema.node_attributes if item.name in token_attributes]
        self.rows = {
            "pair": [self._features.compute_columns()],
            "pair_tokens": [self._compute_pair_tokens()],
            "paths": [self._compute_path_columns(path) for path in pair.selected_paths],
            "nodes": [self._compute_node_columns(node) for node in subgraph.nodes],
            "node_tokens": [self._get_node_tokens(node) for node in subgraph.nodes],
            "edges": [self._compute_edge_columns(row) for _, row in subgraph.edges],
            "edge_tokens": [self._get_tokens(self._edge_tokens, row.values) for _, row in subgraph.edges],
        }
        self.row_capacities = {
            **dict.fromkeys(["pair", "pair_tokens"], 1),
            "paths": pair.spec.settings.paths,
            **dict.fromkeys(["nodes", "node_tokens"], subgraph.node_capacity),
            **dict.fromkeys(["edges", "edge_tokens"], subgraph.edge_capacity),
        }
        self.senders = np.zeros((2 * subgraph.edge_capacity, subgraph.node_capacity))
        self.receivers = np.zeros((subgraph.node_capacity, 2 * subgraph.edge_capacity))
        for forward, (owner, row) in enumerate(subgraph.edges):
            reverse = subgraph.edge_capacity + forward
            owner_index, neighbour_index = subgraph.nodes.index(owner), subgraph.nodes.index(row.neighbour)
            self.senders[forward, owner_index] = self.receivers[neighbour_index, forward] = 1
            self.senders[reverse, neighbour_index] = self.receivers[owner_index, reverse] = 1

    def _get_tokens(self, names, values):
        return {name: self._tokens.get((name, values.get(name)), 0) for name in names}

    def _get_node_tokens(self, node):
        values = self._pair.snapshot.get_node_values(node) if node in self._subgraph.windows else {}
        return self._get_tokens(self._node_tokens, values)

    def _compute_pair_tokens(self):
        pair = self._pair
        source_rows = pair.source_window.rows
        return prefix_blocks(
            newest=self._get_tokens(self._edge_tokens, source_rows[0].values if source_rows else {}),
            context=self._get_tokens(pair.spec.context, self._context),
            source=self._get_node_tokens(pair.source),
            target=self._get_node_tokens(pair.target),
        )

    def _compute_edge_numbers(self, row):
        return {name: log2p(row.values.get(name, 0)) for name in self._features.edge_numbers}

    def _compute_path_columns(self, path):
        pair, features = self._pair, self._features
        first, penultimate, last = path.rows[0], path.rows[-2], path.rows[-1]
        is_3_hop = len(path.rows) == 3
        if is_3_hop:
            stats = features.history_stats[path.history_index]
            neighbour_degree = pair.snapshot.read_window(first.neighbour).degree
        else:
            stats = {"path_count": 0, "same_session": 0, "followed": 0, "norm": 1}
            neighbour_degree = features.common_degrees.get(first.neighbour, 0)
        return {
            "present": 1,
            "length_3": is_3_hop,
            "first_age": encode_log_age(first.time, self._now),
            "last_age": encode_log_age(last.time, self._now),
            "first_gap": encode_log_gap(first.time, penultimate.time),
            "last_gap": encode_log_gap(penultimate.time, last.time),
            "absolute_last_gap": abs(encode_log_gap(penultimate.time, last.time)),
            "first_rank": log2p(path.history_index if is_3_hop else first.rank),
            "last_rank": log2p(last.rank),
            "neighbour_degree": log2p(neighbour_degree),
            "overlap": log2p(len(pair.list_adjacent_history(last.neighbour))) if is_3_hop else 0,
            "history_path_count": log2p(stats["path_count"]),
            "history_cosine": log2p(100 * stats["path_count"] / stats["norm"]),
            "history_same_session": log2p(stats["same_session"]),
            "history_followed": log2p(stats["followed"]),
        } | prefix_blocks(
            first_same={name: is_3_hop and is_row_match(name, path.rows[:2]) for name in features.compared_names},
            last_same={name: is_row_match(name, path.rows[-2:]) for name in features.compared_names},
            first=self._compute_path_edge_columns(first),
            last=self._compute_path_edge_columns(last),
        )

    def _compute_path_edge_columns(self, row):
        return {
            **{f"context.{name}": is_match(name, row.values, self._context) for name in self._pair.spec.context},
            **self._compute_edge_numbers(row),
            **{name: row.row_type == name for name in self._features.optional_row_types},
        }

    def _compute_node_columns(self, node):
        pair, window = self._pair, self._subgraph.windows.get(node)
        columns = {"degree": 0, "idle": 0}
        if window and window.rows:
            columns = {"degree": log2p(window.degree), "idle": encode_log_age(window.rows[0].time, self._now)}
        for endpoint, origin in (("source", pair.source), ("target", pair.target)):
            distance = self._subgraph.get_distance(origin, node)
            columns[f"is_{endpoint}"] = distance == 0
            columns[f"{endpoint}_distance_1"] = distance == 1
            columns[f"{endpoint}_distance_2"] = distance == 2
        columns |= {node_type: node[0] == node_type for node_type in pair.spec.graph.types}
        return columns | self._features.compute_node_numbers([node] if window else [])

    def _compute_edge_columns(self, row):
        row_types = {name: row.row_type == name for name in self._features.row_types}
        return {"age": encode_log_age(row.time, self._now), **row_types, **self._compute_edge_numbers(row)}


def assert_inputs_match(inputs, pair_index, layout, expected, label):
    """Compare one pair of the sampler's `inputs` with ReferenceInputs: names, column order, values and padding."""
    assert {*expected.rows, "senders", "receivers"} == set(inputs._fields)
    for input_name, rows in expected.rows.items():
        names = layout.names[input_name]
        expected_values = np.zeros((expected.row_capacities[input_name], len(names)))
        for row_index, row in enumerate(rows):
            assert list(row) == names
            expected_values[row_index] = list(row.values())
        actual_values = np.atleast_2d(getattr(inputs, input_name)[pair_index])
        assert actual_values.shape == expected_values.shape, (label, input_name)
        mismatches = {
            (row_index, names[column]): (actual_values[row_index, column], expected_values[row_index, column])
            for row_index, column in np.argwhere(~np.isclose(actual_values, expected_values, rtol=0, atol=1e-4))
        }
        assert not mismatches, (label, input_name, mismatches)
    assert np.array_equal(inputs.senders[pair_index], expected.senders), label
    assert np.array_equal(inputs.receivers[pair_index], expected.receivers), label
