"""The service's log: one JSON object per line."""

import logging
import time
from typing import Any

import orjson

from agcn_core.timestamps import format_time

logger = logging.getLogger("agcn")
_last_log_times: dict[str, float] = {}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": format_time(int(record.created * 1000)), "level": record.levelname.lower()}
        line |= {"message": record.getMessage(), **getattr(record, "fields", {})}
        if record.exc_info:
            line["error"] = self.formatException(record.exc_info)
        return orjson.dumps(line).decode()


def build_logging_config(log_requests: bool) -> dict[str, Any]:
    """Build the service's logging configuration.

    Args:
        log_requests: Whether to log a line for each scored request.

    Returns:
        The argument of `logging.config.dictConfig`.
    """
    levels = {"agcn": "INFO", "agcn.requests": "INFO" if log_requests else "WARNING", "uvicorn": "WARNING"}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": {"()": f"{__name__}.JsonFormatter"}},
        "handlers": {"json": {"class": "logging.StreamHandler", "formatter": "json"}},
        "loggers": {name: {"handlers": ["json"], "level": level, "propagate": False} for name, level in levels.items()},
    }


def log_rate_limited(level: int, message: str, error: Exception | None = None, **fields: Any) -> None:
    """Log `message` at most once per second, since a fault affects every request.

    Args:
        level: The logging level.
        message: The text, which is also the key of the rate limit. It must not contain text from a request.
        error: An exception whose traceback is logged.
        **fields: Additional fields of the JSON object.
    """
    if time.monotonic() - _last_log_times.get(message, 0) >= 1:
        _last_log_times[message] = time.monotonic()
        logger.log(level, message, exc_info=error, extra={"fields": fields})
