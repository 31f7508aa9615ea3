"""One request's business rules: its own, or else its bucket's or its scenario's."""

import random
from typing import Any

import numpy as np

from agcn_core.arrays import Int64Array, Scores
from agcn_core.graph.adjacency import NOT_FOUND, find_slots
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.retrieval.page_layout import ValueLimit
from agcn_core.retrieval.rule_compiler import compile_rules
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.ranking.candidates import CandidateChunk
from agcn_service.ranking.context import RequestContext
from agcn_service.schemas import ListRequest


class ListRules:
    """The rules, and what they need of the candidates' records, which may be evicted before the list is ordered.

    Args:
        graph_cache: Holds the candidates' records.
        context: The request's scenario and bucket.
        request: Its body.
        rank_offset: The number of items on earlier pages.

    Attributes:
        pins: The rank on this page, from 0, by key.
        explore_count: The places on this page for new items.
        new_keys: The candidates for those, with their impression counts. The generator adds them.
        explore_only_keys: Those of them that are candidates for no other reason.
        input_ranks: For `blend`, each candidate's rank in the request.

    Raises:
        FieldError: If a rule does not match the schema.
    """

    def __init__(
        self, graph_cache: GraphCache, context: RequestContext, request: ListRequest, rank_offset: int = 0
    ) -> None:
        def get_rule(name: str) -> Any:
            value = getattr(request, name, 0)  # An endpoint without the field does not have the rule.
            return getattr(context.assignment.rules, name) if value is None else value

        self._graph_cache, self._context = graph_cache, context
        self.boosts, self.limits = compile_rules(context.schema, get_rule("boost"), get_rule("max_per"))
        self.needs_records = bool(self.boosts or self.limits)
        self.blend: float = get_rule("blend") or 0
        self.input_ranks: Int64Array | None = None
        self.pins: dict[int, int] = {}
        if pins := [pin for pin in get_rule("pin") or () if pin.rank > rank_offset]:
            keys = hash_node_ids(context.scenario.target_type, [pin.id for pin in pins]).tolist()
            self.pins = {key: pin.rank - 1 - rank_offset for key, pin in zip(keys, pins, strict=True)}
        # A fraction of a place is rounded at random, so that the share holds on average.
        explore = get_rule("explore")
        self.explore_count = int(round(explore * (request.top_k or 0), 6) + random.random()) if explore else 0
        self.new_keys: dict[int, float] = {}
        self.explore_only_keys: set[int] = set()
        self.value_limits = self.create_value_limits()
        self._boosted_indices: list[list[Int64Array]] = [[] for _ in self.boosts]

    def create_value_limits(self) -> list[ValueLimit]:
        """Return the limits of `max_per`, without candidates."""
        return [ValueLimit(f"max_per.{limit.name}", limit.max_count, {}) for limit in self.limits]

    def read_records(self, chunk: CandidateChunk) -> None:
        """Read from the cache. A candidate without a cached record is not boosted, and not limited."""
        if not self.needs_records or self._context.schema is not self._graph_cache.records.schema:
            return
        graph = self._graph_cache.graph
        slots = find_slots(graph, chunk.keys)
        for boost, indices in zip(self.boosts, self._boosted_indices, strict=True):
            indices.append(chunk.indices[boost.predicate.restrict_mask(graph, slots, slots != NOT_FOUND)])
        for limit, value_limit in zip(self.limits, self.value_limits, strict=True):
            value_limit.codes.update(zip(chunk.indices.tolist(), limit.read_codes(graph, slots), strict=True))

    def compute_factors(self, candidate_count: int) -> Scores:
        """Return the product of `blend` and `boost` for each candidate."""
        factors: Scores = np.ones(candidate_count)
        if self.input_ranks is not None:
            factors *= self.input_ranks ** -float(self.blend)
        for boost, parts in zip(self.boosts, self._boosted_indices, strict=True):
            if parts:  # A chunk may have been read twice, and an index that repeats is multiplied once.
                factors[np.concatenate(parts) if len(parts) > 1 else parts[0]] *= boost.factor
        return factors

    def name_factors(self, index: int) -> list[str]:
        """Return the rules that changed the score of the candidate at `index`."""
        is_blended = self.input_ranks is not None and self.input_ranks[index] > 1
        boosts = [number for number, parts in enumerate(self._boosted_indices) if any(index in part for part in parts)]
        return ["blend"] * bool(is_blended) + [f"boost.{number}" for number in boosts]
