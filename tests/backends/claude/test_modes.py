"""Tasks in a real Claude Code session, in each of the three modes."""

import base64
import os

import pytest

from tests.support.issuer import LocalIssuer
from tests.support.jsonrpc_caller import JsonRpcCaller, get_answer, get_failure_text
from tests.support.mock_model import HTTP_ERROR, ResponseBarrier, ToolUse, read_inbox, write_outbox
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


MODES = ["inline", "subagent", "fork"]


@pytest.fixture(scope="module")
def session(create_machine):
    machine = create_machine()
    rules = [f"Read(/{machine.tmp}/a2a-inbox-*/**)", f"Edit(/{machine.tmp}/a2a-outbox-*/**)"]
    with machine.start_session(allow=rules) as session:
        yield session


@pytest.mark.parametrize("mode", MODES)
def test_conversation_visibility_depends_on_task_mode(session, serve_session, model, mode):
    user_script = model.add_script("Noted.")
    session.run_prompt(user_script)
    caller = JsonRpcCaller(serve_session(f"--task-mode {mode}"))
    task_script = model.add_script("The answer.")
    assert get_answer(caller.send_message(task_script)) == "The answer."
    session.wait_for_ui_text("A2A task from anonymous")
    (request,) = task_script.requests
    assert (user_script.keyword in request.conversation_text) == (mode != "subagent")
    assert (request.agent_id is None) == (mode == "inline")
    after = model.add_script("Noted.")
    session.run_prompt(after)
    assert (task_script.keyword in after.requests[0].conversation_text) == (mode == "inline")


@pytest.mark.parametrize("mode", MODES)
def test_tokens_stream_and_answer_excludes_text_before_tool_calls(serve_session, model, mode):
    barrier = ResponseBarrier()
    script = model.add_script(
        ["Let me write that.", barrier, ToolUse("Read", {"file_path": "/no/such"})], ["Do", "ne."]
    )
    progress, artifacts = "", []
    for event in JsonRpcCaller(serve_session(f"--task-mode {mode}")).stream_message(script):
        if status_message := event.get("statusUpdate", {}).get("status", {}).get("message"):
            progress += status_message["parts"][0]["text"]
            barrier.release()  # proves that the first text arrived before the model's response ended
        artifacts += event.get("artifactUpdate", {}).get("artifact", {}).get("parts", [])
    assert progress == "Let me write that.Done."
    assert artifacts == [{"text": "Done."}]


@pytest.mark.parametrize("mode", MODES)
def test_large_part_is_written_to_inbox_and_outbox_files_become_artifacts(
    session, serve_session, model, mode
):
    large = "an opening remark\n" + "filler\n" * 100_000
    script = model.add_script(
        read_inbox, write_outbox("plan.v1.json", '{"n": 1}'), write_outbox("a.md", "é"), "Sent."
    )
    task = JsonRpcCaller(serve_session(f"--task-mode {mode}")).send_message(script, large)
    assert get_answer(task) == "Sent."
    assert "an opening remark" not in script.requests[0].latest_text
    assert "[part 2: text, 683.6 KiB, in " in script.requests[0].latest_text
    assert "an opening remark" in script.requests[1].tool_result.text
    markdown_part = {
        "raw": base64.b64encode("é".encode()).decode(),
        "filename": "a.md",
        "mediaType": "text/markdown",
    }
    assert [(artifact["name"], *artifact["parts"]) for artifact in task["artifacts"][1:]] == [
        ("a", markdown_part),
        ("plan.v1", {"data": {"n": 1}, "mediaType": "application/json"}),
    ]
    assert not list(session.machine.tmp.glob("a2a-*box-*"))


def test_multi_megabyte_data_part_is_accepted(serve_session, model):
    table = [{"id": n, "name": f"row {n}", "score": n % 7} for n in range(200_000)]
    script = model.add_script("Read.")
    assert (
        get_answer(
            JsonRpcCaller(serve_session("--task-mode subagent")).send_message(
                script, {"data": {"rows": table}}
            )
        )
        == "Read."
    )
    assert "[part 2: data, 8.2 MiB, in " in script.requests[0].latest_text


