"""A job of the SQL threads that exceeds `state.query_timeout`."""

import asyncio
import threading

import pytest
from twisted.internet.defer import DeferredList

from bridge.store import settings
from bridge.store.errors import StoreUnavailable
from bridge.store.executor import READER_THREADS, ThreadExecutor
from bridge.store.opening import create_engine, open_store
from tests.support.reactor import ClockedReactor, call_in_reactor
from tests.support.waiting import wait_until

TIMEOUT = 10
ENDLESS_QUERY = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"


@pytest.fixture
def clock():
    return ClockedReactor()


@pytest.fixture
def db(database, tmp_path, clock):
    async def open_database():
        executor = ThreadExecutor(asyncio.get_running_loop())
        return await open_store(create_engine(database), tmp_path / "state.key", executor, clock)

    db, _ = call_in_reactor(open_database)
    yield db
    call_in_reactor(db.close)


def start_queries(*calls):
    """Return a list that receives the `(succeeded, result)` pairs once all `calls` have finished."""
    results = []
    call_in_reactor(
        lambda: [DeferredList([call() for call in calls], consumeErrors=True).addCallback(results.extend)]
    )
    return results


def assert_all_timed_out(results):
    causes = {failure.value.cause for _, failure in wait_until(lambda: results)}
    assert causes == {"a query timed out after 10 s (state.query_timeout)"}


def test_a_blocked_batch_and_the_writes_behind_it_fail_and_are_not_committed(db, clock):
    started, released = threading.Event(), threading.Event()

    def block_writer(txn):
        settings.set_setting(txn, "blocked", "")
        started.set()
        released.wait(30)

    blocked = start_queries(lambda: db.write(block_writer))
    assert started.wait(30)
    waiting = start_queries(lambda: db.write(settings.set_setting, "waiting", ""))
    clock.advance(TIMEOUT)
    assert_all_timed_out(blocked)
    assert_all_timed_out(waiting)
    assert db.write_error

    # The thread is still blocked, so this write times out before it starts.
    unstarted = start_queries(lambda: db.write(settings.set_setting, "unstarted", ""))
    wait_until(lambda: clock.advance(1) or unstarted)
    assert_all_timed_out(unstarted)

    released.set()
    call_in_reactor(db.write, settings.set_setting, "later", "")
    rows = call_in_reactor(
        db.read, lambda txn: txn.fetch_all("SELECT name FROM bridge_settings WHERE value = ''")
    )
    assert (rows, db.write_error) == ([("later",)], "")


def test_commit_after_its_timeout_still_notifies_listeners(db, clock, monkeypatch):
    started, released, notifications = threading.Event(), threading.Event(), []
    execute_all = db.engine.dialect.execute_all

    def delay_commit_result(connection, statements):
        cursors = execute_all(connection, statements)
        if ("COMMIT", ()) in statements:
            started.set()
            released.wait(30)
        return cursors

    monkeypatch.setattr(db.engine.dialect, "execute_all", delay_commit_result)
    db.add_listener(settings.CHANGED, notifications.append)
    with pytest.raises(StoreUnavailable):
        clock.run_past_timeout(started, TIMEOUT, db.write, settings.set_setting, "name", "value")
    released.set()
    assert wait_until(lambda: notifications) == ["name"]
    assert call_in_reactor(db.write, settings.get_setting, "name") == "value"


def test_endless_reads_are_interrupted_and_free_their_threads(db, clock):
    query = "SELECT pg_sleep(60)" if db.shared else ENDLESS_QUERY
    running_threads = set()

    def record_thread():
        running_threads.add(threading.get_ident())

    def run_endless_query(txn):
        if db.shared:
            record_thread()
        else:
            txn._connection.set_progress_handler(record_thread, 100_000)
        txn.fetch_all(query)

    reads = start_queries(*[lambda: db.read(run_endless_query)] * (READER_THREADS + 2))
    wait_until(lambda: len(running_threads) == READER_THREADS)
    clock.advance(TIMEOUT)
    assert_all_timed_out(reads)
    next_read = start_queries(lambda: db.read(settings.get_setting, "absent"))
    assert wait_until(lambda: next_read) == [(True, None)]
