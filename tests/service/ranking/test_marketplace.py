"""Features, content, new listings, rules and pages, on two workers, an engine and a real Redis."""

import csv
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import agcn
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import END, ServiceProcess, run_command, update_config
from agcn_core.config.loader import load_config
from agcn_core.errors import AgcnError
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.tables.writer import write_table
from agcn_core.timestamps import DAY
from agcn_service.cache.graph_cache import MAX_STALENESS_SECONDS
from agcn_service.deployment import Deployment
from agcn_service.experiments.export import export_pairs
from agcn_service.ranking import cursor
from agcn_service.schemas import RecommendRequest

TOPICS = ["lamp", "chair", "boat", "guitar", "camera", "tent"]
ITEMS = {
    f"i{n}": {
        "title": f"Used {TOPICS[n % 6]} model{n}",
        "genres": [TOPICS[n % 6], *["Sale"] * (n % 5 == 0)],
        "seller": "big" if n < 400 else f"s{n % 20}",  # The items below 400 have all the clicks.
        "price": n % 50 + 0.99,
    }
    for n in range(600)
}
CANDIDATES = [f"i{n}" for n in range(390, 430)]


def write_marketplace(directory, rng):
    """User n prefers the topic n % 6. In the lists, the click goes to the best sum of that match and `bm25`."""
    users = rng.integers(120, size=3000)
    items = 6 * rng.integers(66, size=3000) + users % 6
    clicks = {
        "user": [f"u{n}" for n in users],
        "item": [f"i{n}" for n in items],
        "query": [TOPICS[n % 6] for n in users],
    }
    write_table(pa.table(clicks | {"time": END - DAY - rng.integers(30 * DAY, size=3000)}), directory / "clicks.csv")
    write_table(
        pa.Table.from_pylist([{"item": name} | item for name, item in ITEMS.items()]), directory / "items.jsonl"
    )
    users, items, bm25 = rng.integers(120, size=(600, 1)), rng.integers(600, size=(600, 8)), rng.random((600, 8)) / 100
    utility = (users % 6 == items % 6) + 100 * bm25
    return pa.table(
        {
            "source": [f"u{n}" for n in users.repeat(8)],
            "target": [f"i{n}" for n in items.ravel()],
            "at": END - DAY + np.arange(600).repeat(8),
            "case": np.arange(600).repeat(8),
            "label": (utility == utility.max(axis=1, keepdims=True)).ravel(),
            "bm25": bm25.ravel(),
            "input_rank": np.tile(np.arange(1, 9), 600),
        }
    )


@pytest.fixture(scope="module")
def service(tmp_path_factory, server):
    directory = tmp_path_factory.mktemp("marketplace")
    pairs = write_marketplace(directory, np.random.default_rng(0))
    endpoints = {"source": {"type": "user", "column": "user"}, "target": {"type": "item", "column": "item"}}
    attributes = {"title": "text", "genres": "tags", "seller": "category", "price": "number"}
    features = ["input_rank", "bm25", "not_logged_yet"]
    scenarios = {
        "search": {"task": "u2i", "model": "model", "context": ["query"], "candidate_features": features},
        "feed": {"task": "u2i", "model": "popularity", "context": ["query"]},
        "similar": {"task": "i2i", "model": "adamic-adar"},
        "related": {"task": "u2i", "model": "common-neighbours"},
        "ruled": {
            "task": "u2i",
            "model": "popularity",
            "rules": {"max_per": {"seller": 1}, "pin": [{"id": "i420", "rank": 2}]},
        },
    }
    buckets = {"a": {"weight": 0.5, "model": "passthrough"}}
    buckets["b"] = {"weight": 0.5, "model": "passthrough", "rules": {"max_per": {"seller": 2}}}
    config = update_config(
        directory,
        edges={"click": {"file": "clicks.csv", **endpoints, "time": "time", "attributes": {"query": "text"}}},
        nodes={"item": {"file": "items.jsonl", "column": "item", "attributes": attributes, "tag_separator": ";"}},
        scenarios={
            name: scenario | {"budget_ms": 20_000, "training": {"epochs": 5}} for name, scenario in scenarios.items()
        },
        experiments={"rules": {"scenario": "ruled", "buckets": buckets}},
        store={"url": server.url, "cap": 32},
        device="cuda",
        engine={"backend": "cpu", "memory_mb": 256},
    )
    agcn.train("search", config=config, pairs=pairs)
    agcn.load(config=config)
    with ServiceProcess(directory, "--workers", 2) as service:
        wait_until(
            lambda: service.get_metric("agcn_workers") == 2 and service.get_metric("agcn_engine_up") == 1,
            timeout_seconds=200,
        )
        service.http.headers["Connection"] = "close"  # So that requests reach both workers.
        yield service


