"""A store of any size opens after an upgrade, so a migration is exempt from `state.query_timeout`."""

from bridge.store import schema
from bridge.store.opening import create_engine, open_store
from tests.support.core import InlineExecutor

QUERY_TIMEOUT = 10


def test_an_upgrade_outlasts_the_query_timeout(new_environment, database, monkeypatch):
    environment = new_environment(database)
    clock, key_path = environment.clock, environment.directory / "state.key"

    def open_database():
        engine = create_engine(database, QUERY_TIMEOUT)
        return environment.get_result(open_store(engine, key_path, InlineExecutor(clock), clock))[0]

    environment.get_result(open_database().close())
    apply_migrations = schema.apply_migrations

    def apply_migrations_slowly(txn, placeholders):
        clock.pump([QUERY_TIMEOUT] * 3)
        apply_migrations(txn, placeholders)

    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "CREATE TABLE bridge_later (id INTEGER)"])
    monkeypatch.setattr(schema, "apply_migrations", apply_migrations_slowly)
    db = open_database()
    assert environment.get_result(db.read(schema.read_format_version)) == len(schema.MIGRATIONS)
    environment.get_result(db.close())


def test_sqlite_upgrade_sorts_in_temporary_files(new_environment, tmp_path):
    """With `temp_store = MEMORY`, CREATE INDEX would hold an entry for each stored task in memory."""
    environment = new_environment(str(tmp_path / "state.db"))
    db, modes = environment.start_replica().core.db, []

    def record_mode(txn):
        [(mode,)] = txn.fetch_all("PRAGMA temp_store")
        modes.append(("DEFAULT", "FILE", "MEMORY")[mode])

    environment.get_result(db.write_without_timeout(record_mode))
    environment.get_result(db.write(record_mode))
    assert modes == ["FILE", "MEMORY"]
