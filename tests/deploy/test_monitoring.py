"""The dashboards and alerts on a real Prometheus, and the manifests' security settings. See also `.ci/deploy`."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from agcn.demo.dataset import Shop
from agcn.demo.traffic import simulate_traffic
from agcn.testing.redis_server import find_free_ports, wait_until
from agcn.testing.service_process import ServiceProcess, update_config
from agcn_service.observability.families import FAMILIES

ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = ROOT / "deploy"
KEYS = {"AGCN_API_KEY": "all", "AGCN_READ_KEY": "read"}


def read_dashboard_queries():
    for file in (DEPLOY_DIRECTORY / "grafana/dashboards").glob("*.json"):
        dashboard = json.loads(file.read_text())
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        for variable in dashboard["templating"]["list"]:
            queries.append(re.sub(r"label_values\((\w+), (\w+)\)", r'\1{\2!=""}', variable["query"]))
        for query in queries:
            yield query.replace("$__rate_interval", "1m").replace("$scenario", ".+").replace("$experiment", "trial")


@contextmanager
def run_prometheus(directory, service):
    """Run Prometheus with the shipped configuration, scraping `service` five times per second. Yield its client."""
    settings = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/prometheus.yml").read_text())
    settings["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    settings["rule_files"] = [str(DEPLOY_DIRECTORY / "prometheus" / name) for name in settings["rule_files"]]
    [job] = settings["scrape_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{service.port}"]}]
    job["authorization"]["credentials_file"] = str(directory / "key")
    (directory / "key").write_text(KEYS["AGCN_READ_KEY"])
    (directory / "prometheus.yml").write_text(yaml.safe_dump(settings))
    [port] = find_free_ports(1)
    options = {"config.file": "prometheus.yml", "storage.tsdb.path": "data", "web.listen-address": f"127.0.0.1:{port}"}
    command = ["prometheus", *(f"--{name}={value}" for name, value in options.items())]
    with (
        subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False) as client,
    ):
        try:
            yield client
        finally:
            process.kill()


def has_data(client, query):
    with suppress(httpx.TransportError):
        response = client.get("/query", params={"query": query})
        return response.is_success and any(row["value"][1] != "NaN" for row in response.json()["data"]["result"])


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not on the PATH")
def test_dashboard_queries_return_data_under_traffic(shop, tmp_path):
    buckets = {"a": {"model": "passthrough", "weight": 0.5}, "b": {"model": "models/feed", "weight": 0.5}}
    streams = {"unread": {"kafka": {"bootstrap.servers": "127.0.0.1:9092"}, "topic": "orders"}}
    update_config(shop, experiments={"trial": {"scenario": "feed", "buckets": buckets}}, streams=streams)
    with ServiceProcess(shop, "--workers", 2, env=KEYS) as service, run_prometheus(tmp_path, service) as client:
        queries_without_data = [*read_dashboard_queries()]
        assert len(queries_without_data) > 30
        service.http.headers["Authorization"] = f"Bearer {KEYS['AGCN_API_KEY']}"

        def send_traffic_and_check_queries():
            simulate_traffic(service.url, Shop(0, users=500, items=150), 300, KEYS["AGCN_API_KEY"])
            assert service.http.post("/v1/score", json={}).status_code == 422
            queries_without_data[:] = [query for query in queries_without_data if not has_data(client, query)]
            return not queries_without_data

        with suppress(AssertionError):
            wait_until(send_traffic_and_check_queries, 90)
        assert queries_without_data == []
        [group] = client.get("/rules").json()["data"]["groups"]
        assert [rule["name"] for rule in group["rules"] if rule["health"] == "err"] == []
        text = service.http.get("/metrics").text
    lint = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
    assert lint.returncode == 0, lint.stderr


def test_alerts_use_existing_metrics_and_have_tests():
    rules, tests = ((DEPLOY_DIRECTORY / "prometheus" / name).read_text() for name in ("alerts.yml", "alerts_test.yml"))
    assert {name.removesuffix("_bucket") for name in re.findall(r"agcn_\w+", rules)} <= FAMILIES.keys()
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"alertname: (\w+)", tests))


def test_metrics_documentation_lists_every_metric():
    assert set(re.findall(r"`(agcn_\w+)`", (ROOT / "docs/metrics.md").read_text())) == FAMILIES.keys()


def test_compose_exposes_no_store_and_only_loopback_ports():
    compose = yaml.safe_load((DEPLOY_DIRECTORY / "compose.yaml").read_text())
    redis = compose["services"]["redis"]
    assert "ports" not in redis and all(compose["networks"][name]["internal"] for name in redis["networks"])
    ports = [port for service in compose["services"].values() for port in service.get("ports", ())]
    assert all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.parametrize("file", ["base/service.yaml", "base/redis.yaml", "load/job.yaml", "retrain/cronjob.yaml"])
def test_pods_are_unprivileged_and_read_keys_from_the_secret(file):
    workload = next(yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes" / file).read_text()))
    pod = workload["spec"].get("jobTemplate", workload)["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["securityContext"]["runAsNonRoot"] and container["securityContext"]["readOnlyRootFilesystem"]
    secrets = [variable for variable in container["env"] if variable["name"].endswith(("KEY", "PASSWORD", "AUTH"))]
    assert {variable["valueFrom"]["secretKeyRef"]["name"] for variable in secrets} == {"agcn"}


def test_network_policy_admits_every_pod_that_uses_the_store():
    manifests = DEPLOY_DIRECTORY / "kubernetes"
    *_, policy = yaml.safe_load_all((manifests / "base/redis.yaml").read_text())
    names = {name for file in manifests.glob("*/*.yaml") for name in re.findall(r"io/name: ([\w-]+)", file.read_text())}
    [[selector]] = [peer["podSelector"]["matchExpressions"] for peer in policy["spec"]["ingress"][0]["from"]]
    assert set(selector["values"]) == names - {"agcn-redis"}
