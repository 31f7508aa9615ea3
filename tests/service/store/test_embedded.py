import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Barrier

import pytest
import redis
import yaml

from agcn.testing.redis_server import RedisServer, find_free_ports, wait_until
from agcn_service.store.embedded import launcher
from agcn_service.store.embedded.launcher import open_server
from agcn_service.store.errors import StoreError
from support.store_project import StoreProject, generate_events

_CONCURRENT_COMMAND = """
import signal, sys
from pathlib import Path
from agcn_core.config.loader import load_config
from agcn_service.store.embedded.launcher import open_server
signal.signal(signal.SIGINT, lambda *_: print("draining", flush=True))
with open_server(load_config(Path("agcn.yaml"))) as url:
    print(url, flush=True)
    sys.stdin.read()
"""


@contextmanager
def run_concurrent_command(project):
    """Another process that uses the embedded server until its input ends."""
    project.config.file.write_text(yaml.safe_dump(project.settings))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", _CONCURRENT_COMMAND], cwd=project.directory, start_new_session=True, **pipes
    ) as process:
        project.url = process.stdout.readline().strip()
        yield process


def read_server_info(url):
    with redis.from_url(url) as client:
        return client.info("server")


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


@pytest.mark.parametrize("name", ["short", "a long ü %20 #? name " * 8])
def test_open_server_is_private_persistent_and_stops(tmp_path_factory, name):
    (directory := tmp_path_factory.mktemp("s") / name).mkdir()
    config = StoreProject(directory, None).config
    for count in (1, 2):
        with open_server(config) as url, redis.from_url(url) as client:
            assert client.incr("starts") == count
            server, socket = client.info("server"), Path(client.get_connection_kwargs()["path"])
            assert server["tcp_port"] == 0 and socket.parent.stat().st_mode & 0o077 == 0
    assert not is_running(server["process_id"]) and not socket.parent.exists()


def test_open_server_is_shared_by_concurrent_commands(tmp_path):
    config, barrier = StoreProject(tmp_path, None).config, Barrier(4, timeout=20)

    def get_server_pid(_):
        barrier.wait()
        with open_server(config) as url:
            pid = read_server_info(url)["process_id"]
            barrier.wait()
        return pid

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(get_server_pid, range(4)))) == 1


def test_open_server_runs_until_its_last_user_exits(tmp_path):
    project = StoreProject(tmp_path, None)
    with run_concurrent_command(project) as first, run_concurrent_command(project) as second:
        pid = read_server_info(project.url)["process_id"]
        os.killpg(first.pid, signal.SIGINT)
        assert first.stdout.readline() == "draining\n"
        first.communicate()
        assert read_server_info(project.url)["process_id"] == pid
        second.kill()
        wait_until(lambda: not is_running(pid))


@pytest.mark.anyio
async def test_acknowledged_events_survive_sigkill_of_server_and_command(tmp_path):
    project, events = StoreProject(tmp_path, None), generate_events(0, 40)
    with run_concurrent_command(project) as command:
        async with project.load_and_connect() as store:
            await store.add_events(events[:20])
            os.kill(pid := read_server_info(project.url)["process_id"], signal.SIGKILL)
            wait_until(
                lambda: read_server_info(project.url)["process_id"] != pid and redis.from_url(project.url).ping()
            )
        async with project.connect() as store:
            await store.add_events(events[20:])
            os.kill(read_server_info(project.url)["process_id"], signal.SIGKILL)
            command.kill()
    with open_server(project.config) as project.url:
        async with project.connect() as store:
            await project.assert_graph_equals(store, events)


def test_open_server_reports_why_it_cannot_start(tmp_path):
    (tmp_path / ".agcn").mkdir()
    (tmp_path / ".agcn" / "appendonly.aof").write_text("invalid\n")
    with (
        pytest.raises(StoreError, match=r"did not start: .*append only file"),
        open_server(StoreProject(tmp_path, None).config),
    ):
        pass


def test_open_server_ignores_redis_on_path(tmp_path, monkeypatch):
    (tmp_path / "redis-server").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with open_server(StoreProject(tmp_path, None).config) as url:
        assert read_server_info(url)["server_name"] == "valkey"


def write_data(data_directory, program, rewrite):
    """Write a stream and a counter with `program`, as version 0.1.0 did with the server on the PATH."""
    data_directory.mkdir()
    server = RedisServer(str(data_directory), (), program, find_free_ports(1)[0])
    server.start()
    try:
        server.client.xadd("log", {"payload": "event"}, id="5-0")
        if rewrite:
            server.client.bgrewriteaof()
            wait_until(lambda: not server.client.info("persistence")["aof_rewrite_in_progress"])
        server.client.incr("counter")
    finally:
        server.kill()


