"""The exceptions of the request path."""

from typing import Literal

DegradedReason = Literal["deadline", "store", "overload", "model"]


class ScoringUnavailableError(Exception):
    """The model cannot score a request, so a fallback must. `reason` becomes the response's `degraded` field."""

    def __init__(self, reason: DegradedReason) -> None:
        self.reason = reason
