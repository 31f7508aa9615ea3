import asyncio
import subprocess
import time

import pytest
import redis

from agcn.testing.redis_server import find_free_ports, get_node_id, run_redis_cluster, run_redis_server, wait_until
from agcn_core.graph.encoding import hash_node_ids
from agcn_service.store.client import client as client_module
from agcn_service.store.client.client import RedisClient, build_command
from agcn_service.store.client.locks import FailFastLock
from agcn_service.store.embedded.launcher import get_server_path
from agcn_service.store.errors import SlotMigrationError, StoreError
from agcn_service.store.graph_store import GraphStore
from support.store_project import StoreProject, generate_events, get_key, make_click

pytestmark = pytest.mark.anyio


async def retry_until_success(operation):
    async with asyncio.timeout(30):
        while True:
            try:
                return await operation()
            except StoreError:
                await asyncio.sleep(0.05)


async def run_all_operations(project):
    events = generate_events(0, 30)
    async with project.load_and_connect() as store:
        await store.add_events([*events, make_click("deleted", "z")])
        await store.delete_node("user", "deleted")
        await store.maintain()
        project.load()
        await project.assert_graph_equals(store, events)
        assert await store.redis.ping()


async def test_connect_works_with_the_documented_acl(tmp_path):
    with run_redis_server() as acl_server:
        rules = ["on", ">p@ss/word", "~project:*", "+@all", "-@dangerous", "+info"]
        acl_server.client.execute_command("ACL", "SETUSER", "agcn", *rules)
        acl_server.client.config_set("requirepass", "default-secret")
        await run_all_operations(
            StoreProject(tmp_path, acl_server.url.replace("//", "//agcn:p%40ss%2Fword@") + "/3", prefix="project")
        )
        assert list(acl_server.client.info("keyspace")) == ["db3"]
        await run_all_operations(StoreProject(tmp_path, acl_server.url.replace("//", "//:default-secret@")))
        for login in ("", ":wrong-secret@", "agcn:wrong-secret@"):
            with pytest.raises(StoreError, match="another user name or password") as error_info:
                StoreProject(tmp_path, acl_server.url.replace("//", f"//{login}")).load()
            assert "secret" not in str(error_info.value)


async def test_connect_verifies_the_tls_certificate(tmp_path):
    certificate, private_key, [port] = tmp_path / "cert.pem", tmp_path / "key.pem", find_free_ports(1)
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), names, "-keyout", private_key, "-out", certificate], check=True, capture_output=True
    )
    options = (
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        private_key,
        "--tls-auth-clients",
        "no",
    )
    with run_redis_server(*options):
        await run_all_operations(StoreProject(tmp_path, f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}"))
        with pytest.raises(StoreError, match="certificate verify failed"):
            StoreProject(tmp_path, f"rediss://127.0.0.1:{port}").load()


@pytest.mark.parametrize(
    "url",
    [
        "unix://:secret@{directory}/none.sock",
        "redis://user:secret/x",
        "mysql://:secret@",
        "unix://{directory}?secret=1",
    ],
)
async def test_connect_reports_an_invalid_url_without_its_password(tmp_path, url):
    with pytest.raises(StoreError, match=r"cannot be reached|not a valid") as error_info:
        await GraphStore.connect(StoreProject(tmp_path, None).config, url.format(directory=tmp_path))
    assert "secret" not in str(error_info.value) and "\n" not in str(error_info.value)


async def test_read_times_out_on_a_frozen_server_and_cancellation_keeps_the_connection(server, tmp_path):
    project = StoreProject(tmp_path, server.url + "?socket_timeout=0.5", [make_click("u", "a")])
    async with project.load_and_connect() as store:
        user, item = await store.read(get_key("user", "u")), await store.read(get_key("item", "a"))
        connections = server.client.info("stats")["total_connections_received"]
        with server.freeze(), pytest.raises(TimeoutError):
            await asyncio.wait_for(store.read(get_key("user", "u")), 0.01)
        assert await store.read(get_key("item", "a")) == item
        assert server.client.info("stats")["total_connections_received"] == connections

        with server.freeze():
            calls = store.read(get_key("user", "u")), store.add_events([make_click("v", "b")]), store.poll()
            failures = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(error, StoreError) and "did not respond" in str(error) for error in failures)
        assert await store.read(get_key("user", "u")) == user


