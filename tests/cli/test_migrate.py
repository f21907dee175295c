import json
import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import psycopg
import pytest

from bridge.app.migration import migrate_to_postgres
from bridge.config.snapshot import State
from bridge.store import schema, table_copy
from bridge.store.engine import StoreError
from bridge.store.transaction import Transaction
from tests.store.test_format_1 import EXPECTED, FIXTURE, load_database
from tests.support.bridge import LOOPBACK_WEBHOOKS
from tests.support.commands import ManualReplyScript, run_sql, send_with_webhook, wait_for_answer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

MARKER_QUERY = "SELECT id FROM bridge_live_marker"


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.fixture
def format_1_state(tmp_path):
    with load_database(tmp_path / "state.db"):
        return State(database=str(tmp_path / "state.db"), key_file=str(FIXTURE / "test.key"))


def fetch_rows(url, sql):
    with psycopg.connect(url) as connection:
        return connection.execute(sql).fetchall()


def has_live_marker(path):
    with closing(sqlite3.connect(path)) as connection:
        return bool(connection.execute(MARKER_QUERY).fetchall())


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def test_the_next_step_names_the_directory_of_the_existing_workspaces(
    format_1_state, run_command, url, tmp_path
):
    state = {"database": format_1_state.database, "key_file": format_1_state.key_file}
    config_path = tmp_path / "local.yaml"
    config_path.write_text(json.dumps({"state": state, "local_agents": [{"name": "a", "command": ["true"]}]}))
    output = run_command("migrate", "--config", config_path, url)
    assert f"set agent_host.directory to {tmp_path}/state.db.agents," in output


def test_open_tasks_webhooks_and_pushed_settings_continue_on_postgres(
    new_hub, new_bridge, run_command, receiver, url, tmp_path
):
    hub = new_hub(script=(script := ManualReplyScript()))
    bridge = new_bridge(hub, push=LOOPBACK_WEBHOOKS)
    running = bridge.send_message("running", wait=False)
    queued = send_with_webhook(bridge, "queued", receiver.url)
    wait_until(lambda: script.turns)
    arguments = "migrate", "--config", bridge.config_path, url
    assert "another bridge is using" in run_command(*arguments, status=1)
    bridge.stop()
    overlay = {"provider_org": "Pushed Ltd", "provider_url": "https://example.com"}
    (tmp_path / "admin-overlay.json").write_text(json.dumps(overlay | {"present_keys": list(overlay)}))

    output = run_command(*arguments)
    assert "Tasks copied: 2" in output and f"state.key_file to {tmp_path}/state.db.key" in output
    assert "Create an empty one" in run_command(*arguments, status=1)
    shutil.copy(tmp_path / "state.db", tmp_path / "source.db")

    bridge.write_config(state={"database": url, "key_file": f"{tmp_path}/state.db.key"})
    bridge.start()
    for index, (task, text) in enumerate([(running, "running"), (queued, "queued")]):
        script.send_reply(index)
        assert wait_for_answer(bridge, task["id"]) == f"echo: {text}"
    wait_until(lambda: any(b"TASK_STATE_COMPLETED" in body for _, _, body in receiver.posts))
    assert {headers["X-A2A-Notification-Token"] for _, headers, _ in receiver.posts} == {"t0k"}
    card = bridge.http.get(f"{bridge.get_agent_url()}/.well-known/agent-card.json").json()
    assert card["provider"]["organization"] == "Pushed Ltd"
    bridge.stop()

    bridge.write_config(state={"database": str(tmp_path / "source.db")})
    assert bridge.start().get_task(queued["id"])["status"]["state"] == "TASK_STATE_FAILED"
    assert hub.agent.prompt_count == 2


