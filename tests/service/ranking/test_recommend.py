"""Recommendations, triangles and batch lists, on a real service and a real Redis."""

import asyncio
import csv
import shutil
import time
from collections import Counter, defaultdict

import pyarrow.parquet as pq
import pytest

import agcn
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import END, ServiceProcess, run_command, update_config
from agcn_core.config.experiments import Experiment
from agcn_core.config.loader import load_config
from agcn_core.errors import AgcnError
from agcn_core.graph.encoding import hash_node_ids
from agcn_core.graph.record_cache import RecordCache
from agcn_core.item_index.serialization import EMPTY_INDEX_ENTRY
from agcn_core.retrieval.retriever import ORIGIN_NAMES
from agcn_service.cache.item_index_cache import ItemIndexCache
from agcn_service.jobs import batch_recommend
from agcn_service.jobs.batch_recommend import recommend_file
from agcn_service.ranking.ranker import Ranker
from agcn_service.schemas import RecommendRequest, RerankRequest
from agcn_service.worker import open_ranker, run_worker
from support.store_faults import evict_all_records

EDGELESS_ITEMS = [f"unsold{n}" for n in range(300)]  # They fill more than a page of the catalogue.


@pytest.fixture(scope="module")
def service(trained_shop, tmp_path_factory, server):
    """A dedicated service, since these tests hide and delete nodes, load the graph and freeze Redis."""
    directory = shutil.copytree(trained_shop, tmp_path_factory.mktemp("recommend") / "shop")
    with (directory / "items.csv").open("a") as file:
        file.writelines(f"{item},attic,{price},\r\n" for price, item in enumerate(EDGELESS_ITEMS))
        file.writelines(f"{category}{n},shed,1,\r\n" for category in ("tea", "saw") for n in (1, 2, 3))
    with (directory / "clicks.csv").open("a") as file:
        for user, category in enumerate(("tea", "tea", "saw")):
            file.writelines(f"2024-02-25T00:00:0{n}.000Z,fan{user},{category}{n},,,\r\n" for n in (1, 2, 3))
        file.writelines(f"2024-02-26T00:00:00.000Z,dabbler,{item},,,\r\n" for item in ("tea1", "saw1"))
    buckets = {"plain": {"weight": 0.5, "model": "popularity"}}
    buckets["varied"] = {"weight": 0.5, "model": "models/feed", "diversity": 0.8}
    scenarios = {"tried": {"task": "u2i", "model": "popularity", "context": ["query"], "budget_ms": 20_000}}
    scenarios["timeless"] = {"task": "u2i", "model": "common-neighbours", "budget_ms": 20_000}
    experiments = {"variety": {"scenario": "tried", "buckets": buckets}}
    agcn.load(config=update_config(directory, store={"url": server.url}, scenarios=scenarios, experiments=experiments))
    with ServiceProcess(directory) as service:
        yield service


@pytest.fixture(scope="module")
def histories(service):
    items_by_user = defaultdict(list)
    for row in read_csv_rows(service.directory / "clicks.csv"):
        items_by_user[row["user"]].append(row["item"])
    return items_by_user


@pytest.fixture(scope="module")
def most_active_user(histories):
    return max(histories, key=lambda user: len(histories[user]))


@pytest.fixture(scope="module")
def sections(service):
    return {row["item"]: row["section"] for row in read_csv_rows(service.directory / "items.csv")}


def read_csv_rows(file):
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


def get_ranked_ids(service, endpoint="recommend", scenario="feed", **body):
    response = service.post(endpoint, scenario=scenario, **body)
    assert response["degraded"] is None, service.read_log()
    return [item["id"] for item in response["items"]]


def get_triangles(service, **query):
    return service.http.get("/v1/triangles", params=query).raise_for_status().json()["triangles"]


@pytest.mark.parametrize(("scenario", "source"), [("feed", "u1"), ("similar", "i1"), ("friends", "u1")])
def test_recommend_returns_ten_targets_with_model_scores_and_origins(service, scenario, source):
    response = service.post("recommend", scenario=scenario, source=source)
    ids, scores = ([item[field] for item in response["items"]] for field in ("id", "score"))
    assert (response["degraded"], len(set(ids) - {source}), scores) == (None, 10, sorted(scores, reverse=True))
    expected_scores = service.post("score", scenario=scenario, source=source, candidates=ids)["scores"]
    assert scores == pytest.approx(expected_scores, 1e-4)
    assert {item["origin"] for item in response["items"]} <= set(ORIGIN_NAMES) - {"catalogue"}