def get_items(service, endpoint="recommend", scenario="feed", **body):
    response = service.post(endpoint, scenario=scenario, **body)
    assert response["degraded"] is None, service.read_log()
    return response["items"]


def get_ids(service, *arguments, **body):
    return [item["id"] for item in get_items(service, *arguments, **body)]


def post_items(service, **attributes_by_id):
    service.post(
        "nodes", nodes=[{"type": "item", "id": name, "attributes": item} for name, item in attributes_by_id.items()]
    )


def test_served_scores_with_features_and_content_equal_those_of_the_files(service):
    bm25 = [None if n % 7 == 0 else n % 10 / 1000 for n in range(len(CANDIDATES))]
    body = {"scenario": "search", "source": "u1", "candidates": CANDIDATES, "context": {"query": "Chair"}}
    scores = service.post("score", **body, features={"bm25": bm25})["scores"]
    pairs = pa.table({"source": ["u1"] * 40, "target": CANDIDATES, "query": ["Chair"] * 40, "bm25": bm25})
    config = service.directory / "agcn.yaml"
    np.testing.assert_allclose(scores, agcn.score("search", pairs, config=config)["score"], rtol=4e-4)
    wait_until(lambda: service.get_metric("agcn_engine_jobs_total") > 0)
    # A repeated id and a filter must not shift the features of the others.
    body |= {"candidates": [*CANDIDATES, CANDIDATES[0]], "features": {"bm25": [*bm25, 1]}, "filter": {"genres": "sale"}}
    items = service.post("rerank", **body, explain=True)["items"]
    assert {item["id"]: item["score"] for item in items} == pytest.approx(
        dict(zip(CANDIDATES[::5], scores[::5], strict=True)), rel=4e-4
    )


def test_model_learns_a_feature_and_scores_a_list_without_it(service):
    body = {"scenario": "search", "source": "u0", "candidates": ["i402", "i408", "i414"]}  # Lamps, as u0 prefers.
    low, high, _ = service.post("score", **body, features={"bm25": [0, 0.0098, 0.005]})["scores"]
    # A lamp wins with a high bm25, or if the list has no other lamp: 28% of the lists. On average it wins 58%.
    assert (low, high) == pytest.approx((0.28, 0.98), abs=0.2)
    assert service.post("score", **body)["scores"][0] == pytest.approx(0.58, abs=0.3)


def test_features_are_logged_and_exported_with_the_shown_items(service, server, tmp_path):
    body = {"scenario": "search", "source": "u2", "candidates": ["i1", "i2", "i3"]}
    response = service.post("rerank", **body, features={"bm25": [0.5, None, 2], "not_logged_yet": [7, 8, 9]})
    service.post("impressions", request_id=response["request_id"], items=["i3", "i2"])

    def read_rows():
        export_pairs(load_config(service.directory / "agcn.yaml"), server.url, "search", tmp_path / "pairs.parquet")
        rows = [
            row
            for row in pq.read_table(tmp_path / "pairs.parquet").to_pylist()
            if row["case"] == response["request_id"]
        ]
        return [[row[name] for name in ("target", "input_rank", "bm25", "not_logged_yet")] for row in rows]

    wait_until(read_rows)
    assert read_rows() == [["i3", 3, 2, 9], ["i2", 2, None, 8]]


def test_blend_and_boosts_multiply_the_scores_and_are_named(service):
    body = {"scenario": "search", "source": "u3", "candidates": CANDIDATES}
    boosts = [{"filter": {"genres": "Sale"}, "factor": 3}, {"filter": {"price": {"min": 40}}, "factor": 0.5}]
    expected = {}
    for rank, (name, score) in enumerate(zip(CANDIDATES, service.post("score", **body)["scores"], strict=True), 1):
        factors = {"blend": rank**-0.5, "boost.0": 3 if "Sale" in ITEMS[name]["genres"] else 1}
        factors["boost.1"] = 0.5 if ITEMS[name]["price"] >= 40 else 1
        expected[name] = score * np.prod([*factors.values()]), [rule for rule, factor in factors.items() if factor != 1]
    items = service.post("rerank", **body, blend=0.5, boost=boosts, explain=True)["items"]
    assert [item["score"] for item in items] == pytest.approx(
        sorted((score for score, _ in expected.values()), reverse=True), rel=4e-4
    )
    assert {item["id"]: item["explanation"]["rules"] for item in items} == {
        name: rules for name, (_, rules) in expected.items()
    }


