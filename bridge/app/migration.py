"""Moves a stopped bridge's SQLite store to PostgreSQL.

Only a database with the live marker sends unsent prompts, and at no time do both have it. There are three
commits: PostgreSQL stores an incomplete copy, SQLite deletes its marker, and PostgreSQL inserts its own.
"""

import secrets
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

lazy import psycopg

from bridge.app.hub_link import OVERLAY_KEY
from bridge.app.state_key import resolve_state_key
from bridge.config import overlay_file
from bridge.config.overlay import Overlay
from bridge.config.snapshot import State
from bridge.store import inspection, replicas, schema, settings
from bridge.store.dialect import SqlConnection
from bridge.store.engine import Engine, StoreError
from bridge.store.opening import (
    FINGERPRINT_SETTING,
    INCOMPLETE_COPY_SETTING,
    check_key,
    create_engine,
    is_postgres,
)
from bridge.store.restore import MARKER_TABLE, has_live_marker
from bridge.store.sqlite import Sqlite
from bridge.store.table_copy import copy_tables
from bridge.store.transaction import LockUnavailable, Transaction

# Counting the rows of a large table can exceed `state.query_timeout`.
QUERY_TIMEOUT = 3600

# In SQLite: the id of the copy for which it deleted its live marker.
_COPY_SETTING = "migrated_copy"


class MigrationResult(NamedTuple):
    task_count: int
    # The file that `state.key_file` must name from now on, or None if the settings already name the key.
    key_file: Path | None


def migrate_to_postgres(state: State, url: str) -> MigrationResult:
    if is_postgres(state.database):
        raise StoreError("state.database is PostgreSQL already. It must name the SQLite file to copy")
    if not is_postgres(url):
        raise StoreError("The target must be a URL that starts with postgresql://")
    path, key = Path(state.database), resolve_state_key(state, None)
    if not path.exists():
        raise StoreError(inspection.UNUSED_DATABASE_MESSAGE)
    target = create_engine(url, QUERY_TIMEOUT)
    try:
        # `Sqlite` holds the file lock, so it rejects a running bridge and keeps one from starting.
        with closing(Sqlite(path)) as engine, closing(engine.connect()) as source:
            source.execute(engine.begin_write)
            txn = Transaction(source, 0, "")
            if not inspection.read_stored_format(txn, shared=False):
                raise StoreError(inspection.UNUSED_DATABASE_MESSAGE)
            schema.apply_migrations(txn, engine.schema_placeholders)
            check_key(key, settings.get_setting(txn, FINGERPRINT_SETTING))
            replicas.delete_all_replicas(txn)
            _store_overlay_file(txn, path.parent / overlay_file.FILE_NAME)
            txn.flush()
            task_count = _transfer_store(source, txn, target)
    except sqlite3.Error as error:
        raise StoreError(f"state.database: {error}") from None
    is_default_key = not state.key_file and isinstance(key.path_or_key, Path)
    return MigrationResult(task_count, Path(key.name).resolve() if is_default_key else None)


def _store_overlay_file(txn: Transaction, path: Path) -> None:
    """On SQLite the file overrides the stored values. Replicas read only the stored ones."""
    stored_text = settings.get_setting(txn, OVERLAY_KEY)
    stored = overlay_file.decode_overlay(stored_text) if stored_text else Overlay()
    overlay = Overlay(overlay_file.read_overlay(path).values, stored.api_key_sha256)
    if overlay != stored:
        settings.set_setting(txn, OVERLAY_KEY, overlay_file.encode_overlay(overlay, with_key_hash=True))


def _transfer_store(source: SqlConnection, source_txn: Transaction, engine: Engine) -> int:
    """Commit `source_txn` and the target. Return the number of tasks."""
    hint = ""
    try:
        with closing(engine.connect()) as connection:
            txn = _begin_target_transaction(connection, engine)
            copy_id = _read_incomplete_copy_id(txn)
            # An earlier run may have stopped after its second commit.
            is_resumed = copy_id is not None and copy_id == settings.get_setting(source_txn, _COPY_SETTING)
            if copy_id is None or not is_resumed:
                copy_id = secrets.token_hex(16)
            is_live = is_resumed or has_live_marker(source_txn)
            schema.apply_migrations(txn, engine.schema_placeholders)
            row_counts = copy_tables(source, txn)
            txn.execute(f"DELETE FROM {MARKER_TABLE}")
            settings.set_setting(txn, INCOMPLETE_COPY_SETTING, copy_id)
            hint = ". Run migrate again with the same URL"
            txn.execute("COMMIT")

            if is_live:
                source_txn.execute(f"DELETE FROM {MARKER_TABLE}")
                settings.set_setting(source_txn, _COPY_SETTING, copy_id)
            source_txn.execute("COMMIT")

            _complete_copy(_begin_target_transaction(connection, engine), copy_id, is_live=is_live)
    except LockUnavailable:
        raise StoreError(f"A bridge is starting on the target database. Stop it{hint}") from None
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0]
        raise StoreError(f"Cannot write to the target database: {cause}{hint}") from None
    return row_counts["bridge_tasks"]


def _begin_target_transaction(connection: SqlConnection, engine: Engine) -> Transaction:
    connection.execute(engine.begin_write)
    txn = Transaction(connection, 0, "", dialect=engine.dialect)
    txn.acquire_lock(schema.LOCK_NAME)
    return txn


def _read_incomplete_copy_id(txn: Transaction) -> str | None:
    """Return None for an empty database. Raise `StoreError` if a bridge may have used it."""
    if not inspection.read_stored_format(txn, shared=True):
        return None
    if copy_id := settings.get_setting(txn, INCOMPLETE_COPY_SETTING):
        return copy_id
    raise StoreError("The target database has a bridge's tables already. Create an empty one")


def _complete_copy(txn: Transaction, copy_id: str, *, is_live: bool) -> None:
    sql = "DELETE FROM bridge_settings WHERE name = ? AND value = ?"
    if not txn.execute(sql, INCOMPLETE_COPY_SETTING, copy_id):
        raise StoreError("Another migrate command has replaced the copy in the target database")
    if is_live:
        txn.execute(f"INSERT INTO {MARKER_TABLE} VALUES (1)")
    txn.execute("COMMIT")