def test_old_format_and_a_later_table_are_copied_in_bounded_memory(format_1_state, url, monkeypatch):
    later_format = """CREATE TABLE bridge_later (id BIGINT PRIMARY KEY, label TEXT, body {bytes})"""
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, later_format])
    monkeypatch.setattr(table_copy, "MAX_BATCH_BYTES", 100_000)
    run_sql(
        format_1_state.database,
        """WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 1000)
        INSERT INTO bridge_events SELECT 'large', n, 'é', 0, 0, zeroblob(n * 40) FROM numbers""",
    )
    tracemalloc.start()
    try:
        result = migrate_to_postgres(format_1_state, url)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result == (len(EXPECTED["tasks"]), None)
    assert peak_bytes < 5_000_000
    with closing(sqlite3.connect(format_1_state.database)) as source:
        tables = {name for (name,) in source.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        assert "bridge_later" in tables
        source.execute("DELETE FROM bridge_settings WHERE name = 'migrated_copy'")
        for table in tables - {"bridge_live_marker"}:
            sql = f"SELECT * FROM {table}"
            assert set(fetch_rows(url, sql)) == set(source.execute(sql)), table
    assert fetch_rows(url, MARKER_QUERY) == [(1,)]


def test_failed_copy_changes_neither_database(format_1_state, url):
    run_sql(format_1_state.database, "INSERT INTO bridge_settings VALUES ('nul', char(0))")
    expected_dump = dump_sqlite(format_1_state.database)
    with pytest.raises(StoreError, match="Cannot write to the target database"):
        migrate_to_postgres(format_1_state, url)
    assert fetch_rows(url, "SELECT tablename FROM pg_tables WHERE tablename LIKE 'bridge%'") == []
    assert dump_sqlite(format_1_state.database) == expected_dump


def migrate_until_commit(monkeypatch, state, url, commit_count):
    """Run `migrate` as a process that dies when it has made `commit_count` commits."""
    execute, commits = Transaction.execute, []

    def execute_or_exit(txn, sql, *params):
        if sql == "COMMIT":
            if len(commits) == commit_count:
                raise SystemExit
            commits.append(sql)
        return execute(txn, sql, *params)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Transaction, "execute", execute_or_exit)
        migrate_to_postgres(state, url)


@pytest.mark.parametrize("commit_counts", [(1,), (2,), (2, 1), (1, 2)])
def test_interrupted_migration_leaves_one_usable_store_and_can_be_repeated(
    new_environment, url, tmp_path, monkeypatch, commit_counts
):
    source = new_environment(str(tmp_path / "state.db"))
    bridge = source.start_replica()
    queued = [bridge.send_message(text) for text in ("running", "queued")][1]
    bridge.simulate_crash()
    state = State(database=source.database, key_file=str(tmp_path / "state.key"))
    for commit_count in commit_counts:
        migrate_until_commit(monkeypatch, state, url, commit_count)
        assert fetch_rows(url, MARKER_QUERY) == []
        with pytest.raises(StoreError, match="run migrate again"):
            new_environment(url).start_replica()
    assert has_live_marker(source.database) == (2 not in commit_counts)

    assert migrate_to_postgres(state, url).task_count == 2
    assert not has_live_marker(source.database)
    assert fetch_rows(url, MARKER_QUERY) == [(1,)]
    bridge = new_environment(url).start_replica()
    bridge.finish_turn()
    assert bridge.turns[-1].task_id == queued.id


def test_only_the_first_copy_sends_unsent_prompts(format_1_state, postgres, url, monkeypatch):
    migrate_to_postgres(format_1_state, url)
    second_url = postgres.create_database()
    migrate_until_commit(monkeypatch, format_1_state, second_url, 2)
    migrate_to_postgres(format_1_state, second_url)
    assert (fetch_rows(url, MARKER_QUERY), fetch_rows(second_url, MARKER_QUERY)) == ([(1,)], [])


def test_invalid_source_target_and_key_are_rejected(format_1_state, url, tmp_path):
    for state, target, expected_message in [
        (State(database=url), url, "PostgreSQL already"),
        (State(database=str(tmp_path / "missing.db")), url, "no bridge has used it"),
        (State(database=format_1_state.database), url, "does not hold this database's key"),
        (format_1_state, "other.db", "postgresql://"),
        (format_1_state, f"{url}_missing", "does not exist"),
    ]:
        with pytest.raises(StoreError, match=expected_message):
            migrate_to_postgres(state, target)
    assert not (tmp_path / "missing.db").exists()