async def test_poll_invalidates_all_records_after_a_lossy_restart(tmp_path):
    with run_redis_server("--appendonly", "no") as volatile_server:
        project = StoreProject(tmp_path, volatile_server.url, durable=False)
        async with project.load_and_connect() as store:
            volatile_server.client.save()
            await store.add_events([make_click("u", "lost")])
            await store.poll()
            volatile_server.kill()
            with pytest.raises(StoreError):
                await store.add_events([make_click("u", "refused")])
            volatile_server.start()
            await store.add_events([make_click("u", "kept")])
            assert await store.poll() == (False, None, b"")
            await project.assert_graph_equals(store, [make_click("u", "kept")])


async def test_write_waits_for_replicas(tmp_path):
    with run_redis_server("--repl-diskless-sync-delay", 0) as primary:
        project, event = StoreProject(tmp_path, primary.url, replicas=1), make_click("u", "a", id="1")
        with run_redis_server("--replicaof", "127.0.0.1", primary.port) as replica:
            wait_until(lambda: "online" in str(primary.client.info("replication")))
            async with project.load_and_connect() as store:
                with replica.freeze():
                    for _ in range(2):  # The retry is a duplicate, and is no safer for that.
                        with pytest.raises(StoreError, match="Only 0 of 1 replicas"):
                            await store.add_events([event])
                await store.add_events([event])
            primary.kill()
            project.url = replica.url
            async with project.connect() as store:
                await project.assert_graph_equals(store, [event])


async def test_concurrent_writes_without_replica_share_one_timeout_and_keep_order(server):
    client = await RedisClient.connect(server.url, replicas=1)

    async def measure_write(index):
        await asyncio.sleep(index * 0.02)
        start_time = time.monotonic()
        with pytest.raises(StoreError, match="Only 0 of 1 replicas"):
            await client.write(build_command("RPUSH", b"order", index))
        return time.monotonic() - start_time

    try:
        durations = await asyncio.gather(*map(measure_write, range(30)))
    finally:
        await client.close()
    assert min(durations) > 0.9 and max(durations) < 5  # One WAIT for each write takes 30 s.
    assert server.client.lrange("order", 0, -1) == [b"%d" % index for index in range(30)]


async def test_fail_fast_lock_propagates_failure_to_waiters_only():
    lock, attempts = FailFastLock(), []

    async def fail_write(index):
        async with lock:
            attempts.append(index)
            await asyncio.sleep(0)
            raise StoreError(f"failure {index}")

    errors = await asyncio.gather(*map(fail_write, range(3)), return_exceptions=True)
    assert attempts == [0] and list(map(str, errors)) == ["failure 0"] * 3
    with pytest.raises(StoreError, match="failure 3"):
        await fail_write(3)


@pytest.mark.parametrize("url", ["redis://{}", "redis://{}/2", "redis+sentinel://{}/primary", "sentinel://{}"])
async def test_connect_refuses_sentinel_by_name(tmp_path, url):
    [port], config_file = find_free_ports(1), tmp_path / "sentinel.conf"
    config_file.write_text(f"bind 127.0.0.1\nport {port}\n")
    with subprocess.Popen([get_server_path(), config_file, "--sentinel"], stdout=subprocess.DEVNULL) as sentinel:
        try:
            with redis.Redis("127.0.0.1", port, protocol=2, retry=None) as client:
                wait_until(client.ping)
            with pytest.raises(StoreError, match="Redis Sentinel, which is not supported"):
                await RedisClient.connect(url.format(f"127.0.0.1:{port}"))
        finally:
            sentinel.kill()


