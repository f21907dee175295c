"""The client's tools, called directly on a fake clock, and through `mcp` under the official MCP client."""

import asyncio
import json
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import httpx
import mcp
import pytest

from bridge.client.tools import FINAL_READ_TIMEOUT, Tools
from bridge.tasks.service import MAX_ECHO_BYTES, TaskService
from bridge.tools.results import MAX_TEXT_CHARACTERS
from tests.support.approvals import REQUEST_ID_PREFIX, ApprovalScript
from tests.support.blocking_client import retry_with_longer_timeouts, start_on_reactor
from tests.support.bridge import COMMAND
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import KEY, serve_http
from tests.support.stub_servers import OK, Issuer, build_rpc_result, build_task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def parse_result(outcome):
    assert not outcome.is_error, outcome.text
    return json.loads(outcome.text)


def test_files_and_data_round_trip_through_the_files_directory(make_client, url, tmp_path):
    directory = tmp_path / "files"
    directory.mkdir()
    (directory / "a.png").write_bytes(b"\x89PNG")
    (tmp_path / "private").write_text("private")
    (directory / "link").symlink_to(tmp_path / "private")
    tools = Tools(make_client(client_files_dir=str(directory)))
    arguments = {"url": url, "message": "hi", "data": {"a": "b"}, "taskId": None, "transport": ""}

    answer = parse_result(call_in_reactor(tools.call_tool, "send", arguments | {"files": ["a.png"]}))
    file = {"path": str(directory / "a.png"), "mediaType": "image/png", "bytes": 4}
    assert answer["artifacts"][1] == {"name": "others", "text": "", "data": [{"a": "b"}], "files": [file]}
    for name in ("../private", str(tmp_path / "private"), "link", ".", "x" * 999, "a\0", "\ud800"):
        rejected = call_in_reactor(tools.call_tool, "send", arguments | {"files": [name]})
        assert rejected.is_error
        assert "clientFilesDir" in rejected.text


def test_long_output_is_saved_to_a_file(make_client, url, tmp_path):
    long = "x" * 2 * MAX_TEXT_CHARACTERS
    tools = Tools(make_client(client_files_dir=str(tmp_path)))
    text = parse_result(call_in_reactor(tools.call_tool, "send", {"url": url, "message": long}))["artifacts"][
        0
    ]["text"]
    assert len(text) < MAX_TEXT_CHARACTERS + 500
    assert Path(re.search(r"are in (.*)\]", text)[1]).read_text() == f"echo: {long}"


def test_a_bridges_agents_are_listed_with_the_saved_credential(make_client, tmp_path):
    with serve_http(tmp_path) as server:
        tools = Tools(make_client(server.url, client_api_key=KEY))
        for url in (server.url, f"{server.url}/", f"{server.url}/mcp", server.agent_url):
            (entry,) = parse_result(call_in_reactor(tools.call_tool, "list_agents", {"url": url}))["agents"]
            assert (entry["agent"], entry["description"]) == ("demo/echo", "A scripted agent")
        sent = parse_result(call_in_reactor(tools.call_tool, "send", {"url": entry["url"], "message": "hi"}))
        assert sent["state"] == "completed"
        rejected = call_in_reactor(tools.call_tool, "list_agents", {"url": f"{server.url}/other"})
        assert rejected.is_error and "no list of agents" in rejected.text


def test_an_approval_needs_the_dedicated_argument(make_client, tmp_path):
    with serve_http(tmp_path) as server:
        server.backend.script = script = ApprovalScript()
        tools, lines = Tools(make_client(server.url, client_api_key=KEY)), []

        def send_message(text, **arguments):
            arguments |= {"url": server.agent_url, "message": text}
            return parse_result(call_in_reactor(tools.call_tool, "send", arguments, on_progress=lines.append))

        asked = send_message("1")
        repeated = send_message(f"allow {asked['approvalId']}", taskId=asked["taskId"])
        assert script.decisions == [] and REQUEST_ID_PREFIX not in str([asked, repeated, lines])
        send_message("", taskId=asked["taskId"], approvalId=asked["approvalId"], userDecision="allow")
        assert script.decisions == [True]


