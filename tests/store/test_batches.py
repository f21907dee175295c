"""Which writes share a batch, and how its notifications and log lines are delivered."""

import io
import itertools
import sys

import pytest
from twisted.logger import Logger

from bridge.protocol.caller import AgentRef
from bridge.scheduling.log_output import buffer_log_lines
from bridge.store import database, dispatch, writer
from bridge.store.transaction import Transaction
from bridge.telemetry import logs
from tests.support.core import get_text


@pytest.fixture
def sqlite_environment(new_environment, tmp_path):
    return new_environment(str(tmp_path / "state.db"))


def get_batch_sizes(environment, write_counts, urgent_index=None):
    """Add `write_counts[n]` writes in reactor iteration n."""
    db, transactions = environment.start_replica().core.db, []

    def add_writes(index):
        if index + 1 < len(write_counts):
            environment.clock.callLater(0, add_writes, index + 1)
        if index == urgent_index:
            db.call_before_batch(lambda: None, is_urgent=True)
        for _ in range(write_counts[index]):
            db.write(transactions.append)

    add_writes(0)
    environment.clock.advance(0)
    return [len(list(group)) for _, group in itertools.groupby(transactions)]


def test_sqlite_batch_starts_after_an_iteration_without_writes(sqlite_environment):
    assert get_batch_sizes(sqlite_environment, [1, 1, 1, 1, 0, 0, 0, 1]) == [4, 1]


def test_continuous_writes_delay_a_sqlite_batch_for_a_bounded_number_of_iterations(sqlite_environment):
    sizes = get_batch_sizes(sqlite_environment, [1] * 3 * database.MAX_COLLECT_ITERATIONS)
    assert sizes[0] == 2 + database.MAX_COLLECT_ITERATIONS


def test_large_sqlite_batch_does_not_wait_for_further_writes(sqlite_environment):
    sizes = get_batch_sizes(sqlite_environment, [database.MAX_COLLECTED_WRITES, 1, 1])
    assert sizes == [database.MAX_COLLECTED_WRITES + 1, 1]


def test_urgent_write_ends_only_the_wait_of_its_own_batch(sqlite_environment):
    assert get_batch_sizes(sqlite_environment, [1] * 8, urgent_index=2) == [3, 5]


def test_batch_listener_receives_all_payloads_before_other_listeners(environment, bridge):
    db, calls = bridge.core.db, []
    db.add_listener("topic", calls.append)
    db.add_batch_listener("topic", calls.append)
    db.write(lambda txn: txn.notify_local("topic", 1))
    db.write(lambda txn: txn.notify_local("another topic", 2))
    environment.get_result(db.write(lambda txn: txn.notify_local("topic", 3)))
    assert calls == [[1, 3], 1, 3]


def test_buffered_log_lines_are_written_after_an_exception(monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(output))
    log = Logger("bridge.test", observer=logs._Writer("text"))

    def log_and_raise():
        with buffer_log_lines():
            log.info("first")
            log.info("second")
            assert output.getvalue() == b""
            raise ValueError("expected")

    with pytest.raises(ValueError, match="expected"):
        log_and_raise()
    log.info("third")
    assert [line.split()[-1] for line in output.getvalue().splitlines()] == [b"first", b"second", b"third"]


def finish_turns_at_once(environment, slot_count, add_writes=lambda db: None):
    """Each slot has one queued turn. Return the number of queued turns that each batch starts."""
    bridge, claim_counts = environment.start_replica(), []
    for index in range(slot_count):
        for _ in range(2):
            bridge.send_message(str(index), agent=AgentRef("demo", f"agent-{index}"))
    bridge.core.db.add_batch_listener(dispatch.CLAIMED, lambda claims: claim_counts.append(len(claims)))
    for turn, release in list(bridge.open_turns.items()):
        turn.complete("done")
        release.callback(None)
    add_writes(bridge.core.db)
    environment.clock.advance(0)
    texts = [get_text(turn.message) for turn in bridge.turns[slot_count:]]
    assert texts == [str(index) for index in range(slot_count)]
    return claim_counts


def test_sqlite_batch_ends_after_a_few_slots_are_freed_for_queued_turns(sqlite_environment):
    assert finish_turns_at_once(sqlite_environment, 10) == [4, 4, 2]


def test_backlog_of_freed_slots_takes_larger_batches(sqlite_environment):
    assert finish_turns_at_once(sqlite_environment, 10 * writer.WRITES_PER_DISPATCH)[0] == 10


def test_slow_commits_take_larger_batches(sqlite_environment, monkeypatch):
    flush = Transaction.flush

    def flush_slowly(txn, statements=()):
        if ("COMMIT", ()) in statements:
            sqlite_environment.clock.rightNow += 7.5 * writer.DISPATCH_SECONDS
        return flush(txn, statements)

    monkeypatch.setattr(Transaction, "flush", flush_slowly)
    assert finish_turns_at_once(sqlite_environment, 10) == [8, 2]


def test_bisected_batch_postpones_no_write(sqlite_environment):
    def add_failing_write(db):
        db.write(lambda txn: 1 / 0).addErrback(lambda _: None)

    assert sum(finish_turns_at_once(sqlite_environment, 40, add_failing_write)) == 40


def test_postgres_batch_includes_all_freed_slots(new_environment, postgres):
    assert finish_turns_at_once(new_environment(postgres.create_database()), 10) == [10]
