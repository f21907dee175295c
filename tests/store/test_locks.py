"""On PostgreSQL a batch costs a fixed number of round trips, and a held lock delays only its own pool."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import Mock

import pytest
from twisted.internet.defer import Deferred, gatherResults

from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import LimitExceeded
from bridge.protocol.model import PushConfig, TaskState
from bridge.store import dispatch, lock_contention, retry_keys, rows
from bridge.store.batch import Query
from bridge.store.errors import StoreUnavailable
from bridge.store.postgres_pipeline import Pipeline
from bridge.store.rows import Pool
from bridge.store.transaction import Transaction
from tests.support.core import AGENT, ALICE, BOB, ScriptedBackend, build_send_request, get_text
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

LEASE_TTL = 10
OTHER_AGENT = AgentRef("demo", "other")


@pytest.fixture
def environment(new_environment, postgres, monkeypatch):
    monkeypatch.setattr(lock_contention, "WAIT_TIMEOUT_MS", 1)
    return new_environment(postgres.create_database())


def start_send(bridge, text="hello", caller=ALICE, agent=AGENT, **fields):
    request = build_send_request(text, wait=False, **fields)
    return Deferred.fromCoroutine(
        bridge.service.send_message(bridge.core.config.current, caller, agent, request, "1.0")
    )


@contextmanager
def hold_pool_lock(bridge):
    """Keep a transaction open that has locked `AGENT`, as a frozen replica would."""
    engine = bridge.core.db.engine
    with closing(engine.connect()) as connection:
        txn = Transaction(connection, 0, "frozen", dialect=engine.dialect)
        txn.execute("BEGIN")
        rows.get_slot(txn, f"scripted:{AGENT}")
        yield txn
        txn.execute("COMMIT")


@pytest.mark.parametrize("is_pool", [False, True])
@pytest.mark.parametrize("slot_count", [2, 30])
def test_round_trips_do_not_depend_on_the_size_of_a_batch(environment, monkeypatch, slot_count, is_pool):
    agents = [AgentRef("demo", f"agent-{index}") for index in range(slot_count)]
    if is_pool:
        pool, agents = Pool(tuple(map(str, agents))), [AGENT] * slot_count
        monkeypatch.setattr(ScriptedBackend, "get_pool", lambda *_: pool)
    bridge = environment.start_replica()
    bridge.send_message(agent=agents[0])  # stores the pool's members
    bridge.finish_turn()
    connection, round_trips = environment.get_result(bridge.core.db.write(lambda txn: txn._connection)), []

    def run_counted_batch(job):
        with monkeypatch.context() as patch:
            for name in ("execute", "execute_pipeline"):
                method = getattr(connection, name)
                patch.setattr(
                    connection, name, lambda *args, call=method: round_trips.append(args) or call(*args)
                )
            job()

    def count_round_trips(action):
        round_trips.clear()
        environment.get_result(gatherResults(action()))
        return len(round_trips)

    bridge.core.executor.submit_write = run_counted_batch

    def send_messages(prefix):
        webhook = PushConfig("https://hook.test/")
        return [
            start_send(bridge, "hi", Caller(f"key:{index}", ""), agent, message_id=prefix, webhook=webhook)
            for index, agent in enumerate(agents)
        ]

    def finish_turns():
        for turn, released in list(bridge.open_turns.items()):
            turn.complete("done")
            released.callback(None)
        return []

    # The third round trip counts the active tasks, which a caller's first send does.
    assert count_round_trips(lambda: send_messages("running")) == 3
    assert count_round_trips(lambda: send_messages("queued")) == 2
    assert count_round_trips(lambda: [turn.flush() for turn in bridge.open_turns]) == 2
    assert count_round_trips(finish_turns) == 4
    assert sum("bridge_queue" in sql for sql, _ in round_trips[-1][0]) <= 2
    assert len(bridge.open_turns) == slot_count
    assert count_round_trips(finish_turns) == 2


def test_a_locked_pool_delays_only_its_own_writes_and_keeps_their_order(environment, bridge, monkeypatch):
    monkeypatch.setattr("bridge.store.writer.MAX_BATCH_QUERIES", 2)
    with hold_pool_lock(bridge):
        blocked = [start_send(bridge, "1"), start_send(bridge, "2")]
        assert bridge.send_message("other", agent=OTHER_AGENT).status.state is TaskState.WORKING
        blocked.append(start_send(bridge, "3"))
        environment.advance_clock(3)
        assert not any(send.called for send in blocked)
    environment.advance_clock(1)
    for _ in range(2):
        bridge.finish_turn()
    assert [get_text(turn.message) for turn in bridge.turns] == ["other", "1", "2", "3"]


def count_lock_waiters(txn):
    return txn.fetch_one("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")[0]


def test_a_blocked_batch_gets_the_lock_when_it_is_released_and_includes_later_writes(bridge, monkeypatch):
    monkeypatch.setattr(lock_contention, "WAIT_TIMEOUT_MS", 5000)
    db, results = bridge.core.db, []

    def release_lock(txn):
        wait_until(lambda: count_lock_waiters(txn))
        db._writer.pending_writes.append(query := Query(lambda _: "later", ()))
        results.append(query)
        txn.execute("COMMIT")

    with hold_pool_lock(bridge) as txn, ThreadPoolExecutor() as executor:
        executor.submit(release_lock, txn)
        # The clock does not advance, so no retry timer fires.
        assert bridge.send_message().status.state is TaskState.WORKING
    assert [query.result for query in results] == ["later"]
    # The next batch queues at once. It finds the lock free, so the one after it does not.
    monkeypatch.setattr(
        "bridge.store.writer.wait_for_locks", wait := Mock(wraps=lock_contention.wait_for_locks)
    )
    for _ in range(2):
        bridge.send_message()
    assert wait.call_count == 1


def test_a_send_that_needs_two_busy_locks_waits_for_both(environment, bridge, monkeypatch):
    pool, wait_count = Pool(("demo/member",), parent_key="demo/parent"), 0
    monkeypatch.setattr(ScriptedBackend, "get_pool", lambda *_: pool)
    with closing(bridge.core.db.engine.connect()) as other_replica:

        def take_free_locks():
            txn = Transaction(other_replica, 0, "other", dialect=bridge.core.db.engine.dialect)
            txn.execute("BEGIN")
            rows.load_rows(txn, rows.RowRequest([f"scripted:{AGENT}", "scripted:demo/parent"]))

        def wait_between_batches_of_other_replica(*args):
            nonlocal wait_count
            wait_count += 1
            other_replica.execute("COMMIT")
            was_held = lock_contention.wait_for_locks(*args)
            if wait_count < 10:  # ends a livelock
                take_free_locks()
            return was_held

        monkeypatch.setattr("bridge.store.writer.wait_for_locks", wait_between_batches_of_other_replica)
        take_free_locks()
        assert bridge.send_message().status.state is TaskState.WORKING
    assert wait_count == 2


def test_a_lock_that_stays_held_is_awaited_once_per_cooldown(environment, bridge, monkeypatch):
    monkeypatch.setattr(
        "bridge.store.writer.wait_for_locks", wait := Mock(wraps=lock_contention.wait_for_locks)
    )
    with hold_pool_lock(bridge):
        sends = [environment.start_call(start_send(bridge)) for _ in range(3)]
        environment.clock.pump([lock_contention.COOLDOWN_SECONDS / 20] * 19)
        assert (wait.call_count, sends) == (lock_contention.MAX_TIMEOUT_COUNT, [[], [], []])
        environment.clock.pump([lock_contention.COOLDOWN_SECONDS / 20] * 2)
        assert wait.call_count == lock_contention.MAX_TIMEOUT_COUNT + 1


def test_a_minority_of_a_batch_polls_before_it_waits(environment, bridge, monkeypatch):
    monkeypatch.setattr(
        "bridge.store.writer.wait_for_locks", wait := Mock(wraps=lock_contention.wait_for_locks)
    )
    with hold_pool_lock(bridge):
        for agent in (AGENT, OTHER_AGENT, OTHER_AGENT):
            start_send(bridge, agent=agent)
        environment.clock.advance(0)
        assert (len(bridge.turns), wait.call_count) == (1, 0)
        for _ in range(2):
            start_send(bridge, agent=OTHER_AGENT)
        environment.clock.advance(2 * lock_contention.MAX_POLL_SECONDS)
        assert wait.called


def test_a_lock_held_for_the_query_timeout_fails_sends_and_loses_no_lease_or_answer(environment, bridge):
    other, task = environment.start_replica(), bridge.send_message()
    with hold_pool_lock(bridge) as txn:
        txn.execute("UPDATE bridge_clock SET uptime = uptime")
        bridge.finish_turn("kept")
        results = environment.start_call(start_send(bridge))
        environment.advance_clock(3 * LEASE_TTL)
        assert results[0].check(StoreUnavailable)
        assert bridge.core.db.write_error == ""
    environment.advance_clock(2)
    assert (get_text(bridge.get_task(task)), other.turns) == ("kept", [])


def test_a_takeover_that_finds_the_pool_locked_does_not_wait_for_the_next_heartbeat(environment, bridge):
    other = environment.start_replica()
    bridge.send_message()
    bridge.simulate_crash()
    with hold_pool_lock(other):
        environment.advance_clock(2 * LEASE_TTL)
        assert other.turns == []
    environment.clock.advance(0.2)
    assert [turn.is_resumed for turn in other.turns] == [True]


def test_the_primary_key_decides_a_retry_that_another_pool_has_just_stored(environment, bridge, monkeypatch):
    original = bridge.send_message(caller=BOB)
    store_key = retry_keys.store_key

    def store_key_after_another_replica(txn, key, task_id, window_ms):
        with closing(bridge.core.db.engine.connect()) as other:
            other.execute(
                "INSERT INTO bridge_retries VALUES (?, ?, ?)", (key, original.id, txn.now + window_ms)
            )
        store_key(txn, key, task_id, window_ms)

    monkeypatch.setattr(retry_keys, "store_key", store_key_after_another_replica)
    assert bridge.send_message(caller=BOB, message_id="m").id == original.id
    assert bridge.query_rows("SELECT id FROM bridge_tasks") == [(original.id,)]


@pytest.mark.parametrize("limit_name", ["concurrent_tasks", "tasks_per_caller"])
def test_a_task_limit_includes_the_sends_of_other_replicas(environment, bridge, limit_name):
    bridge.update_config("limits", **{limit_name: 4})
    other = environment.start_replica()
    for replica in (bridge, other) * 2:
        replica.send_message()
    for replica in (bridge, other):
        with pytest.raises(LimitExceeded):
            replica.send_message()


@pytest.mark.parametrize("limit_name", ["concurrent_tasks", "tasks_per_caller"])
def test_a_task_limit_includes_an_uncommitted_send_to_another_pool(
    environment, bridge, monkeypatch, limit_name
):
    bridge.update_config("limits", **{limit_name: 1})
    other, claim_slot, results = environment.start_replica(), dispatch.claim_slot, []

    def claim_slot_during_another_send(*args):
        monkeypatch.setattr(dispatch, "claim_slot", claim_slot)
        results.append(environment.start_call(start_send(other, agent=OTHER_AGENT)))
        claim_slot(*args)

    monkeypatch.setattr(dispatch, "claim_slot", claim_slot_during_another_send)
    bridge.send_message()
    environment.advance_clock(1)
    assert other.turns == []
    assert results[0][0].check(LimitExceeded)


def test_a_low_limit_per_caller_adds_two_round_trips_to_a_batch(environment, bridge, monkeypatch):
    bridge.update_config("limits", tasks_per_caller=5)
    bridge.send_message()
    execute, round_trips = Pipeline.execute_statements, []
    monkeypatch.setattr(Pipeline, "execute_statements", lambda *args: round_trips.append(1) or execute(*args))
    sends = [start_send(bridge, "hi", Caller(f"key:{n}", ""), AgentRef("demo", f"a{n}")) for n in range(30)]
    environment.get_result(gatherResults(sends))
    assert len(round_trips) == 4


def test_a_takeover_of_many_locked_slots_costs_a_fixed_number_of_round_trips(
    environment, bridge, monkeypatch
):
    other, agents = environment.start_replica(), [AgentRef("demo", f"a{index}") for index in range(40)]
    environment.get_result(gatherResults([start_send(bridge, agent=agent) for agent in agents]))
    bridge.simulate_crash()
    execute, round_trips = Pipeline.execute_statements, []
    with hold_pool_lock(other) as txn:
        rows.load_rows(txn, rows.RowRequest([f"scripted:{agent}" for agent in agents]))
        environment.advance_clock(2 * LEASE_TTL)
    monkeypatch.setattr(Pipeline, "execute_statements", lambda *args: round_trips.append(1) or execute(*args))
    environment.clock.advance(0.2)
    assert len(other.turns) == len(agents)
    assert len(round_trips) < 20