def test_recommend_returns_trending_items_for_a_new_user(service, histories):
    items = service.post("recommend", scenario="tried", bucket="plain", source="newcomer")["items"]
    [(top_item, _)] = Counter(item for items in histories.values() for item in items).most_common(1)
    assert {item["origin"] for item in items} == {"trending"}
    assert top_item in [item["id"] for item in items]


def test_recommend_returns_users_without_edges_between_users(service):
    assert len(get_ranked_ids(service, scenario="friends", source="newcomer")) == 10


def test_recommend_returns_the_whole_catalogue_except_seen_and_excluded_items(
    service, histories, most_active_user, sections
):
    assert len(histories[most_active_user]) > 32  # Past the cap.
    all_ids = get_ranked_ids(service, source=most_active_user, top_k=1000, exclude=EDGELESS_ITEMS[:5])
    assert sorted(all_ids) == sorted(sections.keys() - {*histories[most_active_user], *EDGELESS_ITEMS[:5]})


def test_recommend_includes_seen_items_when_exclude_seen_is_false(service, histories, most_active_user):
    assert set(get_ranked_ids(service, source=most_active_user, exclude_seen=False, top_k=1000)) >= set(
        histories[most_active_user]
    )


def test_recommend_similar_items_excludes_the_history_of_the_user(service, histories, most_active_user):
    body = {"scenario": "similar", "source": "tea1", "top_k": 1000}
    assert set(get_ranked_ids(service, **body)) - set(get_ranked_ids(service, user=most_active_user, **body)) == set(
        histories[most_active_user]
    )


def test_recommend_applies_a_selective_filter_before_top_k(service, sections):
    same_section = get_ranked_ids(service, source="u1", top_k=3, filter={"section": sections["i1"]})
    assert [sections[item] for item in same_section] == [sections["i1"]] * 3
    expensive_ids = get_ranked_ids(service, source="u1", filter={"section": "attic", "price": {"min": 295}})
    assert sorted(expensive_ids) == EDGELESS_ITEMS[295:]
    assert get_ranked_ids(service, source="u1", filter={"section": "cellar"}) == []


@pytest.mark.parametrize("user", ["u1", "u2", "u3"])
def test_recommend_for_a_visitor_matches_a_user_with_the_same_items(service, histories, user):
    user_items = service.post("recommend", scenario="timeless", source=user)["items"]
    assert service.post("recommend", scenario="timeless", recent=histories[user][::-1])["items"] == user_items


def test_recommend_for_a_visitor_without_items_matches_a_new_user(service):
    assert get_ranked_ids(service, recent=[]) == get_ranked_ids(service, source="newcomer")


def test_explain_for_a_visitor_uses_the_recent_items(service, histories):
    items = service.post("recommend", scenario="timeless", recent=histories["u1"], explain=True)["items"]
    assert {path["nodes"][1]["id"] for path in items[0]["explanation"]["paths"]} & set(histories["u1"])


def test_recommend_for_a_visitor_survives_a_cache_reset(service, server, histories):
    async def recommend_twice():
        async with run_worker(load_config(service.directory / "agcn.yaml"), server.url) as worker:
            request = RecommendRequest(scenario="feed", recent=histories["u1"])
            # The worker has cached every entry of this small shop, and the reset needs a read during the request.
            empty_cache = ItemIndexCache(worker.graph_cache, max_bytes=1 << 20)
            worker.ranker._candidate_sources = worker.ranker._candidate_sources._replace(item_index_cache=empty_cache)
            reader = worker.graph_cache.bulk_reader
            read = reader.read_stored

            async def read_after_a_reset(*arguments):
                reader.read_stored = read
                evict_all_records(worker.graph_cache.records)
                return await read(*arguments)

            reader.read_stored = read_after_a_reset
            results = [await worker.ranker.recommend(request, time.perf_counter()) for _ in range(2)]
            assert reader.read_stored is read  # The reset happened.
            return [result.ids for result in results]

    assert asyncio.run(recommend_twice()) == [get_ranked_ids(service, recent=histories["u1"])] * 2


