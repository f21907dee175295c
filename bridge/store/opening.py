"""Opens the database in `state.database`, migrates its schema and verifies the encryption key."""

from pathlib import Path

from twisted.internet.interfaces import IReactorTime

from bridge.store import schema, settings
from bridge.store.cipher import KeySource, SecretCipher
from bridge.store.database import Database
from bridge.store.engine import DEFAULT_QUERY_TIMEOUT, Engine, StoreError
from bridge.store.errors import StoreUnavailable
from bridge.store.executor import SqlExecutor
from bridge.store.sqlite import Sqlite
from bridge.store.transaction import LockUnavailable, Transaction

FINGERPRINT_SETTING = "key_fingerprint"
# Set in the target of the `migrate` command until that has finished. The value identifies the copy.
INCOMPLETE_COPY_SETTING = "incomplete_copy"


def is_postgres(database: str) -> bool:
    return database.startswith(("postgresql://", "postgres://"))


def create_engine(database: str, query_timeout: float = DEFAULT_QUERY_TIMEOUT) -> Engine:
    if not is_postgres(database):
        return Sqlite(Path(database), query_timeout)
    try:
        from bridge.store.postgres import Postgres
    except ImportError:
        raise StoreError("state.database: PostgreSQL needs the package's `postgres` extra") from None
    return Postgres(database, query_timeout)


async def open_store(
    engine: Engine, key: Path | KeySource, executor: SqlExecutor, clock: IReactorTime
) -> tuple[Database, SecretCipher]:
    db = Database(engine, executor, clock)
    try:
        await _migrate_schema(db)
        if db.shared:
            await db.read(_reject_incomplete_copy)
        await db.write(db.clock.restore_time)
        return db, await db.write(_load_cipher, KeySource(str(key), key) if isinstance(key, Path) else key)
    except (StoreError, StoreUnavailable) as error:
        await db.close()
        if isinstance(error, StoreUnavailable):
            raise StoreError(f"state.database: {error.cause}") from None
        raise


def check_key(key: KeySource, expected: str | None) -> SecretCipher:
    """Verify `key` against the database's fingerprint `expected`. If that is None, accept any valid key."""
    if key.exists() and expected in (None, (cipher := SecretCipher(key.read_key())).fingerprint):
        return cipher
    raise StoreError(
        f"state.key_file: {key.name} does not hold this database's key (fingerprint {expected}). "
        f"{key.hint}. If it is lost, see docs/operations.md"
    )


async def _migrate_schema(db: Database) -> None:
    """An older replica would queue tasks that the new format never starts, so wait until none has a lease."""

    def apply_migrations(txn: Transaction) -> None:
        txn.acquire_lock(schema.LOCK_NAME)
        if _has_older_replicas(txn, db.engine):
            raise LockUnavailable(schema.LOCK_NAME)
        schema.apply_migrations(txn, db.engine.schema_placeholders)

    stored_version = await db.write(schema.lock_format_version)
    if stored_version == len(schema.MIGRATIONS):
        return
    try:
        # An upgrade can index every stored task.
        await (db.write_without_timeout if stored_version else db.write)(apply_migrations)
    except StoreUnavailable:
        if db.write_error or not await db.read(_has_older_replicas, db.engine):
            raise
        raise StoreError(
            "state.database: this release changes the storage format, but a replica of an older release "
            "still has a lease. Stop all replicas, and then start this one"
        ) from None


def _has_older_replicas(txn: Transaction, engine: Engine) -> bool:
    if not engine.shared or txn.fetch_one("SELECT to_regclass('bridge_schema') IS NULL") == (True,):
        return False
    version = schema.read_format_version(txn)
    if not 0 < version < len(schema.MIGRATIONS):
        return False
    now = engine.server_time_sql  # format 1 stored Unix times
    if version > 1:
        now = f"(SELECT store_time + greatest({now} - wall_time, 0) FROM bridge_clock)"
    return txn.fetch_one(f"SELECT 1 FROM bridge_replicas WHERE expires_at > {now}") is not None


def _reject_incomplete_copy(txn: Transaction) -> None:
    if settings.get_setting(txn, INCOMPLETE_COPY_SETTING):
        raise StoreError(
            "state.database: a copy from SQLite into this database was interrupted. "
            "Set state.database to the SQLite file, and run migrate again"
        )


def _load_cipher(txn: Transaction, key: KeySource) -> SecretCipher:
    txn.acquire_lock(settings.LOCK_NAME)
    if expected := settings.get_setting(txn, FINGERPRINT_SETTING):
        return check_key(key, expected)
    cipher = SecretCipher(key.read_key(create=True))
    settings.set_setting(txn, FINGERPRINT_SETTING, cipher.fingerprint)
    return cipher
