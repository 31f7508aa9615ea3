"""Padding, binding and batching are the same code on every device, so these run on the CPU, and on any GPU."""

import asyncio
import shutil
import time

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
import torch

import agcn
from agcn.testing.service_process import update_config
from agcn_core.config.loader import load_config
from agcn_core.errors import AgcnError
from agcn_core.model.onnx_session import GPU_BATCH_SIZES, OnnxRuntime, OnnxSession
from agcn_core.sampler.types import NetworkInputs
from agcn_core.scorers.model import ModelScorer
from agcn_export.checkpoint import Checkpoint
from agcn_export.onnx_export import OPSET
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.ranking.ranker import Ranker
from agcn_service.schemas import ScoreRequest
from agcn_service.worker import open_deployment

HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers() and torch.cuda.is_available()
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not HAS_CUDA, reason="no GPU")])]
# Each has a kernel in the CUDA provider of onnxruntime-gpu 1.32. Check before adding one.
CUDA_OPERATORS = {
    *("Add", "Concat", "Div", "Gather", "Gemm", "MatMul", "Mul", "Reciprocal", "ReduceSum", "Relu"),
    *("Reshape", "Shape", "Sigmoid", "Slice", "Softmax", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze"),
}


@pytest.fixture(scope="module")
def pooled_directory(trained_shop, tmp_path_factory):
    """A subgraph model, whose inputs are the ones that are padded to fixed batch sizes."""
    directory = shutil.copytree(trained_shop, tmp_path_factory.mktemp("pooled") / "shop")
    config = update_config(directory, scenarios={"feed": {"training": {"samples": 300}}})
    return agcn.train("feed", config=config, variant="pooled", force=True)


@pytest.fixture(scope="module")
def exported_model(pooled_directory):
    directory = pooled_directory
    return (directory / "model.onnx").read_bytes(), Checkpoint.load(directory / "checkpoint.safetensors").examples


def sample_rows(examples, row_count):
    indices = np.random.default_rng(row_count).integers(len(examples.pair), size=row_count)
    return NetworkInputs(*(array[indices] for array in examples))


@pytest.mark.parametrize("device", DEVICES)
def test_padded_batches_match_unpadded_logits(exported_model, device):
    network, examples = exported_model
    unpadded = OnnxSession(network, examples, "cpu")
    padded = OnnxSession(network, examples, device, GPU_BATCH_SIZES)
    for row_count in (5000, 2048, 129, 128, 33, 1, 0):  # Descending, so that each leaves stale padding rows.
        inputs = sample_rows(examples, row_count)
        np.testing.assert_allclose(padded.compute_logits(inputs), unpadded.compute_logits(inputs), atol=1e-4)


@pytest.mark.parametrize("variant", ["history", "pooled"])
def test_exported_network_uses_only_cuda_operators(trained_shop, pooled_directory, variant):
    model = onnx.load((pooled_directory if variant == "pooled" else trained_shop / "models/feed") / "model.onnx")
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", OPSET)]
    assert {node.op_type for node in model.graph.node} <= CUDA_OPERATORS


@pytest.mark.skipif(HAS_CUDA, reason="there is a GPU")
def test_runtime_without_gpu_rejects_cuda_and_auto_selects_cpu(exported_model):
    assert OnnxRuntime(*exported_model, "auto").device == "cpu"
    with pytest.raises(AgcnError, match="device is cuda, but"):
        OnnxRuntime(*exported_model, "cuda")


def test_device_failure_falls_back_to_cpu_and_logs(exported_model, caplog):
    network, examples = exported_model
    runtime = OnnxRuntime(network, examples, "cpu")
    expected = runtime.compute_logits(examples)
    runtime.session = OnnxSession(network, examples, "cpu", GPU_BATCH_SIZES)
    runtime.session.device = "cuda"
    runtime.session._session = None  # The next call raises.
    np.testing.assert_array_equal(runtime.compute_logits(examples), expected)
    assert runtime.device == "cpu"
    assert "The GPU failed" in caplog.text


@pytest.mark.parametrize("use_executor", [False, True])
@pytest.mark.parametrize("variant", ["history", "pooled"])
def test_concurrent_requests_share_batches_and_get_own_scores(
    shop, pooled_directory, redis_server, monkeypatch, variant, use_executor
):
    scenarios = {"feed": {"model": str(pooled_directory)}} if variant == "pooled" else {}
    config = load_config(update_config(shop, store={"url": redis_server.url}, device="cpu", scenarios=scenarios))
    padded_sizes = GPU_BATCH_SIZES if variant == "pooled" else ()
    agcn.load(config=config)
    rng = np.random.default_rng(0)
    batch_sizes = []
    original_predict = ModelScorer.predict

    def record_and_predict(self, samples):
        batch_sizes.append(len(samples))
        return original_predict(self, samples)

    requests = [
        ScoreRequest(scenario="feed", source=f"u{n}", candidates=[f"i{item}" for item in rng.integers(1, 160, size)])
        for n, size in enumerate([700, *rng.integers(1, 60, 40)], 1)
    ]
    pairs = [(request.source, target) for request in requests for target in request.candidates]
    table = pa.table(list(zip(*pairs, strict=True)), ["source", "target"])
    expected = agcn.score("feed", table, config=config)["score"]

    async def score_all():
        async with open_deployment(config, redis_server.url) as (deployment, store):
            model = deployment.router.assign_bucket("feed", None, None).scorer
            model.runtime.session = OnnxSession(
                (model.directory / "model.onnx").read_bytes(), model.sampler.allocate_inputs(1), "cpu", padded_sizes
            )
            model.runtime.session.device = "cuda" if use_executor else "cpu"  # The batcher reads only this name.
            monkeypatch.setattr(ModelScorer, "predict", record_and_predict)
            ranker = Ranker(deployment, GraphCache(store, deployment.schema, 16 << 20), print)
            await ranker.graph_cache.sync()
            completed_sizes = []

            async def score_request(request):
                result = await ranker.score(request, time.perf_counter())
                completed_sizes.append(len(result.scores))
                return result.scores

            scores = await asyncio.gather(*map(score_request, requests))
            await ranker.close()
            return scores, completed_sizes

    scores, completed_sizes = asyncio.run(score_all())
    np.testing.assert_allclose(np.concatenate(scores), expected, rtol=1e-4)
    assert max(batch_sizes) > 1
    assert completed_sizes.index(700) > 20  # The long request was first, and did not block the short ones.


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_training_on_cuda_is_deterministic_for_seed(shop):
    config = update_config(shop, device="cuda")
    first, second = (agcn.train("feed", config=config, output=shop / name) / "model.onnx" for name in "ab")
    assert first.read_bytes() == second.read_bytes()