def test_outbox_over_limit_fails_the_task_and_returns_files_within_limit(serve_session, model):
    script = model.add_script(write_outbox("a.txt", "a"), write_outbox("b.txt", "b"), "Sent.")
    task = JsonRpcCaller(serve_session("--task-mode subagent --outbox-max-files 1")).send_message(script)
    assert [artifact["name"] for artifact in task.pop("artifacts")] == ["answer", "a"]
    assert "outboxMaxFiles is 1" in get_failure_text(task)
    assert not os.path.exists(script.requests[0].outbox)


@pytest.mark.parametrize("mode", MODES)
def test_cancel_stops_the_turn_and_preserves_the_context(serve_session, model, mode):
    caller = JsonRpcCaller(serve_session(f"--task-mode {mode}"))
    barrier = ResponseBarrier()
    canceled = model.add_script(["Starting.", barrier, "Too late."])
    task_id = caller.start_task(canceled, contextId="c")
    barrier.wait_until_reached()
    assert caller.call_method("CancelTask", id=task_id)["status"]["state"] == "TASK_STATE_CANCELED"
    wait_until(lambda: barrier.is_disconnected)
    follow_up = model.add_script("Next.")
    assert get_answer(caller.send_message(follow_up, contextId="c")) == "Next."
    assert canceled.keyword in follow_up.requests[0].conversation_text
    assert not caller.wait_for_task(task_id).get("artifacts")


@pytest.mark.parametrize("mode", ["subagent", "fork"])
def test_context_history_is_isolated_by_caller(serve_session, model, mode):
    with LocalIssuer() as issuer:
        output = serve_session(f"--task-mode {mode} --oidc-issuer {issuer.url} --oidc-audience bridge")
        alice, bob = (
            JsonRpcCaller(output, {"Authorization": f"Bearer {issuer.issue_token(sub=name, aud='bridge')}"})
            for name in ("alice", "bob")
        )
        first = model.add_script("Kept.")
        context = alice.send_message(first)["contextId"]

        def has_history(caller, **fields):
            script = model.add_script("Recalled.")
            assert get_answer(caller.send_message(script, **fields)) == "Recalled."
            return first.keyword in script.requests[0].conversation_text

        assert not has_history(bob, contextId=context)
        assert not has_history(alice)
        assert has_history(alice, contextId=context)


def test_subagents_run_concurrently_up_to_the_task_limit(serve_session, model):
    caller = JsonRpcCaller(
        serve_session("--task-mode subagent --max-concurrent-tasks 2 --tasks-per-minute 2")
    )
    barriers = [ResponseBarrier(), ResponseBarrier()]
    tasks = [
        caller.start_task(model.add_script([barrier, f"Answer {n}."])) for n, barrier in enumerate(barriers)
    ]
    for barrier in barriers:
        barrier.wait_until_reached()
    rejected = model.add_script("Never.")
    assert "Busy" in get_failure_text(caller.send_message(rejected))
    for n in (1, 0):
        barriers[n].release()
        assert get_answer(caller.wait_for_task(tasks[n])) == f"Answer {n}."
    assert "Rate limit" in get_failure_text(caller.send_message(rejected))
    assert not rejected.requests


@pytest.mark.parametrize("mode", ["inline", "subagent"])
def test_model_error_fails_the_task_and_the_readiness_probe(serve_session, model, mode):
    caller = JsonRpcCaller(serve_session(f"--task-mode {mode}"))
    assert caller.http.get("/readyz").json() == {"status": "ready"}
    task = caller.send_message(model.add_script(HTTP_ERROR))
    assert get_failure_text(task) == "Claude's turn ended with an error"
    assert "private detail" not in str(task)
    assert (caller.http.get("/readyz").status_code, caller.http.get("/livez").status_code) == (503, 200)
    get_answer(caller.send_message(model.add_script("Recovered.")))
    assert caller.http.get("/readyz").status_code == 200


def test_stopping_the_server_fails_its_tasks_with_a_reason(session, serve_session, model):
    caller = JsonRpcCaller(serve_session("--task-mode subagent"))
    barrier = ResponseBarrier()
    streams = [
        caller.stream_message(model.add_script(step), contextId="c")
        for step in ([barrier, "Running."], "Waiting.")
    ]
    for stream in streams:
        next(stream)
    barrier.wait_until_reached()
    session.run_prompt("/a2a-stop")
    for stream in streams:
        assert "server stopped" in get_failure_text(list(stream)[-1]["statusUpdate"])
    wait_until(lambda: barrier.is_disconnected)
    assert not list(session.machine.tmp.glob("a2a-*"))
