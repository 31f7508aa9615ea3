"""The history network on a real server: live events, independence of candidates, and the shares in explanations."""

import csv
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest

import agcn
from agcn.testing.redis_server import wait_until
from agcn.testing.service_process import END, ServiceProcess
from agcn_core.timestamps import HOUR

ITEMS = [f"i{number}" for number in range(1, 151)]


def read_clicks(directory):
    with (directory / "clicks.csv").open() as file:
        return list(csv.DictReader(file))


def test_shuffled_live_events_give_the_scores_of_a_bulk_load(shop):
    clicks, rng = read_clicks(shop), np.random.default_rng(0)
    requests = [("feed", f"u{number}") for number in range(1, 9)] + [
        ("similar", f"i{number}") for number in range(1, 5)
    ]
    expected = [
        agcn.score(
            scenario,
            pa.table({"source": [source] * 150, "target": ITEMS, "at": [END] * 150}),
            config=shop / "agcn.yaml",
        )
        for scenario, source in requests
    ]
    loaded_indices, live_indices = np.split(rng.permutation(len(clicks)), [len(clicks) // 2])
    with (shop / "clicks.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, clicks[0])
        writer.writeheader()
        writer.writerows(clicks[index] for index in loaded_indices)

    def score_online(scenario, source):
        return service.post("score", scenario=scenario, source=source, candidates=ITEMS, at=END)["scores"]

    def build_event(click):
        attributes = {name: click[name] for name in ("query", "session", "device")}
        return {
            "edge": "click",
            "source": click["user"],
            "target": click["item"],
            "time": click["time"],
            "attributes": attributes,
        }

    with ServiceProcess(shop) as service:
        assert not np.allclose(
            score_online(*requests[0]), expected[0]["score"], rtol=0.01
        )  # This also fills the cache.
        for indices in np.array_split(live_indices, 10):
            service.post("events", events=[build_event(clicks[index]) for index in indices])
        wait_until(
            lambda: all(
                np.allclose(score_online(*request), table["score"], rtol=1e-4, atol=0)
                for request, table in zip(requests, expected, strict=True)
            )
        )


@pytest.mark.parametrize(("scenario", "source"), [("feed", "u7"), ("feed", "unknown"), ("similar", "i3")])
def test_score_is_independent_of_other_candidates(service, scenario, source):
    def score_items(items):
        return service.post("score", scenario=scenario, source=source, candidates=items, at=END - HOUR)["scores"]

    individual = [score_items([item])[0] for item in ITEMS[:20]]
    np.testing.assert_allclose(score_items(ITEMS[::-1] * 5)[::-1][:20], individual, rtol=1e-4)


def test_removing_the_item_with_the_largest_share_lowers_the_score_most(service, trained_shop):
    histories = defaultdict(list)
    for click in reversed(read_clicks(trained_shop)):
        histories[click["user"]].append(click["item"])

    def recommend(recent, **fields):
        return service.post("recommend", scenario="feed", recent=recent, top_k=100, **fields)["items"]

    # A visitor's history is given in the request, so an item can be removed from it without changing any other record.
    largest_ratios, smallest_ratios = [], []
    for items in [list(dict.fromkeys(items))[:5] for items in histories.values() if len(set(items)) >= 5][:20]:
        best = recommend(items, explain=True)[0]
        history = best["explanation"]["history"]
        shares = [node["share"] for node in history]
        assert sorted((node["type"], node["id"]) for node in history) == sorted(("item", item) for item in items)
        assert shares == sorted(shares, reverse=True) and shares[-1] >= 0
        assert sum(shares) == pytest.approx(int(history[0]["score_without"] < best["score"]))
        for node, ratios in ((history[0], largest_ratios), (history[-1], smallest_ratios)):
            scores = {item["id"]: item["score"] for item in recommend([item for item in items if item != node["id"]])}
            ratios.append(scores.get(best["id"], min(scores.values())) / best["score"])
    assert np.mean(np.less(largest_ratios, 1)) >= 0.8
    assert np.mean(largest_ratios) < 0.8 < 0.9 < np.mean(smallest_ratios)


def test_explanation_has_shares_only_where_a_history_gave_the_score(service):
    def explain_history(scenario, source, candidate):
        response = service.post("score", scenario=scenario, source=source, candidates=[candidate], explain=True)
        return response["explanations"][0]["history"]

    assert len(explain_history("feed", "u7", "i1")) > 1
    assert explain_history("feed", "unknown", "i1") == explain_history("similar", "i3", "i1") == []
    assert explain_history("friends", "u7", "u1") is None
    assert service.post("score", scenario="feed", source="u7", candidates=[], explain=True)["explanations"] == []
