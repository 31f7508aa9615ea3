"""Training datasets: cases sampled from the edge log, or labelled pairs. Both hold out a validation split."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Float32Array, Int64Array
from agcn_core.config.model import TrainingSettings
from agcn_core.errors import AgcnError
from agcn_core.graph.batches import Pairs
from agcn_core.link_sampling import LinkSampler, hash_trained_pairs
from agcn_core.model.time_grid import TimeGrid, detect_time_grid
from agcn_core.sampler.types import NO_FEATURES, QUERY_DTYPE, Queries
from agcn_core.scorers.batch_scoring import build_queries, select_query_rows
from agcn_core.timestamps import MAX_TIMESTAMP

VALIDATION_SHARE = 0.06
MIN_SAMPLES = 50
DEFAULT_SAMPLES = 600_000
# Over the root of the number of labelled lists. They are few beside a log's samples, and most columns would fit noise.
_COLUMN_PENALTY = 0.4
_MAX_VALIDATION_ROWS = 96_000
# A scattered validation split: the share of the log from whose end it is drawn, and its own share and usual minimum.
_SCATTERED_PERIOD_SHARE, _SCATTERED_SHARE, _MIN_SCATTERED_CASES = 0.2, 0.02, 1000
_MIN_STEPS = 1000  # On small datasets, batches shrink to allow this many steps.


class Batch(NamedTuple):
    queries: Queries
    label: NDArray[np.bool_]
    log_q: NDArray[np.float64]  # Subtracted from the logits to correct the bias of negative sampling.
    case: Int64Array  # From 0. The rows of a case also compete in a softmax.
    weight: Float32Array  # Of each row's loss.


class SamplingLimits(NamedTuple):
    max_rows: int
    max_case_positives: int  # Events of one basket that share their negatives, and so the work on their source.
    max_single_pass_samples: int  # Unless `training.samples` is set, one pass may exceed DEFAULT_SAMPLES up to this.
    scatters_validation: bool  # It trains on the newest events too, and validates on cases scattered among them.


class Dataset(Protocol):
    step_count: int
    sharing_factor: float  # About the square root of the mean number of positives that share their negatives.
    validation_from: int  # Item vectors are fitted on the edges before it.
    trained_until: int | None
    trained_pairs: Int64Array  # From `hash_trained_pairs`; empty if the data has timestamps.
    link_count: int
    time_grid: TimeGrid | None
    held_out: Int64Array  # The events, or the rows of the pairs, on which the gate tests. No weight is fitted on them.
    column_penalty: float  # The weight of the group lasso on the history network's input columns.
    features: Float32Array  # The candidate features of all pairs.

    def iterate_training_batches(self, rng: np.random.Generator) -> Iterator[Batch]: ...

    def iterate_validation_batches(self) -> Iterator[Batch]: ...


def _select_latest(time: Int64Array, share: float = VALIDATION_SHARE) -> NDArray[np.bool_]:
    """Return a mask of the latest `share` of `time`. It never includes the earliest timestamp."""
    is_validation = time >= np.quantile(time, 1 - share, method="higher")
    return time > time.min() if is_validation.all() else is_validation


def _select_scattered(
    time: Int64Array, sources: Int64Array, max_count: int, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Return a mask of random recent cases. Consecutive cases with one source and time are selected together."""
    min_count = min(VALIDATION_SHARE * len(time), _MIN_SCATTERED_CASES)
    count = int(min(max(_SCATTERED_SHARE * len(time), min_count, 1), max_count))
    recent = np.flatnonzero(_select_latest(time, _SCATTERED_PERIOD_SHARE))
    baskets = np.cumsum((np.diff(time[recent], prepend=0) != 0) | (np.diff(sources[recent], prepend=0) != 0))
    is_validation = np.zeros(len(time), np.bool_)
    is_validation[recent[np.argsort(rng.random(len(recent) + 1)[baskets], kind="stable")[:count]]] = True
    return is_validation


