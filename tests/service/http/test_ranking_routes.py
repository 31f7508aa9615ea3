"""The score and rerank endpoints, on a real server with trained models."""

import csv
import shutil

import numpy as np
import pyarrow as pa
import pytest

import agcn
from agcn.testing.service_process import END, ServiceProcess
from agcn_core.time_parsing import parse_time
from agcn_core.timestamps import DAY, HOUR, format_time

ITEMS = [f"i{number}" for number in range(1, 151)]
USERS = [f"u{number}" for number in range(1, 151)]


def score_offline(directory, scenario, source, candidates, **columns):
    pairs = {"source": [source] * len(candidates), "target": candidates}
    pairs |= {name: [value] * len(candidates) for name, value in columns.items()}
    return agcn.score(scenario, pa.table(pairs), config=directory / "agcn.yaml")["score"].to_numpy()


@pytest.fixture(scope="module")
def pristine_service(trained_shop, tmp_path_factory):
    """A service that no test writes to, so that its store still equals the files."""
    with ServiceProcess(shutil.copytree(trained_shop, tmp_path_factory.mktemp("pristine") / "shop")) as service:
        yield service


@pytest.mark.parametrize(
    ("scenario", "source", "ids"), [("feed", "u7", ITEMS), ("similar", "i3", ITEMS), ("friends", "u7", USERS)]
)
@pytest.mark.parametrize("at", [END, END + HOUR, END + 400 * DAY])
def test_score_equals_offline_score(pristine_service, scenario, source, ids, at):
    candidates = [*ids, "unknown"]
    response = pristine_service.post("score", scenario=scenario, source=source, candidates=candidates, at=at)
    assert (response["degraded"], parse_time(response["at"])) == (None, at)
    assert np.ptp(response["scores"]) > 0
    expected = score_offline(pristine_service.directory, scenario, source, candidates, at=format_time(at))
    np.testing.assert_allclose(response["scores"], expected, rtol=1e-4)


def test_trained_shop_has_many_items_above_edge_cap(trained_shop):
    with (trained_shop / "clicks.csv").open() as file:
        degrees = np.unique([row["item"] for row in csv.DictReader(file)], return_counts=True)[1]
    assert (degrees > 32).sum() > 20


def test_score_without_at_uses_graph_time_online_and_offline(pristine_service):
    response = pristine_service.post(
        "score", scenario="feed", source="u7", candidates=ITEMS, context={"query": "red kite"}
    )
    assert END - DAY < parse_time(response["at"]) <= END
    expected = score_offline(pristine_service.directory, "feed", "u7", ITEMS, query="red kite")
    np.testing.assert_allclose(response["scores"], expected, rtol=1e-4)


def test_rerank_order_depends_on_context(pristine_service):
    responses = [
        pristine_service.post(
            "rerank", scenario="feed", source="u7", candidates=ITEMS, top_k=3, context={"query": query}
        )
        for query in ("red kite", "cheap wok")
    ]
    assert [item["id"] for item in responses[0]["items"]] != [item["id"] for item in responses[1]["items"]]


def test_rerank_returns_same_scores_in_descending_order(pristine_service):
    body = {"scenario": "feed", "source": "u9", "candidates": ITEMS}
    scores = dict(zip(ITEMS, pristine_service.post("score", **body)["scores"], strict=True))
    items = pristine_service.post("rerank", **body)["items"]
    assert [item["id"] for item in items] == sorted(ITEMS, key=lambda item: -scores[item])
    assert {item["id"]: item["score"] for item in items} == scores
    assert pristine_service.post("rerank", **body, top_k=3, exclude=[items[0]["id"]])["items"] == items[1:4]


def test_score_is_independent_of_other_candidates(pristine_service):
    def request_scores(candidates):
        response = pristine_service.post("score", scenario="feed", source="u9", candidates=candidates)
        return dict(zip(candidates, response["scores"], strict=True))

    expected_scores = request_scores(ITEMS)
    rng = np.random.default_rng(0)
    for size in (1, 2, 17, 900):
        for item, score in request_scores(rng.choice(ITEMS, size).tolist()).items():
            assert score == pytest.approx(expected_scores[item], rel=1e-4)


def test_ranking_accepts_duplicate_and_empty_candidates(pristine_service):
    body = {"scenario": "feed", "source": "u9"}
    first_score, other_score, repeated_score = pristine_service.post("score", **body, candidates=["i1", "i2", "i1"])[
        "scores"
    ]
    assert first_score == pytest.approx(repeated_score, rel=1e-5) != other_score
    items = pristine_service.post("rerank", **body, candidates=["i1", "i2", "i1"])["items"]
    assert sorted(item["id"] for item in items) == ["i1", "i2"]
    assert pristine_service.post("score", **body, candidates=[])["scores"] == []
    assert pristine_service.post("rerank", **body, candidates=[])["items"] == []


