"""A prompt is delivered to its agent at most once, under any failure of the Hub or the bridge."""

import pytest
from msgspec.structs import replace

from bridge.hubsim.profile import MIDDLE, NEWER
from bridge.protocol.errors import Unavailable
from bridge.protocol.model import Part
from bridge.protocol.model import TaskState as State
from bridge.tasks.turn import Turn
from tests.support.core import BOB
from tests.support.hub_environment import (
    get_artifact_texts,
    get_reply_texts,
    get_status_text,
    make_token_caller,
)


async def send_three_messages(turn):
    turn.send_message("one")
    await turn.sleep(10)
    turn.send_message("two")
    await turn.sleep(10)
    turn.send_reply("three")


@pytest.mark.parametrize("status", [401, 429, 503])
def test_rejected_send_is_retried(environment, status):
    environment.hub.faults.inject_error("send", status)
    assert get_artifact_texts(environment.send_and_wait("hi")) == ["echo: hi"]
    assert (environment.hub.traffic.counts["send"], environment.agent.prompt_count) == (2, 1)


def test_retry_after_delays_the_retry(environment):
    environment.hub.faults.inject_error("send", 429, retry_after=40)
    handle = environment.submit_task("hi")
    assert 40 <= environment.wait_until(lambda: environment.agent.prompt_count) < 41
    assert get_artifact_texts(handle.wait_for_result()) == ["echo: hi"]
    assert environment.get_metric("hub_errors_total", operation="send", status="429") == 1


@pytest.mark.parametrize("fault", [500, 502, 504, "inject_hang", "inject_disconnect"])
@pytest.mark.parametrize("handled", [True, False])
def test_send_of_unknown_outcome_is_never_retried(environment, fault, handled):
    if isinstance(fault, int):
        environment.hub.faults.inject_error("send", fault, handled=handled)
    else:
        getattr(environment.hub.faults, fault)("send", handled=handled)
    first, second = environment.submit_task("first"), environment.submit_task("second", BOB)
    if handled:
        assert get_artifact_texts(first.wait_for_result(5)) == ["echo: first"]
    else:
        assert get_status_text(first.wait_for_result(100)).startswith("Delivery unknown")
    assert get_artifact_texts(second.wait_for_result(7)) == ["echo: second"]
    assert environment.hub.traffic.counts["send"] == 2


@pytest.mark.slow
def test_tasks_complete_after_a_hub_outage(any_environment):
    any_environment.agent.script = send_three_messages
    running, queued = any_environment.submit_task("a"), any_environment.submit_task("b")
    any_environment.clock.advance(5)
    any_environment.is_hub_down = True
    any_environment.hub.end_streams()
    any_environment.clock.advance(45)
    any_environment.is_hub_down = False
    assert (
        get_reply_texts(running.wait_for_result())
        == get_reply_texts(queued.wait_for_result())
        == ["one", "two", "three"]
    )


def test_task_status_reports_an_unreachable_hub(newer_environment):
    newer_environment.send_and_wait("warm up")
    newer_environment.is_hub_down = True
    handle = newer_environment.submit_task("hi")
    newer_environment.clock.advance(600)
    assert "The Hub cannot be reached" in get_status_text(handle.task)
    newer_environment.is_hub_down = False
    assert get_artifact_texts(handle.wait_for_result(8)) == ["echo: hi"]


def test_task_status_reports_repeated_send_conflicts(newer_environment):
    newer_environment.hub.faults.inject_error("send", 409, times=5)
    handle = newer_environment.submit_task("hi")
    newer_environment.clock.advance(2)
    assert "Waiting for the Hub" in get_status_text(handle.task)
    assert get_artifact_texts(handle.wait_for_result()) == ["echo: hi"]


def test_first_task_is_rejected_if_the_hub_is_unreachable(environment):
    environment.is_hub_down = True
    with pytest.raises(Unavailable, match="The Hub cannot be reached"):
        environment.submit_task("hi")


@pytest.mark.parametrize("status", [404, 502])
def test_a_proxys_error_page_is_an_outage_not_a_deleted_agent(environment, status):
    environment.agent.script = send_three_messages
    handle = environment.submit_task("a")
    environment.clock.advance(3)
    environment.hub.faults.inject_error(None, status, times=12, text="<html>no upstream</html>")
    assert get_reply_texts(handle.wait_for_result()) == ["one", "two", "three"]


