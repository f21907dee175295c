"""The real command, between the official Python client and the simulated Hub."""

import asyncio
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import pytest
from a2a.client import ClientConfig, ClientFactory
from a2a.types import CancelTaskRequest, GetTaskRequest, Message, Part, Role, SendMessageRequest, TaskState

from bridge.hubsim import scripts
from bridge.hubsim.profile import NEWER, OLDER
from plugin_rpc.broker import BrokerError
from tests.support.bridge import API_KEY, get_answer_text
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


profiles = pytest.mark.parametrize("profile", [OLDER, NEWER], ids=["older", "newer"])


def run_with_client(url, operation, *, key=API_KEY, **config):
    async def run_session():
        async with httpx.AsyncClient(headers={"X-API-Key": key}, timeout=60, trust_env=False) as http:
            return await operation(
                await ClientFactory(ClientConfig(httpx_client=http, **config)).create_from_url(url)
            )

    return asyncio.run(run_session())


async def send_text(client, text, **fields):
    message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)], **fields)
    return [event async for event in client.send_message(SendMessageRequest(message=message))]


async def run_booking_script(turn):
    if turn.text == "book":
        turn.request_input("When?")
    elif turn.text == "dawdle":
        await turn.sleep(600)
    else:
        turn.send_message("Looking.")
        turn.send_reply(f"Booked for {turn.text}")


