"""The connection of each SQL thread. A job that times out is interrupted through it."""

import threading
from collections.abc import Callable

from bridge.store.clock import StoreClock
from bridge.store.dialect import SqlConnection
from bridge.store.engine import Engine
from bridge.store.errors import StoreUnavailable
from bridge.store.timeouts import SqlJob
from bridge.store.transaction import Transaction


class ThreadConnections:
    def __init__(self, engine: Engine, clock: StoreClock, replica: str) -> None:
        self._engine = engine
        self._clock = clock
        self._replica = replica
        self._connections: dict[int, SqlConnection] = {}
        # Serializes a job's timeout with its thread moving writes, finishing or closing its connection.
        self.job_lock = threading.Lock()
        self.is_closed = False
        self.timeout_cause = f"a query timed out after {engine.query_timeout:g} s (state.query_timeout)"

    def interrupt_job(self, job: SqlJob) -> None:
        with self.job_lock:
            if job.thread_id is not None and (connection := self._connections.get(job.thread_id)):
                connection.interrupt()

    # The methods below run in worker threads.

    def get_connection(self) -> SqlConnection | None:
        return self._connections.get(threading.get_ident())

    def raise_if_expired(self, job: SqlJob) -> None:
        if job.is_expired:
            raise StoreUnavailable(self.timeout_cause)

    def call_with_connection[T](self, job: SqlJob, operation: Callable[[SqlConnection], T]) -> T:
        """Call `operation` with this thread's cached connection. On a connection error, reconnect once."""
        if self.is_closed:
            raise StoreUnavailable("the bridge is shutting down")
        self.raise_if_expired(job)
        if cached_connection := self.get_connection():
            try:
                return operation(cached_connection)
            except Exception as error:
                if not self._engine.get_outage_cause(error):
                    raise
                self.disconnect()
                self.raise_if_expired(job)
        new_connection = self._connections[threading.get_ident()] = self._engine.connect()
        self.raise_if_expired(job)
        return operation(new_connection)

    def create_transaction(self, connection: SqlConnection) -> Transaction:
        now, wall_time = self._clock.seconds(), self._clock.get_wall_time()
        return Transaction(
            connection, int(now * 1000), self._replica, int(wall_time * 1000), self._engine.dialect
        )

    def translate_error(self, error: Exception) -> Exception:
        cause = self._engine.get_outage_cause(error)
        return StoreUnavailable(cause) if cause else error

    def disconnect(self) -> None:
        with self.job_lock:
            connection = self._connections.pop(threading.get_ident(), None)
        if connection:
            connection.close()

    def close(self) -> None:
        self.disconnect()
        self._connections.clear()  # a reader's connection closes when its last reference is dropped
        self._engine.close()
