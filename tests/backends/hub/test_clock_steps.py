"""The Hub backend's stored times ignore steps of the wall clock."""

import pytest

from bridge.config.snapshot import Provisioning
from bridge.protocol.model import TaskState
from bridge.scheduling.clock import get_wall_time
from tests.support.core import ALICE, BOB
from tests.support.hub_environment import ProcessLifetime, get_artifact_texts
from tests.support.hub_scenarios import configure_provisioning, get_responding_agent
from tests.support.wall_clock import HOUR, YEAR, step_wall_clock

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("step", [YEAR, -YEAR], ids=["forwards", "backwards"])]


@pytest.fixture
def environment(newer_environment, monkeypatch):
    """The bridge and the Hub's JWT validation share one wall clock."""
    monkeypatch.setattr(
        ProcessLifetime, "get_wall_time", lambda _: get_wall_time(newer_environment.clock), raising=False
    )
    return newer_environment


def restart_with_step(environment, step):
    environment.kill_bridge()
    step_wall_clock(environment.clock, step)
    environment.start_bridge()


def test_a_cached_token_is_renewed_before_the_hub_rejects_it(environment, step):
    assert get_artifact_texts(environment.send_and_wait("first")) == ["echo: first"]
    step_wall_clock(environment.clock, step)
    assert get_artifact_texts(environment.send_and_wait("second")) == ["echo: second"]
    assert [request for request in environment.hub.traffic.log if request.status == 401] == []


def test_a_resumed_turn_keeps_its_remaining_time(environment, step):
    async def answer_after_delay(turn):
        turn.report_activity("executing")
        await turn.sleep(300)
        turn.send_reply("done")

    environment.agent.script = answer_after_delay
    task = environment.submit_task("hi")
    environment.clock.advance(10)
    restart_with_step(environment, step)
    assert (get_artifact_texts(task.wait_for_result()), environment.agent.prompt_count) == (["done"], 1)


def test_the_trailing_window_of_the_previous_turn_keeps_its_length(environment, step):
    async def answer_without_tag(turn):
        turn.send_message(f"answer to {turn.text}")
        turn.report_activity("completed")
        if turn.text == "first":
            await turn.sleep(8)
            turn.send_message("trailing message")

    environment.agent.script = answer_without_tag
    environment.send_and_wait("first", ALICE)
    environment.wait_until(lambda: environment.get_metric("running_turns") == 0)
    restart_with_step(environment, step)
    assert get_artifact_texts(environment.submit_task("second", BOB).wait_for_result(60)) == [
        "answer to second"
    ]


def test_a_late_reply_is_still_awaited(environment, step):
    turns = []

    async def record_turn(turn):
        turns.append(turn)
        turn.send_message("started")
        turn.report_activity("completed")

    environment.agent.script = record_turn
    task = environment.submit_task("hi")
    assert task.wait_for_result().status.state is TaskState.COMPLETED
    environment.clock.advance(60)
    restart_with_step(environment, step)
    turns[0].send_reply("late")
    environment.wait_until(lambda: get_artifact_texts(task.task)[-1] == "late", 60)


def test_a_provisioned_agent_is_suspended_and_deleted_on_time(environment, step):
    configure_provisioning(environment).sections["provisioning"] = Provisioning(
        suspend_after=600, delete_after=HOUR
    )
    agent = get_responding_agent(environment, context_id="c1")
    step_wall_clock(environment.clock, step)
    environment.clock.advance(550)
    assert agent.phase == "running"
    environment.clock.advance(100)
    assert agent.phase == "suspended"
    environment.clock.advance(HOUR - 700)
    assert agent.id in environment.hub.agents
    environment.clock.advance(400)
    assert agent.id not in environment.hub.agents
