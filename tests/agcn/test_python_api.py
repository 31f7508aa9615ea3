import asyncio
from datetime import UTC, datetime
from typing import get_type_hints

import numpy as np
import pandas as pd
import pytest

import agcn
from agcn import client as client_module
from agcn.testing.redis_server import find_free_ports
from agcn.testing.service_process import update_config
from agcn_service import schemas


def test_dir_lists_the_api():
    assert {"init", "recommend", "get_experiment_report", "Client", "train"} <= set(dir(agcn))
    assert all(callable(getattr(agcn, name)) for name in dir(agcn))


def test_init_and_report_work_from_a_notebook_with_dataframes(tmp_path):
    frame = pd.DataFrame({"who": [*"aabb"], "what": [*"xyxz"], "when": pd.date_range("2024-01-01", periods=4)})
    options = {"user": "who", "item": "what", "time": "when", "config": tmp_path / "agcn.yaml"}

    async def run_cells():
        with pytest.raises(agcn.AgcnError, match='no column "nobody"'):
            agcn.init(frame, **options | {"user": "nobody"})
        config = agcn.init(frame, **options)
        with pytest.raises(agcn.AgcnError, match="exists already"):
            agcn.init(frame, **options)
        assert agcn.recommend("feed", ["a"], config=config, model="jaccard")["target"].to_pylist() == ["z"]
        buckets = {"old": {"model": "passthrough", "weight": 1}}
        update_config(tmp_path, experiments={"trial": {"scenario": "feed", "buckets": buckets}})
        assert agcn.get_experiment_report("trial", config=config).status == "collecting"

    asyncio.run(run_cells())


@pytest.mark.parametrize(
    ("options", "request_model"),
    [
        (client_module.ScoreOptions, schemas.ScoreRequest),
        (client_module.RerankOptions, schemas.RerankRequest),
        (client_module.RecommendOptions, schemas.RecommendRequest),
        (client_module.Event, schemas.EventBody),
        (client_module.Node, schemas.NodeBody),
    ],
)
def test_client_types_have_the_fields_of_the_requests(options, request_model):
    positional = {"scenario", "source", "candidates"}
    assert get_type_hints(options).keys() - positional == request_model.model_fields.keys() - positional


@pytest.mark.parametrize("user", ["client a/b?c#d%2F", "..", "é\n"])
def test_client_round_trips_awkward_ids(service, user):
    with agcn.Client(service.url) as client:
        event = {"edge": "click", "source": user, "target": "i1", "time": datetime(2024, 2, 1, tzinfo=UTC)}
        assert client.send_events([event]).accepted == 1
        [edge] = client.get_node("user", user).edges
        assert (edge.id, edge.time) == ("i1", "2024-02-01T00:00:00.000Z")
        client.delete_node("user", user)
        with pytest.raises(agcn.ServiceError) as raised:
            client.get_node("user", user)
        assert raised.value.status == 404


def test_client_returns_typed_responses_and_errors(service):
    with agcn.Client(service.url) as client:
        candidates = pd.Series(["i1", "i2", "i3"])
        scores = client.score("feed", "u1", candidates, at=pd.Timestamp("2024-02-20", tz="UTC")).scores
        ranked = client.rerank("feed", "u1", candidates, at="2024-02-20", top_k=np.int64(2))
        assert [item.id for item in ranked.items] == candidates[np.argsort(scores)[:0:-1]].tolist()
        client.report_impressions(ranked.request_id, ["i1"])
        page = client.recommend("feed", recent=["i1"], top_k=3, fields=["price"])
        assert [type(item.attributes["price"]) for item in page.items] == [float] * 3
        with pytest.raises(agcn.ServiceError, match="must be one of") as raised:
            client.recommend("absent", "u1")
        assert (raised.value.status, raised.value.field) == (422, "scenario")
    with pytest.raises(agcn.ServiceError, match="no response"):
        agcn.Client(f"http://127.0.0.1:{find_free_ports(1)[0]}").list_models()
