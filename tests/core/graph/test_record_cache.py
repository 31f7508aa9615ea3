"""The record cache under random puts, appends and evictions, against records that are packed afresh."""

import numpy as np
import pytest

from agcn_core.config.model import SamplerSettings
from agcn_core.device.backend import CpuBackend
from agcn_core.device.graph_mirror import GraphMirror
from agcn_core.graph.adjacency import NOT_FOUND, ROW_ARRAYS, build_adjacency_rows, build_graph, find_slots
from agcn_core.graph.record_cache import RecordCache
from agcn_core.graph.records import pack_appended_row, pack_records, pack_rows
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.types import Queries
from agcn_core.sampler.vocabulary import Vocabulary
from agcn_core.timestamps import MAX_TIMESTAMP
from support.reference_sampler.cases import SPARSE_SHAPES, Case, build_spec

CAP = 8
SPEC = build_spec(Case("u2i", SPARSE_SHAPES["timed"], cap=CAP, settings=SamplerSettings()))
SCHEMA = SPEC.graph


class EventLog:
    """Random edges of the nodes in `keys`. An edge's log position is its index plus 1."""

    def __init__(self, rng, node_count):
        self.keys = rng.integers(1, 2**62, node_count)
        size = 4000
        owners = self.keys[np.minimum(rng.geometric(4 / node_count, size), node_count) - 1]
        times = 1000 + np.arange(size) // 3 - rng.integers(100, size=size) * (rng.random(size) < 0.2)
        values = rng.integers(3, size=(size, len(SCHEMA.edge_attributes))).astype(np.int32)
        self.rows, _ = build_adjacency_rows(0, owners, rng.choice(self.keys[:6], size), times, values)
        self.position = 100

    def read_records(self, keys):
        graph = build_graph(SCHEMA, [self.rows._make(column[: self.position] for column in self.rows)])
        node_keys = graph.nodes["key"].tolist()
        records = dict(zip(node_keys, pack_records(SCHEMA, graph, list(map(str, node_keys)), CAP), strict=True))
        return [records.get(key) for key in keys.tolist()]

    def put_records(self, cache, keys):
        cache.put_records(keys, self.read_records(keys), self.position, [self.position] * len(keys))

    def advance(self, count, repeated_count):
        """Return the feed's rows for `count` new edges, after some that were reported before."""
        first, self.position = self.position - repeated_count, self.position + count
        packed = pack_rows(SCHEMA, self.rows)
        return b"".join(
            pack_appended_row(self.rows.node[i], i + 1, packed[i].tobytes()) for i in range(first, self.position)
        )


def describe_node(graph, slot, row_graph=None):
    """Return all that a sampler can see of a node. `row_graph` supplies the rows."""
    node = graph.nodes[slot]
    rows = slice(max(node["start"], node["end"] - CAP), node["end"])
    first_time = min(node["first"], graph.time[node["start"] : node["end"]].min(initial=MAX_TIMESTAMP))
    columns = [getattr(row_graph or graph, name)[rows].tolist() for name in ROW_ARRAYS]
    return node["dropped"] + node["end"] - node["start"], first_time, columns


@pytest.mark.parametrize(("slot_count", "row_count"), [(400, 4000), (24, 4000), (400, 150), (20, 130)])
@pytest.mark.parametrize("seed", range(2))
def test_cache_and_its_mirror_equal_fresh_records_after_appends_and_evictions(seed, slot_count, row_count):
    rng = np.random.default_rng(seed)
    log, cache = EventLog(rng, 60), RecordCache(SCHEMA, slot_count, row_count)
    mirror, sampler = GraphMirror(CpuBackend(), cache.graph), HistorySampler(SPEC, Vocabulary.empty())
    appended_record_count = 0
    for _ in range(150):
        keys = np.unique(rng.choice(log.keys, 6))
        context = np.zeros(len(SCHEMA.edge_attributes), np.int32)
        sampler.find_groups(cache.graph, Queries.from_single_source(keys[0], keys, None, 0, context))  # Reads them.
        log.put_records(cache, keys[:3])
        assert not len(cache.find_missing(keys[:3]))
        cache.append_rows(log.advance(rng.integers(25), rng.integers(10)), CAP)
        if rng.random() < 0.3:
            continue
        mirror.apply_changes(mirror.read_changes(*cache.take_changes()))
        cached_keys = np.setdiff1d(log.keys, cache.find_missing(log.keys))
        expected = RecordCache(SCHEMA, 100, 2000)
        log.put_records(expected, cached_keys)
        slots = zip(find_slots(cache.graph, cached_keys), find_slots(expected.graph, cached_keys), strict=True)
        for slot, expected_slot in slots:
            assert describe_node(cache.graph, slot) == describe_node(expected.graph, expected_slot)
            assert describe_node(cache.graph, slot, mirror.graph) == describe_node(expected.graph, expected_slot)
        assert expected.ids.items() <= cache.ids.items()
        assert NOT_FOUND not in find_slots(cache.graph, np.array(list(cache.ids), np.int64))
        appended_record_count += len(cached_keys) - 3
    assert appended_record_count > 300


def test_full_cache_evicts_the_oldest_records_except_those_in_use():
    rng = np.random.default_rng(0)
    cache, sampler = RecordCache(SCHEMA, 160, 100), HistorySampler(SPEC, Vocabulary.empty())
    keys = rng.integers(1, 2**62, 1000)
    used_keys, context = keys[:10], np.zeros(len(SCHEMA.edge_attributes), np.int32)
    for index in range(len(keys)):
        cache.put_records(keys[index : index + 1], [None])
        sampler.find_groups(cache.graph, Queries.from_single_source(keys[0], used_keys, None, 0, context))
        if index > 200:
            assert not len(cache.find_missing(np.append(used_keys, keys[index - 130 : index])))
    assert len(cache.find_missing(keys[10:800])) == 790


def test_record_of_unknown_position_or_absent_node_becomes_stale_on_an_append():
    log, cache = EventLog(np.random.default_rng(0), 60), RecordCache(SCHEMA, 10, 100)
    existing_key, absent_key = log.rows.node[0], 7
    cache.put_records(np.array([existing_key]), log.read_records(np.array([existing_key])))
    cache.put_records(np.array([absent_key]), [None], log_positions=[5])
    row = pack_rows(SCHEMA, log.rows)[0].tobytes()
    cache.append_rows(b"".join(pack_appended_row(key, 200, row) for key in (existing_key, absent_key)), CAP)
    assert cache.find_missing(np.array([existing_key, absent_key])).tolist() == [existing_key, absent_key]
