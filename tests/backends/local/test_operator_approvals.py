"""`approvals: {KIND: operator}`, through the admin commands and API."""

import pytest

from bridge.protocol.extensions import STRUCTURED_INPUT
from tests.admin.conftest import AdminCommands
from tests.support.jsonrpc_caller import build_message, get_answer
from tests.support.local_agents import build_scripted_agent, get_state, get_status_text, list_agent_texts
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SETTINGS = {"approvals": {"execute": "operator"}}
ADMIN = {"listen_address": "127.0.0.1:0"}


def wait_for_approval(admin, task):
    def list_approvals():
        return [each["id"] for each in admin.get_json("approvals", "list") if each["task_id"] == task["id"]]

    return wait_until(list_approvals, 60)[0]


def test_only_an_operator_decides_and_the_request_survives_kill_9(new_local_bridge):
    bridge = new_local_bridge(build_scripted_agent(**SETTINGS), admin=ADMIN).start()
    task = bridge.send_message("ask execute", wait=False)
    approval_id = wait_for_approval(AdminCommands(bridge), task)
    waiting_text = "Waiting for an operator to approve a tool (execute): Use execute"
    bridge.wait_for_text(task["id"], waiting_text)
    reply = bridge.call_rpc(
        "SendMessage", {"message": build_message(f"allow {approval_id}", taskId=task["id"])}
    )
    assert "is not waiting for input" in reply.json()["error"]["message"]
    next_task = bridge.send_message(f"allow {approval_id}", contextId=task["contextId"], wait=False)

    bridge.kill()
    admin = AdminCommands(bridge.start())
    task = bridge.get_task(task["id"])
    assert (get_state(task), get_status_text(task)) == ("working", waiting_text)
    assert STRUCTURED_INPUT not in str(task) and get_state(bridge.get_task(next_task["id"])) == "submitted"
    for role in ("viewer", "operator", "content-reader"):
        assert admin.log_in(role).post("/api/approval/allow", json={"id": approval_id}).status_code == 403
    assert '"title": "Use execute"' in admin.get_error("approvals", "allow", approval_id, input="n\n")
    admin.get_text("approvals", "allow", approval_id, input="y\n")
    assert "No request" in admin.get_error("approvals", "deny", approval_id)
    task = bridge.wait_for_state(task["id"], "completed")
    assert get_answer(task) == "id-allow_once" and list_agent_texts(task).count(waiting_text) == 1
    *denials, record = admin.list_audit_records("allow_tool_call")
    assert [each["outcome"] for each in denials] == ["denied"] * 3
    assert (record["who"], record["outcome"], record["task_id"]) == ("cli:alice", "ok", task["id"])


def test_a_denial_a_timeout_and_a_cancel_each_empty_the_inbox(new_local_bridge):
    agents = (
        build_scripted_agent(**SETTINGS),
        build_scripted_agent("brief", approval_timeout="1s", **SETTINGS),
    )
    bridge = new_local_bridge(*agents, admin=ADMIN).start()
    admin = AdminCommands(bridge)
    # The caller could otherwise approve a hook, which runs commands that no operator has seen.
    denied = bridge.send_message("ask edit .git/hooks/pre-commit", wait=False)
    admin.get_text("approvals", "deny", wait_for_approval(admin, denied))
    expired = bridge.send_message("ask execute", "brief")
    for task, cause in (
        (bridge.wait_for_state(denied["id"], "completed"), "an operator denied it"),
        (expired, "an operator did not answer within 1 s"),
    ):
        assert get_answer(task) == "id-reject_once" and cause in " ".join(list_agent_texts(task))

    canceled = bridge.send_message("cost 0.5\nask execute", wait=False)
    approval_id = wait_for_approval(admin, canceled)
    bridge.call_rpc("CancelTask", {"id": canceled["id"]})
    assert "No request" in admin.get_error("approvals", "allow", approval_id, "--yes")
    assert (bridge.find_workspace("canceled") / "decisions").read_text() == "cancelled\n"
    assert admin.get_json("approvals", "list") == []
    wait_until(lambda: "7 in, 3 out  0.50 USD" in admin.get_text("agents"))


def test_the_totals_include_a_replaced_task_and_one_that_timed_out(new_local_bridge):
    bridge = new_local_bridge(admin=ADMIN, timeouts={"task": "5s"}).start()
    admin = AdminCommands(bridge)
    replaced = bridge.send_message("cost 0.5\nask edit")
    assert get_state(replaced) == "input_required"
    timed_out = bridge.send_message("cost 0.75\nwait nothing", contextId=replaced["contextId"], wait=False)
    bridge.wait_for_state(timed_out["id"], "failed")
    # The agent reports the session's cumulative cost, so the tasks cost 0.50 and 0.25.
    wait_until(lambda: "14 in, 6 out  0.75 USD" in admin.get_text("agents"), 30)
