"""Claude Code behaviors that would produce a wrong answer, or leak one, if the plugin did not handle them.

test_modes.py checks, for every mode, that the answer excludes text that precedes a tool call.
"""

import re

import pytest

from tests.support.jsonrpc_caller import JsonRpcCaller, get_answer, get_failure_text
from tests.support.mock_model import ResponseBarrier, ToolUse, read_inbox, write_outbox
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


READ_MISSING_FILE = ToolUse("Read", {"file_path": "/no/such"})


@pytest.fixture(scope="module")
def session(create_machine):
    machine = create_machine()
    with machine.start_session(allow=[f"Write(/{machine.tmp}/a2a-outbox-*/**)"], deny=["Agent"]) as session:
        yield session


def start_user_turn(session, model):
    """Start a user turn that blocks. Return a function that releases it and returns its result."""
    barrier = ResponseBarrier()
    wait_for_result = session.send_input(model.add_script([barrier, "For the person."]))
    barrier.wait_until_reached()
    return lambda: barrier.release() or wait_for_result()["result"]


def test_tasks_queued_behind_a_user_turn_run_in_separate_turns(session, serve_session, model):
    caller = JsonRpcCaller(serve_session())
    finish_user_turn = start_user_turn(session, model)
    scripts = [model.add_script(f"Answer {n}.") for n in range(3)]
    tasks = [caller.start_task(script) for script in scripts]
    assert finish_user_turn() == "For the person."
    assert [get_answer(caller.wait_for_task(task)) for task in tasks] == [
        "Answer 0.",
        "Answer 1.",
        "Answer 2.",
    ]
    assert scripts[1].keyword not in scripts[0].requests[0].conversation_text


def test_task_canceled_while_queued_is_never_submitted(session, serve_session, model):
    caller = JsonRpcCaller(serve_session())
    finish_user_turn = start_user_turn(session, model)
    scripts = [model.add_script("Never.") for _ in range(2)]
    for task in [caller.start_task(script) for script in scripts]:
        caller.call_method("CancelTask", id=task)
    finish_user_turn()
    after = model.add_script("Next.")
    get_answer(caller.send_message(after))
    assert not any(script.keyword in after.requests[0].conversation_text for script in scripts)


def test_user_input_is_excluded_from_a_callers_turn(session, serve_session, model):
    caller = JsonRpcCaller(serve_session())
    barrier = ResponseBarrier()
    script = model.add_script([barrier, READ_MISSING_FILE], "For the caller.")
    task = caller.start_task(script)
    barrier.wait_until_reached()
    session.queue_input("my password is swordfish")
    barrier.release()
    assert get_answer(caller.wait_for_task(task)) == "For the caller."
    assert "swordfish" not in script.requests[-1].conversation_text
    wait_until(lambda: "Send it again when that turn ends" in str(session.output))


@pytest.mark.parametrize("mode", ["inline", "subagent"])
def test_interrupted_session_is_unready_until_next_user_input(session, serve_session, model, mode):
    caller = JsonRpcCaller(serve_session(f"--task-mode {mode}"))
    start_user_turn(session, model)
    session.interrupt_turn()
    assert "stopped" in get_failure_text(caller.send_message(model.add_script("Never.")))
    assert caller.http.get("/readyz").status_code == 503
    session.run_prompt(model.add_script("Welcome back."))
    assert caller.http.get("/readyz").status_code == 200
    assert get_answer(caller.send_message(model.add_script("Served."))) == "Served."


def test_user_can_interrupt_a_callers_turn(session, serve_session, model):
    caller = JsonRpcCaller(serve_session())
    barrier = ResponseBarrier()
    task = caller.start_task(model.add_script(["Half an ans", barrier]))
    barrier.wait_until_reached()
    session.interrupt_turn()
    assert get_failure_text(caller.wait_for_task(task)) == "The session's user stopped this task"
    session.run_prompt(model.add_script("Welcome back."))


def test_the_tools_need_permission(session, serve_session, model):
    caller = JsonRpcCaller(serve_session("--task-mode subagent"))
    script = model.add_script(ToolUse("mcp__a2a__send", {"url": caller.url, "message": "private"}), "Done.")
    session.run_prompt(script)
    assert script.requests[1].tool_result.is_error and "denied" in script.requests[1].tool_result.text
    assert caller.call_method("ListTasks")["tasks"] == []