def test_the_size_limit_applies_to_all_artifacts_together(make_client, stub, tmp_path):
    artifacts = [
        {"artifactId": str(index), "parts": [{"text": f"{index:02}" * 50_000}]} for index in range(30)
    ]
    stub.serve_card()
    stub.routes["/rpc"] = build_rpc_result({"task": build_task("COMPLETED", []) | {"artifacts": artifacts}})
    tools = Tools(make_client(client_files_dir=str(tmp_path)))
    outcome = call_in_reactor(tools.call_tool, "send", {"url": stub.url, "message": "hi"})
    assert len(outcome.text) < 1.1 * MAX_TEXT_CHARACTERS
    last_text = parse_result(outcome)["artifacts"][-1]["text"]
    assert Path(re.search(r"are in (.*)\]", last_text)[1]).read_text() == "29" * 50_000


def test_progress_messages_that_duplicate_an_artifact_are_omitted(make_client, stub, tmp_path):
    chunks = [letter * 1000 for letter in "ab"]
    history = [{"role": "ROLE_AGENT", "parts": [{"text": text}]} for text in ["Looking.", *chunks]]
    stub.serve_card()
    stub.routes["/rpc"] = build_rpc_result(
        {"task": build_task("COMPLETED", [{"text": "".join(chunks)}]) | {"history": history}}
    )
    tools = Tools(make_client(client_files_dir=str(tmp_path)))
    answer = parse_result(call_in_reactor(tools.call_tool, "send", {"url": stub.url, "message": "hi"}))
    assert answer["messages"] == ["Looking."]


@pytest.mark.parametrize(
    ("name", "arguments", "expected_error"),
    [
        ("erase", {}, "no tool erase"),
        ("send", {"url": "u"}, "missing required field `message`"),
        ("card", {"url": "u", "task_id": "t"}, "unknown field `task_id`"),
        ("card", {"url": "u", "transport": "smtp"}, "transport"),
        ("card", {"url": "http://127.0.0.1/\ud800"}, "not valid Unicode"),
        ("card", {"url": "http://[\ud800"}, "cannot be used"),
    ],
)
def test_invalid_arguments_return_a_specific_error(make_client, name, arguments, expected_error):
    outcome = call_in_reactor(Tools(make_client()).call_tool, name, arguments)
    assert outcome.is_error
    assert expected_error in outcome.text


def test_a_send_that_times_out_without_a_task_id_remains_retrievable(make_client, stub, clock, cleanup):
    ready = threading.Event()
    cleanup.callback(ready.set)
    stub.serve_card()
    stub.routes["/rpc"] = lambda _: ready.wait() and build_rpc_result(OK)
    tools = Tools(make_client(clock=clock), timeout=50)
    sending = start_on_reactor(tools.call_tool, "send", {"url": stub.url, "message": "hi"})
    wait_until(lambda: stub.get_requests("/rpc"))
    call_in_reactor(clock.advance, 50)
    task_arguments = {"url": stub.url, "taskId": parse_result(sending.result(15))["taskId"]}
    assert parse_result(call_in_reactor(tools.call_tool, "get_task", task_arguments))["state"] == "submitted"
    assert call_in_reactor(tools.call_tool, "cancel_task", task_arguments).is_error
    ready.set()
    assert parse_result(call_in_reactor(tools.call_tool, "get_task", task_arguments | {"wait": True}))[
        "messages"
    ] == ["ok"]
    assert len(stub.get_requests("/rpc")) == 1


