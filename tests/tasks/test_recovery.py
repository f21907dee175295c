"""Restarts, outages and replicas, on a fake clock."""

import sqlite3
import stat
from contextlib import closing
from functools import partial

import pytest
from msgspec.structs import replace
from twisted.internet.task import Clock
from twisted.logger import capturedLogs, formatEvent

from bridge.protocol import errors
from bridge.protocol.model import PushConfig, TaskState
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store.engine import StoreError
from bridge.store.errors import StoreUnavailable
from bridge.tasks.turn import LeaseLost, StopReason
from tests.support.core import AGENT, ALICE, BOB, build_send_request, get_text

pytestmark = pytest.mark.slow


LEASE_TTL = 10


@pytest.fixture
def sqlite_environment(new_environment, tmp_path):
    return new_environment(str(tmp_path / "state.db"))


@pytest.fixture
def postgres_environment(new_environment, postgres):
    return new_environment(postgres.create_database())


def test_open_tasks_resume_after_a_crash(environment, bridge):
    running, queued = (
        bridge.send_message("1", replace(ALICE, forwarded_token="scion_pat_x")),
        bridge.send_message("2"),
    )
    bridge.turns[0].checkpoint = {"sent": True}
    environment.get_result(bridge.turns[0].flush())
    bridge.simulate_crash()
    bridge = environment.start_replica()
    environment.advance_clock(LEASE_TTL + 4)
    [turn] = bridge.turns
    assert (turn.task_id, turn.is_resumed, turn.checkpoint) == (running.id, True, {"sent": True})
    assert turn.caller.forwarded_token == "scion_pat_x"
    bridge.finish_turn("one")
    bridge.finish_turn("two")
    assert [get_text(bridge.get_task(task)) for task in (running, queued)] == ["one", "two"]


def test_caller_token_is_encrypted_and_deleted_when_the_task_ends(environment, bridge):
    bridge.send_message(caller=replace(ALICE, forwarded_token="scion_pat_x"))
    [(turn_request, token)] = bridge.query_rows("SELECT ticket, token FROM bridge_lanes")
    assert b"scion_pat_x" not in turn_request + token
    bridge.turns[0].complete("still draining")
    environment.clock.advance(0)
    assert bridge.query_rows("SELECT token FROM bridge_lanes") == [(None,)]


def test_shutdown_completes_blocking_sends_and_preempts_turns(environment, bridge):
    reply = environment.start_call(
        bridge.service.send_message(bridge.core.config.current, ALICE, AGENT, build_send_request("hi"), "1.0")
    )
    stopped = environment.start_call(bridge.core.stop())
    assert (reply[0].status.state, bridge.turns[0].stop_reason, stopped) == (
        TaskState.WORKING,
        StopReason.PREEMPTED,
        [],
    )
    bridge.turns[0].checkpoint = "sent"
    bridge.release_turn(bridge.turns[0])
    assert stopped == [None]
    environment.replicas.clear()
    assert environment.start_replica().turns[0].checkpoint == "sent"


