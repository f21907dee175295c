"""The five tools of `/mcp`, on the real server and core."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from bridge.config.snapshot import AgentCard, ApiKey, CardSkill, Extension
from bridge.protocol.answer import EMPTY_ANSWER_NOTE
from bridge.protocol.model import ANSWER_ARTIFACT_NAME, ATTACHMENTS_ARTIFACT_NAME, Artifact, Part
from bridge.server.http import SingleAgent
from bridge.tasks.service import MAX_ECHO_BYTES
from bridge.tools.results import MAX_TEXT_CHARACTERS
from tests.support.core import AGENT
from tests.support.mcp_client import (
    VERSIONS,
    build_tool_call,
    parse_result,
    post_tool_call,
    read_result,
    run_with_official_client,
)
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import KEY, build_send_params, serve_http
from tests.support.waiting import wait_until

SEND = {"agent": "demo/echo", "message": "hi"}
HOLD = {"agent": "demo/echo", "message": "hold"}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def wait_for_blocked_task(server):
    return wait_until(lambda: next(iter(server.backend.blocked_turns), None))


@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_all_tools_work_with_the_official_client(server, mode, version):
    async def run_scenario(host, call_tool):
        assert host.protocol_version == version
        tools = (await host.list_tools()).tools
        assert [tool.name for tool in tools] == [
            "list_agents",
            "send",
            "get_task",
            "list_tasks",
            "cancel_task",
        ]
        (entry,) = (await call_tool("list_agents"))["agents"]
        agent = entry["agent"]
        asked = await call_tool("send", agent=agent, message="ask")
        assert (asked["state"], asked["status"]) == ("input-required", "Which one?")
        answered = await call_tool("send", agent=agent, message="blue", data={"a": 1}, taskId=asked["taskId"])
        assert answered["artifacts"] == [{"name": "echo", "text": "blue", "data": [{"a": 1}]}]
        for wait in (False, True):
            task = await call_tool("get_task", agent=agent, taskId=asked["taskId"], wait=wait)
            assert task["artifacts"] == answered["artifacts"]
        open_id = (await call_tool("send", agent=agent, message="ask"))["taskId"]
        page = await call_tool("list_tasks", agent=agent, state="input-required")
        assert [(task["taskId"], task["status"]) for task in page["tasks"]] == [(open_id, "Which one?")]
        assert (await call_tool("cancel_task", agent=agent, taskId=open_id))["state"] == "canceled"
        assert (await call_tool("send", agent=agent, message="direct"))["messages"] == ["at once"]
        assert await call_tool("get_task", agent=agent, taskId="x") == "There is no task x"

    run_with_official_client(server.url, run_scenario, headers={"Authorization": f"Bearer {KEY}"}, mode=mode)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_status_changes_arrive_as_progress_notifications(server, mode):
    async def run_scenario(host, call_tool):
        lines = []

        async def on_progress(step, total, message):
            lines.append(message)
            if message == "working":
                call_in_reactor(
                    server.backend.blocked_turns[wait_for_blocked_task(server)][0].emit_status, "half"
                )
            elif message == "working: half":
                server.complete_task(wait_for_blocked_task(server))

        assert (await call_tool("send", on_progress, **HOLD))["state"] == "completed"
        assert lines[-2:] == ["working", "working: half"]

    run_with_official_client(server.url, run_scenario, headers={"X-API-Key": KEY}, mode=mode)


def test_the_list_of_agents_has_descriptions_and_skills(server, call_tool):
    card = AgentCard(agent="demo/echo", description="Echoes", skills=(CardSkill(id="echo", name="Echo"),))
    server.update_config("cards", agents=(card,))
    (entry,) = call_tool("list_agents")["agents"]
    assert (entry["agent"], entry["description"], entry["skills"][0]["name"]) == (
        "demo/echo",
        "Echoes",
        "Echo",
    )


def test_a_task_is_the_same_task_as_over_a2a(server, call_tool, log_records):
    sent = call_tool("send", message="hi")
    assert server.call_method("GetTask", {"id": sent["taskId"]})["contextId"] == sent["contextId"]
    with server.open_stream("SendStreamingMessage", build_send_params("hi")) as events:
        (_, first_event), *_ = events
    a2a_id = first_event["result"]["task"]["id"]
    assert call_tool("get_task", taskId=a2a_id)["artifacts"] == sent["artifacts"]

    def list_audit_entries(task_id):
        entries = [record for record in log_records if record.get("task_id") == task_id]
        return sorted((each["who"], each["action"], each["outcome"], each["agent"]) for each in entries)

    assert list_audit_entries(sent["taskId"]) == list_audit_entries(a2a_id) != []
    first_page = call_tool("list_tasks", pageSize=1)
    second_page = call_tool("list_tasks", pageSize=1, pageToken=first_page["nextPageToken"])
    assert {page["tasks"][0]["taskId"] for page in (first_page, second_page)} == {a2a_id, sent["taskId"]}


def test_limits_are_shared_with_a2a_and_their_errors_are_audited(server, call_tool, log_records):
    server.update_config("limits", tasks_per_caller=1)
    server.start_blocked_task()
    assert "at most 1 tasks" in call_tool("send", message="hi")
    assert [each["who"] for each in log_records if each.get("outcome") == "LIMIT_EXCEEDED"] == ["key:alice"]


def test_an_idempotency_key_makes_a_repeated_send_return_the_same_task(call_tool):
    task_ids = [
        call_tool("send", message="hi", idempotencyKey=key)["taskId"] for key in ("a", "a", "b", "", "")
    ]
    assert task_ids[0] == task_ids[1] and len(set(task_ids)) == 4


@pytest.mark.parametrize("argument", ["url", "apiKey", "token", "files", "transport"])
def test_the_arguments_of_the_stdio_server_are_rejected(server, call_tool, argument):
    assert f"unknown field `{argument}`" in call_tool("send", message="hi", **{argument: "x"})
    assert server.backend.turns == []


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"agent": "echo", "message": "hi"}, "project/name"),
        ({"agent": "demo/missing", "message": "hi"}, "There is no agent demo/missing"),
        ({"message": ""}, "empty"),
        ({}, "missing required field `message`"),
    ],
)
def test_invalid_arguments_return_a_specific_error(call_tool, arguments, expected_error):
    assert expected_error in call_tool("send", **arguments)


@pytest.mark.parametrize("is_answer_only", [False, True])
def test_a_call_that_times_out_returns_the_output_so_far(server, call_tool, is_answer_only):
    server.update_config("auth", api_keys=(ApiKey(name="alice", key=KEY, answer_only=is_answer_only),))
    task_id = server.start_blocked_task()
    turn, _ = server.backend.blocked_turns[task_id]
    call_in_reactor(turn.emit_artifact, Artifact("a", [Part("so far")], "answer"), last_chunk=False)
    for text in ("Reading ", "the ", "logs"):
        call_in_reactor(turn.emit_status, text)
    call_in_reactor(turn.flush)
    server.update_config("timeouts", send_message=0.05)
    running = call_tool("get_task", taskId=task_id, wait=True)
    assert (running["state"], running["artifacts"]) == ("working", [{"name": "answer", "text": "so far"}])
    assert running["messages"] == ["Reading the logs"] and "get_task" in running["next"]


@pytest.mark.slow
def test_a_waiting_call_ends_when_its_caller_loses_access(server, call_tool):
    with ThreadPoolExecutor() as executor:
        result = executor.submit(call_tool, "send", message="hold")
        task_id = wait_for_blocked_task(server)
        server.update_config("auth", api_keys=(ApiKey(name="alice", key=KEY, agents=("demo/other",)),))
        assert result.result(30) == f"There is no agent demo/echo (taskId {task_id})"


def test_a_shutdown_returns_the_running_task(server, call_tool):
    with ThreadPoolExecutor() as executor:
        result = executor.submit(call_tool, "send", message="hold")
        task_id = wait_for_blocked_task(server)
        call_in_reactor(server.gateway.end_streams)
        assert result.result(30)["taskId"] == task_id


@pytest.mark.parametrize("version", VERSIONS)
def test_a_silent_call_gets_keep_alives_and_a_disconnect_ends_only_the_wait(server, call_tool, version):
    server.update_config("timeouts", sse_keepalive=0.01)
    server.update_config("limits", streams_per_caller=1)
    headers, body = build_tool_call("send", HOLD, version=version)
    with server.client.stream("POST", f"{server.url}/mcp", json=body, headers=headers) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        task_id = wait_for_blocked_task(server)
        assert "open streams" in call_tool("send", message="hi")
    wait_until(lambda: isinstance(call_tool("send", message="hi"), dict))
    assert call_tool("get_task", taskId=task_id)["state"] == "working"


def test_files_come_back_as_content(server):
    files = [
        ("a.png", "image/png", PNG),
        ("b.md", "text/markdown", b"# B"),
        ("c.png", "image/png", b"not one"),
    ]
    parts = [
        {"raw": base64.b64encode(raw).decode(), "filename": name, "mediaType": media_type}
        for name, media_type, raw in files
    ]
    task_id = server.call_method("SendMessage", build_send_params("hi", *parts))["task"]["id"]

    async def run_scenario(host, call_tool):
        return (await host.call_tool("get_task", {"agent": "demo/echo", "taskId": task_id})).content

    summary, image, text, blob = run_with_official_client(
        server.url, run_scenario, headers={"X-API-Key": KEY}
    )
    entries = json.loads(summary.text)["artifacts"][0]["files"]
    assert [entry["name"] for entry in entries] == ["a.png", "b.md", "c.png"]
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", PNG)
    assert (text.resource.uri, text.resource.text) == (entries[1]["content"], "# B")
    assert (blob.resource.mime_type, base64.b64decode(blob.resource.blob)) == (
        "application/octet-stream",
        b"not one",
    )


def test_a_long_answer_is_read_in_pages(call_tool):
    sent = call_tool("send", message="x" * MAX_TEXT_CHARACTERS + "the end")
    assert sent["artifacts"][0]["text"].endswith(f"artifactIndex 0 and textOffset {MAX_TEXT_CHARACTERS}]")
    rest = call_tool("get_task", taskId=sent["taskId"], textOffset=MAX_TEXT_CHARACTERS)
    assert rest["artifacts"] == [{"name": "echo", "text": "the end"}]


def test_a_single_agent_server_has_the_endpoint_unless_it_serves_only_grpc(tmp_path):
    arguments = {"agent": str(AGENT), "message": "hi"}
    with serve_http(tmp_path, single_agent=SingleAgent(AGENT)) as server:
        response = post_tool_call(server.client, server.url, "send", arguments)
        assert parse_result(read_result(response))["state"] == "completed"
        response = post_tool_call(server.client, server.url, "list_agents", {})
        assert parse_result(read_result(response))["agents"] == [
            {"agent": "demo/echo", "description": "A scripted agent"}
        ]
    with serve_http(tmp_path, single_agent=SingleAgent(AGENT, card_only=True)) as server:
        assert post_tool_call(server.client, server.url, "send", arguments).status_code == 404


@pytest.mark.parametrize("progress_texts", [[], ["Working on it."]])
def test_a_repeated_send_returns_the_first_result(server, call_tool, progress_texts):
    async def run_turn(turn):
        for text in progress_texts:
            turn.emit_status(text)
        turn.complete("done")

    server.backend.script = run_turn
    first, repeated = (call_tool("send", message="hi", idempotencyKey="a") for _ in range(2))
    assert repeated == first and first["artifacts"] == [{"name": "answer", "text": "done"}]


def test_a_wait_that_times_out_includes_the_start_of_a_long_history(server, call_tool):
    task_id = server.start_blocked_task()
    turn, _ = server.backend.blocked_turns[task_id]
    for text in ("The start ", "x" * MAX_ECHO_BYTES, " the end"):
        call_in_reactor(turn.emit_status, text)
    call_in_reactor(turn.flush)
    server.update_config("timeouts", send_message=0.05)
    running = call_tool("get_task", taskId=task_id, wait=True)
    assert running == call_tool("get_task", taskId=task_id)
    assert running["messages"][0].startswith("The start")


def test_send_and_get_task_use_the_same_artifact_indexes(server, call_tool):
    async def run_turn(turn):
        turn.emit_artifact(Artifact("a", [Part(url="https://files.invalid/a")], ATTACHMENTS_ARTIFACT_NAME))
        turn.emit_artifact(Artifact("b", [Part("done")], ANSWER_ARTIFACT_NAME))
        turn.complete()

    server.backend.script = run_turn
    sent = call_tool("send", message="hi")
    assert sent["artifacts"] == call_tool("get_task", taskId=sent["taskId"])["artifacts"]


def test_a_required_extension_applies(server):
    server.update_config("cards", extensions=(Extension(uri="urn:test:required", required=True),))
    rejected, accepted = (
        parse_result(read_result(post_tool_call(server.client, server.url, "send", SEND, headers)))
        for headers in ({}, {"a2a-extensions": "urn:test:required"})
    )
    assert "urn:test:required" in rejected
    assert (accepted["state"], len(server.backend.turns)) == ("completed", 1)


def test_a_follow_up_without_output_has_a_note_despite_earlier_artifacts(server, call_tool):
    async def run_turn(turn):
        if len(server.backend.turns) == 1:
            turn.emit_artifact(Artifact("a", [Part("draft")]))
            turn.request_input("Continue?")
        else:
            turn.complete()

    server.backend.script = run_turn
    result = call_tool("send", message="yes", taskId=call_tool("send", message="hi")["taskId"])
    assert (result["artifacts"][0]["text"], result["note"]) == ("draft", EMPTY_ANSWER_NOTE)