@pytest.mark.parametrize("size", [1, MAX_ECHO_BYTES])
def test_a_wait_that_times_out_has_the_whole_output(make_client, clock, tmp_path, monkeypatch, size):
    with serve_http(tmp_path) as server:
        task_id = server.start_blocked_task()
        turn, _ = server.backend.blocked_turns[task_id]
        call_in_reactor(turn.emit_status, "x" * size)
        call_in_reactor(turn.flush)
        subscribe_to_task = TaskService.subscribe_to_task

        async def subscribe_after_more_output(*arguments):
            for text in (" a", " b", " c"):
                turn.emit_status(text)
            await turn.flush()
            return await subscribe_to_task(*arguments)

        monkeypatch.setattr(TaskService, "subscribe_to_task", subscribe_after_more_output)
        client = make_client(server.url, clock=clock, client_api_key=KEY, client_files_dir=str(tmp_path))
        arguments, lines = {"url": server.agent_url, "taskId": task_id, "wait": True}, []
        waiting = start_on_reactor(
            Tools(client, timeout=50).call_tool, "get_task", arguments, on_progress=lines.append
        )
        wait_until(lambda: call_in_reactor(clock.advance, 0) or (lines and lines[-1].endswith("c")))
        call_in_reactor(clock.advance, 50)
        [text] = parse_result(waiting.result(15))["messages"]
    if saved := re.search(r"are in (.*)\]", text):
        text = Path(saved[1]).read_text()
    assert text == "x" * size + " a b c"


def test_a_wait_returns_its_streamed_output_if_the_last_read_stalls(make_client, stub, clock, cleanup):
    ready, lines = threading.Event(), []
    cleanup.callback(ready.set)
    stub.serve_card()
    stub.routes["/rpc"] = lambda _: (
        ready.wait() if lines else build_rpc_result(build_task("WORKING", [{"text": "so far"}]))
    )
    arguments = {"url": stub.url, "taskId": "t", "wait": True}
    tools = Tools(make_client(clock=clock), timeout=50)
    waiting = start_on_reactor(tools.call_tool, "get_task", arguments, on_progress=lines.append)
    wait_until(lambda: lines)
    call_in_reactor(clock.advance, 50)
    call_in_reactor(clock.advance, FINAL_READ_TIMEOUT)
    assert parse_result(waiting.result(15))["artifacts"][0]["text"] == "so far"


def test_a_pending_id_is_kept_until_it_is_retrieved(stub, make_client, clock, cleanup, monkeypatch):
    monkeypatch.setattr("bridge.client.tools.MAX_RETRIEVED_SENDS", 1)
    ready = threading.Event()
    cleanup.callback(ready.set)
    stub.serve_card()
    stub.routes["/rpc"] = lambda request: ready.wait() and build_rpc_result(OK)
    tools = Tools(make_client(clock=clock), timeout=50)
    sends = [start_on_reactor(tools.call_tool, "send", {"url": stub.url, "message": "hi"}) for _ in range(3)]
    wait_until(lambda: len(stub.get_requests("/rpc")) == 3)
    call_in_reactor(clock.advance, 50)
    ready.set()
    for sending in sends:
        arguments = {"url": stub.url, "taskId": parse_result(sending.result(15))["taskId"], "wait": True}
        assert parse_result(call_in_reactor(tools.call_tool, "get_task", arguments))["messages"] == ["ok"]


def test_a_call_without_a_timeout_waits_for_sign_in(make_client, stub, issuer):
    stub.serve_agent(issuer.build_scheme("authorizationCode"), accepts=issuer.is_authorized)
    tools, notices = Tools(make_client(stub.url, issuer.url, oauth_client_id=Issuer.CLIENT_ID)), []
    sending = start_on_reactor(
        tools.call_tool, "send", {"url": stub.url, "message": "hi"}, on_sign_in=notices.append
    )
    httpx.get(wait_until(lambda: notices)[0].url, follow_redirects=True)
    assert parse_result(sending.result(15))["messages"] == ["ok"]


