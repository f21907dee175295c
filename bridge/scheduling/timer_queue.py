"""Multiplexes many deadlines on one reactor timer, since nearly all of them are cancelled."""

import math
from collections.abc import Callable

from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.logger import Logger

log_failures = Logger().failureHandler("A deadline's callback failed")


class TimerQueue:
    """Deadlines are rounded up to a multiple of `resolution` seconds, so that nearby ones share one sweep."""

    def __init__(self, clock: IReactorTime, resolution: float = 1 / 16) -> None:
        self._clock = clock
        self._resolution = resolution
        self._due: dict[Callable[[], None], float] = {}
        self._timer: IDelayedCall | None = None
        self._sweeps_at = math.inf

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        self.call_at(self._clock.seconds() + delay, callback)

    def call_at(self, due_at: float, callback: Callable[[], None]) -> None:
        self._due[callback] = due_at
        if due_at < self._sweeps_at:
            self._schedule_sweep(due_at)

    def discard(self, callback: Callable[[], None]) -> None:
        self._due.pop(callback, None)

    def clear(self) -> None:
        self._due.clear()
        self._stop_timer()

    def _schedule_sweep(self, due_at: float) -> None:
        if due_at + self._resolution <= self._sweeps_at and due_at < math.inf:
            self._stop_timer()
            self._sweeps_at = math.ceil(due_at / self._resolution) * self._resolution
            self._timer = self._clock.callLater(
                max(self._sweeps_at - self._clock.seconds(), 0), self._run_due_callbacks
            )

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._sweeps_at = None, math.inf

    def _run_due_callbacks(self) -> None:
        now = max(self._clock.seconds(), self._sweeps_at)
        self._timer, self._sweeps_at = None, math.inf
        for callback in [callback for callback, due_at in self._due.items() if due_at <= now]:
            # An earlier callback may have rescheduled or cancelled this one.
            if self._due.get(callback, math.inf) <= now:
                del self._due[callback]
                with log_failures:
                    callback()
        self._schedule_sweep(min(self._due.values(), default=math.inf))
