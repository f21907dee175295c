"""An interruptible sleep for a turn."""

from twisted.internet.defer import Deferred

from bridge.scheduling.deferreds import DirectDeferred, create_fired_deferred
from bridge.scheduling.timer_queue import TimerQueue


class WakeupTimer:
    """If `wake` is called while no sleep is pending, the next `sleep_until` returns immediately."""

    __slots__ = ("_is_wake_pending", "_timer_queue", "_waiter")

    def __init__(self, timer_queue: TimerQueue) -> None:
        self._timer_queue = timer_queue
        self._waiter: Deferred[None] | None = None
        self._is_wake_pending = False

    def sleep_until(self, wake_at: float) -> Deferred[None]:
        if self._is_wake_pending:
            self._is_wake_pending = False
            return create_fired_deferred(None)
        waiter = self._waiter = DirectDeferred()
        self._timer_queue.call_at(wake_at, self.wake)
        return waiter

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is None:
            self._is_wake_pending = True
        else:
            self._timer_queue.discard(self.wake)
            waiter.callback(None)
