"""Size limits and timeouts, on a real server whose memory is capped."""

import http.client
import json
import re
import select
import shutil
import signal
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import ServiceProcess
from agcn_core.config.base import MAX_ATTRIBUTES
from agcn_core.errors import FieldError
from agcn_service.http.body_shape import BodyShape
from agcn_service.http.protocol import KEEP_ALIVE_SECONDS, MIN_BODY_BYTES_PER_SECOND
from agcn_service.http.request_body import MAX_BODY_BYTES, MAX_BUFFERED_BYTES
from agcn_service.schemas import EventsRequest, NodesRequest, RecommendRequest, RerankRequest
from agcn_service.validation_errors import build_field_error

MIB = 1 << 20
MAX_GROWTH_BYTES = 50 * MIB
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
SPEC_REQUEST = b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST_PREFIX = b"POST /v1/score HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED_PREFIX = POST_PREFIX + b"Transfer-Encoding: chunked\r\n\r\n"
SCORE_FIELDS = {"scenario": "feed", "source": "u1"}
SCORE_PREFIX = b'{"scenario":"feed","source":"u1",'
RERANK_PREFIX = SCORE_PREFIX + b'"candidates":["i1"],'
EVENT = b'{"edge":"click","source":"u1","target":"i1"'


@pytest.fixture(scope="module")
def server(trained_shop, tmp_path_factory):
    with ServiceProcess(shutil.copytree(trained_shop, tmp_path_factory.mktemp("limits") / "shop")) as service:
        service.post("rerank", **SCORE_FIELDS, candidates=["i1"])
        process = psutil.Process(service.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 400 * MIB,) * 2)
        yield service


