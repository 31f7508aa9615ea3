"""A circuit breaker for the store. The worker's periodic poll is its probe."""

import time

from agcn_service.store.errors import StoreError

PROBE_TIMEOUT_SECONDS = 0.25  # The breaker opens if a poll has had no reply for this long.


class CircuitBreaker:
    """Open from a failure or a probe timeout until the next poll succeeds. While it is open, requests do not wait."""

    def __init__(self) -> None:
        self._failure: str | None = "The first poll of the store has not completed."
        self._probe_start_time: float | None = None

    def start_probe(self) -> None:
        self._probe_start_time = time.perf_counter()

    def finish_probe(self, error: StoreError | None = None) -> None:
        self._probe_start_time = None
        self._failure = None if error is None else str(error)

    def record_failure(self, error: StoreError) -> None:
        self._failure = str(error)

    @property
    def failure(self) -> str | None:
        """The reason why the breaker is open, or None if it is closed."""
        if self._probe_start_time is not None and time.perf_counter() - self._probe_start_time > PROBE_TIMEOUT_SECONDS:
            return self._failure or f"The store did not reply to a poll within {PROBE_TIMEOUT_SECONDS} s."
        return self._failure

    def raise_if_open(self) -> None:
        """Fail fast while the store is down.

        Raises:
            StoreError: If the breaker is open.
        """
        if failure := self.failure:
            raise StoreError(failure)
