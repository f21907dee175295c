"""Pools with several members, on a fake clock."""

from contextlib import closing

import pytest

from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import LimitExceeded
from bridge.protocol.model import TaskState
from bridge.store import dispatch, events
from bridge.store.rows import Pool
from bridge.store.slots import SKIP_DURATION_MS
from bridge.tasks.turn import TurnMoved
from tests.support.core import AGENT, ALICE, BOB, ScriptedBackend, build_send_request, get_text
from tests.support.wall_clock import DAY

POOL_KEY = str(AGENT)
OTHER_POOL = AgentRef("demo", "other")
MEMBER_A = AgentRef("demo", "a")
LEASE_TTL = 10


def build_pool(slugs, fills_in_order=True):
    return Pool(tuple(f"demo/{slug}" for slug in slugs), fills_in_order)


@pytest.fixture(autouse=True)
def pools(monkeypatch):
    pools = {POOL_KEY: build_pool("ab")}
    monkeypatch.setattr(ScriptedBackend, "get_pool", lambda self, snapshot, key: pools.get(key))
    return pools


def get_running_turns(bridge):
    """Return the text of each open turn, by its member's slug."""
    return {turn.slot_key[-1]: get_text(turn.message) for turn in bridge.open_turns}


def get_turn(bridge, slug):
    [turn] = [turn for turn in bridge.open_turns if turn.slot_key.endswith(f"/{slug}")]
    return turn


def finish_turns(bridge, slugs):
    """End the turns of `slugs` in one batch."""
    for turn in [get_turn(bridge, slug) for slug in slugs]:
        turn.complete("done")
        bridge.open_turns[turn].callback(None)
    bridge.environment.clock.advance(0)


def try_to_move(bridge, slug, **options):
    turn = get_turn(bridge, slug)
    try:
        bridge.environment.get_result(turn.move_to_another_slot(**options))
    except TurnMoved as error:
        bridge.open_turns[turn].errback(error)
        bridge.environment.clock.advance(0)
        return True
    return False


def reload_config(bridge):
    bridge.update_config("limits")
    bridge.environment.clock.advance(0)


def test_the_slot_is_chosen_when_the_turn_is_claimed(bridge):
    for text in ("slow", "1", "2", "3"):
        bridge.send_message(text)
    finish_turns(bridge, "b")
    finish_turns(bridge, "b")
    assert get_running_turns(bridge) == {"a": "slow", "b": "3"}


def test_the_queue_is_fair_between_callers_and_has_one_limit(bridge):
    bridge.update_config("limits", queued_per_agent=6)
    for index in range(6):
        bridge.send_message(f"alice {index}")
    for index in range(2):
        bridge.send_message(f"bob {index}", BOB)
    with pytest.raises(LimitExceeded):
        bridge.send_message()
    for _ in range(3):
        finish_turns(bridge, "ab")
    texts = [get_text(turn.message) for turn in bridge.turns[2:]]
    assert texts == ["alice 2", "bob 0", "alice 3", "bob 1", "alice 4", "alice 5"]


@pytest.mark.parametrize(("fills_in_order", "expected"), [(True, "aaaa"), (False, "abca")])
def test_a_new_context_takes_the_first_or_the_longest_free_member(bridge, pools, fills_in_order, expected):
    pools[POOL_KEY] = build_pool("abc", fills_in_order)
    for _ in expected:
        bridge.send_message()
        bridge.finish_turn()
        bridge.environment.advance_clock(1)
    assert "".join(turn.slot_key[-1] for turn in bridge.turns) == expected


def test_a_shared_member_runs_one_turn_at_a_time_and_serves_its_pools_in_rotation(bridge, pools):
    pools.update({POOL_KEY: build_pool("a"), str(OTHER_POOL): build_pool("a")})
    for agent in (MEMBER_A, AGENT, OTHER_POOL):
        for _ in range(2):
            bridge.send_message(agent.slug, agent=agent)
    for _ in range(6):
        assert len(bridge.open_turns) == 1
        finish_turns(bridge, "a")
    assert [turn.agent.slug for turn in bridge.turns] == ["a", "echo", "other"] * 2


def test_a_context_stays_on_its_member_after_a_restart(environment, bridge):
    bridge.send_message("first")
    bridge.send_message("second", context_id="c")
    finish_turns(bridge, "ab")
    bridge.simulate_crash()
    bridge = environment.start_replica()
    for text in ("third", "fourth"):
        bridge.send_message(text, context_id="c")
    bridge.send_message("same id, other caller", BOB, context_id="c")
    assert get_running_turns(bridge) == {"b": "third", "a": "same id, other caller"}
    assert [turn.context_bound_at is None for turn in bridge.turns] == [False, True]
    finish_turns(bridge, "ab")
    assert get_running_turns(bridge) == {"b": "fourth"}
    assert not any(turn.is_context_lost for turn in bridge.turns)


