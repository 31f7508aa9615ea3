"""The CUDA kernels against the CPU's: in the simulator, as PTX, and on a GPU if there is one."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numba import cuda

from agcn_core.config.model import SamplerSettings
from agcn_core.device.backend import RowScatter
from agcn_core.device.cuda_scatter import list_scatter_launches
from agcn_core.device.discovery import create_backend
from agcn_core.device.graph_mirror import GraphMirror
from agcn_core.sampler.history.blocks import BlockShape, get_block_shape
from agcn_core.sampler.history.cuda_driver import allocate_cuda_buffers, list_launches
from agcn_core.sampler.history.sampler import HistorySampler
from agcn_core.sampler.types import Queries
from agcn_core.sampler.vocabulary import Vocabulary
from support import cuda_simulator
from support.content_graphs import build_content_case
from support.gpus import BACKEND_NAMES
from support.random_graphs import START_TIME, Edge, EdgeLog, get_node_key
from support.reference_sampler.cases import (
    DENSE_SHAPE,
    SPARSE_SHAPES,
    Case,
    build_spec,
    build_vocabulary,
    encode_query,
    generate_log,
    list_queries,
)

SETTINGS = SamplerSettings(history=4)
SMALL_CASES = [
    Case("u2i", SPARSE_SHAPES["mixed"], 12, SETTINGS),
    Case("u2i", SPARSE_SHAPES["untimed"], 12, SETTINGS),
    Case("i2i", SPARSE_SHAPES["bipartite"], 40, SETTINGS),
]


def plan_case(sampler, graph, queries):
    """Return the sampler, the graph, a plan with padding on every axis, and the CPU's inputs for that plan."""
    grouped = sampler.find_groups(graph, queries)
    shape = BlockShape(*(size + 1 for size in get_block_shape(grouped.groups)))
    plan, _ = sampler.plan_block(graph, queries, grouped, grouped.groups, shape)
    expected = sampler.allocate_inputs(*shape)
    sampler.run_plan(graph, plan, expected)
    assert expected.path_stats[..., 0].any()
    return sampler, graph, plan, expected


def plan_reference_case(case, query_count):
    spec = build_spec(case)
    queries = [encode_query(spec.graph, *query) for query in list_queries(case)]
    queries = Queries.concatenate(queries[: query_count - 1] + queries[-1:])
    return plan_case(HistorySampler(spec, build_vocabulary(spec.graph)), generate_log(case.shape).graph, queries)


def plan_case_without_attributes():
    users, items = ([(node_type, str(index)) for index in range(3)] for node_type in ("user", "item"))
    log = EdgeLog([Edge("click", user, item, START_TIME) for user in users for item in items], ())
    target_keys = np.array([get_node_key(item) for item in items])
    queries = Queries.from_single_source(get_node_key(users[0]), target_keys, None, START_TIME, np.zeros(0, np.int32))
    return plan_case(HistorySampler(log.build_spec("u2i"), Vocabulary.empty()), log.graph, queries)


def plan_content_case():
    *_, sampler, graph, queries = build_content_case()
    headers = queries.headers.copy()
    headers["end"] = 4
    return plan_case(sampler, graph, queries._replace(headers=headers, targets=queries.targets[:4]))


def assert_inputs_equal(actual, expected):
    for name, actual_array, expected_array in zip(expected._fields, actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5, err_msg=name)


def build_scatter():
    rows = np.arange(1, 31, dtype=np.uint8).reshape(10, 3)
    return RowScatter(np.zeros((8, 3), np.uint8), rows, np.array([5, 7, 0, 2, 3, 6, 1, 1, 1, 1, 1]))


def test_simulated_kernels_give_the_cpu_inputs(tmp_path):
    cases = [
        *(plan_reference_case(case, 3) for case in SMALL_CASES),
        plan_case_without_attributes(),
        plan_content_case(),
    ]
    arguments = [
        (graph, sampler.params, plan, expected._make(map(np.zeros_like, expected)), build_scatter())
        for sampler, graph, plan, expected in cases
    ]
    path = tmp_path / "cases.pickle"
    path.write_bytes(pickle.dumps(arguments))
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    subprocess.run([sys.executable, cuda_simulator.__file__, path], env=environment, check=True)
    for (*_, expected), (*_, actual, scatter) in zip(cases, pickle.loads(path.read_bytes()), strict=True):
        assert_inputs_equal(actual, expected)
        assert scatter.destination[:, 0].tolist() == [4, 0, 7, 10, 0, 0, 13, 1]


def test_kernels_compile_to_ptx_without_calls_or_local_memory(monkeypatch):
    monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0)))
    sampler, graph, plan, inputs = plan_reference_case(SMALL_CASES[0], 2)
    buffers = allocate_cuda_buffers(sampler.params, inputs, np.zeros)
    launches = list_launches(graph, sampler.params, plan, buffers, inputs) + list_scatter_launches(build_scatter())
    assert len(launches) == 9
    for kernel, _, arguments in launches:
        ptx, _ = cuda.compile_ptx(kernel.py_func, tuple(map(numba.typeof, arguments)), cc=(9, 0))
        assert ".entry" in ptx and "call.uni" not in ptx and ".local" not in ptx


@pytest.mark.parametrize("backend_name", BACKEND_NAMES)
def test_captured_sampling_of_a_mirrored_graph_gives_the_cpu_inputs(backend_name):
    backend = create_backend(backend_name)
    dense_case = Case("u2i", DENSE_SHAPE, 1024, SamplerSettings(history=70))
    cases = [
        *(plan_reference_case(case, 8) for case in (*SMALL_CASES, dense_case)),
        plan_case_without_attributes(),
        plan_content_case(),
    ]
    for sampler, graph, host_plan, expected in cases:
        mirror = GraphMirror(backend, graph)
        mirror.apply_changes(mirror.read_changes(np.arange(len(graph.time)), np.arange(len(graph.version_time))))
        plan, inputs = (
            arrays._make(backend.allocate(array.shape, array.dtype) for array in arrays)
            for arrays in (host_plan, expected)
        )
        for array, host_array in zip(plan, host_plan, strict=True):
            backend.copy(array, host_array)
        sample = backend.capture(backend.prepare_sampling(sampler, mirror.graph, plan, inputs, backend.allocate))
        for array in inputs:
            backend.fill_zeros(array)
        sample()
        actual = [backend.allocate_host(array.shape, array.dtype) for array in inputs]
        for host_array, array in zip(actual, inputs, strict=True):
            backend.copy(host_array, array)
        backend.synchronize()
        assert_inputs_equal(actual, expected)