def test_rows_are_read_from_the_conversation_if_the_agent_route_is_forbidden(make_environment):
    environment = make_environment(NEWER, ())
    environment.hub.faults.inject_error("messages", 403, times=None)
    assert get_artifact_texts(environment.send_and_wait("hi")) == ["echo: hi"]


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["kill_bridge", "stop_bridge"])
def test_replies_sent_during_bridge_downtime_are_recovered(any_environment, stop):
    any_environment.agent.script = send_three_messages
    any_environment.push_project_ids()
    caller = make_token_caller(any_environment.hub, any_environment.hub.add_user("carol@example.com"))
    running, queued = any_environment.submit_task("a", caller), any_environment.submit_task("b", caller)
    any_environment.clock.advance(5)
    getattr(any_environment, stop)()
    any_environment.clock.advance(300)
    assert (
        get_reply_texts(running.wait_for_result())
        == get_reply_texts(queued.wait_for_result())
        == ["one", "two", "three"]
    )
    assert [prompt.text for prompt in any_environment.agent.prompts] == ["a", "b"]


@pytest.mark.slow
def test_kill_at_any_point_of_a_send_delivers_at_most_once(make_environment, profile):
    environment = make_environment(profile, merge_window=0)
    outcomes = []
    for step_index in range(12):
        environment.send_and_wait("warm up")
        environment.latency = lambda: 0.01
        handle = environment.submit_task(f"n{step_index}")
        environment.clock.advance(step_index * 0.003)
        environment.kill_bridge()
        task = handle.wait_for_result()
        delivery_count = [prompt.text for prompt in environment.agent.prompts].count(f"n{step_index}")
        outcomes.append(delivery_count)
        if delivery_count:
            assert (delivery_count, get_artifact_texts(task)) == (1, [f"echo: n{step_index}"])
        else:
            assert get_status_text(task).startswith("Delivery unknown")
    assert set(outcomes) == {0, 1}


def test_task_resumes_after_a_kill_during_a_hub_outage(environment):
    environment.send_and_wait("warm up")
    environment.is_hub_down = True
    handle = environment.submit_task("hi")
    environment.clock.advance(10)
    environment.kill_bridge()
    environment.is_hub_down = False
    assert get_artifact_texts(handle.wait_for_result()) == ["echo: hi"]


def test_cancel_survives_a_restart_and_interrupts_once(environment):
    environment.agent.script = send_three_messages
    handle = environment.submit_task("a")
    environment.clock.advance(0.5)
    handle.cancel_task()
    for _ in range(3):
        environment.kill_bridge()
        environment.start_bridge()
        environment.clock.advance(4)
    assert [prompt.interrupt for prompt in environment.agent.prompts] == [False, True]


@pytest.mark.parametrize("profile", [MIDDLE, NEWER])
def test_suspended_agent_is_resumed_by_a_send(make_environment, profile):
    environment = make_environment(profile)
    environment.send_and_wait("warm up")
    environment.agent.stop("suspended")
    assert get_artifact_texts(environment.submit_task("hi").wait_for_result(5)) == ["echo: hi"]


def test_stopped_agent_is_not_started(environment):
    environment.send_and_wait("warm up")
    environment.agent.stop()
    environment.clock.advance(31)
    handle = environment.submit_task("hi")
    environment.clock.advance(60)
    assert (handle.state, get_status_text(handle.task)) == (
        State.WORKING,
        "Waiting for the agent. The agent helper is stopped",
    )
    assert environment.agent.phase == "stopped"


def test_recreated_agent_is_resolved(environment):
    environment.send_and_wait("warm up")
    environment.hub.delete_agent(environment.agent)
    environment.hub.add_agent(environment.project, "helper")
    assert get_artifact_texts(environment.submit_task("hi").wait_for_result(5)) == ["echo: hi"]


@pytest.mark.parametrize("step", ["send", "upload", "checkpoint"])
def test_prompt_is_not_sent_if_access_ends_while_its_turn_waits(newer_environment, step, monkeypatch):
    def unexpose_agent():
        config.set_snapshot(replace(snapshot, projects=()))

    def unexpose_agent_and_flush(turn):
        monkeypatch.undo()
        unexpose_agent()
        return turn.flush()

    config = newer_environment.core.config
    snapshot = config.current
    if step == "checkpoint":
        monkeypatch.setattr(Turn, "flush", unexpose_agent_and_flush)
    else:
        newer_environment.hub.faults.inject_error(step, 503, times=3)
    handle = newer_environment.submit_task("hi", parts=[Part(raw=b"content", filename="a.txt")])
    newer_environment.clock.advance(0.5)
    unexpose_agent()
    newer_environment.clock.advance(60)
    assert newer_environment.agent.prompt_count == 0
    config.set_snapshot(snapshot)
    assert get_artifact_texts(handle.wait_for_result(5)) == ["echo: hi"]
