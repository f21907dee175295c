"""A deadline for each job of the SQL threads: one read, or one batch of writes with all its round trips.

The reactor enforces it, so it also holds when the server is frozen or the thread is blocked.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from twisted.internet.interfaces import IReactorTime

from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store.executor import SqlExecutor

CHECKS_PER_TIMEOUT = 10


class SqlJob:
    __slots__ = ("expires_at", "is_expired", "on_timeout", "thread_id")

    def __init__(self, expires_at: float, on_timeout: Callable[[SqlJob], None]) -> None:
        self.expires_at = expires_at
        self.on_timeout = on_timeout
        self.is_expired = False
        # The thread that is running the job, if any.
        self.thread_id: int | None = None


class JobTimeouts:
    """Used in the reactor's thread only. One periodic check replaces a timer for each job."""

    def __init__(self, clock: IReactorTime, executor: SqlExecutor, timeout: float) -> None:
        self._clock = clock
        self._executor = executor
        self._timeout = timeout
        # In order of `expires_at`.
        self._jobs: dict[SqlJob, None] = {}
        self._checks = PeriodicJob(
            clock, timeout / CHECKS_PER_TIMEOUT, self._schedule_check, "time out queries"
        )
        self._checks.start()

    def start_job(self, on_timeout: Callable[[SqlJob], None]) -> SqlJob:
        job = SqlJob(self._clock.seconds() + self._timeout, on_timeout)
        self._jobs[job] = None
        return job

    def finish_job(self, job: SqlJob) -> bool:
        """Return False if `job` has already timed out."""
        self._jobs.pop(job, None)
        return not job.is_expired

    def expire_all_jobs(self) -> None:
        self._expire_jobs(list(self._jobs))

    @contextmanager
    def suspend_timeouts(self) -> Iterator[None]:
        self._checks.stop()
        try:
            yield
        finally:
            self._checks.start()

    def stop(self) -> None:
        self._checks.stop()

    def _schedule_check(self) -> None:
        """Results that arrived while the reactor was busy are handled before the check."""
        if self._jobs:
            self._executor.call_soon(self._expire_overdue_jobs)

    def _expire_overdue_jobs(self) -> None:
        now = self._clock.seconds()
        self._expire_jobs(list(takewhile(lambda job: job.expires_at <= now, self._jobs)))

    def _expire_jobs(self, jobs: list[SqlJob]) -> None:
        for job in jobs:
            del self._jobs[job]
            job.is_expired = True
        for job in jobs:
            job.on_timeout(job)