def test_queued_turns_of_a_new_context_run_on_one_member(bridge):
    bridge.send_message()
    bridge.send_message()
    for text in ("1", "2", "3"):
        bridge.send_message(text, context_id="c")
    bridge.send_message("unrelated")
    finish_turns(bridge, "ab")
    assert get_running_turns(bridge) == {"a": "1", "b": "unrelated"}
    finish_turns(bridge, "ba")
    assert get_running_turns(bridge) == {"a": "2"}


def test_a_reload_moves_queued_turns_from_a_removed_member_and_reports_the_lost_context(bridge, pools):
    for text in ("1", "2", "3"):
        bridge.send_message(text, context_id="c")
    pools[POOL_KEY] = build_pool("bc")
    reload_config(bridge)
    assert get_running_turns(bridge) == {"a": "1", "b": "2"}
    finish_turns(bridge, "ab")
    assert get_running_turns(bridge) == {"b": "3"}
    assert [turn.is_context_lost for turn in bridge.turns] == [False, True, False]


def test_a_member_added_during_a_restart_takes_a_queued_turn(environment, bridge, pools):
    for text in ("1", "2", "3"):
        bridge.send_message(text)
    bridge.simulate_crash()
    pools[POOL_KEY] = build_pool("abc")
    bridge = environment.start_replica()
    environment.advance_clock(LEASE_TTL + 4)
    assert get_running_turns(bridge) == {"a": "1", "b": "2", "c": "3"}


@pytest.mark.parametrize("is_drained", [True, False])
def test_a_follow_up_returns_to_the_member_that_asked(bridge, is_drained):
    bridge.send_message("other")
    task = bridge.send_message("question")
    bridge.send_message("queued", BOB)
    turn = get_turn(bridge, "b")
    turn.request_input("which?")
    bridge.release_turn(turn) if is_drained else bridge.environment.clock.advance(0)
    bridge.send_message("answer", task_id=task.id)
    if not is_drained:
        bridge.release_turn(turn)
    assert get_running_turns(bridge) == {"a": "other", "b": "answer"}


