"""The interface that abstracts the differences between SQLite and PostgreSQL."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from bridge.store.dialect import SqlConnection, SqlDialect
from bridge.store.transaction import Transaction

DEFAULT_QUERY_TIMEOUT = 10

# A topic and a short text payload.
Notification = tuple[str, str]


class StoreError(Exception):
    """The database is unusable in its current state. The message includes the corrective action."""


class Engine(Protocol):
    # Whether other replicas may use the database too.
    shared: bool
    dialect: SqlDialect
    # Opens a write transaction, and the statements that configure it.
    begin_write: str
    write_preamble: Sequence[str]
    # Opens a transaction whose reads all see one snapshot.
    begin_snapshot: str
    # The engine-specific SQL for each placeholder in the migrations.
    schema_placeholders: dict[str, str]
    # An expression for the server's Unix time in milliseconds. NULL if there is no server.
    server_time_sql: str
    # Timeout in seconds of one read, or one batch of writes.
    query_timeout: float

    def connect(self) -> SqlConnection: ...

    def has_session_affinity(self) -> bool:
        """False behind a connection pooler that switches server sessions between transactions. Blocks."""

    def get_outage_cause(self, error: Exception) -> str | None:
        """Return the cause if `error` means that the database is unavailable, or None for a query error."""

    def is_conflict(self, error: Exception) -> bool:
        """Return whether a concurrent transaction may have caused `error`, so that a rerun can succeed."""

    def terminate_stalled_writers(self, txn: Transaction, timeout: float) -> int:
        """Abort write transactions older than `timeout` that wait for their replica. Return their count."""

    def notify(self, txn: Transaction, notifications: list[Notification]) -> None:
        """Send `notifications` to the other replicas when `txn` commits."""

    def subscribe_to_notifications(self, deliver: Callable[[list[Notification]], None]) -> None:
        """Call `deliver`, from any thread, with the notifications that other replicas send."""

    def truncate_log(self) -> None:
        """Remove deleted rows from the write-ahead log, if no reader still needs them. Blocks."""

    def close(self) -> None: ...


@contextmanager
def interrupt_after(timeout: float, connection: SqlConnection) -> Iterator[None]:
    """Interrupt `connection` after `timeout` seconds. For connections that are used outside `Database`."""
    timer = threading.Timer(timeout, connection.interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
