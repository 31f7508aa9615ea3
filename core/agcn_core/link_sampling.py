"""Positive links from an edge log, and sampled negatives for them. Training and evaluation both use this module."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.config.root import Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import Graph, find_slots
from agcn_core.graph.batches import Pairs
from agcn_core.graph.clock import RECENT_EVENT_COUNT
from agcn_core.graph.content import allocate_context_tokens
from agcn_core.graph.encoding import MISSING_VALUE
from agcn_core.graph.history import NULL_KEY
from agcn_core.graph.schema import Schema
from agcn_core.sampler.features.layout import SESSION_GAP_MS
from agcn_core.sampler.random_walks import sample_walk_endpoints

# The share of negatives that are sampled from the newest events. The rest are sampled from the catalogue.
RECENT_NEGATIVE_SHARE = 0.85
# At least this share of the catalogue has no edge among that share of the first events. See `add_unknown_targets`.
_MIN_COLD_SHARE, _EARLY_EVENT_SHARE = 0.03, 0.8
# The newest baskets that training leaves to the gate: their share, and bounds on their number.
_HOLDOUT_SHARE, _MAX_HOLDOUT_SHARE, _MIN_HOLDOUT_BASKETS, _MAX_HOLDOUT_BASKETS = 0.02, 0.05, 300, 2000
MASKED_LOG_Q = 1e4  # A `log_q` this large removes a negative from the loss.


class SampledCases(NamedTuple):
    """Each case is its positive pairs and their negatives, in that order."""

    pairs: Pairs
    log_q: NDArray[np.float64]  # The log of a target's expected count among its case's negatives, for each positive.
    weight: Float32Array  # Of each pair's loss. It is 1 for a negative, and on average for a positive.
    ignored_neighbours: Int64Array  # [cases, 2]: without timestamps, the neighbour that source and targets must ignore.


class LinkSampler:
    """The edges of a scenario's predicted types, in time order, as positives. An event is an index into that order.

    Args:
        config: The configuration from which `graph` was read.
        scenario: Selects the task, the edge type and the context attributes.
        graph: The full graph.
        rng: Selects the trigger item within a basket, for i2i.
        walk_share: The share of negatives that are endpoints of random walks from the source. It needs timestamps,
            without which a walk could follow the label.

    Raises:
        AgcnError: If no edge type is compatible with the scenario's task.
    """

    def __init__(
        self, config: Config, scenario: Scenario, graph: Graph, rng: np.random.Generator, walk_share: float = 0
    ) -> None:
        name = config.get_predicted_edge_type(scenario)
        schema = Schema.from_config(config)
        if name is None:
            raise AgcnError(f"No edge type joins two users, so {scenario.task} needs labelled pairs: pass --pairs.")
        edge_type = schema.edges[schema.get_edge_type_index(name)]
        self.graph = graph
        self.has_timestamps = edge_type.timed
        self._masked_columns = [attribute.name not in scenario.context for attribute in schema.edge_attributes]
        self._walk_share = walk_share * self.has_timestamps
        self._row_type = 2 * schema.get_edge_type_index(name)
        self._schema = schema
        self._context_codes = graph.context_tokens[:, 0].copy()
        weights = np.zeros(len(schema.row_types), np.float32)  # By row type.
        for weighted_name, weight in (scenario.edge_weights or {name: 1.0}).items():
            weights[2 * schema.get_edge_type_index(weighted_name)] = weight
        rows = np.flatnonzero((weights > 0)[graph.row_type])  # By node, then by time.
        self._weights = weights / np.float32(weights[graph.row_type[rows]].mean(dtype=np.float64) if len(rows) else 1)
        owners = (np.searchsorted(graph.nodes["start"], rows, "right") - 1).astype(np.int32)
        self._uses_trigger_items = scenario.task == "i2i" and edge_type.source != "item"
        triggers = _find_trigger_rows(graph, rows, owners, rng) if self._uses_trigger_items else np.empty(0, np.int64)
        order = np.argsort(graph.time[rows], kind="stable")
        self._rows = rows[order]
        self._owners = owners[order]
        self.time = graph.time[self._rows]
        self._triggers = triggers[order] if self._uses_trigger_items else triggers
        self.usable_events = np.flatnonzero(self._triggers >= 0) if self._uses_trigger_items else np.arange(len(rows))
        # Includes items with no edge yet at a sample's time, which would otherwise only ever be positives.
        self._catalogue = graph.nodes["key"][graph.nodes["type"] == schema.types.index(edge_type.target)]
        slots = find_slots(graph, graph.neighbour[self._rows])
        self._occurrences = np.sort(slots * len(rows) + np.arange(len(rows)))
        if self._uses_trigger_items and self.has_timestamps:
            pair_codes = self._owners * np.int64(len(graph.nodes)) + slots
            self._seen_pairs, first_indices = np.unique(pair_codes, return_index=True)
            self._first_seen_times = self.time[first_indices]

    def add_unknown_targets(self) -> None:
        """Add ids that the graph lacks to the catalogue, if few targets are still without an edge late in the log.

        In a log with a fixed catalogue, a target without edges occurs only at the start, where it is as good as any.
        A model would then give an unknown id an average score.
        """
        if not self.has_timestamps:
            return
        early_targets = np.unique(self.get_targets(np.arange(int(len(self.time) * _EARLY_EVENT_SHARE))))
        count = max(0, math.ceil(_MIN_COLD_SHARE * len(self._catalogue)) - len(self._catalogue) + len(early_targets))
        self._catalogue = np.append(self._catalogue, np.random.default_rng(0).integers(1, 2**63, count))

    def get_targets(self, events: Int64Array) -> Int64Array:
        """Return the key of the target of each of `events`."""
        return self.graph.neighbour[self._rows[events]]

    def get_sources(self, events: Int64Array) -> Int64Array:
        """Return the key of the source of each of `events`: the trigger item for i2i on user-item edges."""
        if self._uses_trigger_items:
            return self.graph.neighbour[self._triggers[events]]
        return self.get_owners(events)

    def get_owners(self, events: Int64Array) -> Int64Array:
        """Return the key of the source of each event's edge."""
        return self.graph.nodes["key"][self._owners[events]]

    def find_holdout_start(self) -> int:
        """Return the first of the newest events that training leaves out. A basket is one user's events at one time."""
        events = self.usable_events
        starts_basket = (np.diff(self._owners[events], prepend=-1) != 0) | (np.diff(self.time[events], prepend=0) != 0)
        starts = events[starts_basket]
        min_count = min(_MAX_HOLDOUT_SHARE * len(starts), _MIN_HOLDOUT_BASKETS)
        count = int(np.clip(_HOLDOUT_SHARE * len(starts), min_count, _MAX_HOLDOUT_BASKETS))
        return int(starts[-count]) if count else len(self.time)

    def group_into_cases(self, max_size: int) -> tuple[Int64Array, Int64Array]:
        """Group consecutive usable events that have one source, time and context, such as the lines of an order.

        Args:
            max_size: The maximum number of events in a case. Without timestamps, and for i2i, a case is one event.

        Returns:
            The first event of each case, and its number of events.
        """
        events = self.usable_events
        if max_size == 1 or self._uses_trigger_items or not self.has_timestamps:
            return events, np.ones(len(events), np.int64)
        starts_run = (np.diff(self._owners, prepend=-1) != 0) | (np.diff(self.time, prepend=0) != 0)
        for column in np.flatnonzero(np.logical_not(self._masked_columns)):
            starts_run |= np.diff(self.graph.values[self._rows, column], prepend=0) != 0
        first_events = events[(events - np.maximum.accumulate(events * starts_run)) % max_size == 0]
        return first_events, np.diff(first_events, append=len(events))

    def sample_negatives(
        self, events: Int64Array, negative_count: int, rng: np.random.Generator, sizes: Int64Array | None = None
    ) -> SampledCases:
        """Sample negative targets for each case.

        There is no rejection step, so a negative may be the positive or an item that the source has seen. That keeps
        each sampling probability known, and lets the model learn the probability of a repeat.

        Args:
            events: The first positive of each case.
            negative_count: The number of negatives in each case.
            rng: The random generator.
            sizes: The number of positives in each case, from `group_into_cases`. The default is 1.

        Returns:
            One case for each of `events`.
        """
        event_count = len(self.time)
        shape = (len(events), negative_count)
        end = (
            np.searchsorted(self.time, self.time[events]) if self.has_timestamps else np.full(len(events), event_count)
        )
        start = np.maximum(0, end - RECENT_EVENT_COUNT) if self.has_timestamps else np.zeros_like(end)
        end, start = end[:, None], start[:, None]
        recent_share = RECENT_NEGATIVE_SHARE * (end > start)
        recent = self.get_targets(start + (rng.random(shape) * (end - start)).astype(np.int64))
        sampled = np.where(rng.random(shape) < recent_share, recent, rng.choice(self._catalogue, shape))
        positive_counts = np.ones_like(end) if sizes is None else sizes[:, None]
        offsets = np.arange(positive_counts.max())
        is_padding = np.column_stack([offsets >= positive_counts, np.zeros(shape, np.bool_)])
        if self._walk_share:
            sources, length = self.get_sources(events), 2 if self._uses_trigger_items else 3
            endpoints, counts = sample_walk_endpoints(
                self.graph, sources, self.time[events], length, self._row_type, rng
            )
            walk_share, counts = self._walk_share * (counts[:, None] > 0), np.maximum(counts[:, None], 1)
            walked = np.take_along_axis(endpoints, rng.integers(counts, size=shape), 1)
            sampled = np.where(rng.random(shape) < walk_share, walked, sampled)
        positives = events[:, None] + offsets % positive_counts
        targets = np.column_stack([self.get_targets(positives), sampled])
        slots = find_slots(self.graph, targets.ravel()).reshape(targets.shape)
        before_end = np.searchsorted(self._occurrences, slots * event_count + end)
        before_start = np.searchsorted(self._occurrences, slots * event_count + start)
        recent_probability = recent_share * (before_end - before_start) / np.maximum(end - start, 1)
        probability = recent_probability + (1 - recent_share) / len(self._catalogue)
        if self._walk_share:
            walk_probability = np.count_nonzero(targets[:, :, None] == endpoints[:, None], 2) / counts
            probability = (1 - walk_share) * probability + walk_share * walk_probability
        log_q = np.log(negative_count * probability / positive_counts)
        if self._uses_trigger_items and self.has_timestamps:
            log_q[self._find_seen_negatives(events, slots)] = MASKED_LOG_Q
        pairs = self._build_pairs(events, targets, len(offsets)).take_rows(np.flatnonzero(~is_padding))
        positive_weights = self._weights[self.graph.row_type[self._rows[positives]]]
        weights = np.column_stack([positive_weights, np.ones(shape, np.float32)])
        return SampledCases(pairs, log_q[~is_padding], weights[~is_padding], self._get_ignored_neighbours(events))

    def _find_seen_negatives(self, events: Int64Array, slots: Int64Array) -> NDArray[np.bool_]:
        """Return a mask of the negatives that the user had already seen, in cases whose positive was new to the user.

        An i2i model does not receive the user. It would learn to penalise items that are often already seen, although
        those items are removed from the lists that it ranks.
        """
        pairs = self._owners[events, None] * np.int64(len(self.graph.nodes)) + slots
        indices = np.searchsorted(self._seen_pairs, pairs) % len(self._seen_pairs)
        seen = (self._seen_pairs[indices] == pairs) & (self._first_seen_times[indices] < self.time[events, None])
        return seen & ~seen[:, :1]  # type: ignore[no-any-return]

    def _build_pairs(self, events: Int64Array, targets: Int64Array, positive_count: int = 1) -> Pairs:
        size = targets.shape[1]
        context = self.graph.values[self._rows[events]]
        # The other attributes of the predicted edge are unknown at request time.
        context[:, self._masked_columns] = MISSING_VALUE
        return Pairs(
            source=np.repeat(self.get_sources(events), size),
            target=targets.ravel(),
            at=np.repeat(self.time[events], size) if self.has_timestamps else None,
            context=np.repeat(context, size, axis=0),
            label=np.tile(np.arange(size) < positive_count, len(events)),
            case=np.repeat(np.arange(len(events)), size),
            context_tokens=self._find_context_tokens(context).repeat(size, 0)
            if len(self.graph.context_tokens)
            else None,
        )

    def _find_context_tokens(self, context: Int32Array) -> Int32Array:
        tokens, table = allocate_context_tokens(self._schema, len(context)), self.graph.context_tokens
        for index, column in enumerate(self._schema.edge_content_columns):
            if not self._masked_columns[column]:
                tokens[:, index] = table[np.searchsorted(self._context_codes, context[:, column]) % len(table), 1:]
        return tokens

    def _get_ignored_neighbours(self, events: Int64Array) -> Int64Array:
        if self.has_timestamps:
            return np.full((len(events), 2), NULL_KEY)
        owners = self.get_owners(events)
        # Two items are a positive because of one user, so that user's edges to them would leak the label.
        return np.column_stack([owners if self._uses_trigger_items else self.get_targets(events), owners])


