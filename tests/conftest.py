import fcntl
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import agcn
from agcn.demo.dataset import CONFIG, Shop
from agcn.testing.redis_server import run_redis_server
from agcn.testing.service_process import END, ServiceProcess, update_config
from agcn_core.timestamps import DAY
from support.gpus import HAS_GPU

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def trained_shop(tmp_path_factory, worker_id):
    """A small shop with the models `feed` and `similar`, trained until three days before its end. Read-only."""
    worker_directory = tmp_path_factory.getbasetemp()
    shared_directory = worker_directory if worker_id == "master" else worker_directory.parent
    with (shared_directory / "shop.lock").open("w") as lock:  # The first xdist worker trains it for all of them.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared_directory / "trained-shop").exists():
            train_shop(tmp_path_factory.mktemp("shop")).rename(shared_directory / "trained-shop")
    return shared_directory / "trained-shop"


def train_shop(directory):
    Shop(0, users=500, items=150).write_files(directory, END)
    (directory / "agcn.yaml").write_text(CONFIG)
    short_training = {"training": {"epochs": 3}}
    scenarios = {"feed": short_training, "similar": short_training, "friends": {}}
    # The cap is low so that many nodes exceed it. The budget is long so that tests do not depend on the CPU's speed.
    scenarios = {name: overrides | {"budget_ms": 20_000} for name, overrides in scenarios.items()}
    update_config(directory, scenarios=scenarios, experiments=None, store={"cap": 32})
    update_config(directory, nodes={"item": {"attributes": {"title": None}}})
    for scenario in ("feed", "similar"):
        agcn.train(scenario, config=directory / "agcn.yaml", until=END - 3 * DAY)
    return directory


@pytest.fixture
def shop(trained_shop, tmp_path):
    """A writable copy of the `trained_shop` directory."""
    return Path(shutil.copytree(trained_shop, tmp_path / "shop"))


@pytest.fixture
def quick_export(monkeypatch):
    """Trainings in this process export with `convert_by_tracing`. It is not for tests of the export or a new input."""
    from support.quick_export import convert_by_tracing

    monkeypatch.setattr("agcn_export.onnx_export.convert_to_onnx", convert_by_tracing)


@pytest.fixture
def redis_server():
    with run_redis_server() as server:
        yield server


@pytest.fixture(scope="session")
def service(trained_shop, tmp_path_factory):
    """`agcn serve` on a copy of `trained_shop`, with its embedded store. It is shared, so tests write to unique ids."""
    with ServiceProcess(shutil.copytree(trained_shop, tmp_path_factory.mktemp("served") / "shop")) as process:
        yield process


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("AGCN_DATA"):
        pytest.skip("AGCN_DATA does not name a directory with the public data sets")
    return Path(os.environ["AGCN_DATA"])