def read_peak_rss(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@contextmanager
def assert_bounded_memory(server):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak to the current RSS.
    baseline = read_peak_rss(server)
    yield
    assert read_peak_rss(server) - baseline < MAX_GROWTH_BYTES
    assert "Traceback" not in server.read_log()


def open_connection(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def is_readable(connection, timeout=0):
    return bool(select.select([connection], [], [], timeout)[0])


def is_open_on_server(server, connection):
    open_connections = psutil.Process(server.process.pid).net_connections()
    return any(tuple(entry.raddr) == connection.getsockname() for entry in open_connections)


def build_post_head(content_length):
    return POST_PREFIX + b"Content-Length: %d\r\n\r\n" % content_length


def repeat_element(element):
    return b",".join([element] * ((MAX_BODY_BYTES - 1000) // (len(element) + 1)))


def build_keys(key_count=800_000):
    return b",".join(b'"%x":1' % index for index in range(key_count))


def build_nested_lists():
    return repeat_element(b"[" * 100 + b"]" * 100)


# Each case has an endpoint, a template, a function that builds the template's `%s`, and the expected `field`.
OVERSIZED_BODIES = [
    ("score", b"[%s]", build_nested_lists, "body"),
    ("score", SCORE_PREFIX + b'"candidates":[%s]}', build_nested_lists, "candidates.0"),
    ("score", SCORE_PREFIX + b'"candidates":[%s]}', lambda: repeat_element(b"1"), "candidates"),
    ("score", SCORE_PREFIX + b'"candidates":[%s]}', lambda: repeat_element(b"9" * 4000), "candidates.0"),
    ("score", SCORE_PREFIX + b'"candidates":["%s"]}', lambda: b"x" * 8_000_000, "candidates.0"),
    ("score", RERANK_PREFIX + b"%s}", build_keys, "0"),
    ("score", RERANK_PREFIX + b'"%s":1}', lambda: b"x" * 8_000_000, "x" * 64),
    ("score", RERANK_PREFIX + b"%s}", lambda: repeat_element(b'"candidates":[1,1,1,1]'), "candidates"),
    ("rerank", RERANK_PREFIX + b'"context":{%s}}', build_keys, "context"),
    ("rerank", RERANK_PREFIX + b'"context":{%s}}', lambda: repeat_element(b'"a":1'), "context"),
    ("rerank", RERANK_PREFIX + b'"context":{"query":[%s]}}', build_nested_lists, "context.query.0"),
    ("rerank", RERANK_PREFIX + b'"context":{"query":[%s]}}', lambda: repeat_element(b"1"), "context.query"),
    ("rerank", RERANK_PREFIX + b'"features":{"a":[%s]}}', lambda: repeat_element(b"1"), "features.a"),
    ("rerank", RERANK_PREFIX + b'"boost":[%s]}', lambda: repeat_element(b"{}"), "boost"),
    ("rerank", RERANK_PREFIX + b'"exclude_seen":[%s]}', lambda: repeat_element(b"1"), "exclude_seen"),
    ("rerank", RERANK_PREFIX + b'"filter":{%s}}', build_keys, "filter"),
    ("rerank", RERANK_PREFIX + b'"filter":{"price":{%s}}}', build_keys, "filter.price.0"),
    ("rerank", RERANK_PREFIX + b'"filter":{"price":[%s]}}', lambda: repeat_element(b"1"), "filter.price.in"),
    ("recommend", b'{"scenario":"feed","recent":[%s]}', lambda: repeat_element(b"1"), "recent"),
    ("events", b'{"events":[' + EVENT + b"}," + EVENT + b",%s}]}", build_keys, "events.1.0"),
    ("events", b'{"events":[' + EVENT + b',"attributes":{%s}}]}', build_keys, "events.0.attributes"),
    ("events", b'{"events":[%s]}', lambda: repeat_element(EVENT + b"}"), "events"),
    (
        "events",
        b'{"events":[%s]}',
        lambda: b",".join([EVENT + b',"attributes":{%s}}' % build_keys(64)] * 10_000),
        "events",
    ),
    ("impressions", b'{"request_id":[%s],"items":[]}', build_nested_lists, "request_id"),
    ("nodes", b'{"nodes":[{"type":"item","id":1,"hidden":[%s]}]}', build_nested_lists, "nodes.0.hidden"),
]


@pytest.mark.parametrize(("endpoint", "template", "build_value", "field"), OVERSIZED_BODIES)
def test_post_oversized_structure_returns_422_in_bounded_memory(server, endpoint, template, build_value, field):
    with assert_bounded_memory(server):
        response = server.http.post(f"/v1/{endpoint}", content=template % build_value())
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert len(response.content) < 500


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (RerankRequest, {"filter": {"a": [1, [1]]}}),
        (RerankRequest, {"filter": {"a": "x" * 20_000}}),
        (RerankRequest, {"filter": {"a": {"not": {}}}}),
        (RerankRequest, {"filter": {"a": {"not": [1] * 1001}}}),
        (RerankRequest, {"filter": {"a": [1] * 1001}}),
        (RerankRequest, {"filter": {"a": {"min": []}}}),
        (RerankRequest, {"filter": {str(index): 1 for index in range(33)}}),
        (RerankRequest, {"exclude_seen": ["a", []]}),
        (RerankRequest, {"exclude": [1] * 10_001}),
        (RerankRequest, {"context": {"x" * 20_000: 1}}),
        (RerankRequest, {'é"': 1}),
        (RecommendRequest, {"recent": [1, {}]}),
        (EventsRequest, {"events": [{"edge": "e", "source": 1, "target": 1, "attributes": {"a": {}}}]}),
        (NodesRequest, {"nodes": [[]]}),
    ],
)
def test_validate_shape_reports_same_field_as_pydantic(model, fields):
    required = SCORE_FIELDS | {"candidates": []} if model is RerankRequest else {}
    body = json.dumps(({"scenario": "feed"} if model is RecommendRequest else required) | fields).encode()
    with pytest.raises(ValidationError) as expected:
        model.model_validate_json(body)
    with pytest.raises(FieldError) as actual:
        BodyShape(model).validate(body)
    assert actual.value.field == build_field_error(expected.value).field


def test_validate_shape_accepts_largest_configurable_batch():
    event = EVENT + b',"attributes":{%s}}' % build_keys(MAX_ATTRIBUTES)
    BodyShape(EventsRequest).validate(b'{"events":[%s]}' % b",".join([event] * 10_000))


@pytest.fixture(scope="module")
def rerank_shape():
    return BodyShape(RerankRequest)


TEXTS = st.text('[]{},:"\\ é😀a', min_size=1)


@given(st.lists(TEXTS | st.integers(0, 10**30)), st.dictionaries(TEXTS, TEXTS | st.none()), st.booleans())
def test_validate_shape_tracks_position_through_any_valid_json(rerank_shape, ids, values, is_indented):
    fields = SCORE_FIELDS | {"candidates": ids, "context": values, "filter": {"a": {}, "b": {"in": ids}}, "top_k": 1}
    body = json.dumps(fields, indent=1 if is_indented else None, ensure_ascii=is_indented).encode()
    body = body.replace(b'"source"', rb'"s\u006Fur\u0063e"')
    RerankRequest.model_validate_json(body)
    rerank_shape.validate(body)
    with pytest.raises(FieldError, match=r"^exclude\.1:"):
        rerank_shape.validate(body[:-1] + b',"exclude":[1,[]]}')


@given(st.lists(st.sampled_from([*'[]{},:"\\1 ', '"filter"', '"in"', '"exclude"', '{"filter":{"a":', "\\u"])))
def test_validate_shape_raises_only_field_errors_for_malformed_json(rerank_shape, tokens):
    with suppress(FieldError):
        rerank_shape.validate("".join(tokens).encode())


def test_post_maximum_valid_requests_returns_200(server):
    ids = [f'{index}[{{,"\\:' + "x" * 800 for index in range(9999)] + ["😀" * 1024]
    assert len(server.post("score", **SCORE_FIELDS, candidates=ids)["scores"]) == 10_000
    attributes = dict.fromkeys(("query", "session", "device"), '],"' * 50)
    events = [
        {"edge": "click", "source": f"n{index}", "target": "i1", "attributes": attributes} for index in range(10_000)
    ]
    assert server.post("events", events=events)["accepted"] == 10_000


@pytest.mark.parametrize(
    ("prefix", "repeated", "expected_status"),
    [
        (b"GET /", b"x", 431),
        (POST_PREFIX + b"X-Long: ", b"x", 431),
        (POST_PREFIX, b"a:\r\n", 431),
        (CHUNKED_PREFIX + b"1;", b"x", 431),
        (CHUNKED_PREFIX, b"1;" + b"x" * 1000 + b"\r\n \r\n", 431),
        (CHUNKED_PREFIX + b"0\r\n", b"a:b\r\n", 431),
        (CHUNKED_PREFIX, b"1\r\n \r\n", 413),
    ],
    ids=["url", "long-header", "many-headers", "long-extension", "many-extensions", "trailers", "tiny-chunks"],
)
def test_send_endless_framing_returns_error_in_bounded_memory(server, prefix, repeated, expected_status):
    with assert_bounded_memory(server), open_connection(server, prefix) as connection:
        with suppress(ConnectionError):
            connection.sendall(repeated * (64 * MIB // len(repeated)))
        status, body = read_response(connection)
    assert status == body["status"] == expected_status


def test_send_large_headers_and_many_chunks_within_limits_returns_200(server):
    body = json.dumps(SCORE_FIELDS | {"candidates": ["i1"] * 3000}).encode()
    for _ in range(2):  # The limits are per request, not per connection.
        chunks = (bytes([byte]) for byte in body)
        assert server.http.post("/v1/score", content=chunks, headers={"Cookie": "x" * 60_000}).status_code == 200


def test_pipeline_requests_returns_every_response_in_order(server):
    body = json.dumps(SCORE_FIELDS | {"candidates": ["i1"] * 5000}).encode()
    requests = (HEALTH_REQUEST * 300 + build_post_head(len(body)) + body) * 2
    with open_connection(server, requests + HEALTH_REQUEST[:-2] + b"Connection: close\r\n\r\n") as connection:
        first_keys = re.findall(rb'\r\n\r\n{"(\w+)"', connection.makefile("rb").read())
    assert first_keys == ([b"status"] * 300 + [b"scores"]) * 2 + [b"status"]


def test_pipeline_flood_is_throttled_in_bounded_memory(server):
    with assert_bounded_memory(server), open_connection(server) as connection:
        connection.settimeout(1.5)
        with pytest.raises(TimeoutError):
            connection.sendall(SPEC_REQUEST * 1_000_000)


def test_upload_many_large_bodies_returns_503_beyond_buffer_capacity(server):
    body = json.dumps(SCORE_FIELDS | {"candidates": ["i1"]}).encode().ljust(4 * MIB)
    with ExitStack() as stack:
        with assert_bounded_memory(server):
            connections = [
                stack.enter_context(open_connection(server, build_post_head(len(body)) + body[:-1])) for _ in range(30)
            ]
            wait_until(
                lambda: (
                    sum(not is_readable(connection) for connection in connections) <= MAX_BUFFERED_BYTES // len(body)
                )
            )
            server.post("score", **SCORE_FIELDS, candidates=["i1"] * 10_000)
        assert {read_response(connection)[0] for connection in connections if is_readable(connection)} == {503}
    wait_until(lambda: server.http.post("/v1/score", content=body).status_code == 200)
    assert {server.http.post("/v1/score", content=body).status_code for _ in range(10)} == {200}


def test_timeout_closes_stalled_clients_and_keeps_others(server):
    assert KEEP_ALIVE_SECONDS > 600
    with ExitStack() as stack:

        def connect(data):
            return stack.enter_context(open_connection(server, data))

        idle = connect(HEALTH_REQUEST)
        blank_line = connect(HEALTH_REQUEST)
        assert read_response(idle)[0] == read_response(blank_line)[0] == 200
        blank_line.sendall(b"\r\n")
        slow_upload = connect(build_post_head(MIB) + RERANK_PREFIX)
        remaining_bytes = MIB - len(RERANK_PREFIX)
        silent = connect(b"")
        non_reader = connect(SPEC_REQUEST * 1000)
        trickling = [connect(POST_PREFIX + b"X-Slow: "), connect(build_post_head(MIB))]
        stopped = [connect(POST_PREFIX), connect(build_post_head(MIB) + b" " * (MIB - 1))]

        def send_and_check_closed():
            nonlocal remaining_bytes
            remaining_bytes -= slow_upload.send(b" " * (MIN_BODY_BYTES_PER_SECOND // 2))
            for connection in trickling:
                if not is_readable(connection, 0.1):
                    connection.sendall(b" ")
            is_readable(slow_upload, 0.1)
            stalled = (silent, non_reader, blank_line, *trickling, *stopped)
            return not any(is_open_on_server(server, connection) for connection in stalled)

        wait_until(send_and_check_closed)
        assert silent.recv(1) == b""
        assert [read_response(connection)[0] for connection in stopped + trickling] == [408] * 4
        slow_upload.sendall(b'"explain":false}'.rjust(remaining_bytes))
        idle.sendall(HEALTH_REQUEST)
        assert read_response(slow_upload)[0] == read_response(idle)[0] == 200
    assert "Traceback" not in server.read_log()


def test_sigterm_drains_without_waiting_for_stalled_clients(server):
    """This stops the module's server, so it is the last test."""
    body = RERANK_PREFIX + b'"explain":false}'
    with (
        open_connection(server, POST_PREFIX),
        open_connection(server, build_post_head(100)),
        open_connection(server, SPEC_REQUEST * 1000),
        open_connection(server, build_post_head(len(body))) as in_flight,
        open_connection(server, HEALTH_REQUEST) as idle,
    ):
        read_response(idle)
        server.process.send_signal(signal.SIGTERM)
        assert idle.recv(1) == b""
        in_flight.sendall(body)
        assert read_response(in_flight)[0] == 200
        assert server.process.wait(60) == 0
    assert "timeout graceful shutdown exceeded" not in server.read_log()
