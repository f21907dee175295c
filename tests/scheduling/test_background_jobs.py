import pytest
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock, deferLater
from twisted.logger import capturedLogs

from bridge.scheduling.background_jobs import BackgroundJobs, LoggedError


@pytest.mark.parametrize(("error", "log_count"), [(ValueError(), 1), (LoggedError(), 0)])
def test_failure_is_logged_once(error, log_count):
    async def raise_error():
        raise error

    with capturedLogs() as events:
        BackgroundJobs(Clock()).start_job(raise_error(), "run the job")
    assert [event["purpose"] for event in events] == ["run the job"] * log_count


def test_drain_waits_for_a_job_that_another_job_starts():
    clock = Clock()
    jobs = BackgroundJobs(clock)

    async def run_job(depth):
        await deferLater(clock, 1)
        if depth:
            jobs.start_job(run_job(depth - 1), "run the job")

    jobs.start_job(run_job(1), "run the job")
    drained = Deferred.fromCoroutine(jobs.drain_jobs(10))
    clock.advance(1)
    assert not drained.called
    clock.advance(1)
    assert drained.called
    assert not clock.getDelayedCalls()


def test_job_outlives_the_drain_timeout_until_it_is_cancelled():
    clock = Clock()
    jobs = BackgroundJobs(clock)

    async def run_job():
        await Deferred()

    job = jobs.start_job(run_job(), "run the job")
    drained = Deferred.fromCoroutine(jobs.drain_jobs(10))
    clock.advance(10)
    assert drained.called
    assert not job.called
    with capturedLogs() as events:
        jobs.cancel_jobs()
    assert job.called
    assert not events
