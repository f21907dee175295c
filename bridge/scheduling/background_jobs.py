"""Owns background coroutines: logs their failures, and waits for them at shutdown."""

from collections.abc import Coroutine
from functools import partial
from typing import Any

from twisted.internet.defer import CancelledError, Deferred, DeferredList
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure
from txaio.tx import make_logger

from bridge.scheduling.deferreds import DirectDeferred, start_coroutine

log = make_logger()


class LoggedError(Exception):
    """An error whose source has logged it, so that a job that fails with it logs nothing."""


def log_job_failure(failure: Failure, description: str) -> None:
    if not failure.check(LoggedError, CancelledError):
        log.failure("Could not {purpose}", failure=failure, purpose=description)


class BackgroundJobs:
    def __init__(self, clock: IReactorTime) -> None:
        self._clock = clock
        self._running: set[Deferred[Any]] = set()

    def start_job(self, coroutine: Coroutine[Any, Any, object], description: str) -> Deferred[None]:
        """Run `coroutine` now. A failure is logged as "Could not <description>". The result can cancel it."""
        job: DirectDeferred[Any] = start_coroutine(coroutine)
        self._running.add(job)
        job.add_consumer(partial(self._on_job_done, job, description))
        return job

    async def drain_jobs(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for all jobs, including those that start meanwhile. Cancel none."""
        deadline = self._clock.seconds() + timeout
        while self._running and (remaining := deadline - self._clock.seconds()) > 0:
            finished: Deferred[object] = Deferred()
            DeferredList(list(self._running)).addCallback(finished.callback)
            await finished.addTimeout(remaining, self._clock).addErrback(lambda _: None)

    def cancel_jobs(self) -> None:
        for job in list(self._running):
            job.cancel()

    def _on_job_done(self, job: Deferred[Any], description: str, result: object) -> None:
        self._running.remove(job)
        if isinstance(result, Failure):
            log_job_failure(result, description)
