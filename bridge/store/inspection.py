"""Read-only inspection of a database that a running bridge may be using."""

import os
import shutil
import sqlite3
from pathlib import Path

from bridge.store import schema
from bridge.store.engine import DEFAULT_QUERY_TIMEOUT, Engine, StoreError
from bridge.store.opening import create_engine, is_postgres
from bridge.store.sqlite import Sqlite
from bridge.store.transaction import Transaction

# The disk space that the schema and its write-ahead log require.
MIN_FREE_BYTES = 512 * 1024
UNUSED_DATABASE_MESSAGE = "state.database: no bridge has used it yet, or this user cannot see it"


class SqliteReader(Sqlite):
    """Acquires no lock and creates no file. A missing database is read as an empty one."""

    begin_write = "BEGIN"

    def __init__(self, path: Path, query_timeout: float = DEFAULT_QUERY_TIMEOUT) -> None:
        self.query_timeout = query_timeout
        self._path = path.resolve()

    def connect(self) -> sqlite3.Connection:
        # Without a WAL file, `ro` would create one and not delete it. With one, `rw` might checkpoint it.
        mode = "ro" if os.path.exists(f"{self._path}-wal") else "rw"
        target = f"{self._path.as_uri()}?mode={mode}" if os.path.exists(self._path) else ":memory:"
        return sqlite3.connect(target, uri=True, isolation_level=None, check_same_thread=False)

    def close(self) -> None:
        """There is no lock to release."""


def create_read_only_engine(database: str, query_timeout: float) -> Engine:
    if is_postgres(database):
        return create_engine(database, query_timeout)
    return SqliteReader(Path(database), query_timeout)


def read_stored_format(txn: Transaction, shared: bool) -> int:
    """Return the format version, or 0 if there is no schema. Raise `StoreError` if it is unusable."""
    if not shared:
        exists = txn.fetch_one("SELECT 1 FROM sqlite_master WHERE name = 'bridge_schema'")
        return schema.read_format_version(txn) if exists else 0
    [(exists, can_create, read_only)] = txn.fetch_all(
        """SELECT to_regclass('bridge_schema'), has_schema_privilege(current_schema(), 'CREATE'),
        current_setting('transaction_read_only')"""
    )
    if read_only == "on":
        raise StoreError("state.database: this server is read-only. Name the primary server in the URL")
    if not can_create:
        raise StoreError("state.database: this role cannot create tables. Make it the database's owner")
    return schema.read_format_version(txn) if exists else 0


def check_writable(path: Path) -> None:
    """Raise `StoreError` if this user cannot create or modify the SQLite file `path` and its WAL file."""
    directory = next(parent for parent in path.resolve().parents if os.path.exists(parent))
    if not os.path.isdir(directory):
        raise StoreError(
            f"state.database: {directory} is not a directory. "
            "Set state.database to a path in a writable directory"
        )
    for checked_path in (directory, path):
        if os.path.exists(checked_path) and not os.access(checked_path, os.W_OK):
            raise StoreError(
                f"state.database: this user cannot write to {checked_path}. "
                "Change its owner, or use another user"
            )
    if (free_bytes := shutil.disk_usage(directory).free) < MIN_FREE_BYTES:
        raise StoreError(f"state.database: the disk of {directory} is full ({free_bytes} bytes are free)")
