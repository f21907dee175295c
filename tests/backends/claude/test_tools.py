"""The tools in one real session, calling a second session that serves."""

import json
import os
import signal
from contextlib import closing

import pytest

from tests.support.claude_session import list_child_processes
from tests.support.jsonrpc_caller import JsonRpcCaller, get_answer
from tests.support.mock_model import ResponseBarrier, ToolUse
from tests.support.stub_servers import Issuer, StubServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


KEY = "the-served-key"


@pytest.fixture(scope="module")
def remote(create_machine):
    options = {"autoServe": True, "taskMode": "subagent", "name": "My Claude", "apiKey": KEY}
    with create_machine().start_session(options=options) as serving:
        yield JsonRpcCaller(serving.wait_for_ui_text("Card: "), {"X-API-Key": KEY})


@pytest.fixture(scope="module")
def session(create_machine):
    machine, options = (
        create_machine(),
        {"credentialOrigins": "http://127.0.0.1:*", "oauthClientId": Issuer.CLIENT_ID},
    )
    with machine.start_session(options=options, allow=["mcp__a2a"], A2A_API_KEY=KEY) as session:
        yield session


@pytest.fixture
def call_tool(session, remote, model):
    def call_tool(tool, **arguments):
        script = model.add_script(ToolUse(f"mcp__a2a__{tool}", {"url": remote.url, **arguments}), "Done.")
        session.run_prompt(script)
        result = script.requests[1].tool_result
        return result.text if result.is_error else json.loads(result.text)

    return call_tool


def test_an_interrupted_tool_leaves_the_plugin_working(session, remote, model, call_tool, serve_session):
    """Must run first, so that the interrupted call is the one that starts the child process."""
    barrier = ResponseBarrier()
    message = str(model.add_script(["Thinking aloud", barrier, "."]))
    wait_for_result = session.send_input(
        model.add_script(ToolUse("mcp__a2a__send", {"url": remote.url, "message": message}), "Done.")
    )
    session.wait_for_ui_text("working: Thinking aloud")
    session.interrupt_turn()
    wait_for_result()
    barrier.release()
    assert call_tool("card")["card"]["name"] == "My Claude"
    assert get_answer(JsonRpcCaller(serve_session()).send_message(model.add_script("Served."))) == "Served."


def test_list_agents_tool_reaches_the_client(call_tool):
    assert "There is no list of agents" in call_tool("list_agents")


def test_card_tool_returns_the_extended_card(call_tool):
    result = call_tool("card")
    assert (result["signature"], result["extended"]) == ("unsigned", True)
    assert "outboxMaxFiles" in str(result["card"]["capabilities"])


@pytest.mark.parametrize("transport", ["jsonrpc", "rest", "grpc"])
def test_send_and_get_task_return_the_same_artifacts(call_tool, model, transport):
    sent = call_tool("send", message=str(model.add_script("Forty-two.")), transport=transport)
    assert (sent["state"], sent["artifacts"]) == ("completed", [{"name": "answer", "text": "Forty-two."}])
    assert sent["messages"] == [], "the streamed tokens would repeat the answer"
    assert call_tool("get_task", taskId=sent["taskId"], transport=transport)["artifacts"] == sent["artifacts"]


def test_cancel_task_aborts_the_model_request(call_tool, remote, model):
    barrier = ResponseBarrier()
    task_id = remote.start_task(model.add_script([barrier, "Never."]))
    barrier.wait_until_reached()
    assert call_tool("cancel_task", taskId=task_id)["state"] == "canceled"
    wait_until(lambda: barrier.is_disconnected)


def test_a_long_wait_keeps_a_call_in_flight(session, remote, model):
    """With no call in flight, Claude Code times out the tool within 40 s."""

    def list_keepalive_processes():
        return [line for line in list_child_processes(session.process.pid).values() if "input()" in line]

    barrier = ResponseBarrier()
    message = str(model.add_script([barrier, "At last."]))
    script = model.add_script(ToolUse("mcp__a2a__send", {"url": remote.url, "message": message}), "Done.")
    wait_for_result = session.send_input(script)
    wait_until(list_keepalive_processes)
    barrier.release()
    wait_for_result()
    assert "At last." in script.requests[1].tool_result.text
    wait_until(lambda: not list_keepalive_processes())


def test_a_sign_in_is_shown_and_the_call_waits_for_it(session, call_tool):
    with closing(Issuer()) as issuer, closing(StubServer()) as agent:
        issuer.device_poll_errors = [None]
        agent.serve_agent(issuer.build_scheme("deviceCode"), accepts=issuer.is_authorized)
        assert call_tool("send", url=agent.url, message="Hello")["messages"] == ["ok"]
    assert f"{issuer.url}/activate" in session.wait_for_ui_text("WXYZ")
    assert {item.get("subtype") for item in session.output if "WXYZ" in str(item)} == {"ui_log", "ui_toast"}


def test_tool_failure_is_returned_as_an_error_result(call_tool):
    assert "There is no task missing" in call_tool("get_task", taskId="missing")


def test_killed_child_is_restarted_and_its_directories_are_deleted(session, call_tool, serve_session):
    call_tool("card")
    session.run_prompt("/a2a-serve")
    (abandoned_directory,) = session.machine.tmp.glob("a2a-state-*")
    unrelated_directory = session.machine.tmp / "a2a-state-of-the-art"
    unrelated_directory.mkdir()
    (child,) = [
        pid for pid, line in list_child_processes(session.process.pid).items() if "claude_plugin" in line
    ]
    os.kill(child, signal.SIGKILL)
    session.wait_for_ui_text("starts again on next use")
    assert call_tool("card")["card"]["name"] == "My Claude"
    serve_session()
    assert not abandoned_directory.exists() and unrelated_directory.exists()