def test_rules_come_from_the_request_then_the_bucket_then_the_scenario(service):
    body = {"scenario": "ruled", "source": "u1", "candidates": ["i1", "i2", "i3", "i400", "i420", "i401"]}
    assert get_ids(service, "rerank", **body, bucket="a") == ["i1", "i420", "i401"]
    assert get_ids(service, "rerank", **body, bucket="b") == ["i1", "i420", "i2", "i400", "i401"]
    assert get_ids(service, "rerank", **body, bucket="b", max_per={}, pin=[]) == body["candidates"]
    assert get_ids(service, "rerank", **body, bucket="a", exclude=["i420"]) == ["i1", "i400", "i401"]


def test_recommend_fills_its_page_under_rules_that_retrieval_alone_cannot_meet(service):
    items = get_items(service, source="u1", top_k=15, max_per={"seller": 1}, fields=["seller"], diversity=0.3)
    assert len({item["attributes"]["seller"] for item in items}) == 15
    genres = Counter(
        genre for name in get_ids(service, source="u1", max_per={"genres": 2}) for genre in ITEMS[name]["genres"]
    )
    assert max(genres.values()) == 2 and genres.total() >= 10
    boosts = [{"filter": {"seller": "s7", "genres": "guitar"}, "factor": 1e6}]
    assert ITEMS[get_ids(service, scenario="search", source="u1", boost=boosts)[0]]["seller"] == "s7"


def test_pin_never_brings_back_a_hidden_filtered_or_unknown_item(service):
    pins = [{"id": name, "rank": rank} for rank, name in enumerate(["i599", "i598", "i597", "unknown", "i595"], 1)]
    service.post("nodes", nodes=[{"type": "item", "id": "i599", "hidden": True}])
    items = get_items(service, source="u1", pin=pins, exclude=["i598"], filter={"seller": {"not": "s17"}}, explain=True)
    assert [(rank, item["id"]) for rank, item in enumerate(items, 1) if "pin" in item["explanation"]["rules"]] == [
        (5, "i595")
    ]
    assert {item["id"] for item in items}.isdisjoint(["i599", "i598", "i597", "unknown"])
    service.post("nodes", nodes=[{"type": "item", "id": "i599", "hidden": False}])


def test_pages_list_every_item_once_while_events_arrive(service):
    def send_events(index):
        service.post(
            "events",
            events=[
                {"edge": "click", "source": "busy", "target": f"i{(7 * index + n) % 300}", "time": END - DAY}
                for n in range(5)
            ],
        )

    body = {"scenario": "feed", "source": "u4", "top_k": 11, "exclude_seen": False, "max_per": {"genres": 6}}
    body |= {"explore": 0.2, "pin": [{"id": "i596", "rank": 25}]}
    ids, next_cursor = [], None
    with ThreadPoolExecutor(1) as pool:
        for index in count():
            future = pool.submit(send_events, index)
            response = service.post("recommend", **body, cursor=next_cursor)
            ids += [item["id"] for item in response["items"]]
            future.result()
            if (next_cursor := response["next_cursor"]) is None:
                break
    assert (sorted(ids), ids[24], index >= 50) == (sorted(ITEMS), "i596", True)


def test_recent_items_extend_the_source_and_are_several_sources_in_i2i(service):
    time.sleep(MAX_STALENESS_SECONDS)  # Both workers and the engine must have the earlier tests' events.
    body = {"scenario": "related", "candidates": ["i18", "i19"]}  # A lamp and a chair.
    plain, visitor, with_cart = (
        service.post("score", **body, **fields)["scores"]
        for fields in ({"source": "u0"}, {"recent": ["i1", "i7"]}, {"source": "u0", "recent": ["i1", "i7"]})
    )
    assert plain[0] > plain[1] and visitor[0] < visitor[1]
    assert with_cart == pytest.approx(np.add(plain, visitor))  # This scorer sums over the history.
    body["scenario"] = "search"
    scores = [service.post("score", **body, source="u0", **fields)["scores"] for fields in ({}, {"recent": []})]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    assert [
        service.post("score", **body, **source)["source_known"] for source in ({"recent": ["i1"]}, {"source": "x"})
    ] == [False] * 2
    seen = get_ids(service, source="u0", exclude_seen=False, top_k=1000)
    assert set(seen) - set(get_ids(service, source="u0", recent=["i1"], top_k=1000)) > {"i1"}

    body = {"scenario": "similar", "candidates": [f"i{n}" for n in range(40)]}
    scores = [service.post("score", **body, source=source)["scores"] for source in ("i60", "i61")]
    assert service.post("score", **body, source="i60", recent=["i61"])["scores"] == pytest.approx(
        np.mean(scores, axis=0)
    )
    ids = get_ids(service, scenario="similar", recent=["i60", "i61"], top_k=40)
    assert {"i60", "i61"}.isdisjoint(ids) and {"lamp", "chair"} <= {ITEMS[name]["genres"][0] for name in ids}


