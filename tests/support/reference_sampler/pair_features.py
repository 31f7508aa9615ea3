"""The columns of the `pair` input, by name and in their stored order."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np

from agcn_core.timestamps import HOUR, MINUTE, NO_TIMESTAMP
from support.reference_sampler.neighbourhood import get_path_class
from support.reference_sampler.transforms import (
    compute_mean,
    encode_log_age,
    encode_log_gap,
    is_match,
    is_row_match,
    log2p,
    prefix_blocks,
)

MAX_LOG_AGE = 27
SESSION_SECONDS = 1800
GAP_BOUNDS_SECONDS = (-math.inf, -259_200, -21_600, -1800, -300, -60, -1, 0, 60, 300, 1800, 21_600, 259_200, math.inf)
PATH_CLASSES = ("length_2", "via_newest", "via_older")


def get_gap_seconds(path):
    """Return the seconds between a path's last two edges. If either is untimed, NaN fails every comparison."""
    penultimate_time, last_time = path.rows[-2].time, path.rows[-1].time
    return math.nan if NO_TIMESTAMP in (penultimate_time, last_time) else last_time // 1000 - penultimate_time // 1000


def count_rows_since(window, timestamp):
    return sum(row.time != NO_TIMESTAMP and row.time >= timestamp for row in window.rows)


def compute_match_share(name, window, values, max_rows=256):
    return compute_mean([is_match(name, row.values, values) for row in window.rows[:max_rows]])


