"""Copies the database and its key. The bridge may be running."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from tempfile import mkdtemp

lazy from psycopg.conninfo import conninfo_to_dict, make_conninfo

from bridge.app.state_key import resolve_state_key
from bridge.backends.hub.signing_key import load_signing_key
from bridge.config.overlay_file import FILE_NAME
from bridge.config.snapshot import Snapshot
from bridge.store import inspection, settings
from bridge.store.cipher import encode_key
from bridge.store.engine import StoreError, interrupt_after
from bridge.store.opening import FINGERPRINT_SETTING, check_key, is_postgres
from bridge.store.restore import MARKER_TABLE
from bridge.store.transaction import Transaction

DUMP = "state.dump"


def write_backup(snapshot: Snapshot, database: str, directory: Path, keep_queue: bool) -> None:
    key = _load_verified_key(snapshot, database)
    os.umask(0o077)
    directory.parent.mkdir(parents=True, exist_ok=True)
    # Write to a temporary directory and rename it, so that `directory` is never a partial backup.
    temp_directory = Path(mkdtemp(dir=directory.parent, prefix=f".{directory.name}."))
    try:
        if is_postgres(database):
            copy = _dump_postgres(database, temp_directory, keep_queue)
        else:
            copy = _copy_sqlite(Path(database), temp_directory, keep_queue)
        Path(f"{copy}.key").write_text(encode_key(key))
        for file in temp_directory.iterdir():
            _fsync_path(file)
        _fsync_path(temp_directory)
        temp_directory.rename(directory)
        _fsync_path(directory.parent)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)


def _load_verified_key(snapshot: Snapshot, database: str) -> bytes:
    """Return the state key, verified against the stored fingerprint. A wrong key would fail at restore."""
    engine = inspection.create_read_only_engine(database, snapshot.state.query_timeout)
    try:
        if not engine.has_session_affinity():
            raise StoreError(
                "state.database is a connection pooler in transaction mode, where pg_dump's session settings "
                "would break the bridge's queries. Pass the server's own URL with --database"
            )
        with closing(engine.connect()) as connection, interrupt_after(engine.query_timeout, connection):
            txn = Transaction(connection, 0, "")
            fingerprint = inspection.read_stored_format(txn, engine.shared) and settings.get_setting(
                txn, FINGERPRINT_SETTING
            )
    except Exception as error:
        if cause := engine.get_outage_cause(error):
            raise StoreError(f"state.database: {cause}") from None
        raise
    if not fingerprint:
        raise StoreError(inspection.UNUSED_DATABASE_MESSAGE)
    source = resolve_state_key(snapshot.state, load_signing_key(snapshot.hub))
    check_key(source, fingerprint)
    return source.read_key()


def _copy_sqlite(database: Path, directory: Path, keep_queue: bool) -> Path:
    target = directory / database.name
    try:
        with closing(inspection.SqliteReader(database).connect()) as live:
            # VACUUM INTO is one read transaction, so it blocks no writer. It omits deleted pages.
            live.execute("VACUUM INTO ?", (str(target),))
        with closing(sqlite3.connect(target, isolation_level=None)) as copy:
            has_marker = copy.execute(
                "SELECT 1 FROM sqlite_master WHERE name = ?", (MARKER_TABLE,)
            ).fetchall()
            if has_marker and not keep_queue:
                copy.execute(f"DELETE FROM {MARKER_TABLE}")
    except sqlite3.Error as error:
        raise StoreError(f"Cannot copy {database}: {error}") from None
    with suppress(FileNotFoundError):
        shutil.copyfile(database.parent / FILE_NAME, directory / FILE_NAME)
    return target


def _dump_postgres(url: str, directory: Path, keep_queue: bool) -> Path:
    if not shutil.which("pg_dump"):
        raise StoreError("A backup of PostgreSQL needs pg_dump. Install the server's client programs")
    options = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    # Pass the password in the environment, because other OS users can read argv.
    password_env = {"PGPASSWORD": options.pop("password")} if "password" in options else {}
    command = [
        "pg_dump",
        "--no-password",
        "--format=custom",
        "--table=bridge_*",
        f"--file={directory / DUMP}",
    ]
    if not keep_queue:
        command.append(f"--exclude-table-data={MARKER_TABLE}")
    if subprocess.run([*command, make_conninfo(**options)], env=os.environ | password_env).returncode:
        raise StoreError("pg_dump failed, so no backup was written")
    return directory / DUMP


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
