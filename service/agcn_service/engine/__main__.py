"""The engine's entry point, which only `supervisor` runs.

It reads its pickled arguments from stdin, writes a byte to stdout as a heartbeat, and exits when stdin closes.
"""

import asyncio
import logging.config
import os
import pickle
import sys
import threading
from functools import partial

import uvloop

from agcn_core.errors import get_first_line
from agcn_service.engine.server import run_engine
from agcn_service.observability.logging import build_logging_config, logger

_SWITCH_INTERVAL_SECONDS = 1e-4  # The device's thread needs the GIL a few times in each batch, and cannot wait 5 ms.


async def _run_until_stopped() -> None:
    config, url, socket_path = pickle.load(sys.stdin.buffer)
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None

    def cancel_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        loop.call_soon_threadsafe(task.cancel)

    threading.Thread(target=cancel_at_end_of_input, daemon=True).start()
    try:
        await run_engine(config, url, socket_path, partial(os.write, sys.stdout.fileno(), b"."))  # type: ignore[arg-type]
    except Exception as error:
        logger.error("The engine failed: %s", get_first_line(error) or type(error).__name__)
    finally:
        os._exit(1)  # A normal exit would wait for the device's thread, which may never return.


if __name__ == "__main__":
    logging.config.dictConfig(build_logging_config(log_requests=False))
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    uvloop.run(_run_until_stopped())