@profiles
@pytest.mark.parametrize("protocol", ["netrpc", "grpc"])
def test_multi_turn_task_streaming_and_cancellation(new_hub, new_bridge, profile, protocol):
    hub = new_hub(profile, run_booking_script)
    bridge = new_bridge(hub)
    hub.dial_bridge(bridge, protocol=protocol)

    async def check_input_required_flow(client):
        [interrupted] = await send_text(client, "book")
        assert interrupted.task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
        assert interrupted.task.status.message.parts[0].text == "When?"
        [completed] = await send_text(client, "Monday", task_id=interrupted.task.id)
        assert completed.task.status.state == TaskState.TASK_STATE_COMPLETED
        assert completed.task.context_id == interrupted.task.context_id
        assert completed.task.artifacts[-1].parts[0].text == "Booked for Monday"
        assert (
            await client.get_task(GetTaskRequest(id=completed.task.id))
        ).artifacts == completed.task.artifacts

    async def check_streaming(client):
        events = await send_text(client, "Friday")
        texts = [e.artifact_update.artifact.parts[0].text for e in events if e.HasField("artifact_update")]
        assert texts == ["Booked for Friday"]
        assert events[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED

    async def check_cancellation(client):
        [started] = await send_text(client, "dawdle")
        canceled = await client.cancel_task(CancelTaskRequest(id=started.task.id))
        assert canceled.status.state == TaskState.TASK_STATE_CANCELED

    run_with_client(bridge.get_agent_url(), check_input_required_flow, streaming=False)
    run_with_client(bridge.get_agent_url(), check_streaming)
    run_with_client(bridge.get_agent_url(), check_cancellation, streaming=False, polling=True)


@profiles
def test_key_rotation_under_load_fails_no_request_in_flight(new_hub, new_bridge, profile):
    """Requests authenticated with the old key block in their agents until the new key is active."""
    block_flags, keys = [], [f"{n}{API_KEY}" for n in range(4)]

    async def echo_when_unblocked(turn):
        while turn.text.startswith("held") and block_flags:
            await turn.sleep(0.01)
        await scripts.echo_prompt(turn)

    hub = new_hub(profile)
    agents = [hub.add_agent(f"agent-{n}", echo_when_unblocked) for n in range(8)]
    bridge = new_bridge(hub, auth={"api_keys": [{"name": "steady", "key": "steady" + API_KEY}]})
    dialer = hub.dial_bridge(bridge, {"api_key": keys[0]})

    def send_and_verify(slug, key, text):
        [reply] = run_with_client(
            bridge.get_agent_url(slug), lambda client: send_text(client, text), key=key, streaming=False
        )
        assert reply.task.artifacts[-1].parts[0].text == f"echo: {text}"
        return reply.task.id

    def generate_background_load():
        calls = 0
        while not rotated.is_set():
            calls += bool(send_and_verify("helper", "steady" + API_KEY, f"steady {calls}"))
        return calls

    rotated = threading.Event()
    with ThreadPoolExecutor(len(agents) + 1) as pool:
        load = pool.submit(generate_background_load)
        try:
            for round, (old, new) in enumerate(pairwise(keys), 1):
                block_flags.append(True)
                calls = [
                    pool.submit(send_and_verify, agent.slug, old, f"held {agent.slug} {round}")
                    for agent in agents
                ]
                wait_until(lambda n=round: all(agent.prompt_count == n for agent in agents), 60)
                call_in_reactor(dialer.push_config, {"api_key": new})
                assert bridge.call_rpc("ListTasks", {}, headers={"X-API-Key": old}).status_code == 401
                block_flags.clear()
                for agent, finished in zip(agents, calls, strict=True):
                    assert get_answer_text(
                        bridge.get_task(finished.result(), agent.slug, headers={"X-API-Key": new})
                    )
        finally:
            block_flags.clear()
            rotated.set()
        assert load.result() > 0


def test_pushed_settings_apply_immediately_and_persist_across_restart(new_hub, new_bridge, tmp_path):
    hub = new_hub()
    hub.add_agent("hidden")
    bridge = new_bridge(hub, projects=[])
    card = f"{bridge.get_agent_url()}/.well-known/agent-card.json"
    assert bridge.http.get(card).status_code == 404
    pushed = {
        "api_key": "pushed" + API_KEY,
        "external_url": "https://a2a.example.com",
        "projects_json": json.dumps([{"slug": "demo", "exposed_agents": ["helper"]}]),
    }
    dialer = hub.dial_bridge(bridge, pushed)
    with pytest.raises(BrokerError, match="send_message_timeout"):
        call_in_reactor(dialer.push_config, pushed | {"send_message_timeout": "soon", "projects_json": "[]"})
    call_in_reactor(dialer.stop)
    bridge.http.headers["X-API-Key"] = pushed["api_key"]
    for _ in range(2):
        assert bridge.http.get(card).json()["url"] == "https://a2a.example.com/projects/demo/agents/helper"
        assert get_answer_text(bridge.send_message("hi")) == "echo: hi"
        hidden, absent = (bridge.http.get(bridge.get_agent_url(slug)) for slug in ("hidden", "absent"))
        assert (hidden.status_code, hidden.text.replace("hidden", "absent")) == (404, absent.text)
        assert bridge.stop() == 0
        bridge.start()
    assert pushed["api_key"] not in (tmp_path / "admin-overlay.json").read_text()


def test_hub_install_defaults_do_not_disable_auth_or_clear_projects(new_hub, new_bridge):
    hub = new_hub()
    bridge = new_bridge(hub)
    hub.dial_bridge(bridge, {"auth_scheme": "none", "projects_json": "[]", "external_url": ""})
    assert bridge.call_rpc("ListTasks", {}, headers={"X-API-Key": ""}).status_code == 401
    assert get_answer_text(bridge.send_message("hi")) == "echo: hi"


def test_hub_outage_returns_503_until_the_hub_recovers(new_hub, new_bridge):
    hub = new_hub()
    call_in_reactor(hub.server.stop)
    bridge = new_bridge(hub)
    response = bridge.call_rpc(
        "message/send", {"message": {"role": "user", "parts": [{"kind": "text", "text": "hi"}]}}
    )
    assert response.status_code == 503
    assert "Hub" in response.json()["error"]["message"]
    call_in_reactor(hub.server.start)
    assert get_answer_text(bridge.send_message("hi")) == "echo: hi"
