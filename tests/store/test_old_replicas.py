"""A migration must not run beside an older replica, whose queued tasks the new format would never start."""

import shutil
import time

import pytest

from bridge.store import schema
from bridge.store.engine import StoreError
from bridge.store.opening import create_engine, open_store
from tests.support.commands import run_sql
from tests.support.core import InlineExecutor
from tests.support.fixture_database import KEY_PATH, load_fixture

pytestmark = pytest.mark.slow

LEASE_TTL = 10


@pytest.fixture
def environment(new_environment, postgres):
    return new_environment(postgres.create_database())


@pytest.fixture
def old_replica(bridge, monkeypatch):
    later_format = "CREATE TABLE bridge_later_format (id INTEGER)"
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, later_format])
    return bridge


def start_opening(environment):
    engine, clock = create_engine(environment.database), environment.clock
    key_path = environment.directory / "state.key"
    return environment.start_call(open_store(engine, key_path, InlineExecutor(clock), clock))


def test_a_running_replica_prevents_the_migration(environment, old_replica):
    results = start_opening(environment)
    environment.advance_clock(LEASE_TTL + 2)
    assert results[0].check(StoreError)
    assert "Stop all replicas" in results[0].getErrorMessage()
    assert old_replica.query_rows("SELECT max(version) FROM bridge_schema") == [(len(schema.MIGRATIONS) - 1,)]
    old_replica.send_message()
    assert len(old_replica.turns) == 1


def test_a_running_replica_of_release_1_0_0_prevents_the_migration_until_its_lease_expires(environment):
    load_fixture("postgres", environment.database)
    shutil.copy(KEY_PATH, environment.directory / "state.key")
    run_sql(environment.database, f"UPDATE bridge_replicas SET expires_at = {int(time.time() + 3600) * 1000}")
    results = start_opening(environment)
    environment.advance_clock(3)
    assert results == []
    run_sql(environment.database, f"UPDATE bridge_replicas SET expires_at = {int(time.time() - 1) * 1000}")
    environment.advance_clock(1)
    db, _ = results[0]
    assert environment.get_result(db.read(schema.read_format_version)) == len(schema.MIGRATIONS)
    environment.get_result(db.close())


def test_the_migration_waits_for_a_replica_that_is_stopping(environment, old_replica):
    results = start_opening(environment)
    environment.advance_clock(3)
    assert results == []
    environment.get_result(old_replica.core.stop())
    environment.advance_clock(1)
    db, _ = results[0]
    assert environment.get_result(db.read(schema.read_format_version)) == len(schema.MIGRATIONS)
    environment.get_result(db.close())
