"""The OpenAPI spec, checked with a fuzzer and with a generated client."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agcn.testing.service_process import ServiceProcess

BIN_DIRECTORY = Path(sys.executable).parent


@pytest.fixture(scope="module")
def fuzzed_service(trained_shop, tmp_path_factory):
    with ServiceProcess(shutil.copytree(trained_shop, tmp_path_factory.mktemp("fuzzed") / "shop")) as service:
        yield service


def test_fuzzed_requests_get_only_documented_responses(fuzzed_service):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = [f"--checks={checks}", "--max-examples=25", "--seed=1", "--phases=examples,coverage,fuzzing"]
    command = [BIN_DIRECTORY / "schemathesis", "run", f"{fuzzed_service.url}/openapi.json", *options]
    result = subprocess.run(command, cwd=fuzzed_service.directory, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout[-6000:]


def test_generated_client_reranks_candidates(service, tmp_path):
    (tmp_path / "spec.json").write_text(service.http.get("/openapi.json").text)
    (tmp_path / "generator.yaml").write_text("post_hooks: []")
    options = ["--path=spec.json", "--meta=none", "--output-path=client", "--config=generator.yaml"]
    subprocess.run(
        [BIN_DIRECTORY / "openapi-python-client", "generate", *options, "--fail-on-warning"], cwd=tmp_path, check=True
    )
    program = f"""
from client import Client
from client.api.default import rerank
from client.models import RerankRequest
body = RerankRequest(scenario="feed", source="u1", candidates=["i1", "i2", 3], top_k=2)
response = rerank.sync(client=Client({service.url!r}), body=body)
print(len(response.items), type(response.items[0].score).__name__, response.degraded)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "2 float None\n"