def test_shadow_bucket_scores_a_visitor_with_the_recent_items(service, server, histories):
    live_bucket = {"model": "common-neighbours", "weight": 1}
    shadow_bucket = {"model": "common-neighbours", "shadow": True, "sample": 1}
    experiment = Experiment(scenario="timeless", buckets={"live": live_bucket, "next": shadow_bucket})
    config = load_config(service.directory / "agcn.yaml").model_copy(update={"experiments": {"shadowed": experiment}})
    shadow_results = []

    async def recommend():
        async with open_ranker(config, server.url) as job_ranker:
            ranker = Ranker(job_ranker.deployment, job_ranker.graph_cache, shadow_results.append)
            request = RecommendRequest(scenario="timeless", recent=histories["u1"])
            result = await ranker.recommend(request, time.perf_counter())
            await ranker.close()
            return result

    result = asyncio.run(recommend())
    [shadow_result] = shadow_results
    assert not shadow_result.is_cold_source
    assert list(shadow_result.scores) == list(result.scores)


def test_rerank_filters_a_list_that_exceeds_the_cache(service, server):
    candidates = [*EDGELESS_ITEMS, *(f"unknown{n}" for n in range(1500)), *(f"i{n}" for n in range(1, 100))]
    body = {"source": "u1", "candidates": candidates, "filter": {"price": {"min": 2}}, "exclude_seen": True}

    async def rerank_with_a_small_cache():
        async with open_ranker(load_config(service.directory / "agcn.yaml"), server.url) as ranker:
            ranker.graph_cache.records = RecordCache(ranker.deployment.schema, 700, 100_000)
            return await ranker.rerank(RerankRequest(scenario="timeless", **body), time.perf_counter())

    result = asyncio.run(rerank_with_a_small_cache())
    assert result.degraded is None
    assert set(EDGELESS_ITEMS[2:]) < set(result.ids)
    assert result.ids == get_ranked_ids(service, "rerank", "timeless", **body)


def test_trending_index_serves_only_u2i_and_is_reused_while_trending_is_unchanged(service, server):
    async def run_test():
        async with open_ranker(load_config(service.directory / "agcn.yaml"), server.url) as ranker:
            backfill, scenarios = ranker.backfill, ranker.deployment.scenarios
            await backfill.refresh_reserves(ranker.deployment)
            trending_index = backfill.get_trending_index(scenarios["feed"])
            assert trending_index.coverage == 1
            assert set(hash_node_ids("item", ["tea1", "saw1"])) <= set(trending_index.neighbour_keys)
            assert [backfill.get_trending_index(scenarios[name]).coverage for name in ("similar", "friends")] == [0, 0]
            await backfill.refresh_trending_indexes(ranker.deployment)
            assert backfill.get_trending_index(scenarios["feed"]) is trending_index

    asyncio.run(run_test())


def test_item_index_cache_drops_its_entries_above_max_bytes(service, server):
    async def run_test():
        async with run_worker(load_config(service.directory / "agcn.yaml"), server.url) as worker:
            index_cache = ItemIndexCache(worker.graph_cache, max_bytes=4000)
            keys = hash_node_ids("item", [f"i{n}" for n in range(1, 40)])
            assert (
                await index_cache.read_entries(keys[:1])
                == index_cache.get_cached_entries(keys[:1])
                != [EMPTY_INDEX_ENTRY]
            )
            assert await index_cache.read_entries(keys) == [
                entry or EMPTY_INDEX_ENTRY for entry in await worker.store.read_index_entries(keys)
            ]
            assert set(index_cache.get_cached_entries(keys)) == {EMPTY_INDEX_ENTRY}

    asyncio.run(run_test())


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [
        ("recommend", {"recent": ["tea1", "saw1"]}),
        ("rerank", {"source": "dabbler", "candidates": ["saw2", "tea2", "tea3"]}),
    ],
)
def test_diversity_includes_a_second_interest(service, endpoint, body):
    for diversity, expected in ((0, ["tea", "tea"]), (0.5, ["tea", "saw"])):
        items = get_ranked_ids(service, endpoint, "timeless", top_k=2, diversity=diversity, **body)
        assert [item[:3] for item in items] == expected


