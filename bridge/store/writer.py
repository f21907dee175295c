"""The writer's thread: takes a batch from the pending writes, and commits it."""

import math
from collections import deque
from functools import partial

from bridge.store.batch import PrecommitListener, Query, run_queries
from bridge.store.clock import StoreClock
from bridge.store.connections import ThreadConnections
from bridge.store.dialect import SqlConnection
from bridge.store.engine import Engine
from bridge.store.errors import StoreUnavailable
from bridge.store.lock_contention import LockContention, wait_for_locks
from bridge.store.retained_rows import RetainedRows
from bridge.store.timeouts import SqlJob
from bridge.store.transaction import Transaction

# Bounds the parameters of one statement, and the time for which a batch holds its locks.
MAX_BATCH_QUERIES = 2048
# A freed slot's next turn waits for its whole batch, so a SQLite batch ends after this many such slots.
MIN_DISPATCH_LIMIT = 4
# The limit is higher where commits are slow: one slot for each of these intervals in the previous commit.
DISPATCH_SECONDS = 0.0005
# It is also higher for a backlog: one slot for each this many pending writes.
WRITES_PER_DISPATCH = 16


class BatchWriter:
    def __init__(self, engine: Engine, connections: ThreadConnections, clock: StoreClock) -> None:
        self._engine = engine
        self._connections = connections
        self._clock = clock
        self._commit_seconds = 0.0
        self._retained_rows = RetainedRows()
        # The reactor thread appends to this queue, and the writer thread pops from it.
        self.pending_writes: deque[Query] = deque()
        # The writes at the front of that queue that wait for a lock. A batch has room for others besides.
        self.blocked_count = 0
        self.contention = LockContention()
        self.precommit_listeners: list[PrecommitListener] = []

    def pop_pending_writes(self, count: int) -> list[Query]:
        return [self.pending_writes.popleft() for _ in range(count)]

    def run_batch(self, job: SqlJob, batch: list[Query]) -> str:
        """Fill the empty list `batch`, and set each query's outcome. Return the cause of any outage."""
        try:
            self._fill_batch(job, batch)
            self._commit_queries(job, batch, is_first_attempt=True)
        except Exception as error:
            self._connections.disconnect()
            write_error = self._engine.get_outage_cause(error) or str(error)
            for query in batch:
                if not query.is_finished:
                    query.set_error(StoreUnavailable(write_error))
            return write_error
        return ""

    def _fill_batch(self, job: SqlJob, batch: list[Query]) -> None:
        with self._connections.job_lock:
            self._connections.raise_if_expired(job)
            batch += self.pop_pending_writes(
                min(len(self.pending_writes), self.blocked_count + MAX_BATCH_QUERIES - len(batch))
            )

    def _commit_queries(
        self, job: SqlJob, queries: list[Query], *, is_first_attempt: bool = False, is_rerun: bool = False
    ) -> None:
        """The error of a buffered write does not identify its query, so a failed transaction is bisected."""
        engine, connections = self._engine, self._connections
        try:
            txn = connections.call_with_connection(
                job, partial(self._begin_and_run, job, queries, is_first_attempt)
            )
            connections.raise_if_expired(job)
            self._commit_transaction(txn)
        except StoreUnavailable:
            raise
        except Exception as error:
            connection, is_conflict = connections.get_connection(), engine.is_conflict(error)
            if connection is None or (engine.get_outage_cause(error) and not is_conflict):
                raise
            connection.execute("ROLLBACK")
            if middle_index := len(queries) // 2:
                self._commit_queries(job, queries[:middle_index])
                self._commit_queries(job, queries[middle_index:])
            elif is_conflict and not is_rerun:
                self._commit_queries(job, queries, is_rerun=True)
            else:
                queries[0].set_error(connections.translate_error(error))
        for query in queries:
            query.is_finished = not query.is_postponed

    def _commit_transaction(self, txn: Transaction) -> None:
        if self._engine.shared:
            txn.flush([("COMMIT", ())])
            return
        txn.flush()
        started_at = self._clock.seconds()
        txn.flush([("COMMIT", ())])
        self._commit_seconds = self._clock.seconds() - started_at
        self._retained_rows.retain_rows(txn)

    def _get_dispatch_limit(self, query_count: int) -> float:
        return max(
            MIN_DISPATCH_LIMIT, self._commit_seconds / DISPATCH_SECONDS, query_count / WRITES_PER_DISPATCH
        )

    def _begin_and_run(
        self, job: SqlJob, queries: list[Query], is_first_attempt: bool, connection: SqlConnection
    ) -> Transaction:
        """The writes that arrive during the wait for contended locks are appended to `queries`."""
        engine, txn = self._engine, self._connections.create_transaction(connection)
        for sql in (engine.begin_write, *engine.write_preamble):
            txn.buffer_statement(sql)
        if is_first_attempt and (awaited_locks := self.contention.lock_names):
            was_held = wait_for_locks(txn, awaited_locks)
            self._fill_batch(job, queries)
            # A new object, which has the time after the wait.
            txn = self._connections.create_transaction(connection)
            run_queries(engine, txn, queries, self.precommit_listeners)
            needs_same_locks = txn.cache.locks == dict.fromkeys(awaited_locks, True)
            self.contention.should_keep_waiting = was_held and needs_same_locks
            return txn
        dispatch_limit = math.inf
        if not engine.shared:
            self._retained_rows.restore_rows(txn, connection)
            if is_first_attempt:  # postponing within a bisected batch would reorder its writes
                dispatch_limit = self._get_dispatch_limit(len(queries))
        return run_queries(engine, txn, queries, self.precommit_listeners, dispatch_limit)