def test_an_unsent_turn_moves_and_the_failed_member_is_skipped_for_a_while(environment, bridge):
    task = bridge.send_message("1", context_id="c")
    bridge.send_message("2", context_id="c")
    assert try_to_move(bridge, "a")
    bridge.send_message("3")
    assert get_running_turns(bridge) == {"b": "1"}
    assert not get_turn(bridge, "b").is_context_lost
    environment.advance_clock(SKIP_DURATION_MS // 1000 + 2)
    finish_turns(bridge, "b")
    assert get_running_turns(bridge) == {"a": "3", "b": "2"}
    assert bridge.get_state(task) is TaskState.COMPLETED


def test_a_turn_that_leaves_a_removed_member_follows_its_context(bridge, pools):
    bridge.send_message("1", context_id="c")
    pools[POOL_KEY] = build_pool("bc")
    bridge.send_message("2", context_id="c")
    assert try_to_move(bridge, "a")
    assert get_running_turns(bridge) == {"b": "2"}
    finish_turns(bridge, "b")
    assert get_running_turns(bridge) == {"b": "1"}


def test_a_turn_that_may_have_been_sent_never_moves(bridge):
    bridge.send_message()
    bridge.turns[0].checkpoint = "sending"
    assert not try_to_move(bridge, "a")


def test_a_context_with_memory_moves_only_if_its_member_is_gone(bridge):
    bridge.send_message(context_id="c")
    bridge.finish_turn()
    bridge.send_message(context_id="c")
    assert not try_to_move(bridge, "a")
    assert try_to_move(bridge, "a", is_slot_gone=True)
    assert get_turn(bridge, "b").is_context_lost


def test_when_all_members_have_failed_turns_wait_in_their_slots(bridge):
    bridge.send_message("1")
    assert try_to_move(bridge, "a")
    bridge.send_message("2")
    assert not try_to_move(bridge, "b")
    assert get_running_turns(bridge) == {"b": "1", "a": "2"}


def test_canceling_finds_the_turn_in_the_queue_or_on_its_member(bridge):
    _, running, queued = (bridge.send_message(text) for text in ("1", "2", "3"))
    bridge.cancel_task(queued)
    bridge.cancel_task(running)
    assert [turn.is_final for turn in bridge.turns] == [False, True]
    finish_turns(bridge, "ab")
    assert get_running_turns(bridge) == {}
    assert bridge.query_rows("SELECT name FROM bridge_lanes WHERE is_active = 1") == []


def test_the_queue_reports_an_outage_and_times_out_only_if_every_member_has_one(environment, bridge):
    bridge.update_config("timeouts", task=0)
    *_, queued = (bridge.send_message() for _ in range(3))
    bridge.update_config("timeouts", task=20)

    def report_failures(slugs, seconds):
        for _ in range(seconds):
            for slug in slugs:
                get_turn(bridge, slug).checkpoint = "sending"
                get_turn(bridge, slug).outage.report_failure("the Hub is down")
                get_turn(bridge, slug).flush()
            environment.advance_clock(1)
        return bridge.get_task(queued).status

    assert "Hub" not in get_text(report_failures("a", 30).message)
    assert "the Hub is down" in get_text(report_failures("ab", 15).message)
    assert report_failures("ab", 7).state is TaskState.FAILED


def test_an_unused_pool_and_its_contexts_are_purged(environment, bridge):
    bridge.send_message(context_id="c")
    bridge.finish_turn()
    count_sql = "SELECT (SELECT count(*) FROM bridge_lanes), (SELECT count(*) FROM bridge_contexts)"
    environment.clock.advance(29 * DAY)
    assert bridge.query_rows(count_sql) == [(3, 1)]
    environment.clock.advance(2 * DAY)
    assert bridge.query_rows(count_sql) == [(0, 0)]
    assert bridge.send_message(context_id="c").status.state is TaskState.WORKING


def send_with_members(bridge, pools, slugs, **fields):
    """Run one turn on `bridge`, whose configuration lists the members `slugs`."""
    pools[POOL_KEY] = build_pool(slugs)
    bridge.send_message(**fields)
    bridge.finish_turn()
    return bridge.turns[-1].slot_key[-1], bridge.turns[-1].is_context_lost


@pytest.mark.slow
def test_the_members_of_the_newest_configuration_apply_while_its_replica_runs(
    new_environment, postgres, pools
):
    environment = new_environment(postgres.create_database())
    old = environment.start_replica()
    assert send_with_members(old, pools, "a") == ("a", False)
    environment.advance_clock(1)
    new = environment.start_replica()
    assert send_with_members(new, pools, "ba", context_id="c") == ("b", False)
    assert send_with_members(old, pools, "a", context_id="c") == ("b", False)
    new.simulate_crash()
    environment.advance_clock(2 * LEASE_TTL)
    assert send_with_members(old, pools, "a", context_id="c") == ("a", True)


def test_a_send_that_started_before_a_reload_does_not_restore_the_old_members(environment, bridge, pools):
    old_snapshot = bridge.core.config.current
    environment.advance_clock(1)
    reload_config(bridge)
    send_with_members(bridge, pools, "ba", context_id="c")
    pools[POOL_KEY] = build_pool("a")
    request = build_send_request("slow route", wait=False, context_id="c")
    environment.get_result(bridge.service.send_message(old_snapshot, ALICE, AGENT, request, "1.0"))
    assert get_running_turns(bridge) == {"b": "slow route"}


def test_pausing_a_parent_key_pauses_the_pools_of_all_callers(environment, bridge, pools, monkeypatch):
    async def route_by_caller(self, snapshot, caller, agent, message, *, context_chosen):
        key = f"{POOL_KEY}/{caller.id}"
        pools[key] = Pool((f"demo/{caller.id[-1]}",), parent_key=POOL_KEY)
        return key

    def set_paused(key, is_paused):
        environment.advance_clock(1)
        environment.get_result(bridge.core.db.write(dispatch.set_paused, f"scripted:{key}", is_paused))

    del pools[POOL_KEY]
    monkeypatch.setattr(ScriptedBackend, "route_message", route_by_caller)
    busy, idle, paused, new = (Caller(f"key:{slug}", slug) for slug in "abcd")
    for caller in (busy, idle, paused):
        bridge.send_message("first", caller)
    bridge.send_message("queued", busy)
    finish_turns(bridge, "bc")
    set_paused(f"{POOL_KEY}/{paused.id}", True)
    set_paused(POOL_KEY, True)
    for caller in (idle, paused, new):
        bridge.send_message("queued", caller)
    finish_turns(bridge, "a")
    assert get_running_turns(bridge) == {}
    set_paused(POOL_KEY, False)
    assert get_running_turns(bridge) == dict.fromkeys("abd", "queued")


def test_a_freed_slot_stores_its_next_checkpoint_before_the_previous_answer_is_published(bridge, monkeypatch):
    for text in ("first", "second", "queued"):
        bridge.send_message(text)
    published = []

    async def store_checkpoint(turn):
        turn.checkpoint = "sent"
        await turn.flush()

    def record_checkpoint_count(appended):
        with closing(bridge.core.db.engine.connect()) as connection:
            [(count,)] = connection.execute("SELECT count(note) FROM bridge_lanes").fetchall()
        published.append((appended.entries[-1].event.status.state, count))

    monkeypatch.setattr(bridge.backend, "script", store_checkpoint)
    bridge.core.db.add_listener(events.APPENDED, record_checkpoint_count)
    finish_turns(bridge, "a")
    assert published[:2] == [(TaskState.COMPLETED, 1), (TaskState.WORKING, 1)]
