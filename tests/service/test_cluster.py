"""The service on a real cluster of three primaries and three replicas."""

import pytest

import agcn
from agcn.testing.redis_server import run_redis_cluster, wait_until
from agcn.testing.service_process import END, ServiceProcess, update_config
from agcn_service.store.layout import KeyNames

REQUEST = {"scenario": "feed", "source": "u7", "candidates": [f"i{n}" for n in range(1, 101)], "at": END}


@pytest.mark.parametrize("kill_log_primary", [True, False])
def test_score_on_a_cluster_matches_one_server_and_survives_a_failover(shop, redis_server, kill_log_primary):
    agcn.load(config=update_config(shop, store={"url": redis_server.url}))
    with ServiceProcess(shop) as service:
        expected = service.post("score", **REQUEST)["scores"]
    with run_redis_cluster() as cluster:
        agcn.load(config=update_config(shop, store={"url": cluster.url}))
        with ServiceProcess(shop) as service:
            assert service.post("score", **REQUEST)["scores"] == expected
            log_primary = cluster.find_key_owner(KeyNames("agcn").state)
            next(primary for primary in cluster.list_primaries() if (primary is log_primary) == kill_log_primary).kill()
            degraded_reasons = []

            def has_recovered():
                # `post` fails on any status but 200. The unknown keys span every shard, and are not cached.
                unknown_ids = [f"new-{len(degraded_reasons)}-{n}" for n in range(100)]
                degraded_reasons.append(service.post("score", **REQUEST | {"candidates": unknown_ids})["degraded"])
                return degraded_reasons[-1] is None

            wait_until(has_recovered)
            assert set(degraded_reasons) == {"store", None}
            wait_until(lambda: service.post("score", **REQUEST)["scores"] == expected)
