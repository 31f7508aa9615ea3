"""Scoring and training through a device's backend, against the plain CPU path."""

import logging

import numpy as np
import pyarrow as pa
import pytest

import agcn
from agcn.testing.service_process import update_config
from agcn_core.config.loader import load_config
from agcn_core.device import executor
from agcn_core.device.backend import CpuBackend
from agcn_core.device.discovery import count_devices
from agcn_core.errors import AgcnError
from agcn_core.scorers import batch_scoring
from support.gpus import BACKEND_NAMES, HAS_GPU


def build_pairs_table(scenario):
    """Queries of one target, of a few, and of more than a group holds, with unknown nodes too."""
    rng = np.random.default_rng(0)
    sizes = [*[1] * 300, *[7] * 20, 16, 17, 128, 129, 700]
    sources = np.repeat([f"{'u' if scenario == 'feed' else 'i'}{n}" for n in range(len(sizes))], sizes)
    return pa.table({"source": sources, "target": [f"i{n}" for n in rng.integers(1, 160, len(sources))]})


@pytest.mark.parametrize("backend_name", BACKEND_NAMES)
@pytest.mark.parametrize("scenario", ["feed", "similar"])
def test_score_on_a_device_equals_the_cpu(shop, scenario, backend_name, monkeypatch):
    table = build_pairs_table(scenario)
    expected = agcn.score(scenario, table, config=update_config(shop, device="cpu"))["score"]
    shapes, compute_logits = set(), executor.DeviceExecutor.compute_logits

    def record_shapes(self, blocks, pair_count):
        shapes.update(block.shape[:2] for block in blocks)
        return compute_logits(self, blocks, pair_count)

    monkeypatch.setattr(executor.DeviceExecutor, "compute_logits", record_shapes)
    config = update_config(shop, device="cuda", engine={"backend": backend_name})
    np.testing.assert_allclose(agcn.score(scenario, table, config=config)["score"], expected, rtol=4e-4)
    assert shapes == {(128, 16), (16, 128)}


def test_device_that_disagrees_with_the_cpu_is_an_error_under_cuda_and_unused_under_auto(shop, monkeypatch, caplog):
    table = build_pairs_table("feed")
    expected = agcn.score("feed", table, config=update_config(shop, device="cpu"))["score"]
    monkeypatch.setattr(CpuBackend, "prepare_sampling", lambda *_: lambda: None)
    with pytest.raises(AgcnError, match="the GPU failed: The device's logits differ"):
        agcn.score("feed", table, config=update_config(shop, device="cuda", engine={"backend": "cpu"}))
    monkeypatch.setattr(batch_scoring, "_MIN_DEVICE_PAIRS_PER_CORE", 0)
    with caplog.at_level(logging.WARNING, "agcn"):
        actual = agcn.score("feed", table, config=update_config(shop, device="auto"))["score"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert "scoring continues on the CPU" in caplog.text


@pytest.mark.usefixtures("quick_export")
def test_training_through_the_cpu_backend_learns_the_same_model(shop):
    table = build_pairs_table("feed")
    update_config(shop, scenarios={"feed": {"training": {"samples": 200}}})
    scores = []
    for device in ("cpu", "cuda"):
        config = update_config(shop, device=device, engine={"backend": "cpu"})
        model = agcn.train("feed", config=config, output=shop / device)
        scores.append(agcn.score("feed", table, config=config, model=model)["score"])
    np.testing.assert_allclose(*scores, rtol=1e-2)


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_without_a_gpu_auto_uses_none_and_cuda_names_the_cause(shop):
    assert count_devices(load_config(update_config(shop, device="auto"))) == 0
    with pytest.raises(AgcnError, match="device is cuda, but the NVIDIA driver"):
        agcn.score("feed", build_pairs_table("feed"), config=update_config(shop, device="cuda"))
