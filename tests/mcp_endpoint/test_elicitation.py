"""Questions and approvals, with and without a host that shows forms."""

from functools import partial

import pytest
from mcp import types

from bridge.server.mcp import elicitation
from tests.support.approvals import REQUEST_ID_PREFIX, ApprovalScript
from tests.support.mcp_client import parse_result, post_tool_call, read_result, run_with_official_client
from tests.support.server_harness import KEY, OTHER_KEY, serve_http

ASK = {"agent": "demo/echo", "message": "ask"}
ALLOW = {"action": "accept", "content": {"decision": "allow"}}
BLUE = {"action": "accept", "content": {"answer": "blue"}}


def call_with_forms(server, arguments, state=None, response=None, *, name="send", headers=None):
    params = {"requestState": state} if state else {}
    params |= {"inputResponses": {"input": response}} if response else {}
    return read_result(
        post_tool_call(server.client, server.url, name, arguments, headers, can_elicit=True, **params)
    )


@pytest.fixture
def decisions(server):
    server.backend.script = ApprovalScript()
    return server.backend.script.decisions


def test_the_official_client_shows_a_question_to_the_user_and_returns_the_final_answer(server):
    async def answer_form(context, params):
        assert params.message == "demo/echo: Which one?"
        return types.ElicitResult(**BLUE)

    async def run_scenario(host, call_tool):
        return await call_tool("send", **ASK)

    result = run_with_official_client(
        server.url, run_scenario, headers={"X-API-Key": KEY}, elicitation_callback=answer_form
    )
    assert (result["state"], result["artifacts"][0]["text"]) == ("completed", "blue")
    assert len({turn.task_id for turn in server.backend.turns}) == 1


def test_more_approvals_than_a_client_allows_rounds_continue_in_get_task(server, decisions):
    async def answer_form(context, params):
        assert params.message == "demo/echo: The agent asks to use a tool (execute): make test"
        return types.ElicitResult(**ALLOW)

    async def run_scenario(host, call_tool):
        paused = await call_tool("send", agent="demo/echo", message="12")
        assert "approvalId" not in paused and "get_task" in paused["next"]
        return await call_tool("get_task", agent="demo/echo", taskId=paused["taskId"], wait=True)

    result = run_with_official_client(
        server.url, run_scenario, headers={"X-API-Key": KEY}, elicitation_callback=answer_form
    )
    assert (result["state"], decisions) == ("completed", [True] * 12)


@pytest.mark.parametrize(
    ("response", "expected_decisions"),
    [
        (ALLOW, [True]),
        ({"action": "accept", "content": {"decision": "deny"}}, [False]),
        ({"action": "decline", "content": {"decision": "allow"}}, [False]),
        ({"action": "cancel", "content": {"decision": "allow"}}, []),
        ({"action": "accept", "content": {}}, []),
        ({"action": "accept", "content": {"decision": ["allow"]}}, []),
        (None, []),
    ],
)
def test_only_an_explicit_allow_approves(server, decisions, response, expected_decisions):
    arguments = {"agent": "demo/echo", "message": "1"}
    state = call_with_forms(server, arguments)["requestState"]
    result = parse_result(call_with_forms(server, arguments, state, response))
    assert decisions == expected_decisions
    assert result["state"] == ("completed" if decisions else "input-required")


def test_the_form_shows_all_of_a_long_request(server, decisions):
    server.backend.script.tool_call["rawInput"] = {"command": " " * 5000 + "; the end"}
    result = call_with_forms(server, {"agent": "demo/echo", "message": "1"})
    assert "; the end" in result["inputRequests"]["input"]["params"]["message"]


def test_a_repeated_response_does_not_answer_the_next_request(server, decisions):
    arguments = {"agent": "demo/echo", "message": "2"}
    state = call_with_forms(server, arguments)["requestState"]
    for _ in range(2):
        assert call_with_forms(server, arguments, state, ALLOW)["resultType"] == "input_required"
    assert decisions == [True]


