"""Blocks a send until its task has a final status, its timeout expires, or the bridge drains."""

from collections.abc import Callable

from twisted.internet.interfaces import IReactorTime

from bridge.protocol.fold import TaskFold
from bridge.scheduling.timer_queue import TimerQueue
from bridge.tasks.streams import EventSubscription


class BlockingSends:
    def __init__(self, clock: IReactorTime) -> None:
        self._timers = TimerQueue(clock)
        self._subscriptions: set[EventSubscription] = set()
        self.is_draining = False

    async def wait_for_task(
        self,
        subscription: EventSubscription,
        fold: TaskFold,
        timeout: float,
        on_wait: Callable[[EventSubscription], None],
    ) -> None:
        self._subscriptions.add(subscription)
        self._timers.call_later(timeout, subscription.close)
        try:
            on_wait(subscription)
            while not subscription.is_exhausted:
                for entry in await subscription.read_entries():
                    fold.apply_event(entry.event)
        finally:
            self._subscriptions.discard(subscription)
            self._timers.discard(subscription.close)

    def drain(self) -> None:
        self.is_draining = True
        for subscription in list(self._subscriptions):
            subscription.close()
        self._timers.clear()