def test_fallback_applies_the_rules_and_fields_from_cached_records(service, server):
    body = {"scenario": "feed", "source": "u1", "candidates": CANDIDATES, "max_per": {"seller": 1}, "fields": ["price"]}
    body |= {"pin": [{"id": "i429", "rank": 1}], "budget_ms": 100}
    with server.freeze():
        response = service.post("rerank", **body)
    assert response["degraded"] == "store" and response["items"][0]["id"] == "i429"
    assert sorted(ITEMS[item["id"]]["seller"] for item in response["items"]) == sorted(
        {ITEMS[name]["seller"] for name in CANDIDATES}
    )
    assert response["items"][0]["attributes"] == {"price": 29.99}
    wait_until(lambda: all(service.post("rerank", **body)["degraded"] is None for _ in range(8)))


@pytest.mark.parametrize(
    ("endpoint", "body", "field"),
    [
        ("rerank", {"features": {"bm25": [1]}}, "features.bm25"),
        ("score", {"features": {"bm52": [1, 2]}}, "features.bm52"),
        ("score", {"features": {"bm25": [1, "2"]}}, "features.bm25.1"),
        ("rerank", {"pin": [{"id": "a", "rank": 1}, {"id": "b", "rank": 1}]}, "pin"),
        ("recommend", {"pin": [{"id": 7, "rank": 1}, {"id": "7", "rank": 2}]}, "pin"),
        ("recommend", {"boost": [{"filter": {"colour": "red"}, "factor": 2}]}, "boost.0.filter.colour"),
        ("recommend", {"max_per": {"title": 1}}, "max_per.title"),
        ("recommend", {"fields": ["title", "colour"]}, "fields.1"),
        ("recommend", {"cursor": "not a cursor"}, "cursor"),
        ("recommend", {"context": {"query": ["a"]}}, "context.query"),
    ],
)
def test_invalid_request_gets_422_that_names_the_field(service, endpoint, body, field):
    body = (
        {"scenario": "search", "source": "u1"} | body | ({} if endpoint == "recommend" else {"candidates": ["a", "b"]})
    )
    response = service.http.post(f"/v1/{endpoint}", json=body)
    assert (response.status_code, response.json()["field"]) == (422, field)


def test_cursor_of_another_source_or_an_expired_one_gets_422(service, monkeypatch):
    request, keys = RecommendRequest(scenario="feed", source="u1"), hash_node_ids("item", ["i1"])
    valid_cursor = cursor.encode_cursor(request, keys)
    monkeypatch.setattr(cursor, "CURSOR_LIFETIME_MS", -1)
    for source, text, cause in (
        ("u2", valid_cursor, "same scenario"),
        ("u1", cursor.encode_cursor(request, keys), "expired"),
    ):
        response = service.http.post("/v1/recommend", json={"scenario": "feed", "source": source, "cursor": text})
        assert response.status_code == 422 and cause in response.json()["detail"]


def test_configured_rule_with_an_unknown_attribute_is_refused(service):
    config = load_config(service.directory / "agcn.yaml")
    with pytest.raises(AgcnError, match=r"scenarios\.ruled\.rules\.max_per\.seller: no node has"):
        Deployment(config.model_copy(update={"nodes": {}, "scenarios": {"ruled": config.scenarios["ruled"]}}))