def test_bucket_overrides_the_model_and_the_diversity(service):
    response = service.post("recommend", scenario="tried", bucket="varied", source="u1")
    assert (response["experiment"], response["bucket"]) == ("variety", "varied")
    assert [item["id"] for item in response["items"]] == get_ranked_ids(service, source="u1", diversity=0.8)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "source"),
        ({"source": ""}, "source"),
        ({"scenario": "similar", "recent": []}, "recent"),
        ({"recent": ["i1"] * 1001}, "recent"),
        ({"source": "u1", "diversity": 1.5}, "diversity"),
        ({"source": "u1", "top_k": 0}, "top_k"),
        ({"source": "u1", "filter": {"colour": "red"}}, "filter.colour"),
        ({"source": "u1", "candidates": []}, "candidates"),
    ],
)
def test_recommend_names_the_invalid_field(service, body, field):
    response = service.http.post("/v1/recommend", json={"scenario": "feed"} | body)
    assert (response.status_code, response.json()["field"]) == (422, field)


def test_triangles_are_filtered_by_order(service):
    order_0, order_1 = (get_triangles(service, item="i1", order=order) for order in (0, 1))
    assert {(t["items"][0], t["order"]) for t in order_0} == {("i1", 0)}
    assert {("i1" in t["items"], t["order"]) for t in order_1} == {(False, 1)}
    assert get_triangles(service, item="i1")[: len(order_0) + len(order_1)] == order_0 + order_1
    assert get_triangles(service, item="unknown") == []


@pytest.mark.parametrize("order", [-1, 3, "first"])
def test_triangles_reject_an_invalid_order(service, order):
    response = service.http.get("/v1/triangles", params={"item": "i1", "order": order})
    assert (response.status_code, response.json()["field"]) == (422, "order")


def test_hidden_item_is_omitted_from_lists_and_triangles(service, tmp_path):
    [best_item, *_] = get_ranked_ids(service, source="u1")
    corner = get_triangles(service, item=best_item, order=0)[0]["items"][1]
    service.post("nodes", nodes=[{"type": "item", "id": best_item, "hidden": True}])
    try:
        assert best_item not in get_ranked_ids(service, source="u1", top_k=1000)
        assert best_item not in [item for triangle in get_triangles(service, item=corner) for item in triangle["items"]]
        assert best_item not in [row["target"] for row in run_batch(service, tmp_path, ["u1"])]
    finally:
        service.post("nodes", nodes=[{"type": "item", "id": best_item, "hidden": False}])


def test_recommend_fills_the_list_when_the_budget_is_too_short(service):
    response = service.post("recommend", scenario="feed", source="u1", budget_ms=0.001, diversity=0.5)
    assert (response["degraded"], len(response["items"])) == ("deadline", 10)


def test_recommend_serves_the_reserve_from_a_new_worker_when_the_store_is_down(service, server):
    with ServiceProcess(service.directory) as new_service, server.freeze():
        wait_until(lambda: new_service.http.get("/readyz").json()["store"] == "down")
        for scenario, source in (("feed", "u1"), ("similar", "i1"), ("friends", "u1")):
            response = new_service.post("recommend", scenario=scenario, source=source, exclude=["i2"], diversity=0.5)
            ids = {item["id"] for item in response["items"]}
            assert (response["degraded"], len(ids - {source, "i2"})) == ("store", 10)
        assert new_service.http.get("/v1/triangles", params={"item": "i1"}).status_code == 503
    wait_until(lambda: service.http.get("/readyz").json()["store"] == "up")


def run_batch(service, directory, sources, scenario="feed", model=None):
    (directory / "sources.csv").write_text("\n".join(["source", *sources]))
    config = load_config(service.directory / "agcn.yaml")
    output = directory / "lists.parquet"
    row_count = recommend_file(
        config, config.store.url.get_secret_value(), scenario, directory / "sources.csv", output, 4, model
    )
    rows = pq.read_table(output).to_pylist()
    assert row_count == len(rows)
    return rows


def recommend_over_http(service, scenario, sources, **body):
    return [
        {"source": source, "rank": rank, "target": item["id"], "score": item["score"]}
        for source in sources
        for rank, item in enumerate(
            service.post("recommend", scenario=scenario, source=source, top_k=4, **body)["items"], 1
        )
    ]


def test_recommend_file_in_several_processes_matches_http_in_source_order(service, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_recommend, "SOURCES_PER_TASK", 2)
    sources = [f"u{n}" for n in range(30, 0, -1)] + ["newcomer", "u30"]
    assert run_batch(service, tmp_path, sources, "tried") == recommend_over_http(service, "tried", sources)


