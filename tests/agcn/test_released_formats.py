"""Projects that were stored by released versions. Each must give the same responses in every later version."""

import json
import tarfile
from pathlib import Path

import pytest

from agcn.testing.service_process import ServiceProcess, run_command

ARCHIVES = sorted(Path(__file__).with_name("released").glob("format-*.tar.gz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def project(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_expected_rankings(service, expected):
    for case in expected["rerank"]:
        items = service.post("rerank", **case["request"])["items"]
        assert [item["id"] for item in items] == [item["id"] for item in case["items"]]
        assert [item["score"] for item in items] == pytest.approx([item["score"] for item in case["items"]], rel=1e-3)


def test_released_project_gives_the_same_responses(project):
    expected = json.loads((project / "expected.json").read_text())
    with ServiceProcess(project) as service:
        buckets = service.http.get("/v1/experiments/trial").json()["buckets"]
        assert {name: bucket["users"] for name, bucket in buckets.items()} == expected["users"]
        assert_expected_rankings(service, expected)
        result = run_command(project, "events", "export", "--edge", "click", "-o", "events.csv")
        assert result.returncode == 0, result.stderr
        assert len((project / "events.csv").read_text().splitlines()) - 1 == expected["event_count"]
