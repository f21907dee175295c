"""Runs query functions in worker threads, and commits all pending writes as one transaction."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Concatenate

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime
from txaio.tx import make_logger

from bridge.scheduling.deferreds import DirectDeferred
from bridge.store.batch import Query, list_notifications, pop_notifications
from bridge.store.clock import StoreClock
from bridge.store.connections import ThreadConnections
from bridge.store.engine import Engine, Notification
from bridge.store.errors import StoreUnavailable
from bridge.store.events import APPENDED
from bridge.store.executor import SqlExecutor
from bridge.store.timeouts import JobTimeouts, SqlJob
from bridge.store.transaction import LockUnavailable, PendingNotification, Transaction
from bridge.store.writer import BatchWriter

log = make_logger()
# An exception in one callback must not prevent the remaining callbacks of its batch.
CALLBACK_FAILED = "A database callback failed"

# A SQLite batch waits for further writes for at most this many reactor iterations, or until it has this many.
MAX_COLLECT_ITERATIONS = 8
MAX_COLLECTED_WRITES = 64
# A write that another replica's lock blocks is retried after a quarter of its wait, within these bounds.
MIN_LOCK_RETRY_DELAY = 0.001
MAX_LOCK_RETRY_DELAY = 0.1

Listener = Callable[[Any], None]


class Database:
    def __init__(self, engine: Engine, executor: SqlExecutor, clock: IReactorTime) -> None:
        self.engine = engine
        self.shared = engine.shared
        self.replica = secrets.token_hex(8)
        # Why the last write failed. Empty while the database is writable.
        self.write_error = ""
        self._reactor = clock
        self.clock = StoreClock(clock, engine.server_time_sql)
        self._timeouts = JobTimeouts(clock, executor, engine.query_timeout)
        self._executor = executor
        self._listeners: defaultdict[str, list[Listener]] = defaultdict(list)
        self._batch_listeners: list[tuple[str, Callable[[list[Any]], None]]] = []
        self._connections = ThreadConnections(engine, self.clock, self.replica)
        self._writer = BatchWriter(engine, self._connections, self.clock)
        self._before_batch_callbacks: list[Callable[[], None]] = []
        self._lock_retry: IDelayedCall | None = None
        self._is_scheduled = False
        self._is_writing = False
        self._has_urgent_write = False
        engine.subscribe_to_notifications(
            lambda notifications: executor.call_from_thread(partial(self._on_notifications, notifications))
        )

    def write[**P, T](
        self, function: Callable[Concatenate[Transaction, P], T], *args: P.args, **_: P.kwargs
    ) -> DirectDeferred[T]:
        """Fire after the commit and its notifications. Cancelling the Deferred does not cancel the write.

        If the batch starts queued turns, `APPENDED` follows instead, in the same reactor call.
        `function` is rerun after a rollback or if a lock is held, so it must modify only the database.
        After `StoreUnavailable` the write may still have been committed.
        """
        query = Query(function, args)
        self._writer.pending_writes.append(query)
        if not self._is_scheduled:
            self._schedule_batch()
        return query.deferred

    def call_before_batch(self, callback: Callable[[], None], *, is_urgent: bool = False) -> None:
        """Call `callback` before the next batch starts, so that it can `write` its changes as one query.

        With `is_urgent`, that batch does not wait for further writes.
        """
        self._has_urgent_write |= is_urgent
        self._before_batch_callbacks.append(callback)
        if not self._is_scheduled:
            self._schedule_batch()

    def read[**P, T](
        self, function: Callable[Concatenate[Transaction, P], T], *args: P.args, **_: P.kwargs
    ) -> Deferred[T]:
        query = Query(function, args)
        job = self._timeouts.start_job(partial(self._on_read_timeout, query))
        self._executor.submit_read(partial(self._run_read, job, query))
        return query.deferred

    def read_snapshot[**P, T](
        self, function: Callable[Concatenate[Transaction, P], T], *args: P.args, **_: P.kwargs
    ) -> Deferred[T]:
        """Like `read`, but all statements of `function` see one database snapshot."""
        return self.read(self._run_in_snapshot, function, args)

    async def write_without_timeout(self, function: Callable[[Transaction], None]) -> None:
        """For work that grows with the stored data. Only for start-up: no job times out meanwhile."""

        def run_function(txn: Transaction) -> None:
            # SQLite's `write_preamble` would make CREATE INDEX sort a whole table in memory.
            txn.execute("SET LOCAL statement_timeout = 0" if self.shared else "PRAGMA temp_store = FILE")
            function(txn)

        with self._timeouts.suspend_timeouts():
            await self.write(run_function)

    def add_listener(self, topic: str, listener: Listener) -> None:
        self._listeners[topic].append(listener)

    def add_batch_listener(self, topic: str, listener: Callable[[list[Any]], None]) -> None:
        """Call `listener` once with all payloads that a local batch commits, before the topic's listeners."""
        self._batch_listeners.append((topic, listener))

    def add_precommit_listener(self, topic: str, listener: Callable[[Transaction, list[Any]], None]) -> None:
        """Call `listener` in the writer's thread, as the last query of each transaction that has payloads."""
        self._writer.precommit_listeners.append((topic, listener))

    def truncate_log(self) -> Deferred[None]:
        """Never fails. It runs in the writer's thread, because it holds the write lock."""
        finished: Deferred[None] = Deferred()
        job = self._timeouts.start_job(lambda _: finished.callback(None))

        def run_job() -> None:
            self.engine.truncate_log()
            self._executor.call_from_thread(partial(self._finish_job, job, finished))

        self._executor.submit_write(run_job)
        return finished

    async def close(self) -> None:
        if not self.write_error:
            with suppress(StoreUnavailable):
                await self.write(lambda txn: None)  # wait for the pending writes
        self._connections.is_closed = True
        self._start_batch()  # fails the writes that wait for a lock
        if self.write_error:
            self._timeouts.expire_all_jobs()
        closed: Deferred[None] = Deferred()
        job = self._timeouts.start_job(lambda _: closed.callback(None))
        self._executor.submit_write(partial(self._close_connections, job, closed))
        await closed
        self._timeouts.stop()
        self._executor.stop()

    def _schedule_batch(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            # With PostgreSQL, the writes already accumulate during the previous batch's round trips.
            iteration_count = 0 if self.shared else MAX_COLLECT_ITERATIONS
            self._executor.call_soon(partial(self._collect_writes, 0, iteration_count))

    def _collect_writes(self, previous_count: int, remaining_iterations: int) -> None:
        """Start the batch once a reactor iteration adds no write, so the wait includes no idle time.

        That saves commits, and the writer's thread competes less with a busy reactor for the GIL.
        """
        write_count = len(self._writer.pending_writes) + len(self._before_batch_callbacks)
        can_wait = remaining_iterations and not self._has_urgent_write
        if can_wait and previous_count < write_count < MAX_COLLECTED_WRITES:
            self._executor.call_soon(partial(self._collect_writes, write_count, remaining_iterations - 1))
        else:
            self._start_batch()

    def _start_batch(self) -> None:
        while self._before_batch_callbacks:
            callbacks, self._before_batch_callbacks = self._before_batch_callbacks, []
            for before_batch in callbacks:
                try:
                    before_batch()
                except Exception:
                    log.failure(CALLBACK_FAILED)
        self._is_scheduled = False
        if self._lock_retry is not None and self._lock_retry.active():
            self._lock_retry.cancel()
        if self._writer.pending_writes and not self._is_writing:
            self._is_writing, self._has_urgent_write = True, False
            batch: list[Query] = []
            job = self._timeouts.start_job(partial(self._on_batch_timeout, batch))
            self._executor.submit_write(partial(self._run_batch, job, batch))

    def _on_read_timeout(self, query: Query, job: SqlJob) -> None:
        self._connections.interrupt_job(job)
        query.deferred.errback(StoreUnavailable(self._connections.timeout_cause))

    def _on_batch_timeout(self, batch: list[Query], job: SqlJob) -> None:
        """Fail `batch` and the pending writes, so that no write waits for two timeouts."""
        self._connections.interrupt_job(job)
        self._set_write_error(self._connections.timeout_cause)
        self._is_writing = False
        for query in batch + self._writer.pop_pending_writes(len(self._writer.pending_writes)):
            query.deferred.errback(StoreUnavailable(self._connections.timeout_cause))

    def _finish_read(self, job: SqlJob, query: Query) -> None:
        if self._timeouts.finish_job(job):
            query.fire_deferred()

    def _finish_job(self, job: SqlJob, finished: Deferred[None]) -> None:
        if self._timeouts.finish_job(job):
            finished.callback(None)

    def _set_write_error(self, write_error: str) -> None:
        if write_error != self.write_error and not self._connections.is_closed:
            if write_error:
                log.error("Cannot write to the database: {cause}", cause=write_error)
            else:
                log.info("The database is writable again")
        self.write_error = write_error

    def _finish_batch(self, job: SqlJob, batch: list[Query], write_error: str) -> None:
        if not (batch and batch[-1].commit_notifications):
            self._finish_queries(job, batch, write_error)
            return
        # Queued turns were claimed. Their prompts or checkpoints precede the responses of the finished tasks.
        appended = pop_notifications(batch, APPENDED)
        self._finish_queries(job, batch, write_error)
        self._start_batch()
        self._call_batch_listeners(appended)
        self._deliver_notifications(appended)

    def _finish_queries(self, job: SqlJob, batch: list[Query], write_error: str) -> None:
        """If `job` timed out during its commit, its queries have failed, but listeners are still notified."""
        if is_on_time := self._timeouts.finish_job(job):
            self._set_write_error(write_error)
        self._call_batch_listeners(list_notifications(batch))
        blocked_queries, postponed_queries, now = [], [], self._reactor.seconds()
        for query in batch:
            if query.notifications:
                self._deliver_notifications(query.notifications)
            if query.is_postponed:
                postponed_queries.append(query)
            elif is_on_time and query.error is not None and self._should_retry(query, now):
                blocked_queries.append(query)
            elif is_on_time:
                query.fire_deferred()
            if query.commit_notifications:
                self._deliver_notifications(query.commit_notifications)
        if not is_on_time:
            return
        self._is_writing = False
        self._writer.pending_writes.extendleft(reversed(postponed_queries))
        if self.shared:
            self._writer.contention.record_batch(len(batch), blocked_queries, now)
        if (
            self._writer.pending_writes
            or self._writer.contention.lock_names
            or (blocked_queries and self._connections.is_closed)
        ):
            self._schedule_batch()
        elif blocked_queries:
            wait = now - (blocked_queries[-1].blocked_at or now)
            delay = min(max(wait / 4, MIN_LOCK_RETRY_DELAY), MAX_LOCK_RETRY_DELAY)
            self._lock_retry = self._reactor.callLater(delay, self._schedule_batch)
        # They precede newer writes, so that the writes to one pool stay in order.
        self._writer.pending_writes.extendleft(reversed(blocked_queries))
        self._writer.blocked_count = len(blocked_queries)

    def _should_retry(self, query: Query, now: float) -> bool:
        """Return True if `query` waits for a lock. After `query_timeout`, fail it instead."""
        if not isinstance(query.error, LockUnavailable):
            return False
        if query.blocked_at is None:
            query.blocked_at = now
        if now >= query.blocked_at + self.engine.query_timeout:
            query.error = StoreUnavailable(self._connections.timeout_cause)
            return False
        query.is_finished = False
        return True

    def _call_batch_listeners(self, notifications: Sequence[PendingNotification]) -> None:
        for listener_topic, listener in self._batch_listeners:
            if payloads := [payload for topic, payload, _ in notifications if topic == listener_topic]:
                try:
                    listener(payloads)
                except Exception:
                    log.failure(CALLBACK_FAILED)

    def _deliver_notifications(self, notifications: Sequence[PendingNotification]) -> None:
        for topic, payload, _ in notifications:
            for listener in self._listeners.get(topic, ()):
                try:
                    listener(payload)
                except Exception:
                    log.failure(CALLBACK_FAILED)

    def _on_notifications(self, notifications: list[Notification]) -> None:
        self._deliver_notifications([(topic, text, True) for topic, text in notifications])

    # The methods below run in worker threads.

    def _run_read(self, job: SqlJob, query: Query) -> None:
        job.thread_id, connections = threading.get_ident(), self._connections
        try:
            query.result = connections.call_with_connection(
                job,
                lambda connection: query.function(connections.create_transaction(connection), *query.args),
            )
        except Exception as error:
            query.error = connections.translate_error(error)
        self._end_job(job, partial(self._finish_read, job, query))

    def _run_in_snapshot[T](
        self, txn: Transaction, function: Callable[..., T], args: tuple[object, ...]
    ) -> T:
        txn.execute(self.engine.begin_snapshot)
        try:
            result = function(txn, *args)
            txn.execute("COMMIT")
        except Exception:
            # A ROLLBACK could fail too, and later reads would see a stale snapshot.
            self._connections.disconnect()
            raise
        return result

    def _run_batch(self, job: SqlJob, batch: list[Query]) -> None:
        job.thread_id = threading.get_ident()
        write_error = self._writer.run_batch(job, batch)
        self._end_job(job, partial(self._finish_batch, job, batch, write_error))

    def _close_connections(self, job: SqlJob, closed: Deferred[None]) -> None:
        self._connections.close()
        self._executor.call_from_thread(partial(self._finish_job, job, closed))

    def _end_job(self, job: SqlJob, callback: Callable[[], None]) -> None:
        with self._connections.job_lock:
            job.thread_id = None
        self._executor.call_from_thread(callback)