def _find_trigger_rows(
    graph: Graph, rows: Int64Array, owners: NDArray[np.int32], rng: np.random.Generator
) -> Int64Array:
    """Return each edge's trigger row, or -1: a random other item of its basket, else the user's previous item."""
    indices = np.arange(len(rows))
    time = graph.time[rows]
    same_user = np.diff(owners, prepend=-1) == 0
    starts_basket = ~same_user | (np.diff(time, prepend=0) != 0)
    basket = np.cumsum(starts_basket) - 1
    start = np.flatnonzero(starts_basket)[basket]
    size = np.bincount(basket)[basket]
    same_basket_index = start + (indices - start + 1 + (rng.random(len(rows)) * (size - 1)).astype(np.int64)) % size
    follows_in_session = same_user & (np.diff(time, prepend=0) < SESSION_GAP_MS)
    if 10 * np.sum(follows_in_session | (size > 1)) < np.sum(same_user):
        # Sessions hold one item each, as in a log of dates, so the previous session supplies the trigger.
        follows_in_session = same_user
    trigger = rows[np.where(size > 1, same_basket_index, indices - 1)]
    has_trigger = (size > 1) | follows_in_session
    return np.where(has_trigger & (graph.neighbour[trigger] != graph.neighbour[rows]), trigger, -1)


def hash_trained_pairs(source: Int64Array, target: Int64Array) -> Int64Array:
    """Hash each (source, target) pair. A model trained without timestamps stores the hashes of its training pairs."""
    return source * 0x2545F4914F6CDD1D + target