def assign_all_slots(node):
    node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    wait_until(lambda: b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO"))


async def test_cluster_client_finds_new_addresses_through_url():
    """The URL's address stays, as a DNS name does, while the address that the cluster announces changes."""
    port, bus_port = find_free_ports(2)
    options = "--cluster-enabled", "yes", "--cluster-port", bus_port, "--cluster-announce-ip", "127.0.0.2"
    with run_redis_server(*options, "--bind", "127.0.0.1", "127.0.0.2", port=port) as node:
        assign_all_slots(node)
        client = await RedisClient.connect(node.url)
        try:
            assert client.list_primaries() == [("127.0.0.2", port)]
            node.client.config_set("bind", "127.0.0.1", "cluster-announce-ip", "127.0.0.1")
            node.client.client_kill_filter(_type="normal", skipme=True)
            assert await retry_until_success(lambda: client.write(build_command("INCR", b"counter"))) == 1
        finally:
            await client.close()


@pytest.fixture(scope="module")
def cluster():
    with run_redis_cluster() as running:
        yield running


async def test_cluster_serves_reads_while_a_slot_moves(cluster, tmp_path):
    events = [make_click(f"u{n}", f"i{n % 9}", n, id=str(n)) for n in range(60)]
    keys = hash_node_ids("user", [f"u{n}" for n in range(60)])
    project = StoreProject(tmp_path, cluster.url, events[:40])
    async with project.load_and_connect() as store:
        heads, records = store._get_generation().cursor_keys, await store.read(keys)
        assert len({cluster.find_key_owner(head) for head in heads}) == 3
        source, target, slot = (
            cluster.find_key_owner(heads[0]),
            cluster.find_key_owner(heads[1]),
            redis.crc.key_slot(heads[0]),
        )
        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", get_node_id(source))
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", get_node_id(target))
        while names := source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 5):
            source.client.migrate("127.0.0.1", target.port, names, 0, 5000)
            assert await store.read(keys) == records
        for primary in (target, source):
            primary.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", get_node_id(target))
        await store.add_events(events[40:])
        await project.assert_graph_equals(store, events)


@pytest.mark.parametrize("slot_contents", ["records", "event log"])
async def test_write_to_migrating_slot_succeeds_once(cluster, tmp_path, monkeypatch, slot_contents):
    events = [make_click(f"u{n}", f"i{n % 9}", n) for n in range(60)]
    project = StoreProject(tmp_path, cluster.url, events[:20])
    async with project.load_and_connect() as store:
        slot_key = store._get_generation().cursor_keys[1] if slot_contents == "records" else store.keys.state
        source, slot = cluster.find_key_owner(slot_key), redis.crc.key_slot(slot_key)
        target = next(primary for primary in cluster.list_primaries() if primary is not source)
        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", get_node_id(source))
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", get_node_id(target))
        with monkeypatch.context() as patch, pytest.raises(SlotMigrationError):
            patch.setattr(client_module, "_MIGRATION_TIMEOUT_SECONDS", 0)
            patch.setitem(store.client._options, "socket_timeout", 0.2)
            await store.client.write(build_command("DEL", slot_key + b"missing", slot_key + b"also missing"))
        writes = asyncio.gather(store.add_events(events[20:40]), store.add_events(events[40:]))
        while names := source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 5):
            await asyncio.sleep(0.1)
            source.client.migrate("127.0.0.1", target.port, names, 0, 5000)
        await asyncio.sleep(0.2)
        assert not writes.done()
        for primary in (target, source):
            primary.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", get_node_id(target))
        assert [added.accepted for added in await writes] == [20, 20]
        await project.assert_graph_equals(store, events)


async def test_probe_writes_covers_every_shard(cluster, tmp_path):
    async with StoreProject(tmp_path, cluster.url).load_and_connect() as store:
        for primary in cluster.list_primaries():
            primary.client.config_set("min-replicas-to-write", 2)
            try:
                with pytest.raises(StoreError, match=f"{primary.port} failed: NOREPLICAS"):
                    await store.health.probe_writes()
            finally:
                primary.client.config_set("min-replicas-to-write", 0)


async def test_cluster_failover_loses_no_event_that_waited_for_a_replica(cluster, tmp_path):
    events = [event._replace(id=str(n)) for n, event in enumerate(generate_events(1, 60))]
    project = StoreProject(tmp_path, cluster.url, replicas=1)
    async with project.load_and_connect() as store:
        await store.add_events(events[:30])
        failed_primary = cluster.find_key_owner(store.keys.state)
        failed_primary.kill()
        with pytest.raises(StoreError):
            await store.poll()
        assert await retry_until_success(store.poll) == (False, None, b"")
        await retry_until_success(lambda: project.assert_graph_equals(store, events[:30]))
        failed_primary.start()
        await retry_until_success(lambda: store.add_events(events[30:]))
        await project.assert_graph_equals(store, events)
        assert await store.redis.exists(store.keys.state)
