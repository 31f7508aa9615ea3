"""Stage 5: apply `blend` and `boost`, sort, apply diversity, and fill the page under `pin`, `explore` and `max_per`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.retrieval.attribute_index import discount_impressions
from agcn_core.retrieval.diversity import DIVERSITY_POOL_SIZE, diversify
from agcn_core.retrieval.page_layout import lay_out_page
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.errors import DegradedReason
from agcn_service.ranking.candidates import ScoredCandidates
from agcn_service.ranking.context import RequestContext
from agcn_service.ranking.rules import ListRules
from agcn_service.schemas import MAX_EXPLAINED_ITEMS, ListRequest
from agcn_service.store.errors import StoreError

T = TypeVar("T")


class OrderedCandidates(NamedTuple):
    scored: ScoredCandidates  # Those of the response, in its order, with their final scores.
    rules: dict[int, list[str]]  # By candidate index. Without `explain`, only those of the page's layout.


async def read_in_time(
    context: RequestContext,
    degraded: DegradedReason | None,
    read: Callable[[], Awaitable[T]],
    get_cached: Callable[[], T],
) -> tuple[T, DegradedReason | None]:
    """Return the result of `read` if it ends by the deadline, or else that of `get_cached`; and the degraded reason."""
    if degraded not in ("store", "overload", "deadline"):
        try:
            async with asyncio.timeout(context.deadline - time.perf_counter()):
                return await read(), degraded
        except StoreError:
            degraded = degraded or "store"
        except TimeoutError:
            degraded = degraded or "deadline"
    return get_cached(), degraded


async def order_candidates(
    item_index_cache: ItemIndexCache,
    context: RequestContext,
    rules: ListRules | None,
    keys: Int64Array,
    scored: ScoredCandidates,
) -> OrderedCandidates:
    """Select the candidates to return, best first. Equal scores keep their order, as does all of a score request.

    Args:
        item_index_cache: The source of the triangles that diversity compares.
        context: The request.
        rules: The request's rules. A score request and a shadow request have none.
        keys: The keys of all candidates, which `scored.indices` refers to.
        scored: The output of the scoring stage.

    Returns:
        The response's candidates. If the triangles cannot be read before the deadline, only the cached ones are used,
        and the result is marked as degraded.
    """
    request, (indices, scores, *_) = context.request, scored
    if not isinstance(request, ListRequest):
        return OrderedCandidates(scored, {})
    if rules and (rules.boosts or rules.blend):
        factors = rules.compute_factors(len(keys))[indices]
        scores = scores * factors
        order = np.lexsort((-factors, -scores))  # A built-in scorer gives many zeros.
    else:
        order = np.argsort(-scores, kind="stable")
    has_layout = rules is not None and bool(rules.pins or rules.limits or rules.new_keys)
    sorted_order, degraded = order, scored.degraded
    diversity = request.diversity if context.assignment.diversity is None else context.assignment.diversity
    if diversity and context.scenario.target_type == "item" and not context.is_shadow:
        pool_keys = keys[indices[order[:DIVERSITY_POOL_SIZE]]]
        entries, degraded = await read_in_time(
            context,
            degraded,
            lambda: item_index_cache.read_entries(pool_keys),
            lambda: item_index_cache.get_cached_entries(pool_keys),
        )
        order = order[diversify(scores[order], entries, float(diversity), None if has_layout else request.top_k)]
    page, moves = order[: request.top_k], dict[int, list[str]]()
    if rules and has_layout:
        page, moves = _lay_out_page(rules, keys, scored._replace(scores=scores), order, request.top_k or len(order))
    if rules and request.explain:
        ranks, sorted_ranks = (
            {position: rank for rank, position in enumerate(part.tolist())} for part in (order, sorted_order)
        )
        for position in page[:MAX_EXPLAINED_ITEMS].tolist():
            index, is_diversified = int(indices[position]), ranks[position] < sorted_ranks[position]
            moves[index] = [*rules.name_factors(index), *["diversity"] * is_diversified, *moves.get(index, ())]
    return OrderedCandidates(scored._replace(indices=indices[page], scores=scores[page], degraded=degraded), moves)


def _lay_out_page(
    rules: ListRules, keys: Int64Array, scored: ScoredCandidates, order: Int64Array, size: int
) -> tuple[Int64Array, dict[int, list[str]]]:
    """Return the page as positions in `scored`, as `order` is, and `Page.rules`."""
    indices, pins, new_indices = scored.indices[order].tolist(), {}, []
    if rules.pins or rules.new_keys:
        ordered_keys = keys[indices].tolist()
        pins = {index: rules.pins[key] for index, key in zip(indices, ordered_keys, strict=True) if key in rules.pins}
        ranks = [rank for rank, key in enumerate(ordered_keys) if key in rules.new_keys]
        impression_counts = np.array([rules.new_keys[ordered_keys[rank]] for rank in ranks], np.float32)
        priorities = discount_impressions(scored.scores[order[ranks]], impression_counts)
        new_indices = [indices[ranks[rank]] for rank in np.argsort(-priorities, kind="stable").tolist()]
        # Those that were retrieved only to be explored follow all others, so that they keep to their share.
        last_indices = {
            index for index, key in zip(indices, ordered_keys, strict=True) if key in rules.explore_only_keys
        }
        indices.sort(key=last_indices.__contains__)
    page = lay_out_page(indices, size, pins, rules.value_limits, new_indices, rules.explore_count)
    return scored.indices.searchsorted(np.array(page.candidates, np.int64)), page.rules
