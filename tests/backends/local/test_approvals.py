import pytest

from bridge.protocol.extensions import STRUCTURED_INPUT
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import (
    OTHER_CALLER,
    get_approval_id,
    get_state,
    list_agent_texts,
)

pytestmark = pytest.mark.slow


def build_structured_answer(option, approval_id):
    metadata = {STRUCTURED_INPUT: {"type": "structured_input", "id": approval_id}}
    return {"data": {"option": option}, "metadata": metadata}


def test_the_request_has_a_schema_and_the_tool_call_and_the_card_declares_the_extension(bridge):
    task = bridge.send_message("ask edit")
    _, schema, details = task["status"]["message"]["parts"]
    assert schema["metadata"] == {STRUCTURED_INPUT: {"type": "input_schema", "id": get_approval_id(task)}}
    assert details["data"]["toolCall"]["rawInput"] == {"n": 1}
    answer = build_structured_answer("allow", get_approval_id(task))
    assert get_answer(bridge.send_parts(answer, taskId=task["id"])) == "id-allow_once"
    assert STRUCTURED_INPUT in bridge.http.get(f"{bridge.get_agent_url()}/.well-known/agent-card.json").text


def test_an_answer_applies_only_to_the_request_that_was_shown(bridge):
    task = bridge.send_message("ask edit\nask delete\nshell echo; cat decisions")
    first_id = get_approval_id(task)
    second_id = get_approval_id(bridge.send_message(f' "Allow {first_id}". ', taskId=task["id"]))
    for stale_answer in (
        f"allow {first_id}",
        "allow",
        "deny",
        f"deny {first_id}",
        build_structured_answer("allow", first_id),
    ):
        assert get_approval_id(bridge.send_parts(stale_answer, taskId=task["id"])) == second_id != first_id
    answer = get_answer(bridge.send_message(f"deny {second_id}", taskId=task["id"]))
    assert answer.split()[1:] == ["id-allow_once", "id-reject_once"]


@pytest.mark.parametrize("kind", ["execute", "fetch", "switch_mode", "other", "future_kind"])
def test_a_tool_that_can_reach_outside_the_sandbox_is_denied_by_default(bridge, kind):
    task = bridge.send_message(f"ask {kind}", contextId="denied")
    assert get_answer(task) == "id-reject_once"
    assert "is deny" in " ".join(list_agent_texts(bridge.get_task(task["id"])))


@pytest.mark.parametrize(
    "request_text",
    ["edit ~/settings.json", "edit ../home/hook", "move .git/config", "edit .mcp.json content", "edit HEAD"],
)
def test_by_default_a_caller_cannot_approve_a_change_to_the_agents_settings(bridge, request_text):
    """Hooks and MCP servers in those files would run commands, which `approvals.execute` denies."""
    task = bridge.send_message(f"ask {request_text}", contextId="denied")
    assert get_state(task) == "completed" and get_answer(task) == "id-reject_once"


@pytest.mark.parametrize("request_text", ["edit src/main.py", "read .gitignore"])
def test_a_caller_can_approve_other_uses_of_workspace_files(bridge, request_text):
    task = bridge.send_message(f"ask {request_text}", contextId="denied")
    answered = bridge.send_message(f"allow {get_approval_id(task)}", taskId=task["id"])
    assert get_answer(answered) == "id-allow_once"


def test_a_denial_needs_no_id_for_the_first_request(bridge):
    task = bridge.send_message("ask edit", contextId="denied")
    assert get_answer(bridge.send_message("Deny", taskId=task["id"])) == "id-reject_once"


def test_a_new_task_in_the_context_can_answer_but_not_another_callers(bridge):
    task = bridge.send_message("ask edit")
    text, context_id = f"allow {get_approval_id(task)}", task["contextId"]
    assert get_state(bridge.send_message(text, contextId=context_id, headers=OTHER_CALLER)) == "failed"
    assert get_answer(bridge.send_message(text, contextId=context_id)) == "id-allow_once"


@pytest.mark.parametrize("is_canceled", [True, False])
def test_a_cancel_or_another_prompt_withdraws_the_request(bridge, is_canceled):
    task = bridge.send_message("ask edit\nshell touch continued")
    if is_canceled:
        bridge.call_rpc("CancelTask", {"id": task["id"]})
    next_task = bridge.send_message("shell cat decisions; ls c*ed", contextId=task["contextId"])
    assert get_answer(next_task) == "cancelled\ncanceled"
    assert get_state(bridge.get_task(task["id"])) == "canceled"


def test_an_unanswered_request_is_denied_and_the_task_continues(bridge):
    task = bridge.send_message("ask edit", "single", wait=False)
    task = bridge.wait_for_state(task["id"], "completed", "single")
    assert get_answer(task) == "id-reject_once"
    assert any("did not answer within 1 s" in text for text in list_agent_texts(task))
