"""`driver: claude`, with the pinned Claude Code in bubblewrap and a mock model.

`make test-interop` also runs the cases that all coding agents share.
"""

import shutil

import pytest

from tests.admin.conftest import AdminCommands
from tests.backends.local.test_operator_approvals import ADMIN, wait_for_approval
from tests.backends.local.test_setup import run_command
from tests.support.claude_session import CLAUDE, OFFLINE_VARIABLES
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import (
    LocalBridge,
    get_approval_id,
    get_state,
    get_status_text,
    list_agent_parts,
    list_agent_texts,
)
from tests.support.mock_model import (
    HTTP_ERROR,
    UNAUTHORIZED,
    MockModel,
    ResponseBarrier,
    StopReason,
    ToolUse,
    read_inbox,
    write_outbox,
)
from tests.support.tools import require_program

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    mock = MockModel()
    yield mock
    mock.close()


def build_claude_agent(model, /, name="helper", variables=None, **settings):
    require_program("bwrap")
    env = {"ANTHROPIC_BASE_URL": model.url, **OFFLINE_VARIABLES}
    env |= {"ANTHROPIC_API_KEY": "dummy"} if variables is None else variables
    return {"name": name, "driver": "claude", "env": env, **settings}


@pytest.fixture(scope="module")
def bridge(model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template")
    (template / "CLAUDE.md").write_text("The project is named Orchard.")
    agent = build_claude_agent(
        model, instructions="Answer in French.", model="claude-sonnet-5", workspace_template=str(template)
    )
    process = LocalBridge(tmp_path_factory.mktemp("bridge[1](a),b"), [agent | {"max_processes": 1}])
    try:
        yield process.start()
        process.stop()
        assert "Traceback" not in process.log
    finally:
        process.close()


def list_data(task, key):
    return [part["data"][key] for part in list_agent_parts(task) if key in part.get("data", {})]


def test_settings_files_tool_calls_and_plans(bridge, model):
    todo = {"content": "Read it", "status": "pending", "activeForm": "Reading it"}
    script = model.add_script(
        ["Planning.", ToolUse("TodoWrite", {"todos": [todo]})],
        read_inbox,
        write_outbox("a.txt", "abc"),
        "Sent.",
    )
    task = bridge.send_parts(script, {"raw": "aW4gYSBmaWxl", "filename": "note.txt"}, contextId="shared")
    assert get_answer(task) == "Sent." and task["artifacts"][1]["parts"][0]["raw"] == "YWJj"
    assert "in a file" in script.requests[2].tool_result.text
    assert list_data(task, "plan") == [[{"content": "Read it", "status": "pending"}]]
    assert [(call["kind"], call["status"]) for call in list_data(task, "toolCall")] == [
        (kind, status) for kind in ("think", "read", "edit") for status in ("pending", "completed")
    ]
    request = script.requests[0]
    assert request.body["model"] == "claude-sonnet-5" and "Answer in French." in str(request.body["system"])
    assert "Orchard" in request.conversation_text
    assert not request.tools & {"Bash", "WebFetch", "WebSearch", "Skill"}


def test_the_caller_approves_an_edit_but_not_one_of_the_settings(bridge, model):
    writes = [
        ToolUse("Write", {"file_path": path, "content": "{}"}) for path in (".claude/settings.json", "b")
    ]
    script = model.add_script(*writes, "Done.")
    task = bridge.send_message(str(script), contextId="shared")
    assert "(edit): Write /" in get_status_text(task) and script.requests[1].tool_result.is_error
    assert get_answer(bridge.send_message(f"allow {get_approval_id(task)}", taskId=task["id"])) == "Done."
    assert not (bridge.find_workspace("b") / ".claude/settings.json").exists()


def test_an_operator_denies_a_command_and_allows_the_next_after_kill_9(new_local_bridge, model):
    agent = build_claude_agent(model, approvals={"execute": "operator"})
    bridge = new_local_bridge(agent, admin=ADMIN).start()
    commands = "ls", "touch allowed"
    script = model.add_script(*(ToolUse("Bash", {"command": command}) for command in commands), "Done.")
    task, admin = bridge.send_message(str(script), wait=False), AdminCommands(bridge)
    admin.get_text("approvals", "deny", wait_for_approval(admin, task))
    bridge.wait_for_text(
        task["id"], "Waiting for an operator to approve a tool (execute): Bash touch allowed"
    )
    bridge.kill()
    admin = AdminCommands(bridge.start())
    assert not list(bridge.host_directory.glob("conversations/*/workspace/allowed"))
    admin.get_text("approvals", "allow", wait_for_approval(admin, task), "--yes")
    assert get_answer(bridge.wait_for_state(task["id"], "completed")) == "Done."
    assert [request.tool_result.is_error for request in script.requests[1:]] == [True, False]
    assert bridge.find_workspace("allowed")


def test_a_subagent_runs_in_the_foreground_and_asks_the_caller(bridge, model):
    child_script = model.add_script(
        ToolUse("Read", {"file_path": "/proc/self/environ"}),
        ToolUse("Write", {"file_path": "from-subagent", "content": "x"}),
        "The subagent's finding.",
    )
    call = ToolUse("Agent", {"description": "Help", "prompt": child_script.keyword})
    script = model.add_script(call, "Done.")
    task = bridge.send_message(str(script), contextId="shared")
    assert "from-subagent" in get_status_text(task) and child_script.requests[1].tool_result.is_error
    assert get_answer(bridge.send_message(f"allow {get_approval_id(task)}", taskId=task["id"])) == "Done."
    assert "The subagent's finding." in script.requests[1].latest_text


def test_a_cancel_during_an_approval_frees_the_conversation(bridge, model):
    script = model.add_script(ToolUse("Write", {"file_path": "canceled", "content": "x"}))
    task = bridge.send_message(str(script), contextId="shared")
    assert get_state(task) == "input_required"
    bridge.call_rpc("CancelTask", {"id": task["id"]})
    assert get_answer(bridge.send_message(str(model.add_script("Next.")), contextId="shared")) == "Next."
    assert not list(bridge.host_directory.glob("conversations/*/workspace/canceled"))


@pytest.mark.parametrize(
    ("steps", "expected_state", "expected_text"),
    [
        ([["Half", StopReason("max_tokens")]] * 8, "failed", "ended with an error"),
        ([["Half", StopReason("pause_turn")]], "failed", "truncated"),
        ([["No.", StopReason("refusal")]], "rejected", "refused"),
        ([HTTP_ERROR], "failed", "ended with an error"),
    ],
    ids=["max_tokens", "pause_turn", "refusal", "http_error"],
)
def test_an_incomplete_turn_is_not_completed(bridge, model, steps, expected_state, expected_text):
    task = bridge.send_message(str(model.add_script(*steps)), contextId="shared")
    assert get_state(task) == expected_state and expected_text in get_status_text(task)
    assert "private detail" not in str(task)


def test_a_stop_for_turns_fails_and_rules_apply_before_approvals(new_local_bridge, model):
    agent = build_claude_agent(
        model,
        command=[str(CLAUDE), "--max-turns=3"],
        read_only_paths=[str(CLAUDE)],
        allowed_tools=["Bash(touch:*)"],
        denied_tools=["Bash(touch denied)"],
    )
    bridge = new_local_bridge(agent).start()
    commands = "touch allowed", "touch denied", "mkdir unlisted", "touch late"
    script = model.add_script(*(ToolUse("Bash", {"command": command}) for command in commands))
    task = bridge.send_message(str(script))
    assert get_state(task) == "failed" and "limit of model requests" in get_status_text(task)
    assert "approvals.execute is deny" in get_status_text(task)
    names = {path.name for path in bridge.find_workspace("allowed").iterdir()}
    assert not names & {"denied", "unlisted", "late"}


def kill_claude(bridge):
    for process in bridge.find_host().children():
        process.kill()


def test_cost_is_exact_after_claude_exits_or_is_killed(bridge, model):
    def send_message(context_id):
        script = model.add_script("Done.")
        return script, bridge.send_message(str(script), contextId=context_id)["metadata"]["usage"]

    first_script, expected_usage = send_message("cost")
    assert expected_usage["cost"] > 0 and expected_usage["inputTokens"] == 1
    assert send_message("cost")[1] == expected_usage
    send_message("evicts the process")
    assert send_message("cost")[1] == expected_usage
    barrier = ResponseBarrier()
    task = bridge.send_message(str(model.add_script([barrier, "Never."])), contextId="cost", wait=False)
    barrier.wait_until_reached()
    kill_claude(bridge)
    assert "its process exited" in get_status_text(bridge.wait_for_state(task["id"], "failed"))
    script, usage = send_message("cost")
    assert usage == expected_usage and first_script.keyword in script.requests[0].conversation_text


def test_a_deleted_transcript_starts_a_new_session(bridge, model):
    for context_id in ("deleted", "evicts the process"):
        bridge.send_message(str(model.add_script("Done.")), contextId=context_id)
    for directory in bridge.host_directory.glob("conversations/*/home/.claude/projects"):
        shutil.rmtree(directory)
    task = bridge.send_message(str(model.add_script("Anew.")), contextId="deleted")
    assert get_answer(task) == "Anew." and "could not reopen" in list_agent_texts(task)[0]


def test_a_reopened_conversation_loses_the_tools_that_are_now_denied(new_local_bridge, model):
    """Claude Code still declares the tools that a session started with."""
    bridge = new_local_bridge(build_claude_agent(model, approvals={"execute": "caller"})).start()
    read_only_command = ToolUse("Bash", {"command": "ls"})
    task = bridge.send_message(str(model.add_script(read_only_command, "Done.")), contextId="c")
    assert get_answer(bridge.send_message(f"allow {get_approval_id(task)}", taskId=task["id"])) == "Done."
    bridge.stop()
    bridge.write_config(local_agents=[build_claude_agent(model)])
    script = model.add_script(read_only_command, "Tried.")
    assert get_answer(bridge.start().send_message(str(script), contextId="c")) == "Tried."
    assert script.requests[1].tool_result.is_error


def test_a_missing_or_rejected_credential_is_reported(new_local_bridge, model):
    bridge = new_local_bridge(
        build_claude_agent(
            model, variables={"ANTHROPIC_AUTH_TOKEN": "dummy", "CLAUDE_CODE_MAX_RETRIES": "0"}
        ),
        build_claude_agent(model, "keyless", variables={}),
    )
    result = run_command(bridge, "check")
    assert "these failed: local/keyless" in result.stderr and "ANTHROPIC_API_KEY" in result.stdout, result
    bridge.start().wait_for_log("Local agent keyless is not ready")
    assert 'local/keyless":"The agent has no valid model' in bridge.http.get(f"{bridge.url}/readyz").text
    task = bridge.send_message(str(model.add_script(UNAUTHORIZED)))
    assert get_status_text(task) == "The agent has no valid model credential"
    assert bridge.http.get(f"{bridge.url}/readyz").status_code == 503
