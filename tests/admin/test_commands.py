"""Each operator's job, through the commands, against a running bridge."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.bridge import API_KEY, COMMAND, LOOPBACK_WEBHOOKS, get_answer_text
from tests.support.commands import ManualReplyScript, send_with_webhook, wait_for_answer
from tests.support.sockets import RecordingHandler, serve_http
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


class StatusHandler(RecordingHandler):
    def write_response(self):
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()


def get_state(admin, task_id):
    return admin.get_json("task", task_id)["task"]["state"]


def find_agent(admin, name):
    return next(agent for agent in admin.get_json("agents") if agent["name"] == name)


def test_a_stuck_task_is_found_explained_canceled_and_erased(new_hub, new_admin, database):
    hub, script = new_hub(), ManualReplyScript()
    hub.add_agent("slow", script)
    admin = new_admin(hub, state={"database": database})
    bridge = admin.bridge
    finished = bridge.send_message("secret \x1b[2J\u202e words", contextId="first")
    running, *queued = (bridge.send_message(f"job {index}", "slow", wait=False)["id"] for index in range(4))
    wait_until(lambda: script.turns)

    assert admin.list_task_ids() == [*reversed(queued), running, finished["id"]]
    assert (
        admin.list_task_ids("--id", "first")
        == admin.list_task_ids("--state", "completed")
        == [finished["id"]]
    )
    assert admin.list_task_ids("--agent", "demo/slow", "--state", "working", "--since", "1h") == [running]
    assert "No task matches" in admin.get_text("tasks", "--until", "1h")
    wait = admin.get_json("task", queued[1])["waiting_for"]
    assert (wait["kind"], wait["blocking_task_id"], wait["queue_position"]) == ("queue", running, 2)
    assert "The reply of the agent demo/slow" in admin.get_text("task", running)
    detail = admin.get_json("task", finished["id"])
    assert (detail["matched_by"], detail["waiting_for"]) == ("tag", None)
    assert [span["kind"] for span in detail["timeline"] if span["ended_at"]] == ["queue", "turn"]
    assert "secret" not in json.dumps(detail)
    assert not admin.list_audit_records("view_content")
    assert "secret \\u001b[2J\\u202e words" in admin.get_text("task", finished["id"], "--content")
    assert "\u202e" not in admin.get_text("task", finished["id"], "--content", "--json")
    assert {(record["who"], record["task_id"]) for record in admin.list_audit_records("view_content")} == {
        ("cli:alice", finished["id"])
    }

    status = admin.get_json("status")
    assert (status["running_count"], status["waiting_count"], len(status["replicas"])) == (1, 3, 1)
    assert sum(point["usage"]["created"] for point in status["series"]) == 5
    assert "1 running, 3 waiting" in admin.get_text("status")
    slow = find_agent(admin, "demo/slow")
    assert (slow["waiting_count"], slow["slots"][0]["task_id"]) == (3, running)
    assert slow["oldest_queued_at"] <= status["checked_at"]
    assert "100%" in admin.get_text("agents")
    metrics = admin.log_in("viewer").get("/metrics").text
    assert 'a2a_bridge_agent_waiting_tasks{agent="demo/slow"} 3.0' in metrics
    assert 'a2a_bridge_agent_tasks_total{agent="demo/helper",outcome="completed"} 1.0' in metrics
    assert "demo/slow" not in bridge.http.get(f"{bridge.url}/metrics").text

    assert "Tasks kept because they are queued or hold an agent: 1" in admin.get_error("erase", running, "-y")
    assert admin.get_text("cancel", queued[0]) == "Canceled tasks: 1\n"
    assert "already canceled" in admin.get_error("cancel", queued[0])
    assert "An operator canceled" in json.dumps(bridge.get_task(queued[0], "slow")["status"])
    assert "A filter is required" in admin.get_error("cancel", "--yes")
    assert "must not be empty" in admin.get_error("cancel", "--state", "open", "--caller", "", "--yes")
    assert "Open tasks that match: 3" in admin.get_error("cancel", "--agent", "demo/slow", input="n\n")
    assert get_state(admin, running) == "working"
    assert admin.get_text("cancel", "--agent", "demo/slow", input="y\n").endswith("Canceled tasks: 3\n")
    assert len(admin.list_task_ids("--state", "canceled")) == 4
    assert len(script.turns) == 1
    assert admin.list_audit_records("cancel_tasks")[0]["task_count"] == 3

    assert admin.get_json("erase", finished["id"], "--dry-run")["task_count"] == 1
    assert admin.get_json("erase", finished["id"], "--yes") == {"task_count": 1, "active_task_count": 0}
    assert "error" in bridge.call_rpc("GetTask", {"id": finished["id"]}).json()
    if not database.startswith("postgres"):
        assert not any(b"secret \\u001b" in Path(database + suffix).read_bytes() for suffix in ("", "-wal"))
    assert "There is no task" in admin.get_error("task", finished["id"], "--content")
    admin.invoke("erase", "--caller", "api-key", "--yes")
    assert set(admin.list_task_ids()) <= {running}


def test_a_paused_agent_accepts_sends_and_runs_them_after_resume(new_hub, new_admin, database):
    hub, script = new_hub(), ManualReplyScript()
    hub.add_agent("slow", script)
    admin = new_admin(hub, state={"database": database})
    bridge = admin.bridge
    assert "There is no agent" in admin.get_error("pause", "demo/typo")
    running = bridge.send_message("one", "slow", wait=False)["id"]
    assert "still running" in admin.get_error("drain", "demo/slow", "--timeout", "0")
    queued = bridge.send_message("two", "slow", wait=False)["id"]
    script.send_reply()
    assert "free (paused)" in admin.get_text("drain", "demo/slow")
    assert get_state(admin, running) == "completed"

    bridge.stop()
    assert "Is the bridge running?" in admin.get_error("status")
    bridge.start()
    assert admin.get_json("task", queued)["waiting_for"]["kind"] == "paused"
    assert "an operator to resume" in json.dumps(bridge.get_task(queued, "slow")["status"])
    assert "demo/slow is paused. Waiting tasks: 1" in admin.get_text("status")
    assert len(script.turns) == 1
    assert not admin.get_json("resume", "demo/slow")["is_paused"]
    script.send_reply(1)
    assert wait_for_answer(bridge, queued, agent="slow") == "echo: two"
    assert [record["agent"] for record in admin.list_audit_records("resume_agent")] == ["demo/slow"]


def test_a_dropped_webhook_event_is_listed_and_redelivered(new_hub, new_admin, database):
    admin = new_admin(new_hub(), state={"database": database}, push=LOOPBACK_WEBHOOKS)
    with serve_http(StatusHandler, None, posts=[], status=410) as receiver:
        task_id = send_with_webhook(
            admin.bridge, "hello", f"http://127.0.0.1:{receiver.server_port}/secret-path"
        )["id"]
        wait_for_answer(admin.bridge, task_id)
        wait_until(lambda: admin.get_json("task", task_id)["webhooks"][0]["due_at"] is None)
        failures = admin.get_json("webhooks", "--dropped")["failures"]
        assert {(each["status"], each["last_error"]) for each in failures} == {("dropped", "HTTP 410")}
        first_page = admin.get_json("webhooks", "--limit", "1")
        next_page = admin.get_json("webhooks", "--cursor", first_page["next_cursor"])
        # Times are not compared, since each read rounds the offset between the two clocks.
        assert [each["seq"] for each in first_page["failures"] + next_page["failures"]] == [
            each["seq"] for each in failures
        ]
        assert "secret-path" not in admin.get_text("webhooks") + admin.get_text("task", task_id)
        assert "Webhook events dropped" in admin.get_text("status")

        receiver.status, rejected_count = 200, len(receiver.posts)
        assert "Pass TASK_ID or --since" in admin.get_error("redeliver")
        assert admin.get_json("redeliver", "--since", "1h") == {"webhook_count": 1}
        wait_until(
            lambda: (
                {each["status"] for each in admin.get_json("webhooks", "--task", task_id)["failures"]}
                == {"delivered"}
            )
        )
        assert len(receiver.posts) == 2 * rejected_count
        assert admin.get_json("redeliver", task_id) == {"webhook_count": 0}


def test_a_created_key_works_until_it_is_revoked(new_hub, new_admin, database):
    hub, script = new_hub(), ManualReplyScript()
    hub.add_agent("slow", script)
    admin = new_admin(hub, state={"database": database})
    bridge = admin.bridge
    assert "cannot be used" in admin.get_error("keys", "create", "two words")
    secret = admin.get_json("keys", "create", "partner", "--agent", "demo/slow")["secret"]
    headers = {"X-API-Key": secret}
    assert "error" in bridge.call_rpc("GetTask", {"id": "x"}, headers=headers).json()
    bridge.stop()
    bridge.start()
    bridge.send_message("first", "slow", wait=False)
    waiting = bridge.send_message("second", "slow", wait=False, headers=headers)["id"]
    listing = admin.get_json("keys", "list")
    assert [(key["name"], key["source"]) for key in listing["keys"]] == [
        ("api-key", "yaml"),
        ("partner", "admin"),
    ]
    assert {each["caller"]: each["usage"]["created"] for each in listing["callers"]} == {
        "api-key": 1,
        "key:partner": 1,
    }
    assert secret not in admin.get_text("keys", "list") + admin.get_text("config") + bridge.log

    assert "is in the YAML" in admin.get_error("keys", "revoke", "api-key")
    assert "Revoked keys: 1" in admin.get_text("keys", "revoke", listing["keys"][1]["id"])
    assert bridge.call_rpc("GetTask", {"id": waiting}, "slow", headers=headers).status_code == 401
    script.send_reply()
    wait_until(lambda: admin.get_json("task", waiting)["waiting_for"]["kind"] == "access")
    assert admin.get_json("status")["waiting_count"] == find_agent(admin, "demo/slow")["waiting_count"] == 1
    assert admin.list_task_ids("--caller", "key:partner", "--state", "submitted") == [waiting]
    admin.get_text("keys", "create", "partner", "--rotate")
    assert admin.get_json("keys", "revoke", "partner", "--cancel-tasks")["canceled_task_count"] == 1
    assert get_state(admin, waiting) == "canceled"


def test_config_shows_sources_and_masks_secrets(new_hub, new_admin):
    hub = new_hub()
    admin = new_admin(hub, timeouts={"task": "10m"}, logging={"level": "info"})
    hub.dial_bridge(admin.bridge, {"provider_org": "Acme \x9b"})
    admin.bridge.write_config(logging={"level": "error"})
    admin.bridge.process.send_signal(signal.SIGHUP)

    def get_settings():
        return {each["name"]: (each["value"], each["source"]) for each in admin.get_json("config")}

    wait_until(lambda: get_settings()["logging.level"] == ("error", "yaml"))
    settings = get_settings()
    assert settings["timeouts.task"] == ("600s", "yaml")
    assert settings["timeouts.question_hold"] == ("120s", "default")
    assert settings["bridge.provider.organization"] == ("Acme \x9b", "hub")
    assert settings["auth.api_key"] == ("********", "yaml")
    command = [COMMAND, "admin", "config", "--config", admin.bridge.config_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Acme \\x9b" in output
    assert API_KEY not in output
    admin.get_text("pause", "demo/helper")
    assert admin.list_audit_records("pause_agent"), "logging.level must not suppress the record"


def test_any_replica_shows_and_controls_the_installation(new_hub, new_admin, new_bridge, postgres, tmp_path):
    hub, state = new_hub(), {"database": postgres.create_database()}
    first = new_admin(hub, {"token_file": str(tmp_path / "first")}, state=state)
    second = new_admin(hub, {"token_file": str(tmp_path / "second")}, state=state)
    headers = {"X-API-Key": first.get_json("keys", "create", "partner")["secret"]}
    wait_until(lambda: second.bridge.call_rpc("ListTasks", {}, headers=headers).status_code == 200)
    first.get_text("pause", "demo/helper")
    task_id = second.bridge.send_message("hello", wait=False, headers=headers)["id"]
    assert first.get_json("task", task_id)["waiting_for"]["kind"] == "paused"
    assert len(first.get_json("status")["replicas"]) == 2
    second.get_text("resume", "demo/helper")
    assert wait_for_answer(first.bridge, task_id, headers=headers) == "echo: hello"
    assert get_answer_text(first.bridge.send_message("again")) == "echo: again"
    assert get_answer_text(new_bridge(hub, state=state).send_message("no listener")) == "echo: no listener"
    wait_until(lambda: find_agent(first, "demo/helper")["usage"]["completed"] == 3, 30)
    assert first.log_in("viewer").get(f"{second.url}/api/status").status_code == 200
    first.get_text("keys", "revoke", "partner")
    wait_until(lambda: second.bridge.call_rpc("ListTasks", {}, headers=headers).status_code == 401)
