"""A periodic background job. A failed run does not stop later runs."""

from collections.abc import Callable

from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import LoopingCall

from bridge.scheduling.background_jobs import log_job_failure


class PeriodicJob:
    """`function` may be a coroutine function. A failure is logged as "Could not <description>"."""

    def __init__(
        self, clock: IReactorTime, interval: float, function: Callable[[], object], description: str
    ) -> None:
        self._interval = interval
        self._function = function
        self._description = description
        self._loop = LoopingCall(self.run_once)
        self._loop.clock = clock

    @property
    def is_running(self) -> bool:
        return self._loop.running

    def start(self, *, now: bool = False) -> None:
        self._loop.start(self._interval, now)

    def stop(self) -> None:
        if self._loop.running:
            self._loop.stop()

    def run_once(self) -> Deferred[object]:
        """Call the function once. Failures are logged, so the Deferred always succeeds."""
        return maybeDeferred(self._function).addErrback(log_job_failure, self._description)
