"""The waits of one turn, which end as soon as the turn has a stop reason."""

from collections.abc import Awaitable, Callable
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from bridge.store.errors import StoreUnavailable
from bridge.tasks.turn import WRITE_RETRY_DELAY, StopReason, Turn


class TurnWaiter:
    """Each coroutine raises CancelledError once the turn has a stop reason."""

    def __init__(self, turn: Turn, clock: IReactorTime) -> None:
        self._turn = turn
        self._clock = clock
        self._pending_wait: Deferred[Any] | None = None
        self._reported_reason = ""
        turn.on_stop(self._interrupt_wait)

    async def wait_for[T](self, deferred: Deferred[T]) -> T:
        self._pending_wait = deferred
        if self._turn.stop_reason is not None:
            deferred.cancel()
        try:
            return await deferred
        finally:
            self._pending_wait = None

    async def sleep(self, delay: float) -> None:
        await self.wait_for(deferLater(self._clock, delay))

    async def retry_query[T](self, run_query: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await run_query()
            except StoreUnavailable:
                await self.sleep(WRITE_RETRY_DELAY)

    def report_outage(self, reason: str) -> None:
        """Call before each retry. `reason` is a clause, which the queued tasks' statuses get too."""
        self._turn.outage.report_failure(reason)
        if reason != self._reported_reason:
            self._reported_reason = reason
            self._turn.emit_status(f"Waiting, because {reason}")

    def _interrupt_wait(self, _reason: StopReason) -> None:
        if self._pending_wait is not None:
            self._pending_wait.cancel()