class PairFeatures:
    """The features of one Neighbourhood. `ReferenceInputs` describes the arguments."""

    def __init__(self, pair, now, context, item_vectors):
        self.pair, self.now, self.context, self.item_vectors = pair, now, context, item_vectors
        schema = pair.spec.graph
        self.edge_attributes = [attribute.name for attribute in schema.edge_attributes]
        self.compared_names = [*self.edge_attributes, "day"]
        self.edge_numbers = [attribute.name for attribute in schema.edge_attributes if attribute.kind == "number"]
        self.row_types = [edge_type.name + direction for edge_type in schema.edges for direction in "><"]
        self.optional_row_types = self.row_types if len(schema.edges) > 1 else []
        self._windows = {"source": pair.source_window, "target": pair.target_window}
        self.repeats = [row for row in pair.source_window.rows if row.neighbour == pair.target]
        self._timed_paths = {path_class: pair.list_timed_paths(path_class) for path_class in PATH_CLASSES}
        self._profiles = {endpoint: self._compute_profile(window) for endpoint, window in self._windows.items()}
        self.history_stats = [self._compute_history_stats(i) for i in range(len(pair.history))]
        # The degrees of common neighbours are known only between users.
        self.common_degrees = {
            node: max(2, pair.snapshot.read_window(node).degree)
            for node in pair.target_rows
            if node in pair.source_rows and pair.spec.task == "u2u"
        }

    def compute_columns(self):
        pair = self.pair
        paths_by_last_node = Counter(path.rows[-1].neighbour for path in pair.all_paths if len(path.rows) == 3)
        overlap_bins = Counter(min(int(math.log2(count)), 4) for count in paths_by_last_node.values())
        degree_bins = Counter(min(int(log2p(degree - 1) / math.log2(3)), 7) for degree in self.common_degrees.values())
        counts = prefix_blocks(
            path_sums=prefix_blocks(
                length_1={"paths": len(self.repeats)}, length_2=self._count_paths(2), length_3=self._count_paths(3)
            ),
            path_timing=prefix_blocks(**{name: self._count_timings(name) for name in PATH_CLASSES}),
            overlaps={2**i: overlap_bins[i] for i in range(5)},
            common_neighbour_degrees={3**i: degree_bins[i] for i in range(8)},
            repeat_row_types={name: sum(row.row_type == name for row in self.repeats) for name in self.row_types},
            context_paths={
                name: sum(is_match(name, path.rows[-1].values, self.context) for path in pair.compared_paths)
                for name in pair.spec.context
            },
        )
        source_activity = self.compute_activity(pair.source_window)
        newest_activity = dict.fromkeys(source_activity, 0)
        if pair.history:
            newest_activity = self.compute_activity(pair.snapshot.read_window(pair.history[0]))
        return {name: log2p(count) for name, count in counts.items()} | prefix_blocks(
            source=source_activity,
            newest_neighbour=newest_activity,
            target=self.compute_activity(pair.target_window),
            pair=self.compute_repeat_ages() | self.compute_relative_times() | self._compute_pair_scalars(),
            pooled_similarity=self._compute_pooled_similarity(),
            value_shares=prefix_blocks(**{name: self._compute_value_share(name) for name in self.edge_attributes}),
            context=prefix_blocks(**{name: self._compute_context(name) for name in pair.spec.context}),
            row_type_shares=prefix_blocks(
                **{name: self.compute_row_type_shares(window) for name, window in self._windows.items()}
            ),
            means=prefix_blocks(**{name: self.compute_means(window) for name, window in self._windows.items()}),
            node_matches=self._compute_node_matches(),
            node_numbers=prefix_blocks(
                source=self.compute_node_numbers([pair.source]),
                target=self.compute_node_numbers([pair.target]),
                history=self.compute_node_numbers(pair.history),
            ),
            vectors=self._compute_vectors(),
        )

    def compute_row_type_shares(self, window):
        return {
            name: compute_mean([row.row_type == name for row in window.rows[:256]]) for name in self.optional_row_types
        }

    def compute_means(self, window):
        return {
            name: compute_mean([log2p(row.values[name]) for row in window.rows[:32] if name in row.values])
            for name in self.edge_numbers
        }

    def _count_paths(self, length):
        compared = [path.rows for path in self.pair.compared_paths if len(path.rows) == length]
        matches = {f"same.{name}": sum(is_row_match(name, rows) for rows in compared) for name in self.compared_names}
        return {"paths": sum(len(path.rows) == length for path in self.pair.all_paths), **matches}

    def _count_timings(self, path_class):
        paths = self._timed_paths[path_class]
        gaps = [get_gap_seconds(path) for path in paths]
        followed = [path.rows for path in paths if 0 < get_gap_seconds(path) < SESSION_SECONDS]
        compared = [path.rows[-2:] for path in self.pair.compared_paths if get_path_class(path) == path_class]
        return {
            "paths": len(paths),
            **{f"followed_last_{limit}": sum(rows[-1].rank < limit for rows in followed) for limit in (32, 128)},
            **{f"followed_penultimate_{limit}": sum(rows[-2].rank < limit for rows in followed) for limit in (32, 128)},
            "preceded_penultimate_128": sum(get_gap_seconds(path) < 0 and path.rows[-2].rank < 128 for path in paths),
            "compared_paths": len(compared),
            **{
                f"gap_{i}": sum(lower < gap <= upper for gap in gaps)
                for i, (lower, upper) in enumerate(pairwise(GAP_BOUNDS_SECONDS))
            },
            **{f"same.{name}": sum(is_row_match(name, rows) for rows in compared) for name in self.compared_names},
        }

    def compute_activity(self, window):
        columns = {
            "has_edges": window.degree > 0,
            "degree": log2p(window.degree),
            "age": encode_log_age(window.first_time, self.now),
        }
        for lag in (2**i for i in range(11)):
            age = encode_log_age(window.rows[:lag][-1].time, self.now) if lag <= window.nominal_size else math.inf
            columns[f"lag_{lag}"] = min(age, MAX_LOG_AGE)
        for minutes in (5, 60, 1440, 7 * 1440, 30 * 1440):
            columns[f"within_{minutes}m"] = log2p(count_rows_since(window, self.now - minutes * MINUTE))
        return columns

    def compute_repeat_ages(self):
        ages = [encode_log_age(row.time, self.now) for row in self.repeats] or [MAX_LOG_AGE]
        return {"has_repeats": bool(self.repeats), "last_repeat_age": ages[0], "first_repeat_age": ages[-1]}

    def compute_relative_times(self):
        source, target = self._windows.values()
        last_time = source.rows[0].time if source.rows else 0
        later_count = count_rows_since(target, last_time + 1)
        edge_count = count_rows_since(source, target.first_time)
        gaps = [newer.time - older.time for newer, older in pairwise(source.rows[: min(edge_count, 64)])]
        columns = {
            "target_edges_since_source": log2p(later_count),
            "target_edges_in_hour_before_source": log2p(count_rows_since(target, last_time - HOUR) - later_count),
            "source_edges_since_target_began": log2p(edge_count),
            "source_sessions_since_target_began": log2p(sum(gap > 1000 * SESSION_SECONDS for gap in gaps)),
            "target_began_after_source": encode_log_gap(last_time, target.first_time),
        }
        return columns if source.rows and target.rows else dict.fromkeys(columns, 0)

    def _compute_pair_scalars(self):
        windows = {node: self.pair.snapshot.read_window(node) for node in self.pair.history}
        ages = [encode_log_age(window.first_time, self.pair.source_rows[node].time) for node, window in windows.items()]
        return {
            "history_age": compute_mean(ages),
            "adamic_adar": log2p(10 * sum(1 / log2p(degree - 1) for degree in self.common_degrees.values())),
            "resource_allocation": log2p(1000 * sum(1 / degree for degree in self.common_degrees.values())),
            "vector_cosine": self._profiles["source"] @ self._profiles["target"],
            "history_degree": compute_mean([log2p(window.degree) for window in windows.values()]),
        }

    def _compute_history_stats(self, history_index):
        pair = self.pair
        timed_paths = self._timed_paths["via_older" if history_index else "via_newest"]
        gaps = [get_gap_seconds(path) for path in timed_paths if path.history_index == history_index]
        path_count = sum(path.history_index == history_index for path in pair.all_paths)
        return {
            "path_count": path_count,
            "same_session": sum(abs(gap) < SESSION_SECONDS for gap in gaps),
            "followed": sum(0 < gap < SESSION_SECONDS for gap in gaps),
            "norm": math.sqrt((len(pair.history_rows[history_index]) + 4) * (len(pair.target_window.rows) + 4)),
        }

    def _compute_pooled_similarity(self):
        times = [self.pair.source_rows[node].time for node in self.pair.history]
        poolings = {
            "newest": [i == 0 for i in range(len(times))],
            "last_session": [times[0] - time < 1000 * SESSION_SECONDS for time in times],
            "by_rank": [1 / (i + 2) for i in range(len(times))],
            "uniform": [1] * len(times),
        }
        columns = {}
        for pooling, weights in poolings.items():
            for signal, field in (("cosine", "path_count"), ("same_session", "same_session"), ("followed", "followed")):
                signals = [stats[field] / stats["norm"] for stats in self.history_stats]
                columns[f"{pooling}.{signal}"] = log2p(1000 * np.average(signals, weights=weights)) if times else 0
        return columns

    def _compute_value_share(self, name):
        source, target = self._windows.values()
        share = compute_match_share(name, target, source.rows[0].values if source.rows else {})
        return {"share": share, "log_share": log2p(100 * share)}

    def _compute_context(self, name):
        return {
            "present": name in self.context,
            "value": log2p(self.context.get(name, 0)) if name in self.edge_numbers else 0,
            **{
                f"{endpoint}_share": log2p(100 * compute_match_share(name, window, self.context))
                for endpoint, window in self._windows.items()
            },
        }

    def _compute_node_matches(self):
        pair = self.pair
        target_values = pair.snapshot.get_node_values(pair.target)
        groups = {"source": [pair.source], "newest": pair.history[:1], "history": pair.history}
        return {
            f"{attribute.name}.{group}": compute_mean(
                [is_match(attribute.name, pair.snapshot.get_node_values(node), target_values) for node in nodes]
            )
            for attribute in pair.spec.graph.node_attributes
            for group, nodes in groups.items()
        }

    def compute_node_numbers(self, nodes):
        """Return the mean presence and value of each numeric attribute over `nodes`."""
        value_maps = [self.pair.snapshot.get_node_values(node) for node in nodes]
        columns = {}
        for name in (
            attribute.name for attribute in self.pair.spec.graph.node_attributes if attribute.kind == "number"
        ):
            columns[f"{name}.present"] = compute_mean([name in values for values in value_maps])
            columns[f"{name}.value"] = compute_mean([log2p(values.get(name, 0)) for values in value_maps])
        return columns

    def _compute_profile(self, window):
        zeros = np.zeros_like(next(iter(self.item_vectors.values()), np.zeros(0)))
        total = sum((self.item_vectors.get(row.neighbour, zeros) for row in window.rows[:256]), zeros)
        return total / max(np.linalg.norm(total), 1e-6)

    def _compute_vectors(self):
        source, target = (profile * math.sqrt(len(profile)) for profile in self._profiles.values())
        vectors = {"product": source * target, "source": source, "target": target}
        return {f"{name}.{i}": value for name, vector in vectors.items() for i, value in enumerate(vector)}
