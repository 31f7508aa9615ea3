"""The gauges of drift: each model's age, the catalogue's coverage, and the distance from the training data."""

import time
from collections import defaultdict, deque

import numpy as np

from agcn_core.arrays import NO_KEYS, Int64Array
from agcn_core.config.model import TASK_TYPES
from agcn_core.graph.encoding import hash_node_id
from agcn_core.lifecycle.drift import compute_distance, get_row_features, measure_list
from agcn_core.lifecycle.gate_report import read_gate_report
from agcn_core.lifecycle.listing import get_training_time
from agcn_core.retrieval.attribute_index import AttributeIndex
from agcn_core.scorers.base import Scorer
from agcn_core.scorers.model import ModelScorer
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.observability import families
from agcn_service.observability.metrics import Metrics
from agcn_service.results import RankingResult
from agcn_service.store.coverage import add_listed_items

MIN_MEASUREMENTS = 100
_MAX_MEASUREMENTS = 1000
_MAX_PENDING_RESULTS = 25  # For each model and call of `publish_distances`, which bounds the work under load.
_COVERAGE_SAMPLE_SIZE = 4096  # Of a larger catalogue, about this many items are followed.
_DEFAULT_SHOWN_COUNT = 10
_RESEND_INTERVAL_SECONDS = 600  # An item that stays listed is sent to the store this often.


class _ModelWindow:
    """The newest measurements of one model in one scenario."""

    def __init__(self, scorer: ModelScorer) -> None:
        self.scorer = scorer
        self.trained_at = get_training_time(scorer.directory, scorer.manifest)
        report = read_gate_report(scorer.directory)
        self.reference = {name: np.array(values) for name, values in report.reference.items()} if report else {}
        self.pending: deque[RankingResult] = deque(maxlen=_MAX_PENDING_RESULTS if self.reference else 0)
        self.measurements = {name: deque[float](maxlen=_MAX_MEASUREMENTS) for name in self.reference}

    async def measure_pending(self, graph_cache: GraphCache) -> None:
        manifest, results = self.scorer.manifest, [*self.pending]
        self.pending.clear()
        source_type, rows = TASK_TYPES[manifest.sampler.task][0], [int(result.scores.argmax()) for result in results]
        keys = np.array(
            [
                (hash_node_id(source_type, result.source or ""), result.keys[row])
                for result, row in zip(results, rows, strict=True)
            ],
            np.int64,
        )
        if len(graph_cache.records.find_missing(keys.ravel(), stale=False)):
            await graph_cache.ensure_cached(keys.ravel())
        for result, row, pair in zip(results, rows, keys, strict=True):
            features = get_row_features(*result.features, row) if result.features else {}
            values = measure_list(graph_cache.graph, manifest, pair, result.at, result.scores[row], features)
            for name, measurements in self.measurements.items():
                measurements.append(values[name])


class DriftMonitor:
    """Samples one worker's results, and measures them off the request path."""

    def __init__(self, graph_cache: GraphCache, metrics: Metrics) -> None:
        self._graph_cache, self._metrics = graph_cache, metrics
        self._windows: dict[tuple[str, Scorer], _ModelWindow] = {}
        self._listed_keys: dict[str, list[Int64Array]] = {}
        self._sent_keys = defaultdict[str, set[int]](set)
        self._resend_time = 0.0

    def configure(self, scorers: set[tuple[str, Scorer]], item_scenarios: list[str]) -> None:
        """Follow `scorers`, each with the name of its scenario, and the coverage of `item_scenarios`."""
        self._windows = {
            (scenario, scorer): self._windows.get((scenario, scorer)) or _ModelWindow(scorer)
            for scenario, scorer in scorers
            if isinstance(scorer, ModelScorer)
        }
        self._listed_keys = {name: self._listed_keys.get(name, []) for name in item_scenarios}
        times: dict[tuple[str, ...], float] = {
            (scenario, scorer.name): window.trained_at / 1000 for (scenario, scorer), window in self._windows.items()
        }
        self._metrics.replace_series(families.MODEL_TRAINED_TIMESTAMP, times)

    def record(self, result: RankingResult, shadow: bool) -> None:
        """Keep what the next calls of the `publish` methods need of `result`."""
        window = self._windows.get((result.scenario, result.assignment.scorer))
        if window and result.source and len(result.keys) and not result.degraded:
            window.pending.append(result)
        if not shadow and result.endpoint != "score" and (listed := self._listed_keys.get(result.scenario)) is not None:
            listed.append(result.keys[: result.top_k or _DEFAULT_SHOWN_COUNT])

    async def publish_distances(self) -> None:
        """Measure the sampled results, and set the distances. Raises StoreError."""
        distances: dict[tuple[str, ...], float] = {}
        for (scenario, scorer), window in self._windows.items():
            if window.pending:
                await window.measure_pending(self._graph_cache)
            for name, values in window.measurements.items():
                if len(values) >= MIN_MEASUREMENTS:
                    distances[scenario, scorer.name, name] = compute_distance(np.sort(values), window.reference[name])
        self._metrics.replace_series(families.DRIFT_DISTANCE, distances)

    async def publish_coverage(self, index: AttributeIndex) -> None:
        """Store the newly listed items, and set the coverage of the items in `index`. Raises StoreError."""
        listed_keys, self._listed_keys = self._listed_keys, {name: [] for name in self._listed_keys}
        if not index.is_complete or not (item_count := index.count_items()):
            return
        self._graph_cache.circuit_breaker.raise_if_open()
        if time.monotonic() > self._resend_time:
            self._resend_time = time.monotonic() + _RESEND_INTERVAL_SECONDS
            self._sent_keys.clear()
        store, share = self._graph_cache.store, min(1, _COVERAGE_SAMPLE_SIZE / item_count)
        coverage: dict[tuple[str, ...], float] = {}
        for scenario, parts in listed_keys.items():
            keys = np.concatenate([NO_KEYS, *parts])
            keys = np.unique(keys[keys.view(np.uint64) / 2**64 <= share])  # Keys are hashes, so this is a sample.
            new_keys = index.select_indexed(keys) - self._sent_keys[scenario]
            listed_count = await add_listed_items(store.client, store.keys, scenario, new_keys)
            self._sent_keys[scenario] |= new_keys
            if listed_count:
                coverage[(scenario,)] = min(1, listed_count / (share * item_count))
        self._metrics.replace_series(families.CATALOGUE_COVERAGE, coverage)
