"""Loads the databases in `format_*_in_progress`, which released code wrote with work in progress."""

import json
import sqlite3
import time
from contextlib import closing

import psycopg

from bridge.store.opening import is_postgres
from tests.support.tools import ROOT
from tests.support.wall_clock import ProcessWallClock

FIXTURE_DIRECTORY = ROOT / "tests/store/format_1_in_progress"
KEY_PATH = ROOT / "tests/store/format_1/test.key"


def load_fixture(name, database, directory=FIXTURE_DIRECTORY):
    """Fill the empty `database` from the subdirectory `name`, and return its `expected.json`."""
    script = (directory / name / "database.sql").read_text()
    if is_postgres(database):
        with psycopg.connect(database) as connection:
            connection.execute(script)
    else:
        with closing(sqlite3.connect(database)) as connection:
            connection.executescript(script)
    return json.loads((directory / name / "expected.json").read_text())


def rewind_wall_clock(directory, expected):
    """Return a wall clock that continues from the time at which the fixture's process was killed."""
    wall_clock = ProcessWallClock(directory / "wall_clock")
    wall_clock.step(expected["stopped_at"] - time.time())
    return wall_clock


# With this seed, the simulated Hub generates the user, project and agent ids that the fixture contains.
HUB_SEED = 1


def remove_derived_fields(task):
    """Return `task` without the result in `history` and the queue position, neither of which is stored."""
    answer_ids = {artifact["artifactId"] for artifact in task.get("artifacts", ())}
    derived_ids = {*answer_ids, task["status"].get("message", {}).get("messageId")}
    history = [message for message in task["history"] if message["messageId"] not in derived_ids]
    status = {
        name: value for name, value in task["status"].items() if "Position in the queue" not in str(value)
    }
    return task | {"history": history, "status": status}
