"""A lock for store operations, whose timeouts must not add up over the queue."""

import asyncio
from types import TracebackType

from agcn_service.store.errors import StoreError


class FailFastLock:
    """An `asyncio.Lock` that propagates its holder's StoreError to the tasks that were waiting at that time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._failure_count = 0
        self._last_failure = ""

    async def __aenter__(self) -> None:
        failure_count = self._failure_count
        await self._lock.acquire()
        if self._failure_count != failure_count:
            self._lock.release()
            raise StoreError(self._last_failure)

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, StoreError):
            self._failure_count += 1
            self._last_failure = str(error)
        self._lock.release()