def test_recommend_file_with_a_model_ignores_the_experiment(service, tmp_path):
    sources = [f"u{n}" for n in range(1, 9)]
    assert run_batch(service, tmp_path, sources, "tried", "models/feed") == recommend_over_http(
        service, "feed", sources
    )


def test_recommend_command_writes_source_rank_target_and_score(service, tmp_path):
    (tmp_path / "items.csv").write_text("source\ni1\n")
    completed = run_command(
        service.directory, "recommend", "similar", tmp_path / "items.csv", "-o", tmp_path / "out.csv", "--top-k", 4
    )
    assert completed.returncode == 0, completed.stderr
    rows = read_csv_rows(tmp_path / "out.csv")
    assert list(rows[0]) == ["source", "rank", "target", "score"]
    assert [row["target"] for row in rows] == get_ranked_ids(service, scenario="similar", source="i1", top_k=4)


def test_recommend_file_writes_nothing_when_a_list_is_degraded(service, server, tmp_path):
    with pytest.raises(AgcnError, match="holds no model"):
        run_batch(service, tmp_path, ["u1"], model="models/untrained")
    [name] = server.client.keys(b"*}r" + b"".join(b"\\%c" % byte for byte in hash_node_ids("item", ["i7"]).tobytes()))
    entry = server.client.set(name, b"damaged", get=True)
    try:
        with pytest.raises(AgcnError, match='no list for "i7"'):
            run_batch(service, tmp_path, ["i1", "i7"], "similar")
    finally:
        server.client.set(name, entry)
    assert [file.name for file in tmp_path.iterdir()] == ["sources.csv"]


def test_deleted_user_is_omitted_as_source_and_as_target(service, tmp_path):
    deleted_user = next(
        user
        for user in get_ranked_ids(service, scenario="friends", source="u1")
        if user[0] == "u" and int(user[1:]) > 30
    )
    service.http.delete(f"/v1/nodes/user/{deleted_user}").raise_for_status()
    assert deleted_user not in get_ranked_ids(service, scenario="friends", source="u1", top_k=1000)
    assert {row["source"] for row in run_batch(service, tmp_path, [deleted_user, "u1"])} == {"u1"}
    assert run_batch(service, tmp_path, [deleted_user]) == []


def test_new_items_are_recommended_immediately_and_get_triangles_after_a_load(service):
    new_ids = ["new1", "new2", "new3"]
    events = [{"edge": "click", "source": "pioneer", "target": item, "time": END + n} for n, item in enumerate(new_ids)]
    service.post("events", events=events)
    body = {"scenario": "similar", "source": "new1", "top_k": 1000}

    def get_neighbour_ids():
        return {item["id"] for item in service.post("recommend", **body)["items"] if item["origin"] == "neighbour"}

    wait_until(lambda: get_neighbour_ids() == set(new_ids[1:]))
    assert get_triangles(service, item="new1") == []
    agcn.load(config=service.directory / "agcn.yaml")
    wait_until(lambda: [sorted(t["items"]) for t in get_triangles(service, item="new1")] == [new_ids])


def test_trending_index_gets_new_items_at_a_refresh_and_their_neighbours_after_a_load(service, server):
    new_ids = ["late1", "late2"]
    new_keys = set(hash_node_ids("item", new_ids))
    events = [{"edge": "click", "source": "latecomer", "target": item, "time": END} for item in new_ids]

    async def run_test():
        async with open_ranker(load_config(service.directory / "agcn.yaml"), server.url) as ranker:

            async def count_indexed_new_keys():
                await ranker.graph_cache.sync()
                await ranker.graph_cache.refresh_trending()
                await ranker.backfill.refresh_trending_indexes(ranker.deployment)
                index = ranker.backfill.get_trending_index(ranker.deployment.scenarios["feed"])
                return len(new_keys & set(index.trending_keys)), len(new_keys & set(index.neighbour_keys))

            assert await count_indexed_new_keys() == (0, 0)
            await asyncio.to_thread(service.post, "events", events=events)
            assert await count_indexed_new_keys() == (2, 0)
            await asyncio.to_thread(agcn.load, config=service.directory / "agcn.yaml")
            assert await count_indexed_new_keys() == (2, 2)

    asyncio.run(run_test())
