"""Kernel compilation and scorer warm-up at start, which keeps their latency out of the first request."""

import numpy as np

from agcn_core.config.root import TriangleSettings
from agcn_core.config.rules import Condition
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import build_adjacency_rows, build_graph, count_cold_nodes
from agcn_core.graph.history import TimeContext
from agcn_core.graph.item_attributes import ItemAttributes
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import get_row_dtype, pack_appended_row, pack_records
from agcn_core.graph.schema import Attribute, EdgeType, Schema
from agcn_core.item_index.live_neighbours import find_live_neighbours
from agcn_core.item_index.serialization import EMPTY_INDEX_ENTRY, validate_index_entry
from agcn_core.retrieval.attribute_filter import compile_filter
from agcn_core.retrieval.attribute_index import AttributeIndex, ContentQuery, Selection
from agcn_core.retrieval.diversity import diversify
from agcn_core.retrieval.retriever import Retriever
from agcn_core.retrieval.rule_compiler import compile_rules
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.sampler import Sampler
from agcn_core.sampler.spec import SamplerSpec
from agcn_core.sampler.types import Queries
from agcn_core.sampler.vocabulary import QUANTILE_COUNT, Vocabulary
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.heuristics import HeuristicScorer
from agcn_core.scorers.path_tracer import PathTracer
from agcn_core.timestamps import MAX_TIMESTAMP

_KEYS = np.array([1, 2], np.int64)
_MINIMAL_SCHEMA = Schema(
    types=("item", "user"),
    edges=(EdgeType(name="click", source="user", target="item", timed=True, attributes=()),),
    edge_attributes=(),
    node_attributes=(),
)


def _build_minimal_cache(schema: Schema) -> RecordCache:
    values = np.zeros((1, len(schema.edge_attributes)), np.int32)
    graph = build_graph(schema, build_adjacency_rows(0, _KEYS[:1], _KEYS[1:], _KEYS[:1], values))
    cache = RecordCache(schema, 8, 256)
    cache.put_records(_KEYS, list(pack_records(schema, graph, ["1", "2"], 1)))
    return cache


def _build_queries(schema: Schema) -> Queries:
    context = np.zeros(len(schema.edge_attributes), np.int32)
    return Queries.from_single_source(source=1, targets=_KEYS, at=None, now=2, context=context)


def warm_up_cache(schema: Schema) -> None:
    """Run each kernel of a record cache with `schema` once."""
    cache = _build_minimal_cache(schema)
    cache.find_missing(_KEYS)
    cache.mark_stale(_KEYS)
    cache.append_rows(pack_appended_row(0, 0, bytes(get_row_dtype(schema).itemsize)), 2)
    count_cold_nodes(cache.graph, _KEYS, 1)


def warm_up_scorer(scorer: Scorer, schema: Schema) -> None:
    """Score two pairs on a one-edge graph.

    Args:
        scorer: The scorer to run.
        schema: The schema that `scorer` was built for.

    Raises:
        AgcnError: If the scorer does not return one finite score for each pair.
    """
    scores = scorer.predict([scorer.sample(_build_minimal_cache(schema).graph, _build_queries(schema))])
    if scores.shape != _KEYS.shape or not np.isfinite(scores).all():
        raise AgcnError(
            f"{scorer.name} does not give a finite score for each pair: got {scores} for {len(_KEYS)} pairs."
        )


def _warm_up_attribute_index() -> None:
    price = Attribute(name="price", kind="number")
    schema = Schema.model_validate(dict(_MINIMAL_SCHEMA) | {"node_attributes": (price,)})
    graph, slots = _build_minimal_cache(schema).graph, np.arange(2)
    predicate = compile_filter(schema, {"price": Condition.model_validate({"min": 0})})
    predicate(graph, slots)
    pages = [page for _, page in ItemAttributes.from_graph(schema, graph, slots).pack_pages()]
    Selection(AttributeIndex(schema, pages), predicate).find_similar(ContentQuery(_KEYS, np.ones(2, np.float32)), 1)
    for limit in compile_rules(schema, None, {"price": 1})[1]:
        limit.read_codes(graph, slots)


def compile_kernels(includes_subgraph_sampler: bool = True) -> None:
    """Compile the scoring kernels, or load them from numba's cache. They are the same for every schema.

    Args:
        includes_subgraph_sampler: If False, that sampler is compiled only when a model that needs it is loaded.
    """
    schema = _MINIMAL_SCHEMA
    spec = SamplerSpec(graph=schema, task="u2i", cap=2)
    cache = _build_minimal_cache(schema)
    warm_up_cache(schema)
    warm_up_scorer(HeuristicScorer("popularity", spec), schema)
    warm_up_scorer(PathTracer(spec, max_paths=1), schema)
    retriever = Retriever(schema, "u2i")
    time_context = TimeContext(cutoff=MAX_TIMESTAMP, now=0, cap=2)
    unknown_key, no_keys = 3, _KEYS[:0]
    seeds = retriever.find_seeds(cache.graph, time_context, unknown_key)
    retriever.rank_candidates(cache.graph, time_context, unknown_key, seeds, [], (no_keys, no_keys))
    diversify(np.ones(1), [validate_index_entry(EMPTY_INDEX_ENTRY)], 0.5, 1)
    _warm_up_attribute_index()
    find_live_neighbours(_KEYS, _KEYS, _KEYS, TriangleSettings())
    # The samplers are last, so that a concurrent training process, as in the demo, has already cached its kernel.
    history_spec = spec.model_copy(update={"candidate_features": ("rank",)})
    vocabulary = Vocabulary.empty()._replace(feature_quantiles=np.zeros((1, QUANTILE_COUNT), np.float32))
    HistorySampler(history_spec, vocabulary).sample(cache.graph, _build_queries(schema))
    if includes_subgraph_sampler:
        Sampler(spec, Vocabulary.empty()).sample(cache.graph, _build_queries(schema))
