"""The manual's recipes, with the real agents in bubblewrap and a mock model."""

import base64

import pytest

from tests.interop.coding_agents.mock_model import ModelHandler, resume_event
from tests.interop.coding_agents.recipes import load_recipe
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import (
    OTHER_CALLER,
    LocalBridge,
    get_approval_id,
    get_state,
    get_status_text,
    list_agent_texts,
)
from tests.support.sockets import serve_http
from tests.support.waiting import wait_until

# One context keeps one process warm. Each start of an agent takes seconds.
CONTEXT = {"contextId": "shared"}


@pytest.fixture(scope="module", params=["OpenCode", "Gemini CLI", "Codex", "Claude", "Claude through ACP"])
def bridge(request, tmp_path_factory):
    with serve_http(ModelHandler) as model:
        model_url = f"http://127.0.0.1:{model.server_port}"
        agent = load_recipe(request.param, tmp_path_factory.mktemp("templates"), model_url)
        process = LocalBridge(
            tmp_path_factory.mktemp("bridge"), [agent | {"name": "helper", "max_processes": 1}]
        )
        try:
            process.start()
            wait_until(lambda: "starting" not in process.http.get(f"{process.url}/readyz").text, 150)
            assert process.http.get(f"{process.url}/readyz").status_code == 200, process.log
            yield process
            process.stop()
        finally:
            resume_event.set()
            process.close()


def start_paused_turn(bridge):
    resume_event.clear()
    task = bridge.send_message("((pause ))", wait=False, **CONTEXT)
    wait_until(lambda: "before" in "".join(list_agent_texts(bridge.get_task(task["id"]))), 60)
    return task


def test_an_answer_and_a_second_turn_with_memory(bridge):
    task = bridge.send_message("((say apricot))", **CONTEXT)
    assert get_answer(task) == "apricot"
    assert task["metadata"]["usage"]["outputTokens"] == 5
    assert "apricot" in get_answer(bridge.send_message("((recall ))", **CONTEXT))


def test_an_approval_survives_kill_9_and_files_go_both_ways(bridge):
    upload = {"raw": base64.b64encode(b"\x00data").decode(), "filename": "in.bin"}
    task = bridge.send_parts("((run cp a2a-inbox/*/*in.bin a2a-outbox/out.bin))", upload, **CONTEXT)
    assert "cp a2a-inbox" in get_status_text(task)
    bridge.kill()
    task = bridge.start().send_message(f"allow {get_approval_id(task)}", taskId=task["id"])
    assert get_answer(task) == "The tool returned"
    assert task["artifacts"][1]["parts"][0]["raw"] == upload["raw"]


def test_a_denied_command_does_not_run(bridge):
    task = bridge.send_message("((run touch denied))", **CONTEXT)
    assert get_state(task) == "input_required"
    task = bridge.send_message("deny", taskId=task["id"])
    assert get_state(task) == "completed" or "the caller denied it" in get_status_text(task)
    assert not list(bridge.host_directory.glob("conversations/*/workspace/denied"))


def test_a_streamed_answer_survives_kill_9(bridge):
    task = start_paused_turn(bridge)
    bridge.kill()
    resume_event.set()
    assert get_answer(bridge.start().wait_for_state(task["id"], "completed")) == "before after"


def test_a_cancel_frees_the_conversation(bridge):
    task = start_paused_turn(bridge)
    assert get_state(bridge.call_rpc("CancelTask", {"id": task["id"]}).json()["result"]) == "canceled"
    assert get_answer(bridge.send_message("((say next))", **CONTEXT)) == "next"


def test_a_second_caller_finds_nothing_and_the_first_conversation_reopens(bridge):
    task = bridge.send_message("((say private))((run touch marker))", **CONTEXT)
    bridge.send_message(f"allow {get_approval_id(task)}", taskId=task["id"])
    workspace = bridge.find_workspace("marker")
    other = {"headers": OTHER_CALLER}
    assert get_answer(bridge.send_message("((recall ))", **CONTEXT, **other)) == "Said:"
    task = bridge.send_message(f"((run ls {workspace} 2> a2a-outbox/error.txt))", **CONTEXT, **other)
    task = bridge.send_message(f"allow {get_approval_id(task)}", taskId=task["id"], **other)
    assert b"No such file" in base64.b64decode(task["artifacts"][1]["parts"][0]["raw"])
    answer = get_answer(bridge.send_message("((recall ))", **CONTEXT))
    assert answer.startswith("Said:") and "private" in answer


def test_a_stop_for_length_fails_the_task(bridge):
    """OpenCode and Gemini CLI report `end_turn`, so this tests their recipes' `output_token_limit`."""
    assert get_state(bridge.send_message("((truncate ))", **CONTEXT)) == "failed"
