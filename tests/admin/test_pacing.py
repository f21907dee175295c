"""Admin work leaves the reactor and a reader thread to callers."""

from itertools import count
from types import SimpleNamespace

import pytest
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import Clock

from bridge.admin import pacing
from bridge.admin.reader import AdminReader
from bridge.admin.site import MAX_CONNECTIONS
from bridge.store.executor import READER_THREADS


@pytest.fixture(autouse=True)
def limit_slices_to_two_items(monkeypatch):
    monkeypatch.setattr(pacing, "perf_counter", count(step=pacing.SLICE_DURATION * 0.6).__next__)


def test_concurrent_jobs_share_one_slice_per_idle_interval():
    clock, produced_items = Clock(), []
    jobs = [
        Deferred.fromCoroutine(pacing.collect_in_slices(clock, map(produced_items.append, items)))
        for items in ("abcde", "12345")
    ]
    for expected in ("ab", "abcd", "abcd12", "abcd12e", "abcd12e34", "abcd12e345"):
        assert "".join(produced_items) == expected
        clock.advance(pacing.IDLE_INTERVAL)
    assert [len(job.result) for job in jobs] == [5, 5]


def test_many_short_jobs_run_one_per_idle_interval():
    clock, produced_items = Clock(), []
    jobs = [
        Deferred.fromCoroutine(pacing.collect_in_slices(clock, map(produced_items.append, items)))
        for items in ("ab", *"x" * MAX_CONNECTIONS)
    ]
    clock.pump([pacing.IDLE_INTERVAL] * 2)
    early_count = len(produced_items)
    clock.pump([pacing.IDLE_INTERVAL] * 2 * MAX_CONNECTIONS)
    assert [getattr(job, "result", None) for job in jobs[1:]] == [[None]] * MAX_CONNECTIONS
    assert early_count <= 4


def test_canceled_job_does_not_block_later_ones():
    clock = Clock()
    job = Deferred.fromCoroutine(pacing.collect_in_slices(clock, count()))
    job.addErrback(lambda failure: failure.trap(CancelledError)).cancel()
    clock.advance(pacing.IDLE_INTERVAL)
    assert Deferred.fromCoroutine(pacing.collect_in_slices(clock, "a")).result == ["a"]


def test_admin_reads_leave_one_reader_thread_free():
    reads = []
    reader = AdminReader(SimpleNamespace(read_snapshot=lambda _: reads.append(Deferred()) or reads[-1]))
    for _ in range(READER_THREADS):
        Deferred.fromCoroutine(reader.read_snapshot(None))
    assert len(reads) == READER_THREADS - 1
    reads[0].callback(None)
    assert len(reads) == READER_THREADS