def test_locked_database_rejects_sends_and_loses_no_answer(sqlite_environment, monkeypatch):
    monkeypatch.setattr("bridge.store.sqlite.LOCK_TIMEOUT", 0)
    bridge = sqlite_environment.start_replica()
    task = bridge.send_message()
    with closing(sqlite3.connect(sqlite_environment.database)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(errors.Unavailable):
            bridge.send_message()
        bridge.finish_turn("kept")
        sqlite_environment.advance_clock(3)
        assert bridge.core.db.write_error == "database is locked"
    sqlite_environment.advance_clock(1)
    assert (get_text(bridge.get_task(task)), bridge.core.db.write_error) == ("kept", "")


@pytest.mark.parametrize(("fault", "logged"), [(ValueError("a bug"), 2), (StoreUnavailable("full"), 0)])
def test_periodic_job_continues_after_failures(fault, logged):
    clock, runs = Clock(), []

    async def raise_fault():
        runs.append(clock.seconds())
        raise fault

    with capturedLogs() as logs:
        PeriodicJob(clock, 1, raise_fault, "tidy up").start()
        clock.pump([1, 1])
    assert (runs, [formatEvent(line) for line in logs]) == ([1, 2], ["Could not tidy up"] * logged)


def test_failed_write_does_not_affect_other_writes_in_its_batch(environment, bridge):
    def insert_setting(txn, name, fail):
        txn.execute("INSERT INTO bridge_settings VALUES (?, '')", name)
        if fail:
            raise errors.InvalidParams("after a change")

    writes = [
        bridge.core.db.write(insert_setting, *row)
        for row in [("a", False), ("b", True), ("a", False), ("c", False)]
    ]
    assert [environment.start_call(write)[0] is None for write in writes] == [True, False, False, True]
    assert bridge.query_rows("SELECT name FROM bridge_settings WHERE value = '' ORDER BY name") == [
        ("a",),
        ("c",),
    ]


def test_state_files_have_mode_0600_and_an_exclusive_lock(sqlite_environment, tmp_path):
    sqlite_environment.start_replica().send_message()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    with pytest.raises(StoreError, match="another bridge is using"):
        sqlite_environment.start_replica()


def test_go_bridge_tables_are_not_modified(sqlite_environment):
    with closing(sqlite3.connect(sqlite_environment.database)) as go:
        go.executescript("CREATE TABLE tasks (id); INSERT INTO tasks VALUES ('go')")
    bridge = sqlite_environment.start_replica()
    bridge.send_message()
    assert bridge.query_rows("SELECT * FROM tasks") == [("go",)]


def test_non_database_file_is_rejected_and_not_modified(sqlite_environment, tmp_path):
    (tmp_path / "state.db").write_text("notes " * 100)
    with pytest.raises(StoreError, match="not a database"):
        sqlite_environment.start_replica()
    assert (tmp_path / "state.db").read_text() == "notes " * 100


def test_newer_format_is_rejected(environment, bridge):
    environment.get_result(
        bridge.core.db.write(lambda txn: txn.execute("INSERT INTO bridge_schema VALUES (99)"))
    )
    bridge.simulate_crash()
    with pytest.raises(StoreError, match="newer release"):
        environment.start_replica()


def test_mismatched_key_is_rejected(environment, bridge, tmp_path):
    bridge.simulate_crash()
    (tmp_path / "state.key").write_text("A" * 43 + "=")
    with pytest.raises(StoreError, match="does not hold this database's key"):
        environment.start_replica()


def test_replicas_share_a_slot_and_its_event_streams(postgres_environment):
    first, second = postgres_environment.start_replica(), postgres_environment.start_replica()
    running, queued = first.send_message("1"), second.send_message("2", BOB)
    received = postgres_environment.collect_entries(second.subscribe_to_task(running))
    assert second.turns == []
    first.finish_turn("one")
    second.cancel_task(queued, BOB)
    postgres_environment.advance_clock(3)
    assert (received[-2].event.status.state, received[-1]) == (TaskState.COMPLETED, None)
    assert first.turns[1].stop_reason is StopReason.CANCELED


def connect_notifications(*replicas):
    """Deliver notifications between `replicas` without a thread. Return the list that records them."""
    sent = []

    def broadcast_notifications(sender, _connection, notifications):
        sent.extend(notifications)
        for other in set(replicas) - {sender}:
            other.core.executor.call_from_thread(partial(other.core.db._on_notifications, notifications))

    for replica in replicas:
        replica.core.db.engine.notify = partial(broadcast_notifications, replica)
    return sent


def test_no_notification_is_sent_without_remote_subscribers(postgres_environment):
    first, second = postgres_environment.start_replica(), postgres_environment.start_replica()
    sent = connect_notifications(first, second)
    received = postgres_environment.collect_entries(
        first.subscribe_to_task(first.send_message(webhook=PushConfig("https://hook.test/")))
    )
    first.finish_turn()
    assert (received[-1], sent) == (None, [])


def test_remote_subscriber_receives_events_without_polling(postgres_environment):
    first, *others = replicas = [postgres_environment.start_replica() for _ in range(3)]
    connect_notifications(*replicas)
    running = first.send_message("1")
    readers = [postgres_environment.collect_entries(other.subscribe_to_task(running)) for other in others]
    queued = postgres_environment.start_call(
        others[0].service.send_message(
            others[0].core.config.current, BOB, AGENT, build_send_request("2"), "1.0"
        )
    )
    first.finish_turn("one")
    assert [received[-1] for received in readers] == [None, None]
    first.request_input()
    assert queued[0].status.state is TaskState.INPUT_REQUIRED
    answer = build_send_request("3", task_id=queued[0].id)
    answered = postgres_environment.start_call(
        others[1].service.send_message(others[1].core.config.current, BOB, AGENT, answer, "1.0")
    )
    first.cancel_task(queued[0], BOB)
    assert answered[0].status.state is TaskState.CANCELED


def test_event_between_snapshot_and_replica_subscription_is_delivered(postgres_environment):
    first, second = postgres_environment.start_replica(), postgres_environment.start_replica()
    task = first.send_message()
    delayed_jobs, executor = [], second.core.executor
    executor.submit_write = delayed_jobs.append
    received = postgres_environment.collect_entries(second.subscribe_to_task(task))
    first.finish_turn()
    assert None not in received
    delayed_jobs.pop()()
    postgres_environment.clock.advance(0)
    assert received[-1] is None


@pytest.mark.parametrize("second_reader", ["reconnects", "continues"])
def test_event_detected_by_one_subscription_is_delivered_to_all(postgres_environment, second_reader):
    first, second = postgres_environment.start_replica(), postgres_environment.start_replica()
    first.core.db.engine.notify = lambda connection, notifications: None
    task = first.send_message()
    received = postgres_environment.collect_entries(second.subscribe_to_task(task))
    lagging_subscription = second.subscribe_to_task(task, after=0)
    first.finish_turn()
    if second_reader == "reconnects":
        second.subscribe_to_task(task, after=1)
    else:
        postgres_environment.collect_entries(lagging_subscription)
    assert received[-1] is None


def test_poll_delivers_events_while_the_database_is_read_only(postgres_environment, monkeypatch):
    first, second = postgres_environment.start_replica(), postgres_environment.start_replica()
    sent = connect_notifications(first, second)
    task = first.send_message()
    with monkeypatch.context() as patch:
        patch.setattr(second.core.db.engine, "begin_write", "BEGIN READ ONLY")
        received = postgres_environment.collect_entries(second.subscribe_to_task(task))
    first.turns[0].emit_status("halfway")
    postgres_environment.advance_clock(3)
    assert (get_text(received[-1].event.status.message), sent) == ("halfway", [])
    second.subscribe_to_task(task)
    first.finish_turn()
    assert received[-1] is None


def test_failed_snapshot_read_causes_no_stale_reads(environment, bridge):
    db, count = bridge.core.db, "SELECT count(*) FROM bridge_replicas"
    with pytest.raises(ZeroDivisionError):
        environment.get_result(db.read_snapshot(lambda txn: (txn.fetch_all(count), 1 / 0)))
    with closing(db.engine.connect()) as other:
        other.execute("DELETE FROM bridge_replicas")
    assert bridge.query_rows(count) == [(0,)]


def test_a_replica_that_lost_its_lease_can_write_nothing(postgres_environment):
    frozen, other = postgres_environment.start_replica(), postgres_environment.start_replica()
    task = frozen.send_message()
    postgres_environment.get_result(
        other.core.db.write(lambda txn: txn.execute("UPDATE bridge_lanes SET holder = 'gone'"))
    )
    postgres_environment.get_result(other.service._scheduler._renew_leases())
    frozen.turns[0].complete("stale")
    with pytest.raises(LeaseLost):
        postgres_environment.get_result(frozen.turns[0].flush())
    assert frozen.turns[0].stop_reason is StopReason.PREEMPTED
    other.finish_turn("fresh")
    assert get_text(frozen.get_task(task)) == "fresh"


def test_database_restart_causes_no_failover_and_loses_no_answer(postgres_environment, postgres):
    first, second = postgres_environment.start_replica(), postgres_environment.start_replica()
    task = second.send_message()
    postgres_environment.advance_clock(LEASE_TTL * 2)
    postgres.stop()
    try:
        second.turns[0].complete("kept")
        postgres_environment.advance_clock(LEASE_TTL * 2)
    finally:
        postgres.start()
    postgres_environment.advance_clock(LEASE_TTL * 2)
    assert (get_text(first.get_task(task)), first.turns) == ("kept", [])
