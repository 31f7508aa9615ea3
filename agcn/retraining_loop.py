"""`agcn retrain --every`: a round of retraining at each interval, and the archiving of events in between."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Sequence

from agcn.api.retraining import select_scenarios
from agcn.store_access import open_loaded_store
from agcn_core.config.root import Config
from agcn_core.errors import AgcnError
from agcn_service.store.archive import EventArchiver
from agcn_service.store.blocking import connect_blocking

_POLL_INTERVAL_SECONDS = 1
_ROUND_NICENESS = 10  # So that a service on the same machine keeps its latency.

logger = logging.getLogger("agcn")


def run_retraining_loop(config: Config, scenarios: Sequence[str], interval_seconds: float) -> None:
    """Run until interrupted. The first round starts at once, and a failed round does not end the loop.

    Each round is a child process, so its memory is returned, and its crash cannot stop the archiving.

    Raises:
        AgcnError: If `scenarios` cannot be trained, or the store or the archive is unusable at the start.
    """
    select_scenarios(config, scenarios)
    command = [sys.executable, "-P", "-m", "agcn", "retrain", "--config", str(config.file), "--", *scenarios]
    with open_loaded_store(config) as (_, url), connect_blocking(url, config.store) as (portal, logs):
        archiver = EventArchiver(config, portal, logs)
        archiver.hold_log()
        archiver.archive_new_events()
        while True:
            next_start_time = time.monotonic() + interval_seconds
            with subprocess.Popen(command) as child:
                try:
                    os.setpriority(os.PRIO_PROCESS, child.pid, max(_ROUND_NICENESS, os.nice(0)))
                    while child.poll() is None:
                        _archive_if_due(archiver)
                finally:
                    child.terminate()
            outcome = f"failed with status {child.returncode}" if child.returncode else "succeeded"
            logger.info("The round %s. The next starts in %.0f s.", outcome, max(0, next_start_time - time.monotonic()))
            while time.monotonic() < next_start_time:
                _archive_if_due(archiver)


def _archive_if_due(archiver: EventArchiver) -> None:
    time.sleep(_POLL_INTERVAL_SECONDS)
    try:
        archiver.hold_log()
        if archiver.is_due():
            archiver.archive_new_events()
    except AgcnError as error:
        logger.error("Archiving failed, and is tried again: %s", error)