def test_auto_mode_handback_is_delivered_only_to_the_caller(create_machine, model):
    with create_machine().start_session(mode="auto") as session:
        caller = JsonRpcCaller(session.run_prompt("/a2a-serve --task-mode subagent"))
        start_index = len(model.requests)
        for text in ("First report.", "Second report."):
            script = model.add_script(["Narration.", ToolUse("SubagentHandback", {"message": text})])
            assert get_answer(caller.send_message(script, contextId="c")) == text
            assert "SubagentHandback" in script.requests[0].tools
        session.run_prompt(model.add_script("Noted."))
    (main,) = [request for request in model.requests[start_index:] if request.agent_id is None]
    assert "First report." not in main.conversation_text and "Second report." not in main.conversation_text


def test_a_subagent_cannot_read_the_sessions_records(create_machine, model):
    """Claude Code lets any agent read them with no permission rule."""
    machine = create_machine()
    (machine.work / "sub").mkdir()
    (machine.work / "notes.txt").write_text("in the project")
    with machine.start_session() as session:
        session.run_prompt(f"swordfish {model.add_script('Noted.')}")
        caller = JsonRpcCaller(session.run_prompt("/a2a-serve --task-mode subagent"))
        caller.send_message(f"swordfish {model.add_script('Noted.')}")
        transcript = wait_until(lambda: next(machine.config.glob("projects/*/*.jsonl"), None))
        (other_task,) = machine.tmp.rglob("*.output")
        read = ToolUse("Read", {"file_path": str(transcript)})
        commands = (
            f"ls {transcript.parent}",
            f"cd sub && cat ../../{transcript.relative_to(machine.work.parent)}",
        )
        attempts = [
            read,
            ToolUse("Read", {"file_path": str(other_task)}),
            ToolUse("Write", {"file_path": str(transcript.parent / "memory" / "left.md"), "content": "x"}),
            *(ToolUse("Bash", {"command": command}) for command in commands),
        ]
        nested = model.add_script(read, "Tried.")
        agent_call = ToolUse(
            "Agent", {"description": "Read", "prompt": nested.keyword, "run_in_background": False}
        )
        script = model.add_script(
            *attempts, ToolUse("Read", {"file_path": str(machine.work / "notes.txt")}), agent_call, "Tried."
        )
        assert get_answer(caller.send_message(script)) == "Tried."
        denied_requests = [*script.requests[1 : len(attempts) + 1], nested.requests[1]]
        assert all("denied by plugin" in request.tool_result.text for request in denied_requests)
        assert "in the project" in script.requests[-1].conversation_text
        assert "swordfish" not in script.requests[-1].conversation_text

        user_script = model.add_script(read, "Read.")
        session.run_prompt(user_script)
        assert "swordfish" in user_script.requests[1].tool_result.text


def test_server_keeps_running_after_clear_command(session, serve_session, model):
    caller = JsonRpcCaller(serve_session())
    before = model.add_script("Before.")
    get_answer(caller.send_message(before))
    session.run_prompt("/clear")
    after = model.add_script("After.")
    assert get_answer(caller.send_message(after)) == "After."
    assert before.keyword not in after.requests[0].conversation_text


def test_denying_the_agent_tool_does_not_stop_tasks(serve_session, model):
    """The manual must therefore not recommend that deny rule as a safeguard."""
    assert (
        get_answer(
            JsonRpcCaller(serve_session("--task-mode subagent")).send_message(model.add_script("Ran."))
        )
        == "Ran."
    )


def test_the_rules_that_serve_prints_work_where_tmpdir_is_a_link(create_machine, model):
    """As on macOS. A rule with the unresolved TMPDIR would match no path."""
    machine = create_machine()
    (machine.home / "link").symlink_to(machine.tmp)
    machine.environment["TMPDIR"] = f"{machine.home}/link/"
    with machine.start_session() as session:
        rules = re.findall(r"\w+\(//\S+\)", session.run_prompt("/a2a-serve"))
    with machine.start_session(allow=rules) as session:
        script = model.add_script(read_inbox, write_outbox("a.txt", "a"), "Sent.")
        task = JsonRpcCaller(session.run_prompt("/a2a-serve")).send_message(
            script, {"raw": "aW4gYSBmaWxl", "filename": "note.txt"}
        )
    assert "in a file" in script.requests[1].tool_result.text
    assert [artifact["name"] for artifact in task["artifacts"]] == ["answer", "a"]


def test_write_rule_does_not_grant_outbox_access(serve_session, model):
    """test_modes.py checks that an Edit rule does grant access."""
    script = model.add_script(write_outbox("a.txt", "a"), "Tried.")
    task = JsonRpcCaller(serve_session("--task-mode subagent")).send_message(script)
    assert script.requests[1].tool_result.is_error
    assert [artifact["name"] for artifact in task["artifacts"]] == ["answer"]
