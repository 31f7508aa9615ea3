"""Counts over all paths between a pair, without a limit: by history node, and by the gap between the last two edges.

One pass gathers a few integers for each hit. Simple loops, which the compiler vectorises, then count over them.
"""

from enum import IntEnum

import numpy as np

from agcn_core.arrays import Float32Array, Int32Array, Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, Graph
from agcn_core.graph.history import get_row_at_rank
from agcn_core.jit.decorators import inline
from agcn_core.jit.intrinsics import count_bits, to_int64, to_unsigned
from agcn_core.sampler.features.layout import (
    GAP_BIN_COUNT,
    GAP_BOUNDS_MS,
    OVERLAP_BIN_COUNT,
    PATH_TIMING_FEATURE_COUNT,
    SESSION_GAP_SECONDS,
    PathClass,
    PathTimingFeature,
)
from agcn_core.sampler.features.transforms import UNKNOWN_AGE, get_age_seconds
from agcn_core.sampler.source_index import IndexCounter, SourceIndex, get_history_mask_without
from agcn_core.sampler.types import NodePair, SamplerParameters, ScratchBuffers
from agcn_core.timestamps import SECOND

UNKNOWN_GAP = 2**31 - 1  # The gap if either edge is untimed. It falls in no bin.
# The inclusive upper bound of each gap bin.
_GAP_BOUNDS_SECONDS = (
    *(-gap // SECOND for gap in reversed(GAP_BOUNDS_MS)),
    -1,
    0,
    *(gap // SECOND for gap in GAP_BOUNDS_MS),
    UNKNOWN_GAP - 1,
)


class TimingField(IntEnum):
    """The second axis of `ScratchBuffers.path_timings`."""

    gap = 0  # Seconds from a path's penultimate edge to its last edge.
    last_rank = 1
    penultimate_rank = 2


@inline
def get_path_sums_offset(params: SamplerParameters, attribute_count: int, is_3_hop: bool) -> int:
    """Return the first `path_sums` column for the paths of length 2 or 3."""
    return params.offsets.path_sums + 1 + is_3_hop * (attribute_count + 2)


@inline
def get_path_timing_offset(params: SamplerParameters, attribute_count: int, path_class: int) -> int:
    """Return the first `path_timing` column of a PathClass."""
    return params.offsets.path_timing + path_class * (PATH_TIMING_FEATURE_COUNT + GAP_BIN_COUNT + attribute_count + 1)


@inline
def _write_timing(timings: Int32Array, path_index: int, ages: tuple[int, int], ranks: tuple[int, int]) -> int:
    """Write one path's timing, and return its gap. `ages` and `ranks` are (penultimate edge, last edge)."""
    gap = UNKNOWN_GAP if max(ages) == UNKNOWN_AGE else ages[0] - ages[1]
    column = to_unsigned(path_index)
    timings[TimingField.gap, column] = gap
    timings[TimingField.penultimate_rank, column] = ranks[0]
    timings[TimingField.last_rank, column] = ranks[1]
    return gap


@inline
def compute_path_count_features(
    graph: Graph,
    params: SamplerParameters,
    index: SourceIndex,
    buffers: ScratchBuffers,
    pair: NodePair,
    hit_count: int,
    features: Float32Array,
) -> None:
    """Fill the path count, timing and overlap columns, `buffers.history_path_stats` and `buffers.hit_history_masks`.

    A hit adds at most one path to each PathClass: `via_older` takes its latest edge from an older history node.
    """
    allowed_mask = get_history_mask_without(index, pair.target_key)
    now = pair.time_context.now
    attribute_count = graph.values.shape[1]
    timings, path_stats = buffers.path_timings, buffers.history_path_stats
    history_count = index.counters[IndexCounter.history_nodes] if params.limits.has_3_hop_paths else 0
    for history_index in range(history_count):
        path_stats[history_index].same_session = path_stats[history_index].followed = 0
    length_2_count = newest_count = older_count = 0
    for hit in range(hit_count):
        entry = index.entries[to_unsigned(index.hits[to_unsigned(hit)])]
        last_rank = to_int64(entry.target_rank)
        last_age = get_age_seconds(graph.time[to_unsigned(get_row_at_rank(pair.target, last_rank))], now)
        history_mask = entry.history_mask & allowed_mask
        buffers.hit_history_masks[to_unsigned(hit)] = history_mask
        if entry.source_rank != NOT_FOUND:
            ages = get_age_seconds(graph.time[get_row_at_rank(pair.source, entry.source_rank)], now), last_age
            _write_timing(timings[PathClass.length_2], length_2_count, ages, (entry.source_rank, last_rank))
            length_2_count += 1
        if history_count:
            # Both timings are always written and conditionally counted: a branch here would be unpredictable.
            ages = to_int64(entry.newest_age), last_age
            _write_timing(timings[PathClass.via_newest], newest_count, ages, (entry.newest_rank, last_rank))
            ages = to_int64(entry.older_age), last_age
            gap = _write_timing(timings[PathClass.via_older], older_count, ages, (entry.older_rank, last_rank))
            has_older_path = history_mask >> entry.older_history_index & (entry.older_history_index != 0)
            newest_count += history_mask & 1
            older_count += has_older_path
            if has_older_path & (abs(gap) < SESSION_GAP_SECONDS):
                stats = path_stats[to_unsigned(entry.older_history_index)]
                stats.same_session += np.float32(1)
                stats.followed += np.float32(gap > 0)
    path_counts = length_2_count, newest_count, older_count
    for path_class in range(len(path_counts)):
        if path_counts[path_class]:
            block = features[get_path_timing_offset(params, attribute_count, path_class) :]
            _compute_timing_features(timings[path_class], path_counts[path_class], block)
    features[get_path_sums_offset(params, attribute_count, False)] = length_2_count
    if history_count:
        gaps = timings[PathClass.via_newest, TimingField.gap, :newest_count]
        max_gap = SESSION_GAP_SECONDS - 1
        path_stats[0].same_session = _count_at_most(gaps, max_gap) - _count_at_most(gaps, -SESSION_GAP_SECONDS)
        path_stats[0].followed = _count_at_most(gaps, max_gap) - _count_at_most(gaps, 0)
        length_3_count = _count_history_paths(buffers, history_count, hit_count, features[params.offsets.overlaps :])
        features[get_path_sums_offset(params, attribute_count, True)] = length_3_count


@inline
def _count_at_most(values: Int32Array, bound: int) -> int:
    count = np.int32(0)
    max_value = np.int32(bound)
    for i in range(len(values)):
        count = np.int32(count + (values[i] <= max_value))
    return int(count)


@inline
def _compute_timing_features(timings: Int32Array, path_count: int, features: Float32Array) -> None:
    gaps = timings[TimingField.gap, :path_count]
    last_ranks = timings[TimingField.last_rank]
    penultimate_ranks = timings[TimingField.penultimate_rank]
    features[PathTimingFeature.paths] = path_count
    previous_cumulative = 0
    for gap_bin in range(len(_GAP_BOUNDS_SECONDS)):
        cumulative = _count_at_most(gaps, _GAP_BOUNDS_SECONDS[gap_bin])
        features[PATH_TIMING_FEATURE_COUNT + gap_bin] = cumulative - previous_cumulative
        previous_cumulative = cumulative
    last_32 = last_128 = penultimate_32 = penultimate_128 = preceded_count = 0
    for i in range(len(gaps)):
        is_followed = (gaps[i] > 0) & (gaps[i] < SESSION_GAP_SECONDS)
        last_32 += is_followed & (last_ranks[i] < 32)
        last_128 += is_followed & (last_ranks[i] < 128)
        penultimate_32 += is_followed & (penultimate_ranks[i] < 32)
        penultimate_128 += is_followed & (penultimate_ranks[i] < 128)
        preceded_count += (gaps[i] < 0) & (penultimate_ranks[i] < 128)
    features[PathTimingFeature.preceded_penultimate_128] = preceded_count
    features[PathTimingFeature.followed_last_32] = last_32
    features[PathTimingFeature.followed_last_128] = last_128
    features[PathTimingFeature.followed_penultimate_32] = penultimate_32
    features[PathTimingFeature.followed_penultimate_128] = penultimate_128


@inline
def _count_masks_with_bit(masks: Int64Array, bit: int) -> int:
    count = 0
    for i in range(len(masks)):
        count += masks[i] >> bit & 1
    return count


@inline
def _count_history_paths(buffers: ScratchBuffers, history_count: int, hit_count: int, overlaps: Float32Array) -> int:
    """Count the paths through each history node, fill the `overlaps` histogram, and return the total path count."""
    masks = buffers.hit_history_masks[:hit_count]
    bit_counts = buffers.path_timings[0, 0, : len(masks)]  # The timings have been consumed, so their buffer is reused.
    total = 0
    for history_index in range(history_count):
        path_count = _count_masks_with_bit(masks, history_index)
        buffers.history_path_stats[history_index].path_count = path_count
        total += path_count
    for hit in range(len(masks)):
        bit_counts[hit] = count_bits(masks[hit])
    previous_cumulative = _count_at_most(bit_counts, 0)
    for i in range(OVERLAP_BIN_COUNT):
        cumulative = _count_at_most(bit_counts, (2 << i) - 1) if i < OVERLAP_BIN_COUNT - 1 else len(masks)
        overlaps[i] = cumulative - previous_cumulative
        previous_cumulative = cumulative
    return total