def test_without_forms_a_model_approves_only_with_the_dedicated_argument(server, call_tool, decisions):
    asked = call_tool("send", message="2")
    task_id, approval_id = asked["taskId"], asked["approvalId"]
    replies = ["yes", "allow", f"allow {approval_id}"]
    results = [call_tool("send", message=reply, taskId=task_id) for reply in replies]
    results += [call_tool("send", message="", data={"option": "allow"}, taskId=task_id)]
    results += [call_tool("get_task", taskId=task_id), call_tool("list_tasks"), asked]
    assert decisions == [] and REQUEST_ID_PREFIX not in str(results)
    decide = partial(call_tool, "send", message="", taskId=task_id)
    assert "requires userDecision" in decide(approvalId=approval_id)
    assert "does not wait" in decide(userDecision="allow")
    second_id = decide(approvalId=approval_id, userDecision="allow")["approvalId"]
    assert "does not wait" in decide(approvalId=approval_id, userDecision="allow")
    assert decide(approvalId=second_id, userDecision="deny")["state"] == "completed"
    assert decisions == [True, False]


def test_with_forms_a_model_cannot_approve(server, call_tool, decisions):
    asked = call_tool("send", message="1")
    arguments = ASK | {"taskId": asked["taskId"], "approvalId": asked["approvalId"], "userDecision": "allow"}
    assert call_with_forms(server, arguments)["resultType"] == "input_required"
    assert call_with_forms(server, arguments, response=ALLOW)["isError"]
    assert decisions == []


def test_the_state_is_bound_to_its_caller_and_call(server):
    state = call_with_forms(server, ASK)["requestState"]
    for result in (
        call_with_forms(server, ASK, state, BLUE, headers={"x-api-key": OTHER_KEY}),
        call_with_forms(server, ASK | {"message": "other"}, state, BLUE),
        *(call_with_forms(server, ASK, corrupt, BLUE) for corrupt in ("AAAA" + state, state[:8], "é", "=")),
    ):
        assert "requestState was not issued" in parse_result(result)
    assert len(server.backend.turns) == 1


def test_an_expired_state_asks_again(server, monkeypatch):
    monkeypatch.setattr(elicitation, "REQUEST_STATE_TTL", -1)
    state = call_with_forms(server, ASK)["requestState"]
    assert call_with_forms(server, ASK, state, BLUE)["resultType"] == "input_required"
    assert len(server.backend.turns) == 1


def test_another_server_on_the_same_store_reads_the_state(tmp_path):
    with serve_http(tmp_path) as server:
        state = call_with_forms(server, ASK)["requestState"]
    with serve_http(tmp_path) as server:
        assert parse_result(call_with_forms(server, ASK, state, BLUE))["artifacts"][0]["text"] == "blue"


def test_a_response_without_its_state_does_not_send_the_message_again(server):
    call_with_forms(server, ASK)
    assert "requires the requestState" in parse_result(call_with_forms(server, ASK, response=BLUE))
    assert len(server.backend.turns) == 1


def test_an_error_after_a_form_has_the_task_id(server):
    state = call_with_forms(server, ASK)["requestState"]
    server.update_config("limits", tasks_per_minute=1)
    server.start_blocked_task()
    error = parse_result(call_with_forms(server, ASK, state, BLUE))
    assert error.endswith(f"(taskId {server.backend.turns[0].task_id})")


def test_only_an_undelivered_response_has_a_warning(server, call_tool):
    delivered_state, stale_state = (call_with_forms(server, ASK)["requestState"] for _ in range(2))
    call_tool("send", message="red", taskId=server.backend.turns[1].task_id)
    first, repeated, stale = (
        parse_result(call_with_forms(server, ASK, state, BLUE))
        for state in (delivered_state, delivered_state, stale_state)
    )
    assert repeated == first and "warning" not in first
    assert stale["artifacts"][0]["text"] == "red" and "was not delivered" in stale["warning"]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "diff", "path": "a.py", "newText": "the detail"}]},
        {"locations": [{"path": "the detail"}]},
        {"title": "ls \x1b]; the detail \x07"},
    ],
)
def test_the_form_shows_the_details_that_the_requests_text_omits(server, decisions, fields):
    server.backend.script.tool_call |= fields
    result = call_with_forms(server, {"agent": "demo/echo", "message": "1"})
    assert "the detail" in result["inputRequests"]["input"]["params"]["message"]
