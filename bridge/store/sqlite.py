"""The SQLite engine: one file, used by one process."""

import fcntl
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from bridge.store.dialect import SqlConnection, SqlDialect
from bridge.store.engine import DEFAULT_QUERY_TIMEOUT, Notification, StoreError
from bridge.store.transaction import Transaction

LOCK_TIMEOUT = 1
MAX_PREPARED_STATEMENTS = 512
# A checkpoint copies each page once however often it was rewritten, so a longer WAL reduces I/O.
CHECKPOINT_PAGES = 4000
# Each WAL cycle overwrites this many bytes. The rest is truncated, so no deleted data remains in the file.
MAX_LOG_BYTES = CHECKPOINT_PAGES * 4096

_OUTAGE_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_INTERRUPT,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_NOTADB,
}


class _SqliteDialect(SqlDialect):
    # Any error rolls back the transaction, so FAIL spares SQLite a journal for undoing only one statement.
    insert_verb = "INSERT OR FAIL"


class Sqlite:
    shared = False
    dialect: SqlDialect = _SqliteDialect()
    begin_write = "BEGIN IMMEDIATE"
    # Keeps a bulk upsert's statement journal out of a temporary file. Readers' large sorts still use one.
    write_preamble: Sequence[str] = ("PRAGMA temp_store = MEMORY",)
    begin_snapshot = "BEGIN"
    server_time_sql = "NULL"

    def __init__(self, path: Path, query_timeout: float = DEFAULT_QUERY_TIMEOUT) -> None:
        self.query_timeout = query_timeout
        self.schema_placeholders = {"bytes": "BLOB", "clustered": "WITHOUT ROWID"}
        self._path = path = path.resolve()
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A separate lock file: closing any descriptor of the database would release SQLite's locks.
            self._lock = os.open(f"{path}-lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StoreError(f"state.database: cannot use {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.touch(mode=0o600)
            path.chmod(0o600)
        except BlockingIOError:
            os.close(self._lock)
            raise StoreError(
                f"state.database: another bridge is using {path}. Stop it, or use PostgreSQL for replicas"
            ) from None
        except OSError as error:
            os.close(self._lock)
            raise StoreError(f"state.database: cannot use {path}: {error.strerror}") from None

    def connect(self) -> SqlConnection:
        connection = sqlite3.connect(
            self._path,
            timeout=LOCK_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=MAX_PREPARED_STATEMENTS,
        )
        connection.executescript(
            f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
            PRAGMA wal_autocheckpoint = {CHECKPOINT_PAGES}; PRAGMA journal_size_limit = {MAX_LOG_BYTES}"""
        )
        return connection

    def get_outage_cause(self, error: Exception) -> str | None:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return str(error) if primary_code in _OUTAGE_CODES else None

    def has_session_affinity(self) -> bool:
        return True

    def is_conflict(self, error: Exception) -> bool:
        return False

    def terminate_stalled_writers(self, txn: Transaction, timeout: float) -> int:
        return 0

    def notify(self, txn: Transaction, notifications: list[Notification]) -> None:
        """There is no other replica."""

    def subscribe_to_notifications(self, deliver: Callable[[list[Notification]], None]) -> None:
        """There is no other replica."""

    def truncate_log(self) -> None:
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(self._path, timeout=LOCK_TIMEOUT)) as connection,
        ):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        # Reader connections may still be open, so SQLite would not checkpoint the WAL automatically.
        self.truncate_log()
        os.close(self._lock)
