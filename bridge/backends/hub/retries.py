"""Retries one turn's operations during an outage, until they succeed or the turn is stopped."""

from collections.abc import Callable, Coroutine
from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from txaio.tx import make_logger

from bridge.backends.hub.errors import AgentMissing, HubError, TemporarilyUnavailable
from bridge.backends.hub.services import Services
from bridge.scheduling.backoff import Backoff
from bridge.scheduling.deferreds import start_coroutine
from bridge.scheduling.wakeup_timer import WakeupTimer
from bridge.store.errors import StoreUnavailable
from bridge.tasks.turn import StopReason, Turn

log = make_logger()

RETRY_BACKOFF = Backoff(0.25, 4)


class TurnStopped(Exception):
    """The turn was stopped at a point that needs no cleanup."""


class Retrier:
    def __init__(self, services: Services, turn: Turn) -> None:
        self._services = services
        self._turn = turn
        self.wakeup_timer = WakeupTimer(services.timer_queue)
        self.pending_operation: Deferred[Any] | None = None
        # The outage reason that the task's status reports, or empty.
        self.reported_reason = ""
        self._retry_delay = 0.0

    async def retry_transient[T](self, operation: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run the idempotent `operation`, and retry it during any outage of the Hub or the database."""
        while True:
            self._raise_if_stopped()
            if self._turn.checkpoint is None:
                self._turn.require_access()
            outage: HubError | TemporarilyUnavailable | None
            self.pending_operation = start_coroutine(operation())
            try:
                return await self.pending_operation  # type: ignore[no-any-return]
            except CancelledError:
                continue
            except StoreUnavailable:
                outage = None
            except TemporarilyUnavailable as error:
                outage = error
            except HubError as error:
                if not error.is_transient:
                    raise
                outage = error
            finally:
                self.pending_operation = None
            await (self.handle_transient_error(outage) if outage else self._wait_for_retry(0))

    async def handle_transient_error(
        self, error: HubError | TemporarilyUnavailable, *, suppress_first_report: bool = False
    ) -> None:
        """Report `error` and back off. Set `suppress_first_report` if the first retry usually succeeds."""
        if isinstance(error, HubError):
            await self._raise_if_user_deleted(error)
        if isinstance(error, TemporarilyUnavailable) or error.code == "no_runtime_broker":
            await self._turn.move_to_another_slot(is_slot_gone=isinstance(error, AgentMissing))
        if not suppress_first_report or self._retry_delay:
            self._report_outage(error)
        await self._wait_for_retry(error.retry_after or 0)

    async def _raise_if_user_deleted(self, error: HubError) -> None:
        """The Hub sends the same 401 for a rotated signing key, which affects all callers."""
        is_caller_rejected = error.is_access_denied and error.identity and not error.identity.is_service_user
        if is_caller_rejected and await self._services.users.is_signing_key_accepted():
            raise error

    def _report_outage(self, error: HubError | TemporarilyUnavailable) -> None:
        turn = self._turn
        reason = error.get_outage_reason() if isinstance(error, HubError) else error.outage_reason
        # `report` limits how often the reason changes, and so how many statuses this task gets.
        if turn.outage.report_failure(reason) == reason != self.reported_reason and not turn.is_final:
            self.reported_reason = reason
            turn.emit_status(f"Waiting for the {'Hub' if isinstance(error, HubError) else 'agent'}. {error}")
            log.warn("A task is waiting for the Hub: {cause}", cause=str(error), task_id=turn.task_id)

    async def _wait_for_retry(self, min_delay: float) -> None:
        self._retry_delay = RETRY_BACKOFF.get_next_delay(self._retry_delay)
        await self.sleep_until(self._services.clock.seconds() + max(self._retry_delay, min_delay))

    async def sleep_until(self, wake_at: float) -> None:
        while self._services.clock.seconds() < wake_at:
            self._raise_if_stopped()
            await self.wakeup_timer.sleep_until(wake_at)

    def _raise_if_stopped(self) -> None:
        """A finished task still drains its slot if its prompt was sent."""
        turn = self._turn
        if turn.stop_reason is StopReason.PREEMPTED or (turn.is_final and turn.checkpoint is None):
            raise TurnStopped
