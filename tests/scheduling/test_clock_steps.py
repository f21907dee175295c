"""The real command, while its wall clock steps."""

import time
from datetime import datetime

import psycopg
import pytest

from tests.support.commands import ManualReplyScript, wait_for_answer
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until
from tests.support.wall_clock import HOUR, YEAR, ProcessWallClock

pytestmark = pytest.mark.slow


@pytest.fixture
def wall_clock(tmp_path):
    return ProcessWallClock(tmp_path / "wall_clock")


@pytest.fixture
def script():
    return ManualReplyScript()


@pytest.fixture
def hub(new_hub, script, wall_clock):
    """Validates JWTs with the stepped clock, like a Hub on the same machine. Replies must be polled for."""
    hub = new_hub(script=script)
    hub.hub.accounts._clock = wall_clock
    hub.hub.streams_enabled = False
    return hub


def get_state(bridge, task):
    return bridge.get_task(task["id"])["status"]["state"].removeprefix("TASK_STATE_")


def wait_for_timers(bridge, seconds):
    """Wait until the bridge has run its timers for `seconds`. It samples its lag four times a second."""
    name = "a2a_bridge_reactor_lag_seconds_count"
    expected_count = bridge.get_metric(name) + 4 * seconds
    wait_until(lambda: time.sleep(0.1) or bridge.get_metric(name) >= expected_count, 30)


@pytest.mark.parametrize("step", [-300, HOUR])
def test_polling_and_keep_alives_continue_and_the_task_completes(hub, script, new_bridge, wall_clock, step):
    bridge = new_bridge(hub, env=wall_clock.env, timeouts={"sse_keepalive": "200ms"})
    task = bridge.send_message("hi", wait=False)
    wait_until(lambda: script.turns)
    url = f"{bridge.get_agent_url()}/rest/tasks/{task['id']}:subscribe"
    with bridge.http.stream("GET", url, timeout=10) as stream:
        wall_clock.step(step)
        keep_alives = (line for line in stream.iter_lines() if line.startswith(":"))
        assert all(next(keep_alives, None) for _ in range(5)), bridge.get_task(task["id"])
    script.send_reply()
    assert wait_for_answer(bridge, task["id"]) == "echo: hi"
    timestamp = datetime.fromisoformat(bridge.get_task(task["id"])["status"]["timestamp"]).timestamp()
    assert timestamp == pytest.approx(wall_clock.seconds(), abs=60)


def test_a_step_while_the_bridge_is_down_expires_nothing(hub, script, new_bridge, wall_clock):
    bridge = new_bridge(hub, env=wall_clock.env)
    question = bridge.send_message("first", wait=False, messageId="first")
    queued = bridge.send_message("second", wait=False)
    call_in_reactor(wait_until(lambda: script.turns)[0].request_input, "Which?")
    wait_until(lambda: get_state(bridge, question) == "INPUT_REQUIRED")
    wait_until(lambda: bridge.get_metric("a2a_bridge_running_turns") == 0)
    bridge.kill()
    wall_clock.step(YEAR)
    bridge.start()
    assert get_state(bridge, queued) == "SUBMITTED"
    assert bridge.send_message("first", wait=False, messageId="first")["id"] == question["id"]


def test_a_replica_with_a_wrong_clock_takes_over_no_turn(hub, script, new_bridge, postgres, tmp_path):
    state = {"database": postgres.create_database(), "lease": "3s"}
    owner = new_bridge(hub, state=state)
    task = owner.send_message("hi", wait=False)
    wait_until(lambda: script.turns)

    def get_lease():
        with psycopg.connect(state["database"]) as connection:
            return connection.execute("SELECT holder, lease FROM bridge_lanes").fetchall()

    lease = get_lease()
    wrong_clock = ProcessWallClock(tmp_path / "wrong_clock")
    wrong_clock.step(HOUR)
    other = new_bridge(hub, state=state, env=wrong_clock.env)
    wait_for_timers(other, 4)
    wrong_clock.step(HOUR)
    wait_for_timers(other, 1)
    assert get_lease() == lease
    script.send_reply()
    assert wait_for_answer(other, task["id"]) == "echo: hi"
