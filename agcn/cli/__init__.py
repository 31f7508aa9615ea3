"""The `agcn` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import logging
import signal
import sys

from agcn.cli import data, measurement, models, ranking  # noqa: F401  # Importing them registers their commands.
from agcn.cli.common import app
from agcn_core.errors import AgcnError


def main() -> None:
    logger = logging.getLogger("agcn")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    # SIGTERM raises SystemExit, so that partial files and the embedded store are cleaned up, as after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(prog_name="agcn")
    except (AgcnError, OSError) as error:
        sys.exit(f"Error: {error}")