def _plan_batches(
    case_count: int, rows_per_case: float, max_cases: int, settings: TrainingSettings, limits: SamplingLimits
) -> tuple[int, int]:
    """Return the number of cases in a batch, and the number of training steps."""
    total = min(max_cases, settings.epochs * case_count)
    batch_size = max(1, int(np.clip(total * rows_per_case / _MIN_STEPS, 128, limits.max_rows) / rows_per_case))
    return batch_size, max(total // batch_size, 20)


def _shuffle_into_batches(
    indices: Int64Array, batch_size: int, step_count: int, rng: np.random.Generator
) -> Iterator[Int64Array]:
    queue = indices[:0]
    for _ in range(step_count):
        if len(queue) < batch_size:
            queue = np.concatenate([queue, rng.permutation(indices)])
        yield np.sort(queue[:batch_size])
        queue = queue[batch_size:]


class LogDataset:
    """Positives from the edge log, with negatives that are sampled for each batch."""

    def __init__(
        self, link_sampler: LinkSampler, settings: TrainingSettings, limits: SamplingLimits, rng: np.random.Generator
    ) -> None:
        self._link_sampler = link_sampler
        self.trained_until: int | None
        self.time_grid: TimeGrid | None
        self.features, self.column_penalty = NO_FEATURES, 0.0
        positive_count = len(link_sampler.usable_events)
        if positive_count < MIN_SAMPLES:
            raise AgcnError(f"Training needs at least {MIN_SAMPLES} positive links, and the log has {positive_count}.")
        events, sizes = link_sampler.group_into_cases(limits.max_case_positives)
        self.link_count = positive_count
        holdout_start = link_sampler.find_holdout_start() if link_sampler.has_timestamps else len(link_sampler.time)
        events, sizes = events[events < holdout_start], sizes[events < holdout_start]
        self._first_events, self._sizes = events, sizes.astype(np.uint8)
        samples = settings.samples or int(np.clip(positive_count, DEFAULT_SAMPLES, limits.max_single_pass_samples))
        mean_size = int(sizes.sum()) / len(events)
        # Shared negatives are more numerous, because their sampling error affects every positive of the case.
        self._negative_count = round(settings.negatives * mean_size**0.5)
        self.sharing_factor = self._negative_count / settings.negatives
        rows_per_case = self._negative_count + mean_size
        time = link_sampler.time[events]
        max_validation_cases = int(_MAX_VALIDATION_ROWS / rows_per_case)
        if link_sampler.has_timestamps and limits.scatters_validation:
            is_validation = _select_scattered(time, link_sampler.get_sources(events), max_validation_cases, rng)
        elif link_sampler.has_timestamps:
            is_validation = _select_latest(time)
        else:
            is_validation = rng.permutation(len(events)) < VALIDATION_SHARE * len(events)
        if not is_validation.any():
            raise AgcnError('All edges have the same timestamp, so none has a history; remove "time" from the edge.')
        self._training_indices = np.flatnonzero(~is_validation)
        self._validation_indices = np.sort(rng.permutation(np.flatnonzero(is_validation))[:max_validation_cases])
        self._batch_size, self.step_count = _plan_batches(
            len(self._training_indices), rows_per_case, int(samples / mean_size), settings, limits
        )
        self.validation_from = int(time[is_validation].min()) if link_sampler.has_timestamps else MAX_TIMESTAMP
        self.trained_until, self.time_grid, self.held_out = None, None, events[is_validation]
        if link_sampler.has_timestamps:
            self.trained_until, self.time_grid = int(time[-1]), detect_time_grid(time)
            self.held_out = np.arange(holdout_start, len(link_sampler.time))
        recorded_events = events[:0] if link_sampler.has_timestamps else events
        sources, targets = link_sampler.get_sources(recorded_events), link_sampler.get_targets(recorded_events)
        self.trained_pairs = np.unique(hash_trained_pairs(sources, targets))

    def iterate_training_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        for indices in _shuffle_into_batches(self._training_indices, self._batch_size, self.step_count, rng):
            yield self._build_batch(indices, rng)

    def iterate_validation_batches(self) -> Iterator[Batch]:
        rng = np.random.default_rng(0)
        for start in range(0, len(self._validation_indices), 2 * self._batch_size):
            yield self._build_batch(self._validation_indices[start : start + 2 * self._batch_size], rng)

    def _build_batch(self, indices: Int64Array, rng: np.random.Generator) -> Batch:
        sizes = self._sizes[indices].astype(np.int64)
        cases = self._link_sampler.sample_negatives(self._first_events[indices], self._negative_count, rng, sizes)
        pairs = cases.pairs
        assert pairs.label is not None and pairs.case is not None
        headers = np.zeros(len(indices), QUERY_DTYPE)
        headers["end"] = np.cumsum(sizes + self._negative_count)
        last_rows = headers["end"] - 1
        headers["source"] = pairs.source[last_rows]
        headers["cutoff"] = MAX_TIMESTAMP if pairs.at is None else pairs.at[last_rows]
        headers["now"] = 0 if pairs.at is None else pairs.at[last_rows]
        headers["source_ignores"], headers["targets_ignore"] = cases.ignored_neighbours.T
        return Batch(select_query_rows(pairs, headers), pairs.label, cases.log_q, pairs.case, cases.weight)


class PairDataset:
    """Labelled pairs, batched by case. Without a `case` column, each pair is its own case."""

    def __init__(
        self, pairs: Pairs, now: int, settings: TrainingSettings, limits: SamplingLimits, rng: np.random.Generator
    ) -> None:
        assert pairs.label is not None
        if len(pairs.source) < MIN_SAMPLES:
            raise AgcnError(f"Training needs at least {MIN_SAMPLES} labelled pairs, and there are {len(pairs.source)}.")
        cases = np.arange(len(pairs.source)) if pairs.case is None else np.unique(pairs.case, return_inverse=True)[1]
        order = np.argsort(cases, kind="stable")
        self._pairs = pairs.take_rows(order)
        self._now = now
        self.features = NO_FEATURES if pairs.features is None else pairs.features
        self.sharing_factor = 1.0
        self._case_starts = np.searchsorted(cases[order], np.arange(cases.max() + 2))
        first_rows = self._pairs.take_rows(self._case_starts[:-1])
        is_validation = self._select_validation_cases(first_rows, rng)
        rows_per_case = len(cases) / len(is_validation)
        self._training_indices = np.flatnonzero(~is_validation)
        self.column_penalty = _COLUMN_PENALTY / len(self._training_indices) ** 0.5 if rows_per_case >= 2 else 0.0
        max_validation_cases = int(_MAX_VALIDATION_ROWS / rows_per_case) + 1
        self._validation_indices = np.sort(rng.permutation(np.flatnonzero(is_validation))[:max_validation_cases])
        max_cases = int((settings.samples or DEFAULT_SAMPLES) * (settings.negatives + 1) / rows_per_case)
        self._batch_size, self.step_count = _plan_batches(
            len(self._training_indices), rows_per_case, max_cases, settings, limits
        )
        self.validation_from = MAX_TIMESTAMP if first_rows.at is None else int(first_rows.at[is_validation].min())
        self.trained_until = None if pairs.at is None else int(pairs.at.max())
        self.time_grid = None if pairs.at is None else detect_time_grid(pairs.at)
        self.link_count = int(pairs.label.sum())
        self.held_out = np.flatnonzero(np.isin(cases, self._validation_indices))
        has_timestamps = pairs.at is not None
        self.trained_pairs = (
            np.empty(0, np.int64) if has_timestamps else np.unique(hash_trained_pairs(pairs.source, pairs.target))
        )

    @staticmethod
    def _select_validation_cases(first_rows: Pairs, rng: np.random.Generator) -> NDArray[np.bool_]:
        if first_rows.at is not None and first_rows.at.min() < first_rows.at.max():
            return _select_latest(first_rows.at)
        # Without timestamps, whole nodes are held out, so that memorising a node cannot lower the validation loss.
        sources = np.unique(first_rows.source)
        validation_nodes = rng.permutation(sources)[: max(1, int(VALIDATION_SHARE * len(sources)))]
        is_validation = np.isin(first_rows.source, validation_nodes) | np.isin(first_rows.target, validation_nodes)
        if is_validation.all():
            raise AgcnError("Training needs pairs of more than one source, so that it can validate on another.")
        return is_validation

    def iterate_training_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        seeds = rng.spawn(1)[0]
        for cases in _shuffle_into_batches(self._training_indices, self._batch_size, self.step_count, rng):
            batch = self._build_batch(cases)
            # A node table may have every item of these pairs, and lack those that a later request brings.
            batch.queries.headers["attribute_dropout_seed"] = seeds.integers(1 << 62, size=len(batch.queries.headers))
            yield batch

    def iterate_validation_batches(self) -> Iterator[Batch]:
        for start in range(0, len(self._validation_indices), 2 * self._batch_size):
            yield self._build_batch(self._validation_indices[start : start + 2 * self._batch_size])

    def _build_batch(self, cases: Int64Array) -> Batch:
        sizes = self._case_starts[cases + 1] - self._case_starts[cases]
        case = np.repeat(np.arange(len(cases)), sizes)
        batch_starts = np.cumsum(sizes) - sizes
        pairs = self._pairs.take_rows(np.arange(len(case)) + (self._case_starts[cases] - batch_starts)[case])
        assert pairs.label is not None
        return Batch(
            build_queries(pairs, self._now), pairs.label, np.zeros(len(case)), case, np.ones(len(case), np.float32)
        )


def select_training_pairs(pairs: Pairs, has_timestamps: bool, until: int | None) -> Pairs:
    """Validate labelled pairs and select those to train on.

    Args:
        pairs: The rows of the pairs file.
        has_timestamps: Whether the graph's edges have timestamps.
        until: If not None, only pairs strictly before this timestamp are selected.

    Returns:
        The selected pairs.

    Raises:
        AgcnError: If a required column is missing, or all selected pairs have the same label.
    """
    pairs.validate_labelled(has_timestamps)
    if until is not None and pairs.at is not None:
        pairs = pairs.take_rows(np.flatnonzero(pairs.at < until))
    assert pairs.label is not None
    if len(pairs.label) and pairs.label.all() == pairs.label.any():
        raise AgcnError(f"Every label is {int(pairs.label[0])}, and training needs both links (1) and non-links (0).")
    return pairs
