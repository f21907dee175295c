"""The PostgreSQL engine, which replicas share."""

import math
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import batched
from typing import Any, cast

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from bridge.store.dialect import Cursor, Row, SqlConnection, SqlDialect, Statement, Table
from bridge.store.engine import Notification, StoreError, interrupt_after
from bridge.store.postgres_arrays import build_array_insert, register_dumpers
from bridge.store.postgres_pipeline import Pipeline
from bridge.store.transaction import Transaction

CHANNEL = "scion_a2a_bridge"
# Every write transaction holds this advisory lock in shared mode, which identifies it in `pg_locks`.
WRITER_LOCK = 0xA2A_B81D6E
# A row with a larger value is sent by itself, which avoids the copies that an array needs.
MAX_ARRAY_ELEMENT_BYTES = 16 * 1024
MAX_ARRAY_LENGTH = 1024
# PostgreSQL limits a NOTIFY payload to less than 8,000 bytes.
MAX_NOTIFICATION_BYTES = 7000
LISTEN_RETRY_DELAY = 0.5
# Timeout of the probe notification through a pooler, and the interval between probes after a failure.
PROBE_TIMEOUT = 1
PROBE_INTERVAL = 300
MAX_STATEMENT_TIMEOUT_MS = 2**31 - 1

# The URL can override these parameters. They bound the time to detect an unreachable server.
_CONNECTION_DEFAULTS = {
    "application_name": "scion-a2a-bridge",
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
# A frozen replica must lose its locks before the other replicas' `lock_timeout` expires.
# These settings last for one transaction, so they also apply behind a connection pooler.
_TRANSACTION_SETTINGS = """SELECT set_config('idle_in_transaction_session_timeout', '5s', true),
    set_config('lock_timeout', '8s', true), set_config('statement_timeout', '{timeout_ms}', true)"""
# The queue's size varies widely, and a sequential scan planned while it was empty would stay cached.
# `enable_seqscan = off` inflates the estimated cost for small tables, which would trigger JIT compilation.
_SESSION_SETTINGS = "SET enable_seqscan = off; SET jit = off; SET statement_timeout = {timeout_ms}"
# No server timeout covers a client that stops in the middle of sending a statement or reading a result.
_SELECT_STALLED_WRITERS = f"""SELECT pid FROM pg_stat_activity WHERE datname = current_database()
    AND usename = session_user AND wait_event_type = 'Client' AND xact_start < now() - ? * interval '1 ms'
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1
        AND classid = {WRITER_LOCK >> 32} AND objid = {WRITER_LOCK & 0xFFFF_FFFF})"""
_JSON_ROWS = "jsonb_array_elements(convert_from(?, 'UTF8')::jsonb)"
_JSON_VALUE_SQL = {"text": "r->>{}", "bigint": "(r->>{})::bigint"}

_decode_notification = msgspec.json.Decoder(tuple[str, list[Notification]]).decode


class _PostgresConnection:
    """Runs no statement before the first `execute`, so `interrupt` can abort every statement."""

    def __init__(self, connection: psycopg.Connection[Any], session_settings: str) -> None:
        self._connection = connection
        register_dumpers(connection)
        self._cursor = connection.cursor()
        self._pipeline = Pipeline(connection)
        # Empty once the session is configured.
        self._session_settings = session_settings
        # Duplicate the descriptor: after an error libpq closes its own, whose number can then be reused.
        try:
            self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        except OSError as error:
            connection.close()
            raise psycopg.OperationalError(f"connection failed: {error.strerror}") from None
        self._close_socket = weakref.finalize(self, self._socket.close)
        self.notifies = connection.notifies

    def execute(self, sql: str, params: Sequence[object] = (), /) -> Cursor:
        if self._session_settings:
            self._configure_session()
        if not params:
            return self._cursor.execute(sql.encode(), prepare=False)
        return self._pipeline.execute_statements([(sql, params)])[0]

    def execute_pipeline(self, statements: Sequence[Statement]) -> list[Cursor]:
        if self._session_settings:
            self._configure_session()
        return self._pipeline.execute_statements(statements)

    def interrupt(self) -> None:
        """Shut down the socket. A cancel request would need a response from a server that may be frozen."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self._close_socket()

    def is_direct(self) -> bool:
        """Return False behind a pooler, which reports a `backend_pid` that is not the server's."""
        [(server_pid,)] = self._cursor.execute("SELECT pg_backend_pid()", prepare=False).fetchall()
        return bool(server_pid == self._connection.info.backend_pid)

    def _configure_session(self) -> None:
        if self.is_direct():
            self._cursor.execute(self._session_settings.encode(), prepare=False)
            # Behind a pooler, the next transaction can run in a session that lacks the prepared statements.
            self._pipeline.can_prepare = True
        else:
            # A pooler in statement mode rejects this. In a pipeline, libpq would discard its explanation.
            self._cursor.execute("BEGIN", prepare=False)
            self._cursor.execute("COMMIT", prepare=False)
        self._session_settings = ""


class _PostgresDialect(SqlDialect):
    """Passes a set as one parameter, since psycopg's cost is mostly per statement and per parameter."""

    needs_locks = True
    skip_locked = "FOR UPDATE SKIP LOCKED"

    def match_any(self, values: Sequence[object]) -> Statement:
        return "= ANY(?)", [list(values)]

    def build_inserts(self, table: Table, rows: Sequence[Row]) -> Iterator[Statement]:
        indexes = [index for index, kind in enumerate(table.columns.values()) if kind == "bytes"]
        small_rows = []
        for row in rows:
            if any(len(row[index] or b"") > MAX_ARRAY_ELEMENT_BYTES for index in indexes):
                yield from super().build_inserts(table, [row])
            else:
                small_rows.append(row)
        for chunk in batched(small_rows, MAX_ARRAY_LENGTH, strict=False):
            yield build_array_insert(table, chunk)

    def repeat_query(self, sql: str, param_rows: Sequence[Row]) -> list[Statement]:
        """The parameters must be strings or integers."""
        for index, value in enumerate(param_rows[0]):
            sql = sql.replace(
                "?", _JSON_VALUE_SQL["bigint" if isinstance(value, int) else "text"].format(index), 1
            )
        sql = f"""SELECT n - 1, result.* FROM {_JSON_ROWS} WITH ORDINALITY AS params (r, n),
            LATERAL ({sql}) AS result"""
        return [(sql, [msgspec.json.encode(param_rows)])]

    def execute_all(self, connection: SqlConnection, statements: Sequence[Statement]) -> list[Cursor]:
        if len(statements) <= 1:
            return super().execute_all(connection, statements)
        return cast(_PostgresConnection, connection).execute_pipeline(statements)


class Postgres:
    shared = True
    dialect: SqlDialect = _PostgresDialect()
    begin_write = "BEGIN ISOLATION LEVEL READ COMMITTED"
    server_time_sql = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"

    def __init__(self, url: str, query_timeout: float) -> None:
        self.query_timeout = query_timeout
        # `Database` enforces `query_timeout`. `statement_timeout` then aborts the statement on the server.
        timeout_ms = min(math.ceil(query_timeout * 2000), MAX_STATEMENT_TIMEOUT_MS)
        self._session_settings = _SESSION_SETTINGS.format(timeout_ms=timeout_ms)
        settings = _TRANSACTION_SETTINGS.format(timeout_ms=timeout_ms)
        self.write_preamble: Sequence[str] = [f"{settings}, pg_advisory_xact_lock_shared({WRITER_LOCK})"]
        self.begin_snapshot = f"BEGIN ISOLATION LEVEL REPEATABLE READ; {settings}"
        self.schema_placeholders = {"bytes": "BYTEA", "clustered": ""}
        try:
            self._options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            # The psycopg error message includes the URL and its password.
            raise StoreError("state.database: this is not a valid PostgreSQL URL") from None
        self._sender_id = secrets.token_hex(4)
        self._closed = threading.Event()

    def connect(self) -> _PostgresConnection:
        return _PostgresConnection(psycopg.connect(autocommit=True, **self._options), self._session_settings)

    def has_session_affinity(self) -> bool:
        with closing(self.connect()) as connection, interrupt_after(self.query_timeout, connection):
            return self._can_receive_notifications(connection)

    def get_outage_cause(self, error: Exception) -> str | None:
        outage_types = (psycopg.OperationalError, psycopg.InternalError, psycopg.errors.InsufficientPrivilege)
        return str(error).partition("\n")[0] if isinstance(error, outage_types) else None

    def is_conflict(self, error: Exception) -> bool:
        return isinstance(error, psycopg.errors.UniqueViolation | psycopg.errors.DeadlockDetected)

    def terminate_stalled_writers(self, txn: Transaction, timeout: float) -> int:
        timeout_ms = int(timeout * 1000)
        # A separate statement, because a role may lack the right to call `pg_terminate_backend`.
        if not txn.fetch_all(_SELECT_STALLED_WRITERS, timeout_ms):
            return 0
        sql = f"SELECT pg_terminate_backend(pid) FROM ({_SELECT_STALLED_WRITERS}) AS stalled"
        return len(txn.fetch_all(sql, timeout_ms))

    def notify(self, txn: Transaction, notifications: list[Notification]) -> None:
        for payload in self._encode_payloads(notifications):
            txn.buffer_statement("SELECT pg_notify(?, ?)", CHANNEL, payload)

    def subscribe_to_notifications(self, deliver: Callable[[list[Notification]], None]) -> None:
        threading.Thread(
            target=self._receive_notifications, args=(deliver,), name="sql-listen", daemon=True
        ).start()

    def truncate_log(self) -> None:
        """The server recycles its own log."""

    def close(self) -> None:
        self._closed.set()

    def _encode_payloads(self, notifications: list[Notification]) -> Iterator[str]:
        payload = msgspec.json.encode((self._sender_id, notifications))
        if len(payload) <= MAX_NOTIFICATION_BYTES:
            yield payload.decode()
        elif middle_index := len(notifications) // 2:
            yield from self._encode_payloads(notifications[:middle_index])
            yield from self._encode_payloads(notifications[middle_index:])

    def _can_receive_notifications(self, connection: _PostgresConnection) -> bool:
        """A pooler does not report its mode, but only session mode delivers NOTIFY to an idle client."""
        if connection.is_direct():
            return True
        channel = f"{CHANNEL}_probe_{secrets.token_hex(4)}"
        connection.execute(f"LISTEN {channel}")
        with closing(self.connect()) as sender, interrupt_after(self.query_timeout, sender):
            sender.execute(f"NOTIFY {channel}")
        received = list(connection.notifies(timeout=PROBE_TIMEOUT, stop_after=1))
        connection.execute(f"UNLISTEN {channel}")
        return any(notification.channel == channel for notification in received)

    def _receive_notifications(self, deliver: Callable[[list[Notification]], None]) -> None:
        while not self._closed.is_set():
            retry_delay = LISTEN_RETRY_DELAY
            # The fallback poll detects the changes whose notifications are lost while disconnected.
            with suppress(psycopg.Error), closing(self.connect()) as connection:
                with interrupt_after(self.query_timeout, connection):
                    if can_listen := self._can_receive_notifications(connection):
                        connection.execute(f"LISTEN {CHANNEL}")
                    else:
                        retry_delay = PROBE_INTERVAL
                while can_listen and not self._closed.is_set():
                    for notification in connection.notifies(timeout=LISTEN_RETRY_DELAY):
                        with suppress(msgspec.DecodeError):
                            sender, notifications = _decode_notification(notification.payload)
                            if sender != self._sender_id:
                                deliver(notifications)
            self._closed.wait(retry_delay)