@pytest.mark.parametrize("source", ["u9", "unknown-user"])
def test_score_ranks_unknown_item_below_trending_items(pristine_service, source):
    with (pristine_service.directory / "clicks.csv").open() as file:
        items, counts = np.unique([row["item"] for row in csv.DictReader(file)][-1500:], return_counts=True)
    trending = items[np.argsort(-counts)[:5]].tolist()
    response = pristine_service.post("score", scenario="feed", source=source, candidates=["unknown-item", *trending])
    unknown_score, *trending_scores = response["scores"]
    assert 0 < unknown_score < min(trending_scores)


def test_integer_id_equals_its_decimal_string(service):
    service.post("events", events=[{"edge": "click", "source": 1234567890123456789, "target": "i1"}])
    body = {"scenario": "feed", "candidates": ["i1", 7], "exclude_seen": True}
    assert [item["id"] for item in service.post("rerank", source="1234567890123456789", **body)["items"]] == ["7"]


def test_rerank_treats_ids_as_opaque_strings(service):
    ids = ["007", "7", "NA", "a/b;c", "{x}", "🦊", "9223372036854775808", " padded "]
    service.post("events", events=[{"edge": "click", "source": node_id, "target": node_id} for node_id in ids])
    for node_id in ids:
        unseen_items = service.post("rerank", scenario="feed", source=node_id, candidates=ids, exclude_seen=True)[
            "items"
        ]
        assert {item["id"] for item in unseen_items} == set(ids) - {node_id}


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        ({"scenario": "fed"}, "scenario"),
        ({"source": None}, "source"),
        ({"source": ""}, "source"),
        ({"source": 1.5}, "source"),
        ({"source": "x" * 1025}, "source"),
        ({"candidates": "i1"}, "candidates"),
        ({"candidates": ["i1", True]}, "candidates.1"),
        ({"candidates": ["i1"] * 10_001}, "candidates"),
        ({"at": "yesterday"}, "at"),
        ({"at": 1e300}, "at"),
        ({"top_k": 0}, "top_k"),
        ({"topk": 3}, "topk"),
        ({"budget_ms": -1}, "budget_ms"),
        ({"bucket": "nope"}, "bucket"),
        ({"context": {"device": "phone"}}, "context.device"),
        ({"context": {"query": ["a"]}}, "context.query"),
        ({"exclude_seen": ["buy"]}, "exclude_seen"),
        ({"exclude_seen": "yes"}, "exclude_seen"),
    ],
)
def test_rerank_invalid_field_returns_422_with_its_path(pristine_service, overrides, field):
    body = {"scenario": "feed", "source": "u1", "candidates": ["i1"]} | overrides
    response = pristine_service.http.post("/v1/rerank", json=body)
    assert (response.status_code, response.headers["content-type"]) == (422, "application/problem+json")
    assert response.json()["field"] == field
    assert response.json()["detail"].startswith(field)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff\xfe", b"[" * 100_000, b'{"source": "\\ud800"}', b'{"source": ' + b"9" * 9000 + b"}"]
)
def test_post_malformed_json_returns_422(pristine_service, body):
    assert pristine_service.http.post("/v1/score", content=body).status_code == 422


def test_post_oversized_body_returns_413_with_or_without_content_length(pristine_service):
    assert pristine_service.http.post("/v1/score", content=bytes(9 << 20)).status_code == 413
    assert pristine_service.http.post("/v1/score", content=(bytes(1 << 20) for _ in range(9))).status_code == 413


def test_status_endpoints_report_service_state(pristine_service):
    initial_count = pristine_service.get_metric("agcn_requests_total", scenario="similar")
    pristine_service.post("score", scenario="similar", source="i1", candidates=["i2"])
    assert pristine_service.get_metric("agcn_requests_total", scenario="similar") == initial_count + 1
    assert pristine_service.http.get("/healthz").status_code == pristine_service.http.get("/docs").status_code == 200
    assert pristine_service.http.get("/readyz").json() == {"status": "ready", "store": "up"}
    assert pristine_service.http.get("/v1/score").status_code == 405
    assert pristine_service.http.get("/v1/nothing").headers["content-type"] == "application/problem+json"
    overview = pristine_service.http.get("/v1/scenarios").json()["scenarios"]
    assert overview["feed"]["examples"][0].startswith("u") and overview["similar"]["examples"][0].startswith("i")
