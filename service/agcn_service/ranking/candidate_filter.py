"""Stage 3: remove the candidates that are hidden, excluded or seen, or that fail the request's attribute filter."""

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import NO_KEYS, Int64Array
from agcn_core.errors import FieldError
from agcn_core.graph.adjacency import NOT_FOUND, find_slots
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.retrieval.attribute_filter import compile_filter
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.ranking.candidates import CandidateChunk
from agcn_service.ranking.context import RequestContext
from agcn_service.schemas import ListRequest


class CandidateFilter:
    """One request's filter. A mask is True for the candidates that pass, and None if all pass.

    Attributes:
        refresh_keys: The keys whose records must be read from Redis before `read_history`: the user's, or none.
        predicate: The request's attribute filter, if it has one.
        needs_records: Whether there is such a filter, which reads the candidates' records.
    """

    def __init__(
        self, graph_cache: GraphCache, context: RequestContext, request: ListRequest, shown_keys: Int64Array = NO_KEYS
    ) -> None:
        self._graph_cache = graph_cache
        self._context = context
        self._seen_row_types = _resolve_seen_row_types(context, request, default=context.endpoint == "recommend")
        self._excluded_keys: set[int] = set(shown_keys.tolist())
        if excluded_ids := [*request.exclude, *self._list_excluded_sources(request)]:
            self._excluded_keys.update(hash_node_ids(context.scenario.target_type, excluded_ids).tolist())
        self.predicate = compile_filter(context.schema, request.filter) if request.filter else None
        self.needs_records = self.predicate is not None
        self.refresh_keys: tuple[int, ...] = ()
        if self._seen_row_types and context.user_key is not None:
            self.refresh_keys = (context.user_key,)
        self._is_history_pending = bool(self.refresh_keys)

    def _list_excluded_sources(self, request: ListRequest) -> list[str]:
        """A recommendation leaves out its source items. In u2i, `recent` counts as edges of the predicted type."""
        scenario = self._context.scenario
        if scenario.settings.task == "u2i":
            return request.recent or [] if 2 * (scenario.edge_type or 0) in self._seen_row_types else []
        return [request.source, *(request.recent or ())] if self._context.endpoint == "recommend" else []

    @property
    def excluded_count(self) -> int:
        """The number of keys that are excluded or seen."""
        return len(self._excluded_keys)

    async def filter_chunk(self, chunk: CandidateChunk) -> CandidateChunk:
        """Return the candidates that pass. The caller has fetched `refresh_keys`, and `chunk` if `needs_records`."""
        if self._is_history_pending:
            await self.read_history()
        if self.needs_records and len(self._graph_cache.records.find_missing(chunk.keys, stale=False)):
            # They were evicted after the caller's fetch.
            await self._graph_cache.ensure_cached(chunk.keys, timings=self._context.timings)
        return self.filter_from_cache(chunk)

    def filter_from_cache(self, chunk: CandidateChunk) -> CandidateChunk:
        """Return the candidates that pass, without reading from the store."""
        mask = self.compute_mask(chunk.keys)
        return chunk if mask is None or np.count_nonzero(mask) == len(mask) else chunk.apply_mask(mask)

    async def read_history(self) -> None:
        """Exclude the user's whole history: the rows in their record, and the rows that the cap dropped from it."""
        if not self._is_history_pending:
            return
        has_older_rows = self._exclude_cached_history()
        if has_older_rows:
            [user_key] = self.refresh_keys
            self._exclude_seen_rows(*await self._graph_cache.store.read_older_rows(user_key))
        self._is_history_pending = False

    def compute_exclusion_mask(self, keys: Int64Array) -> NDArray[np.bool_] | None:
        """Apply the checks that need no candidate records: hidden, excluded and seen."""
        if self._is_history_pending:  # `read_history` did not complete, so only the cached history is available.
            self._exclude_cached_history()
        excluded_keys, hidden_keys = self._excluded_keys, self._graph_cache.hidden_keys
        if not excluded_keys and not hidden_keys:
            return None
        return np.array([key not in excluded_keys and key not in hidden_keys for key in keys.tolist()], np.bool_)

    def compute_mask(self, keys: Int64Array) -> NDArray[np.bool_] | None:
        """Apply all checks. A candidate whose record is not cached fails an attribute filter."""
        exclusion_mask = self.compute_exclusion_mask(keys)
        if self.predicate is None:
            return exclusion_mask
        graph = self._graph_cache.graph
        slots = find_slots(graph, keys)
        mask: NDArray[np.bool_] = slots != NOT_FOUND
        if self._context.schema is self._graph_cache.records.schema:
            self.predicate.restrict_mask(graph, slots, mask)
        else:
            mask[:] = False
        return mask if exclusion_mask is None else mask & exclusion_mask

    def _exclude_cached_history(self) -> bool:
        """Exclude the seen rows of the user's cached record. Return whether the cap dropped rows from that record."""
        graph = self._graph_cache.graph
        [slot] = find_slots(graph, np.array(self.refresh_keys, np.int64))
        if slot == NOT_FOUND:
            return False
        rows = slice(graph.nodes["start"][slot], graph.nodes["end"][slot])
        self._exclude_seen_rows(graph.neighbour[rows], graph.row_type[rows])
        return bool(graph.nodes["dropped"][slot])

    def _exclude_seen_rows(self, neighbours: Int64Array, row_types: NDArray[np.uint8]) -> None:
        for row_type in self._seen_row_types:
            self._excluded_keys.update(neighbours[row_types == row_type].tolist())


def _resolve_seen_row_types(context: RequestContext, request: ListRequest, default: bool) -> list[int]:
    """Return the row types of a user's record whose neighbours count as seen."""
    edge_types = [edge.name for edge in context.schema.edges]
    seen_edge_types = context.scenario.settings.resolve_seen_edge_types(edge_types, request.exclude_seen, default)
    if not set(seen_edge_types) <= set(edge_types):
        raise FieldError("exclude_seen", f"must be true, false or some of {', '.join(edge_types)}")
    # Only outgoing rows, which have even types: an incoming edge does not mean that the user has seen its source.
    return [2 * edge_types.index(name) for name in seen_edge_types]
