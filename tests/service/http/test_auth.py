"""API keys, and the restrictions of a service without a key."""

import shutil

import pytest

from agcn.testing.service_process import ServiceProcess, run_command
from agcn_core.errors import AgcnError
from agcn_service.http.server import bind_listener

KEYS = {"AGCN_API_KEY": "all-s3cret", "AGCN_READ_KEY": "read-s3cret", "AGCN_EVENTS_KEY": "events-s3cret"}
SCORE_BODY = {"scenario": "feed", "source": "u1", "candidates": ["i1"]}
EVENTS_BODY = {"events": []}


def build_auth_headers(key_name):
    return {"Authorization": f"Bearer {key_name}-s3cret"}


@pytest.fixture(scope="module")
def secured_service(trained_shop, tmp_path_factory):
    directory = shutil.copytree(trained_shop, tmp_path_factory.mktemp("auth") / "shop")
    with ServiceProcess(directory, "--log-requests", env=KEYS) as service:
        yield service


@pytest.mark.parametrize(
    ("method", "path", "body", "allowed_keys"),
    [
        ("POST", "/v1/score", SCORE_BODY, {"all", "read"}),
        ("GET", "/metrics", None, {"all", "read"}),
        ("POST", "/v1/events", EVENTS_BODY, {"all", "events"}),
        ("POST", "/v1/impressions", {"request_id": "r", "items": []}, {"all", "events"}),
        ("POST", "/v1/nodes", {"nodes": []}, {"all"}),
        ("DELETE", "/v1/nodes/user/unknown", None, {"all"}),
        ("GET", "/v1/scenarios", None, {"all"}),
    ],
)
def test_request_succeeds_only_with_an_allowed_key(secured_service, method, path, body, allowed_keys):
    assert secured_service.http.request(method, path, json=body).status_code == 401
    assert secured_service.http.request(method, path, json=body, headers=build_auth_headers("wrong")).status_code == 401
    for key_name in ("all", "read", "events"):
        response = secured_service.http.request(method, path, json=body, headers=build_auth_headers(key_name))
        assert response.status_code in ((200, 204) if key_name in allowed_keys else (403,))


@pytest.mark.parametrize(
    ("method", "path", "endpoint"),
    [("POST", "/v1/score", "score"), ("DELETE", "/v1/nodes/user/u1", "delete_node"), ("GET", "/v1/unknown", "other")],
)
def test_denied_request_is_counted_under_route_name(secured_service, monkeypatch, method, path, endpoint):
    monkeypatch.setattr(secured_service.http, "headers", build_auth_headers("read"))  # For /metrics.
    initial_count = secured_service.get_metric("agcn_refused_total", endpoint=endpoint, status="401")
    assert secured_service.http.request(method, path, headers=build_auth_headers("wrong")).status_code == 401
    assert secured_service.get_metric("agcn_refused_total", endpoint=endpoint, status="401") == initial_count + 1


def test_request_log_contains_request_id_and_no_key(secured_service):
    response = secured_service.http.post("/v1/score", json=SCORE_BODY, headers=build_auth_headers("read")).json()
    assert f'"request_id":"{response["request_id"]}"' in secured_service.read_log()
    assert "s3cret" not in secured_service.read_log()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://shop.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
)
def test_cross_origin_write_without_keys_returns_403(service, headers):
    assert service.http.post("/v1/events", json=EVENTS_BODY, headers=headers).status_code == 403
    assert service.http.post("/v1/events", json=EVENTS_BODY, headers={"Origin": service.url}).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_bind_listener_requires_api_key_beyond_loopback(host, monkeypatch):
    monkeypatch.setenv("AGCN_API_KEY", " ")
    monkeypatch.setenv("AGCN_READ_KEY", "not enough")
    with pytest.raises(AgcnError, match="set AGCN_API_KEY"):
        bind_listener(host, 0)


def test_load_error_omits_store_password(shop, redis_server):
    redis_server.client.config_set("requirepass", "right")
    result = run_command(shop, "load", env={"AGCN_STORE__URL": redis_server.url.replace("//", "//:s3cret@")})
    assert result.returncode == 1
    assert "password" in result.stderr and "s3cret" not in result.stderr + result.stdout


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/score", SCORE_BODY), ("/v1/rerank", SCORE_BODY), ("/v1/recommend", {"scenario": "feed", "source": "u1"})],
)
def test_explain_requires_the_main_key(secured_service, path, body):
    body = body | {"explain": True}
    assert secured_service.http.post(path, json=body, headers=build_auth_headers("all")).status_code == 200
    assert secured_service.http.post(path, json=body, headers=build_auth_headers("read")).status_code == 403
