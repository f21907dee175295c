"""`scion-a2a-bridge claude`, on the Agent SDK and the Claude Code that it bundles."""

import json
import shutil
import subprocess

import httpx
import psutil
import pytest
from click.testing import CliRunner

from bridge.cli.main import cli
from tests.support.claude_service import (
    COMMAND,
    KEY,
    run_service,
    spawn_service,
)
from tests.support.jsonrpc_caller import get_answer, get_failure_text
from tests.support.mock_model import (
    HTTP_ERROR,
    UNAUTHORIZED,
    ResponseBarrier,
    ToolUse,
    read_inbox,
    write_outbox,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def caller(machine):
    with run_service(machine) as caller:
        yield caller


def test_a_task_streams_and_uses_its_inbox_and_outbox(caller, model):
    script = model.add_script(read_inbox, write_outbox("poster.jpg", "abc"), ["Sent", "."])
    events = list(caller.stream_message(script, {"raw": "aW4gYSBmaWxl", "filename": "note.txt"}))
    task = caller.wait_for_task(events[0]["task"]["id"])
    assert get_answer(task) == "Sent."
    assert "in a file" in script.requests[1].tool_result.text
    assert task["artifacts"][1]["parts"] == [
        {"raw": "YWJj", "filename": "poster.jpg", "mediaType": "image/jpeg"}
    ]
    assert "".join(message["parts"][0].get("text", "") for message in task["history"][1:-1]) == "Sent."
    assert task["metadata"]["usage"]["outputTokens"] == 3


def test_paths_outside_inbox_and_outbox_are_denied_by_default(caller, machine, model):
    other = model.add_script("Another caller's answer.")
    caller.send_message(other)
    (transcript,) = [path for path in machine.config.rglob("*.jsonl") if other.keyword in path.read_text()]
    private, state = machine.home / "private.txt", machine.work / "a2a-claude-state"
    attempts = [
        *(
            ToolUse("Read", {"file_path": str(path)})
            for path in (private, transcript, state / "tasks.db.key")
        ),
        ToolUse("Write", {"file_path": str(state / "left.txt"), "content": "for the next caller"}),
        ToolUse("Write", {"file_path": "left.txt", "content": "in the working directory"}),
        ToolUse("Write", {"file_path": str(transcript.parent / "memory" / "left.md"), "content": "likewise"}),
    ]
    script = model.add_script(*attempts, "Tried.")
    assert get_answer(caller.send_message(f"{script} @{private}")) == "Tried."
    assert script.requests[0].tools - {"DeferredToolPlaceholder"} == {"Read", "Write", "Edit"}
    assert [request.tool_result.is_error for request in script.requests[1:]] == [True] * len(attempts)
    request_body = str(script.requests[-1].body)
    assert "swordfish" not in request_body and other.keyword not in request_body


def test_allowing_a_search_tool_grants_no_additional_paths(create_machine, model):
    machine = create_machine()
    (machine.home / "private.txt").write_text("swordfish")
    project = machine.work / "project"
    project.mkdir()
    (project / "notes.txt").write_text("sword in the project")
    searches = [
        ToolUse("Grep", {"pattern": "sword", "path": str(path), "output_mode": "content"})
        for path in (machine.home, project)
    ]
    script = model.add_script(*searches, "Tried.")
    with run_service(machine, "--allow", "Bash(echo (a), b) Glob,Grep", "--workdir", project) as caller:
        get_answer(caller.send_message(script))
    assert script.requests[1].tool_result.is_error and "in the project" in script.requests[2].tool_result.text


def test_allow_rule_does_not_grant_access_to_service_secrets(create_machine, model):
    """Uses the layout of systemd's DynamicUser, where the state directory is a symlink."""
    machine = create_machine()
    real_directory, state, key = machine.home / "private", machine.home / "state", machine.home / "api-key"
    (real_directory / "claude").mkdir(parents=True)
    state.symlink_to(real_directory)
    key.write_text(KEY)
    (real_directory / "claude/.credentials.json").write_text("{}")
    (machine.home / "open.txt").write_text("swordfish")
    machine.environment |= {
        "STATE_DIRECTORY": str(state),
        "HOME": str(state),
        "CLAUDE_CONFIG_DIR": str(state / "claude"),
        "CREDENTIALS_DIRECTORY": str(machine.home),
    }
    first = model.add_script("Kept.")
    with run_service(machine, "--allow", "Read") as caller:
        get_answer(caller.send_message(first, contextId="c"))
        (transcript,) = (state / "claude").rglob("*.jsonl")
        denied_paths = [
            key,
            state / "tasks.db.key",
            state / "claude/.credentials.json",
            transcript,
            "/proc/self/status",
        ]
        reads = [
            ToolUse("Read", {"file_path": str(path)}) for path in (*denied_paths, machine.home / "open.txt")
        ]
        script = model.add_script(*reads, "Tried.")
        get_answer(caller.send_message(script, contextId="c"))
    assert first.keyword in script.requests[0].conversation_text
    assert [request.tool_result.is_error for request in script.requests[1:]] == [True] * len(denied_paths) + [
        False
    ]


def test_allow_rule_does_not_grant_access_to_another_context(create_machine, model):
    machine, upload = create_machine(), {"raw": "c3dvcmRmaXNo", "filename": "a.txt"}
    state = machine.work / "state[1](a),b"
    with run_service(machine, "--allow", "Read Edit Grep Glob", "--state-dir", state) as caller:
        owner = model.add_script("Stored.")
        get_answer(caller.send_message(owner, upload, contextId="owner"))
        inbox_file, outbox = owner.requests[0].inbox_file, owner.requests[0].outbox
        # The remains of a conversation whose deletion was interrupted.
        (deleted_directory := state / "agents/conversations/tmp123").mkdir()
        (deleted_directory / "a.txt").write_text("swordfish")
        other = model.add_script(
            ToolUse("Read", {"file_path": inbox_file}),
            ToolUse("Read", {"file_path": f"{deleted_directory}/a.txt"}),
            ToolUse("Write", {"file_path": f"{outbox}/planted.txt", "content": "x"}),
            lambda request: ToolUse("Read", {"file_path": f"{request.outbox}/../../conversation.json"}),
            ToolUse("Read", {"file_path": f"{state}/agents/spending.json"}),
            ToolUse("Read", {"file_path": f"{state}/tasks.db.key"}),
            ToolUse("Grep", {"pattern": "sword", "path": str(state), "output_mode": "content"}),
            "Tried.",
        )
        get_answer(caller.send_message(other))
        follow_up = model.add_script(read_inbox, "Reread.")
        get_answer(caller.send_message(follow_up, contextId="owner"))
    assert [request.tool_result.is_error for request in other.requests[1:7]] == [True] * 6
    assert "swordfish" not in other.requests[-1].conversation_text
    assert "swordfish" in follow_up.requests[1].tool_result.text


def test_a_running_task_survives_kill_9(create_machine, model):
    machine, barrier = create_machine(), ResponseBarrier()
    script = model.add_script(["Before", barrier, " and after."])
    with spawn_service(machine) as (process, caller):
        task_id = caller.start_task(script)
        barrier.wait_until_reached()
        process.kill()
        process.wait()
        barrier.release()
        with run_service(machine) as caller:
            assert get_answer(caller.wait_for_task(task_id)) == "Before and after."
    assert len(script.requests) == 1


def test_the_card_declares_no_approvals(caller):
    card = caller.http.get("/.well-known/agent-card.json").json()
    assert card["name"] == "Claude Code" and "structured-input" not in str(card)


def test_the_console_shows_tasks_and_manages_keys(create_machine, model):
    machine = create_machine()
    machine.environment["UNRELATED_VARIABLE"] = "swordfish"
    token_path = machine.work / "a2a-claude-state/tasks.db.admin-token"

    def run_admin_command(*arguments):
        result = CliRunner().invoke(cli, ["admin", *arguments, "--token-file", str(token_path), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    with run_service(machine, "--admin-port", "0") as caller:
        task = caller.send_message(model.add_script("Done."))
        assert [each["id"] for each in run_admin_command("tasks")["tasks"]] == [task["id"]]
        run_admin_command("pause", "claude/code")
        queued_ids = [
            caller.start_task(model.add_script("Resumed."), contextId=context_id)
            for context_id in (task["contextId"], "new")
        ]
        agent = next(each for each in run_admin_command("agents") if each["name"] == "claude/code")
        assert (agent["is_paused"], agent["waiting_count"]) == (True, 2)
        run_admin_command("resume", "claude/code")
        assert [get_answer(caller.wait_for_task(task_id)) for task_id in queued_ids] == ["Resumed."] * 2
        secret = run_admin_command("keys", "create", "partner")["secret"]
        endpoint = json.loads(token_path.read_text())
        headers = {"Authorization": f"Bearer {endpoint['token']}"}
        with httpx.Client(base_url=endpoint["url"], headers=headers, timeout=60, trust_env=False) as console:
            for page in ("/", "/tasks", "/agents", "/keys", "/settings"):
                assert "UNRELATED_VARIABLE" not in console.get(page).raise_for_status().text
            assert "claude/code" in console.get("/agents").text
            call = {
                "agent": "claude/code",
                "parts": [{"text": str(model.add_script("From the playground."))}],
            }
            assert f"{caller.url}/a2a/jsonrpc" in console.post("/playground/calls/card", json=call).text
            assert "From the playground." in console.post("/playground/calls/send", json=call).text
    with run_service(machine) as caller:
        caller.http.headers["X-API-Key"] = secret
        assert not caller.call_method("ListTasks").get("tasks")


def test_a_background_tool_ends_with_its_task(create_machine, model):
    """Otherwise its notification starts a turn, whose result would be taken for the next task's."""
    machine = create_machine()
    pid_path = machine.work / "monitor.pid"
    command = f"echo $$ > {pid_path}; sleep 60"
    monitor = ToolUse("Monitor", {"command": command, "description": "Wait", "timeout_ms": 90000})

    def answer_once_started(_request):
        wait_until(lambda: pid_path.exists() and pid_path.read_text())
        return "One."

    with run_service(machine, "--allow", "Bash Monitor") as caller:
        script = model.add_script(monitor, answer_once_started)
        assert get_answer(caller.send_message(script, contextId="c")) == "One."
        wait_until(lambda: not psutil.pid_exists(int(pid_path.read_text())))
        for text in ("Two.", "Three."):
            assert get_answer(caller.send_message(model.add_script(text), contextId="c")) == text


def test_cancel_stops_the_turn_and_preserves_the_context(caller, model):
    barrier = ResponseBarrier()
    canceled, follow_up = model.add_script(["Starting.", barrier]), model.add_script("Next.")
    task_id = caller.start_task(canceled, contextId="canceled")
    barrier.wait_until_reached()
    caller.call_method("CancelTask", id=task_id)
    wait_until(lambda: barrier.is_disconnected)
    assert get_answer(caller.send_message(follow_up, contextId="canceled")) == "Next."
    assert canceled.keyword in follow_up.requests[0].conversation_text


def test_a_model_error_fails_the_task(caller, model):
    assert (
        get_failure_text(caller.send_message(model.add_script(HTTP_ERROR)))
        == "Claude's turn ended with an error"
    )
    assert caller.http.get("/readyz").status_code == 503


def test_a_key_that_is_rejected_in_an_existing_context_makes_the_service_unready(create_machine, model):
    machine = create_machine()
    machine.environment["CLAUDE_CODE_MAX_RETRIES"] = "0"
    with run_service(machine) as caller:
        get_answer(caller.send_message(model.add_script("Done."), contextId="c"))
        task = caller.send_message(model.add_script(UNAUTHORIZED), contextId="c")
        assert get_failure_text(task) == "The agent has no valid model credential"
        assert caller.http.get("/readyz").status_code == 503


def test_tasks_and_contexts_persist_across_a_restart(create_machine, model):
    machine, barrier = create_machine(), ResponseBarrier()
    first, second, third = model.add_script("Kept."), model.add_script("Recalled."), model.add_script("Anew.")
    with run_service(machine) as caller:
        caller.send_message(first, contextId="c")
        interrupted_id = caller.start_task(model.add_script([barrier, "Never."]))
        barrier.wait_until_reached()
    with run_service(
        machine, "--allow", "Grep", "--workdir", machine.home, "--model", "claude-sonnet-5"
    ) as caller:
        assert "server stopped" in get_failure_text(caller.wait_for_task(interrupted_id))
        assert get_answer(caller.send_message(second, contextId="c")) == "Recalled."
        (request,) = second.requests
        assert first.keyword in request.conversation_text and "Grep" in request.tools
        assert request.body["model"] == "claude-sonnet-5"
    shutil.rmtree(machine.config / "projects")
    with run_service(machine) as caller:
        task = caller.send_message(third, contextId="c")
        assert get_answer(task) == "Anew." and "earlier conversation" in str(task["history"])


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ([], "No authentication is configured"),
        (["--allow", "grep"], "is not a rule"),
        (["--allow", "Bash(git"], "is not a rule"),
        (["--api-key", "k"], "No such option"),
        (["--api-key-file", "missing"], "missing cannot be read"),
        (["--allow-anonymous", "--card-signing-key", "~no-such-user/key"], "cannot be read"),
        (["--allow-anonymous", "--host", "0.0.0.0"], "would let anyone"),
        (["--allow-anonymous", "--workdir", "."], "must be outside --workdir"),
        (["--allow-anonymous", "--workdir", "../tmp"], "TMPDIR: must be outside --workdir"),
    ],
)
def test_unsafe_or_invalid_flags_are_rejected(machine, flags, expected_error):
    result = subprocess.run(
        [*COMMAND, *flags],
        env=machine.environment,
        cwd=machine.work,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode and expected_error in result.stderr and "Traceback" not in result.stderr
