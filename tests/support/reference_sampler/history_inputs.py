"""The history network's inputs for one pair."""

import math

from support.reference_sampler.neighbourhood import Path
from support.reference_sampler.pair_features import (
    SESSION_SECONDS,
    PairFeatures,
    compute_match_share,
    count_rows_since,
    get_gap_seconds,
)
from support.reference_sampler.transforms import (
    encode_log_age,
    encode_log_gap,
    is_match,
    is_row_match,
    log2p,
    prefix_blocks,
)

GAP_BOUNDS_SECONDS = (0, 60, 300, 1800, 21_600, 259_200, 2_592_000, math.inf)


class ReferenceHistoryInputs:
    """The expected inputs of one pair. `ReferenceInputs` describes the arguments.

    Attributes:
        history: The history nodes.
        rows: For each input, its rows without padding. A row maps names to values, in order.
    """

    def __init__(self, pair, now, context, tokens):
        self._pair, self._now, self._context, self._tokens = pair, now, context, tokens
        self._features = PairFeatures(pair, now, context, item_vectors={})
        self._schema = schema = pair.spec.graph
        self._newest_values = pair.source_window.rows[0].values if pair.source_window.rows else {}
        # In these schemas, a user and an item have a path of length 2 only through an edge between users.
        has_2_hop_paths = pair.spec.task != "u2i" or any(edge.source == edge.target for edge in schema.edges)
        neighbours = list(pair.source_rows)[: pair.spec.settings.history] if pair.has_3_hop_paths else []
        self.history = [pair.source] * has_2_hop_paths + neighbours
        context_tokens = {name: tokens.get((name, context.get(name)), 0) for name in pair.spec.context}
        self.rows = {
            "source": [self._compute_source_columns()],
            "source_tokens": [prefix_blocks(context=context_tokens, node=self._get_node_tokens(pair.source))],
            "history": [self._compute_history_columns(rank, node) for rank, node in enumerate(self.history)],
            "history_tokens": [self._compute_history_tokens(node) for node in self.history],
            "target": [self._compute_target_columns()],
            "target_tokens": [prefix_blocks(node=self._get_node_tokens(pair.target))],
            "path_stats": [self._compute_path_stats(node) for node in self.history],
        }

    def _list_token_attributes(self, attributes):
        return [attribute.name for attribute in attributes if any(name == attribute.name for name, _ in self._tokens)]

    def _get_tokens(self, attributes, values):
        return {name: self._tokens.get((name, values.get(name)), 0) for name in self._list_token_attributes(attributes)}

    def _get_node_tokens(self, node):
        return self._get_tokens(self._schema.node_attributes, self._pair.snapshot.get_node_values(node))

    def _read_window(self, node):
        pair = self._pair
        if node == pair.source:
            return pair.source_window
        is_masked = node == pair.target and pair.source_window != pair.snapshot.read_window(pair.source)
        return pair.target_window if is_masked else pair.snapshot.read_window(node)

    def _get_source_row(self, node):
        """Return the source's newest edge to `node`. For the source itself it is its newest edge, if it has one."""
        pair = self._pair
        return next(iter(pair.source_window.rows), None) if node == pair.source else pair.source_rows[node]

    def _compute_endpoint_blocks(self, node, window):
        return {
            "context_shares": {
                name: log2p(100 * compute_match_share(name, window, self._context)) for name in self._pair.spec.context
            },
            "means": self._features.compute_means(window),
            "row_type_shares": self._features.compute_row_type_shares(window),
            "node_numbers": self._features.compute_node_numbers([node]),
        }

    def _compute_source_columns(self):
        context = {
            name: {
                "present": name in self._context,
                "value": log2p(self._context.get(name, 0)) if name in self._features.edge_numbers else 0,
            }
            for name in self._pair.spec.context
        }
        return prefix_blocks(
            activity=self._features.compute_activity(self._pair.source_window),
            context=prefix_blocks(**context),
            **self._compute_endpoint_blocks(self._pair.source, self._pair.source_window),
        )

    def _compute_history_tokens(self, node):
        row = self._get_source_row(node)
        edge_tokens = self._get_tokens(self._schema.edge_attributes, row.values if row else {})
        return prefix_blocks(edge=edge_tokens, node=self._get_node_tokens(node))

    def _compute_history_columns(self, rank, node):
        pair, features = self._pair, self._features
        row, source_rows, window = self._get_source_row(node), pair.source_window.rows, self._read_window(node)
        edge = {"present": 1, "is_source": node == pair.source, "rank": log2p(rank)}
        edge_names = (
            "edge_age",
            "gap_to_newest",
            "is_in_newest_step",
            "steps_to_newest",
            "repeats",
            "node_age_at_edge",
        )
        edge_values = [0] * len(edge_names)
        if row:
            edge_values = [
                encode_log_age(row.time, self._now),
                encode_log_gap(row.time, source_rows[0].time),
                row.time == source_rows[0].time,
                log2p(len({other.time for other in source_rows if other.time > row.time})),
                log2p(sum(other.neighbour == node for other in source_rows)),
                encode_log_age(window.first_time, row.time),
            ]
        values = row.values if row else {}
        return prefix_blocks(
            edge=edge | dict(zip(edge_names, edge_values, strict=True)),
            activity=features.compute_activity(window),
            same_as_newest={name: is_match(name, values, self._newest_values) for name in features.edge_attributes},
            same_as_context={name: is_match(name, values, self._context) for name in pair.spec.context},
            edge_numbers={name: log2p(values.get(name, 0)) for name in features.edge_numbers},
            row_type={name: bool(row) and row.row_type == name for name in features.optional_row_types},
            node_numbers=features.compute_node_numbers([node]),
        )

    def _compute_node_matches(self, node):
        value_maps = [self._pair.snapshot.get_node_values(endpoint) for endpoint in (node, self._pair.target)]
        return {attribute.name: is_match(attribute.name, *value_maps) for attribute in self._schema.node_attributes}

    def _compute_target_columns(self):
        pair, features, window = self._pair, self._features, self._pair.target_window
        shares = {}
        for max_rows in (32, 128, 512):
            for name in features.edge_attributes:
                share = compute_match_share(name, window, self._newest_values, max_rows)
                shares |= {
                    f"last_{max_rows}.{name}.share": share,
                    f"last_{max_rows}.{name}.log_share": log2p(100 * share),
                }
        frequent_value_shares = {}
        for index in range(3):
            for name in self._list_token_attributes(self._schema.edge_attributes):
                values = [{name: value} for token_name, value in self._tokens if token_name == name] + [{}] * 3
                frequent_value_shares[f"{index}.{name}"] = compute_match_share(name, window, values[index], 128)
        return prefix_blocks(
            activity=features.compute_activity(window),
            pair=features.compute_repeat_ages() | features.compute_relative_times(),
            repeats={name: log2p(sum(row.row_type == name for row in features.repeats)) for name in features.row_types},
            shares=shares,
            **self._compute_endpoint_blocks(pair.target, window),
            same_as_source=self._compute_node_matches(pair.source),
            frequent_value_shares=frequent_value_shares,
        )

    def _list_paths(self, node):
        """List the simple paths whose last two edges lead from `node` to the target."""
        pair = self._pair
        first_rows = () if node == pair.source else (pair.source_rows[node],)
        middle_rows = self._read_window(node).get_newest_rows(node, pair.source)
        return [
            Path((*first_rows, middle_row, pair.target_rows[middle]))
            for middle, middle_row in middle_rows.items()
            if middle in pair.target_rows and node != pair.target
        ]

    def _compute_path_stats(self, node):
        pair, features = self._pair, self._features
        window, target, paths = self._read_window(node), pair.target_window, self._list_paths(node)
        edge_time = self._now if node == pair.source else pair.source_rows[node].time
        gaps = [get_gap_seconds(path) for path in paths]
        followed = [path.rows for path in paths if 0 < get_gap_seconds(path) <= SESSION_SECONDS]
        later_count = count_rows_since(target, edge_time + 1)
        session_count = count_rows_since(target, edge_time - 1000 * SESSION_SECONDS) - later_count
        has_edges = bool(window.rows and target.rows)
        fixed = {
            "paths": log2p(len(paths)),
            "recent_last": log2p(sum(path.rows[-1].rank < 128 for path in paths)),
            "followed_recent_last": log2p(sum(rows[-1].rank < 128 for rows in followed)),
            "followed_recent_penultimate": log2p(sum(rows[-2].rank < 128 for rows in followed)),
            "cosine": 4 * math.sqrt(len(paths) / math.sqrt(max(len(window.rows) * len(target.rows), 1))),
            "is_target": node == pair.target,
            "target_edges_since_edge": log2p(later_count),
            "target_edges_in_session_before_edge": log2p(session_count),
            "target_began_after_edge": has_edges and target.first_time > edge_time,
            "age_difference": has_edges * abs(encode_log_gap(window.first_time, target.first_time)),
        }
        gap_counts = {"0": gaps.count(0)}
        for direction, sign in (("later", 1), ("earlier", -1)):
            for i in range(len(GAP_BOUNDS_SECONDS) - 1):
                lower, upper = GAP_BOUNDS_SECONDS[i : i + 2]
                gap_counts[f"{direction}.{i}"] = sum(lower < sign * gap <= upper for gap in gaps)
        last_rows = [path.rows[-1] for path in paths]
        counts = prefix_blocks(
            gap=gap_counts,
            same={name: sum(is_row_match(name, path.rows) for path in paths) for name in features.compared_names},
            context={
                name: sum(is_match(name, row.values, self._context) for row in last_rows) for name in pair.spec.context
            },
            last_row_type={
                name: sum(row.row_type == name for row in last_rows) for name in features.optional_row_types
            },
        )
        prices = [pair.snapshot.get_node_values(endpoint).get("price") for endpoint in (node, pair.target)]
        distances = {"price": 0 if None in prices else abs(log2p(prices[0]) - log2p(prices[1]))}
        return (
            prefix_blocks(fixed=fixed)
            | {name: log2p(count) for name, count in counts.items()}
            | prefix_blocks(
                same_node_value=self._compute_node_matches(node),
                node_distance=distances if self._schema.node_attributes else {},
            )
        )