def test_new_listing_is_filtered_retrieved_explored_and_survives_a_load(service):
    listing = {"title": "Boat with a mast", "genres": "boat; Wooden", "seller": "newcomer", "price": 12}
    post_items(service, yacht=listing)
    first_impression_count = service.get_metric("agcn_new_items_shown_total")

    def check_listing():
        for _ in range(4):
            [item] = get_items(service, source="u1", filter={"seller": "newcomer"}, fields=[*listing])
            assert (item["id"], item["attributes"]) == ("yacht", listing | {"genres": ["boat", "Wooden"]})
        assert {ITEMS[name]["genres"][0] for name in get_ids(service, scenario="similar", source="yacht")} == {"boat"}
        assert "yacht" in get_ids(service, source="nobody", context={"query": "MAST"}, explore=0.1)

    check_listing()
    post_items(service, dinghy={"title": "Used boat model999", "genres": ["boat"], "seller": "s1", "price": 12})
    scores = [
        service.post("score", scenario="search", source=user, candidates=["dinghy"])["scores"][0]
        for user in ("u2", "u3")
    ]
    assert scores[0] > 10 * scores[1]  # u2 prefers boats.
    origins = [item["origin"] for item in get_items(service, source="u2", explore=0.3)]
    assert origins.count("new") == 3
    wait_until(lambda: service.get_metric("agcn_new_items_shown_total") > first_impression_count)
    agcn.load(config=service.directory / "agcn.yaml")
    check_listing()


def test_update_of_one_content_attribute_keeps_the_other_and_the_edges(service):
    events = [
        {
            "edge": "click",
            "source": f"fan/{n}",
            "target": "a/b",
            "time": END - DAY + n,
            "attributes": {"query": "tent peg"},
        }
        for n in range(45)
    ]
    post_items(service, **{"a/b": {"title": "word " * 2000, "genres": [f"tag{n}" for n in range(256)]}})
    service.post("events", events=events)  # Past the cap, so the record is trimmed.
    post_items(service, **{"a/b": {"genres": ["rare"]}})
    node = service.http.get("/v1/nodes/item/a%2Fb", params={"edges": 1}).json()
    assert node["attributes"] == {"title": "word " * 2000, "genres": ["rare"], "seller": None, "price": None}
    edge = {"edge": "click", "direction": "in", "type": "user", "id": "fan/44", "attributes": {"query": "tent peg"}}
    assert (node["degree"], node["edges"]) == (45, [edge | {"time": "2024-02-29T00:00:00.044Z"}])
    assert get_ids(service, source="u1", filter={"genres": ["rare", "tag1"]}) == ["a/b"]
    assert get_ids(service, source="u1", filter={"genres": "tag1"}) == []
    response = service.http.post(
        "/v1/nodes", json={"nodes": [{"type": "item", "id": "a/b", "attributes": {"seller": ["x"]}}]}
    )
    assert response.status_code == 422 and "tags" in response.json()["detail"]
    service.http.delete("/v1/nodes/item/a%2Fb").raise_for_status()
    assert service.http.get("/v1/nodes/item/a%2Fb").json()["attributes"]["title"] is None
    assert service.http.get("/v1/nodes/user/nobody").status_code == 404


def test_cooccurrence_follows_live_events_in_the_service_and_in_a_later_job(service, tmp_path):
    events = [
        {"edge": "click", "source": f"pair{user}", "target": name, "time": END - DAY + index}
        for user in range(3)
        for index, name in enumerate(["left", "right"])
    ]
    service.post("events", events=[*events, {"edge": "click", "source": "late", "target": "left", "time": END - DAY}])

    def get_origin(items):
        return next((item["origin"] for item in items if "right" in item.values()), None)

    wait_until(lambda: get_origin(get_items(service, source="late", top_k=1000)) == "co-occurrence", timeout_seconds=60)
    table = agcn.recommend("feed", ["late"], config=service.directory / "agcn.yaml", top_k=1000, diversity=0)
    assert get_origin(table.to_pylist()) == "co-occurrence"


def test_recommend_command_applies_request_fields(service, tmp_path):
    (tmp_path / "sources.csv").write_text("source\nu1\n")
    request = '{"filter": {"seller": "s3"}, "max_per": {"genres": 1}, "fields": ["title"]}'
    arguments = "recommend", "feed", tmp_path / "sources.csv", "-o", tmp_path / "lists.csv", "--request", request
    result = run_command(service.directory, *arguments, env={"AGCN_DEVICE": "cpu"})
    assert result.returncode == 0, result.stderr
    with (tmp_path / "lists.csv").open() as file:
        assert sorted(row["title"].split()[1] for row in csv.DictReader(file)) == ["chair", "guitar", "tent"]
    with pytest.raises(AgcnError, match=r"max_per\.seller: Input should be greater"):
        agcn.recommend("feed", ["u1"], config=service.directory / "agcn.yaml", max_per={"seller": 0})