def assert_data_opens(project_directory):
    with open_server(StoreProject(project_directory, None).config) as url, redis.from_url(url, protocol=2) as client:
        assert client.xrange("log") == [(b"5-0", {b"payload": b"event"})] and client.get("counter") == b"1"
        assert client.info("server")["server_name"] == "valkey"


@pytest.mark.parametrize("rewrite", [False, True])
@pytest.mark.parametrize("writer", ["redis", "valkey"])
def test_open_server_reads_existing_data(tmp_path, writer, rewrite):
    program = shutil.which("redis-server") if writer == "redis" else launcher.get_server_path()
    if program is None:
        pytest.skip("redis-server is not on the PATH")
    write_data(tmp_path / ".agcn", program, rewrite)
    assert_data_opens(tmp_path)


def set_rdb_header(data_directory, header):
    """Replace the start of the base file, and zero its checksum, which turns the verification off."""
    [base_file] = data_directory.glob("appendonlydir/*.base.rdb")
    base_file.write_bytes(header + base_file.read_bytes()[len(header) : -8] + bytes(8))


def test_open_server_reads_rdb_version_of_redis_7_4(tmp_path, monkeypatch):
    write_data(tmp_path / ".agcn", launcher.get_server_path(), rewrite=True)
    set_rdb_header(tmp_path / ".agcn", b"REDIS0012")
    monkeypatch.setenv("PATH", "")
    assert_data_opens(tmp_path)


@pytest.mark.skipif("AGCN_REDIS_8" not in os.environ, reason="AGCN_REDIS_8 must name a redis-server of 8.8 or later")
def test_open_server_converts_redis_8_streams(tmp_path, monkeypatch):
    program = Path(os.environ["AGCN_REDIS_8"])
    write_data(tmp_path / ".agcn", str(program), rewrite=True)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        with pytest.raises(StoreError, match="Put that version of redis-server on the PATH"):
            assert_data_opens(tmp_path)
    for path in (str(program.parent), ""):
        monkeypatch.setenv("PATH", path)
        assert_data_opens(tmp_path)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGSEGV])
def test_kill_restarts_server(tmp_path, signal_number):
    with open_server(StoreProject(tmp_path, None).config) as url, redis.from_url(url) as client:
        client.set("key", "value")
        pid = read_server_info(url)["process_id"]
        time.sleep(0.5)  # A crash before the supervisor's first successful ping counts as a failure to start.
        os.kill(pid, signal_number)
        wait_until(lambda: read_server_info(url)["process_id"] != pid and client.get("key") == b"value")


def test_failing_restart_backs_off_and_reports_cause(tmp_path, monkeypatch, caplog):
    config, manifest = StoreProject(tmp_path, None).config, tmp_path / ".agcn/appendonlydir/appendonly.aof.manifest"
    with open_server(config) as url:
        time.sleep(0.5)
        valid_manifest = manifest.read_bytes()
        manifest.write_text("invalid\n")
        os.kill(pid := read_server_info(url)["process_id"], signal.SIGTERM)
        wait_until(lambda: not is_running(pid))
        monkeypatch.setattr(launcher, "_START_TIMEOUT_SECONDS", 1.5)
        monkeypatch.setattr(launcher, "_NOTICE_DELAY_SECONDS", 0)
        monkeypatch.setattr(launcher, "logger", logging.getLogger(__name__))
        with pytest.raises(StoreError, match=r"did not start: .*manifest"), open_server(config):
            pass
        assert "Waiting for the embedded store" in caplog.text
        assert 1 <= (tmp_path / ".agcn/server.log").read_text().count("FATAL AOF MANIFEST") <= 7
        manifest.write_bytes(valid_manifest)
        wait_until(lambda: read_server_info(url)["process_id"] != pid)


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is specific to Linux")
def test_open_server_reports_failed_disk_write(tmp_path):
    config = StoreProject(tmp_path, None).config
    # The server inherits the ignored SIGXFSZ through the shell, so a write past the limit fails as on a full disk.
    wrapper = tmp_path / "server"
    wrapper.write_text(f"#!/bin/sh\ntrap '' XFSZ\nexec '{launcher.get_server_path()}' \"$@\"\n")
    wrapper.chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "get_server_path", lambda: str(wrapper))
        with open_server(config) as url, redis.from_url(url) as client:
            resource.prlimit(read_server_info(url)["process_id"], resource.RLIMIT_FSIZE, (0, 0))
            with suppress(redis.ResponseError):
                client.set("key", "value")
            with pytest.raises(StoreError, match=r"not usable: MISCONF .*File too large"), open_server(config):
                pass
