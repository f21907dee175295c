"""Three replicas on one real PostgreSQL."""

import json
import signal

import psycopg
import pytest

from bridge.hubsim.profile import OLDER
from tests.support.bridge import API_KEY, LOOPBACK_WEBHOOKS, get_answer_text
from tests.support.fault_load import (
    LoadGenerator,
    build_echo_script,
    build_pool_projects,
    find_sends_in_flight,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


AGENT_COUNT = 6


@pytest.fixture
def replica_factory(new_bridge, postgres):
    def start_replicas(hub, **settings):
        state = {"database": postgres.create_database(), "lease": "3s"}
        return [new_bridge(hub, state=state, push=LOOPBACK_WEBHOOKS, **settings) for _ in range(3)]

    return start_replicas


def count_running_turns(bridge):
    return bridge.get_metric("a2a_bridge_running_turns")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("pool", [None, "team"])
def test_replica_crash_and_database_restart_lose_no_task(new_hub, replica_factory, postgres, pool):
    hub = new_hub()
    agents = [hub.add_agent(f"agent-{n}", build_echo_script(n)) for n in range(AGENT_COUNT)]
    bridges = replica_factory(hub, projects=build_pool_projects(agents))
    with LoadGenerator(agents, bridges, pool=pool) as load:
        load.wait_for_tasks(30)
        killed_replica = wait_until(
            lambda: next((bridge for bridge in bridges if count_running_turns(bridge)), None)
        )
        killed_replica.kill()
        in_flight = find_sends_in_flight(
            psycopg.connect(killed_replica.settings["state"]["database"]), agents
        )
        initial_counts = [agent.prompt_count for agent in agents]
        wait_until(
            lambda: all(a.prompt_count > count + 2 for a, count in zip(agents, initial_counts, strict=True)),
            90,
        )
        for mode in ("fast", "immediate"):
            postgres.stop(mode)
            try:
                live_replica = next(bridge for bridge in bridges if bridge is not killed_replica)
                wait_until(lambda b=live_replica: b.http.get(f"{b.url}/readyz").json()["database"] != "ok")
            finally:
                postgres.start()
            load.wait_for_tasks(30)
        killed_replica.start()
        load.wait_for_tasks(30)
        assert {sent.task_id for sent in load.verify_tasks()} <= in_flight


def test_a_frozen_replica_is_fenced_out(new_hub, replica_factory):
    released = []

    async def answer_when_released(turn):
        while not released:
            await turn.sleep(0.01)
        turn.send_reply("once")

    hub = new_hub(script=answer_when_released)
    frozen, second, third = replica_factory(hub)
    task = frozen.send_message("hi", wait=False)
    wait_until(lambda: hub.agent.prompt_count)
    frozen.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: count_running_turns(second) + count_running_turns(third), 60)
    released.append(True)
    wait_until(lambda: second.get_task(task["id"])["status"]["state"] == "TASK_STATE_COMPLETED")
    frozen.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not count_running_turns(frozen))
    assert [artifact["parts"] for artifact in frozen.get_task(task["id"])["artifacts"]] == [
        [{"text": "once"}]
    ]
    assert hub.agent.prompt_count == 1


def test_replicas_share_task_streams_and_pushed_configuration(new_hub, replica_factory):
    async def request_input_once(turn):
        turn.request_input("Which?") if turn.text == "hi" else turn.send_reply(f"Took {turn.text}")

    hub = new_hub(OLDER, request_input_once)
    hub.hub.streams_enabled = False
    first, second, third = bridges = replica_factory(hub)
    hub.dial_bridge(third, {"api_key": "pushed" + API_KEY})
    for bridge in bridges:
        bridge.http.headers["X-API-Key"] = "pushed" + API_KEY
        wait_until(lambda b=bridge: b.call_rpc("ListTasks", {}).is_success)
        wait_until(lambda b=bridge: b.http.get(f"{b.url}/readyz").is_success)
    task = first.send_message("hi")
    with third.http.stream("GET", f"{third.get_agent_url()}/rest/tasks/{task['id']}:subscribe") as stream:
        assert get_answer_text(second.send_message("that", taskId=task["id"])) == "Took that"
        events = [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")]
    assert events[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


def test_publish_to_one_replica_notifies_the_replica_running_the_turn(new_hub, replica_factory):
    async def answer_after_delay(turn):
        await turn.sleep(0.05)
        turn.send_reply("done")

    hub = new_hub(OLDER, answer_after_delay)
    hub.hub.streams_enabled = False
    sender, _, dialed = replica_factory(hub)
    hub.dial_bridge(dialed)

    def count_published_replies():
        assert get_answer_text(sender.send_message("hi")) == "done"
        return sender.get_metric("a2a_bridge_reply_delay_seconds_count", source="publish")

    wait_until(count_published_replies)  # on a busy machine a poll can detect the reply before the publish
