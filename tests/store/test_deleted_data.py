"""Data that retention has purged cannot be recovered from SQLite's files."""

from pathlib import Path

import pytest

from tests.support.wall_clock import DAY

pytestmark = pytest.mark.slow


SECRET = "confidential "


def test_an_expired_task_leaves_no_text_in_the_database_or_its_log(new_environment, tmp_path):
    environment = new_environment(str(tmp_path / "state.db"))
    bridge = environment.start_replica()
    # Larger than the log at a checkpoint, so that the log file grows.
    bridge.send_message(SECRET * 800_000)
    bridge.finish_turn(SECRET * 800_000)
    environment.clock.advance(31 * DAY)
    assert bridge.query_rows("SELECT id FROM bridge_tasks") == []

    def fill_log(txn):
        txn.execute("CREATE TABLE IF NOT EXISTS counter AS SELECT 0 AS value")
        txn.execute("UPDATE counter SET value = value + 1")

    # Each commit adds a page to the log, as a lease renewal does. They do not need to be durable.
    environment.get_result(bridge.core.db.read(lambda txn: txn.fetch_all("PRAGMA synchronous = OFF")))
    for _ in range(4100):
        environment.get_result(bridge.core.db.write(fill_log))
    files = [Path(environment.database), Path(f"{environment.database}-wal")]
    assert [path.read_bytes().count(SECRET.encode()) for path in files] == [0, 0]
