"""Timeouts of equal duration. Only the oldest is in a `TimerQueue`, so a sweep never scans the others."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from twisted.internet.interfaces import IReactorTime

from bridge.scheduling.timer_queue import TimerQueue

# Limits the work per reactor iteration, so that thousands of simultaneous timeouts do not delay requests.
MAX_EXPIRED_PER_ITERATION = 16
MIN_TIMER_DELAY = 1 / 512
# A timeout that a config reload shortens takes effect within this many seconds.
MAX_TIMER_DELAY = 1.0


class Timeouts[T]:
    """A FIFO queue, since equal timeouts expire in start order. A timeout of 0 disables expiry."""

    def __init__(
        self, clock: IReactorTime, get_timeout: Callable[[], float], on_timeout: Callable[[T], object]
    ) -> None:
        self._clock = clock
        self._get_timeout = get_timeout
        self._on_timeout = on_timeout
        self._started_at: OrderedDict[T, float] = OrderedDict()
        self._timers = TimerQueue(clock, MIN_TIMER_DELAY)
        self._is_scheduled = False

    def restart(self, item: T) -> None:
        self._started_at[item] = self._clock.seconds()
        self._started_at.move_to_end(item)
        if not self._is_scheduled:
            self._schedule_timer()

    def cancel(self, item: T) -> None:
        self._started_at.pop(item, None)

    def iter_started_before(self, time: float) -> Iterator[T]:
        """Yield the items whose timeout started before `time`, oldest first."""
        for item, started_at in self._started_at.items():
            if started_at >= time:
                return
            yield item

    def _get_next_delay(self) -> float:
        timeout = self._get_timeout()
        return (
            next(iter(self._started_at.values())) + timeout - self._clock.seconds()
            if timeout
            else MAX_TIMER_DELAY
        )

    def _schedule_timer(self) -> None:
        self._is_scheduled = True
        self._timers.call_later(
            min(max(self._get_next_delay(), MIN_TIMER_DELAY), MAX_TIMER_DELAY), self._on_timer
        )

    def _on_timer(self) -> None:
        try:
            for _ in range(MAX_EXPIRED_PER_ITERATION):
                if not self._started_at or self._get_next_delay() > 0:
                    break
                self._on_timeout(self._started_at.popitem(last=False)[0])
        finally:
            self._is_scheduled = False
            if self._started_at:
                self._schedule_timer()