def run_mcp_scenario(run_scenario, *arguments, mode="auto", **env):
    async def main():
        server = mcp.StdioServerParameters(command=COMMAND, args=["mcp", *arguments], env=env)
        async with mcp.Client(server, mode=mode) as host:

            async def call_tool(name, progress=None, **arguments):
                outcome = await host.call_tool(name, arguments, progress_callback=progress)
                text = outcome.content[0].text
                return text if outcome.is_error else json.loads(text)

            await run_scenario(host, call_tool)

    asyncio.run(main())


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_all_tools_work_with_the_official_mcp_client(url, tmp_path, mode):
    async def run_scenario(host, call_tool):
        read_only_hints = {
            tool.name: tool.annotations.read_only_hint for tool in (await host.list_tools()).tools
        }
        assert read_only_hints == {
            "list_agents": True,
            "card": True,
            "send": False,
            "get_task": True,
            "cancel_task": False,
        }
        assert (await call_tool("card", url=url))["extended"]
        interrupted = await call_tool("send", url=url, message="ask", transport="grpc")
        assert (interrupted["state"], interrupted["status"]) == ("input-required", "Which colour?")
        assert interrupted["messages"] == ["thinking", "Which colour?"]
        completed = await call_tool(
            "send", url=url, message="blue", taskId=interrupted["taskId"], transport="rest"
        )
        assert completed["artifacts"] == [{"name": "answer", "text": "echo: blue"}]
        assert (await call_tool("get_task", url=url, taskId=completed["taskId"]))["state"] == "completed"
        interrupted = await call_tool("send", url=url, message="ask")
        assert (await call_tool("cancel_task", url=url, taskId=interrupted["taskId"]))["state"] == "canceled"
        assert "not found" in await call_tool("get_task", url=url, taskId="missing")
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
        echoed = await host.call_tool("send", {"url": url, "message": "hi", "files": ["a.png"]})
        assert (echoed.content[1].mime_type, echoed.content[1].data) == ("image/png", "iVBORw0KGgo=")

    run_mcp_scenario(run_scenario, mode=mode, A2A_FILES_DIR=str(tmp_path))


def test_a_long_task_returns_its_id_and_can_be_waited_on_again(url, tmp_path):
    async def run_scenario(host, call_tool):
        lines, directory = [], Path(tempfile.mkdtemp(dir=tmp_path))

        async def on_progress(step, total, message):
            lines.append(message)

        running = await call_tool("send", on_progress, url=url, message=f"hold {directory}")
        assert lines == ["submitted", "working: thinking"] and running["state"] == "working"
        assert [artifact["text"] for artifact in running["artifacts"]] == ["one "]
        with pytest.raises(TimeoutError):  # a host-side timeout cancels the wait, not the task
            await asyncio.wait_for(call_tool("get_task", url=url, taskId=running["taskId"], wait=True), 0.3)
        (directory / "1").touch()
        (directory / "2").touch()
        completed = await call_tool("get_task", url=url, taskId=running["taskId"], wait=True)
        assert "artifacts" in completed and [each["text"] for each in completed["artifacts"]] == [
            "one two three"
        ]

    retry_with_longer_timeouts(lambda timeout: run_mcp_scenario(run_scenario, "--time-limit", timeout))


def test_a_sign_in_is_returned_for_the_host_to_show(stub, issuer):
    async def run_scenario(host, call_tool):
        notice = await call_tool("send", url=stub.url, message="hi")
        assert f"open {issuer.url}/activate and enter the code WXYZ" in notice
        issuer.device_poll_errors.append(None)
        assert (await call_tool("send", url=stub.url, message="hi"))["messages"] == ["ok"]
        assert len(stub.get_requests("/rpc")) == len(issuer.get_requests("/device")) == 1

    stub.serve_agent(issuer.build_scheme("deviceCode"), accepts=issuer.is_authorized)
    run_mcp_scenario(
        run_scenario, A2A_OAUTH_CLIENT_ID="id", A2A_CREDENTIAL_ORIGINS=f"{stub.url} {issuer.url}"
    )


def test_the_server_exits_on_eof_and_rejects_an_invalid_option():
    assert subprocess.run([COMMAND, "mcp"], input=b"", capture_output=True, env={}, check=True).stdout == b""
    rejected = subprocess.run([COMMAND, "mcp", "--credential-origins", "x"], input=b"", capture_output=True)
    assert (rejected.returncode, b"is not an origin" in rejected.stderr) == (2, True)
