"""The `agcn` command and the service as subprocesses, for tests and benchmarks."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import httpx
import yaml

from agcn.testing.redis_server import find_free_ports, wait_until
from agcn_core.time_parsing import parse_time

END = parse_time("2024-03-01")  # The time at which the click log of the tests' shop ends.
AGCN_COMMAND = [sys.executable, "-m", "agcn"]


def _merge_settings(current: object, updates: object) -> object:
    if not (isinstance(current, dict) and isinstance(updates, dict)):
        return updates
    merged = current | {key: _merge_settings(current.get(key), value) for key, value in updates.items()}
    return {key: value for key, value in merged.items() if value is not None}


def update_config(project_directory: str | Path, **sections: object) -> Path:
    """Merge settings into a project's `agcn.yaml`, and replace or create the file atomically.

    Args:
        project_directory: The directory of `agcn.yaml`.
        **sections: Top-level sections, which are merged recursively. A value of None removes its key.

    Returns:
        The path of `agcn.yaml`.
    """
    config_path = Path(project_directory, "agcn.yaml")
    settings = yaml.safe_load(config_path.read_text()) if config_path.exists() else {}
    staging_path = config_path.with_suffix(".staging")
    staging_path.write_text(yaml.safe_dump(_merge_settings(settings, sections)))
    return staging_path.replace(config_path)


def run_command(
    project_directory: str | Path, *arguments: object, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `agcn` and capture its output.

    Args:
        project_directory: The working directory.
        *arguments: The subcommand and its arguments.
        env: Variables to add to the environment.

    Returns:
        The completed process, whatever its exit status.

    Raises:
        subprocess.TimeoutExpired: If the command runs for more than 300 seconds.
    """
    command = [*AGCN_COMMAND, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, cwd=project_directory, capture_output=True, text=True, env=environment, timeout=300)


class ServiceProcess:
    """A context manager that runs `agcn serve` on a free loopback port, and enters once `/readyz` returns 200.

    Args:
        project_directory: The working directory, which holds `agcn.yaml`.
        *options: Command-line arguments to add after `--port`.
        env: Variables to add to the environment.
        command: The command to run instead of `agcn serve`.

    Attributes:
        process: The service's main process.
        http: A client whose base URL is `url`.
    """

    def __init__(
        self,
        project_directory: str | Path,
        *options: object,
        env: dict[str, str] | None = None,
        command: Sequence[str] = (*AGCN_COMMAND, "serve"),
    ) -> None:
        self.directory = Path(project_directory)
        [self.port] = find_free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [*command, "--port", str(self.port), *map(str, options)]
        self._environment = os.environ | (env or {})

    def __enter__(self) -> Self:
        self._log_file = tempfile.NamedTemporaryFile()
        self.process = subprocess.Popen(
            self._command, cwd=self.directory, env=self._environment, stdout=self._log_file, stderr=self._log_file
        )
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        try:
            wait_until(self._is_ready, timeout_seconds=300)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(timeout=40)
        finally:
            self.process.kill()
            self._log_file.close()

    def _is_ready(self) -> bool:
        assert self.process.poll() is None, self.read_log()
        try:
            return self.http.get("/readyz").status_code == 200
        except httpx.TransportError:
            return False

    def read_log(self) -> str:
        """Return all that the service has written to stdout and stderr."""
        return Path(self._log_file.name).read_text()

    def post(self, endpoint: str, /, **body: object) -> Any:
        """Send a POST request that must succeed.

        Args:
            endpoint: The path after `/v1/`.
            **body: The fields of the JSON body.

        Returns:
            The parsed response body.

        Raises:
            AssertionError: If the status is not 200.
        """
        response = self.http.post(f"/v1/{endpoint}", json=body)
        assert response.status_code == 200, (response.text, self.read_log())
        return response.json()

    def get_metric(self, name: str, **labels: str) -> float:
        """Scrape `/metrics`, and return the sum of the samples called `name` whose labels include `labels`."""
        from prometheus_client.parser import text_string_to_metric_families

        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
