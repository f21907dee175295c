"""On SQLite a write batch reuses the previous batch's rows, and never a stale one."""

import sqlite3
from contextlib import closing

import pytest

from bridge.store import retained_rows, rows

SET_ROUND = "UPDATE bridge_lanes SET round = 7"


@pytest.fixture
def environment(new_environment, tmp_path):
    return new_environment(str(tmp_path / "state.db"))


@pytest.fixture
def write(environment, bridge):
    def run_write(function, *args):
        return environment.get_result(bridge.core.db.write(function, *args))

    run_write(set_round, 1)
    return run_write


def set_round(txn, value):
    slot = rows.get_slot(txn, "slot")
    slot.round = value
    rows.save_slot(txn, slot)


def get_round(txn):
    return rows.get_slot(txn, "slot").round


def count_slot_reads(write):
    statements = []
    connection = write(lambda txn: txn._connection)
    connection.set_trace_callback(statements.append)
    assert write(get_round) == 1
    connection.set_trace_callback(None)
    return sum("FROM bridge_lanes" in sql for sql in statements)


def test_committed_row_is_not_read_again(write):
    assert count_slot_reads(write) == 0


def test_retained_row_count_is_bounded(write):
    keys = list(map(str, range(retained_rows.MAX_RETAINED_ROWS)))
    write(lambda txn: rows.load_rows(txn, rows.RowRequest(task_ids=keys)))
    assert count_slot_reads(write) == 1


def test_rolled_back_change_is_discarded(write):
    def set_round_and_fail(txn):
        set_round(txn, 2)
        raise ValueError

    with pytest.raises(ValueError):
        write(set_round_and_fail)
    assert write(get_round) == 1


@pytest.mark.parametrize("method", ["execute", "execute_returning", "buffer_statement"])
def test_statement_in_batch_invalidates_rows(write, method):
    write(lambda txn: getattr(txn, method)(SET_ROUND))
    assert write(get_round) == 7


def test_commit_of_another_connection_invalidates_rows(environment, write):
    with closing(sqlite3.connect(environment.database, autocommit=True)) as connection:
        connection.execute(SET_ROUND)
    assert write(get_round) == 7
