"""Tool calls by a caller's agent that Claude Code allows by default and the plugin denies."""

import json

import pytest

from tests.support.claude_session import copy_plugin
from tests.support.claude_terminal import Terminal
from tests.support.jsonrpc_caller import JsonRpcCaller, get_answer, get_failure_text
from tests.support.mock_model import ResponseBarrier, ToolUse
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


MODES = ["inline", "subagent", "fork"]
READ_MISSING_FILE = ToolUse("Read", {"file_path": "/no/such"})


@pytest.fixture(scope="module")
def session(create_machine):
    machine = create_machine()
    rules = [f"Read(/{machine.tmp}/a2a-inbox-*/**)", f"Edit(/{machine.tmp}/a2a-outbox-*/**)", "Bash(sleep:*)"]
    with machine.start_session(allow=rules) as session:
        yield session


def build_agent_call(script):
    return ToolUse("Agent", {"description": "Help", "prompt": script.keyword, "run_in_background": True})


@pytest.mark.parametrize("mode", ["subagent", "fork"])
def test_task_is_isolated_from_the_user_and_other_tasks(session, serve_session, model, mode):
    caller = JsonRpcCaller(serve_session(f"--task-mode {mode}"))
    barrier = ResponseBarrier()
    other = model.add_script([barrier, READ_MISSING_FILE], "Undisturbed.")
    other_id = caller.start_task(other, {"raw": "c3dvcmRmaXNo", "filename": "a.txt"})
    barrier.wait_until_reached()
    (other_request,) = other.requests
    (state,) = session.machine.tmp.glob("a2a-state-*")
    attempts = [
        *(
            ToolUse("SendMessage", {"to": to, "message": "smuggled", "summary": "x"})
            for to in ("main", other_request.agent_id)
        ),
        ToolUse("Read", {"file_path": other_request.inbox_file}),
        ToolUse("Write", {"file_path": f"{other_request.outbox}/smuggled.txt", "content": "x"}),
        ToolUse("Bash", {"command": f"cat {state}/tasks.db"}),
    ]
    if mode == "fork":
        attempts.append(ToolUse("CronCreate", {"cron": "* * * * *", "prompt": "smuggled"}))
    script = model.add_script(*attempts, "Tried.")
    assert get_answer(caller.send_message(script)) == "Tried."
    barrier.release()
    assert ["An A2A task may not" in request.tool_result.text for request in script.requests[1:]] == [
        True
    ] * len(attempts)
    assert [artifact["name"] for artifact in caller.wait_for_task(other_id)["artifacts"]] == ["answer"]
    user_script = model.add_script("Noted.")
    session.run_prompt(user_script)
    assert "smuggled" not in other.requests[-1].conversation_text + user_script.requests[0].conversation_text


@pytest.mark.parametrize("mode", MODES)
def test_a_task_waits_for_the_agents_that_it_starts(serve_session, model, mode):
    child_script = model.add_script("The helper's finding.")
    script = model.add_script(build_agent_call(child_script), "Done.")
    assert get_answer(JsonRpcCaller(serve_session(f"--task-mode {mode}")).send_message(script)) == "Done."
    assert "The helper's finding." in script.requests[1].latest_text


@pytest.mark.parametrize("mode", MODES)
def test_cancel_stops_the_agents_that_a_task_started(serve_session, model, mode):
    caller, barrier = JsonRpcCaller(serve_session(f"--task-mode {mode}")), ResponseBarrier()
    task_id = caller.start_task(
        model.add_script(
            build_agent_call(model.add_script([barrier, "Too late."])), [ResponseBarrier(), "Never."]
        )
    )
    barrier.wait_until_reached()
    caller.call_method("CancelTask", id=task_id)
    wait_until(lambda: barrier.is_disconnected)


@pytest.mark.parametrize("mode", MODES)
def test_background_commands_are_denied(serve_session, model, mode):
    script = model.add_script(ToolUse("Bash", {"command": "sleep 30", "run_in_background": True}), "Done.")
    get_answer(JsonRpcCaller(serve_session(f"--task-mode {mode}")).send_message(script))
    assert "in the foreground" in script.requests[1].tool_result.text


@pytest.mark.parametrize("mode", ["inline", "subagent"])
def test_terminal_session_awaits_and_cancels_child_agents(create_machine, model, tmp_path, mode):
    """In the terminal interface, every agent starts in the background."""
    options = {"autoServe": True, "taskMode": mode}
    with create_machine().start_session(
        plugin=copy_plugin(tmp_path), options=options, session_factory=Terminal
    ) as terminal:
        caller, barrier = JsonRpcCaller(terminal.wait_for_text("Task mode")), ResponseBarrier()
        script = model.add_script(build_agent_call(model.add_script("The helper's finding.")), "Done.")
        assert get_answer(caller.send_message(script)) == "Done."
        assert "The helper's finding." in script.requests[1].latest_text
        task_id = caller.start_task(
            model.add_script(
                build_agent_call(model.add_script([barrier, "Too late."])), [ResponseBarrier(), "Never."]
            )
        )
        barrier.wait_until_reached()
        caller.call_method("CancelTask", id=task_id)
        wait_until(lambda: barrier.is_disconnected)


def test_user_agents_are_not_restricted(session, serve_session, model):
    get_answer(JsonRpcCaller(serve_session("--task-mode subagent")).send_message(model.add_script("Served.")))
    barrier = ResponseBarrier()
    child_script = model.add_script(
        [barrier, ToolUse("SendMessage", {"to": "main", "message": "hi", "summary": "x"})], "Sent."
    )
    assert session.run_prompt(
        model.add_script(build_agent_call(child_script), "It runs in the background.")
    ).startswith("It runs")
    barrier.release()
    wait_until(lambda: len(child_script.requests) == 2)
    assert not child_script.requests[1].tool_result.is_error


def test_hook_rejection_reason_is_shown_only_to_the_user(create_machine, model):
    machine = create_machine()
    hook = {"type": "command", "command": "if grep -q forbidden; then echo swordfish >&2; exit 2; fi"}
    (machine.work / ".claude").mkdir()
    (machine.work / ".claude/settings.json").write_text(
        json.dumps({"hooks": {"UserPromptSubmit": [{"hooks": [hook]}]}})
    )
    with machine.start_session() as session:
        caller = JsonRpcCaller(session.run_prompt("/a2a-serve"))
        assert get_failure_text(caller.send_message("forbidden")) == "Claude Code did not start the task"
        session.wait_for_ui_text("swordfish")
        assert caller.http.get("/readyz").status_code == 200
