"""Searches, alerts and errors name the cause of what an operator sees."""

import json
import re
from contextlib import closing

import pytest

from bridge.admin.task_detail import read_detail
from bridge.protocol.model import Artifact, Part
from tests.support.bridge import LOOPBACK_WEBHOOKS
from tests.support.commands import ManualReplyScript, send_with_webhook
from tests.support.reactor import call_in_reactor
from tests.support.sockets import reserve_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PROJECTS = [{"slug": "demo", "exposed_agents": ["helper"], "pools": [{"name": "team", "agents": ["a", "b"]}]}]


def list_alert_texts(admin):
    return [alert["text"] for alert in admin.get_json("status")["alerts"]]


def test_search_does_not_match_a_data_part_or_metadata(new_hub, new_admin, database):
    admin = new_admin(new_hub(), state={"database": database})
    content = {"messageId": "private"}
    task = admin.bridge.send_message("", parts=[{"data": content}], metadata=content, messageId="public")
    assert admin.list_task_ids("--id", "public") == [task["id"]]
    assert admin.list_task_ids("--id", "private") == []


@pytest.mark.parametrize(("metadata", "expected"), [(None, ""), ({"matchedBy": "tag"}, "tag")])
def test_matched_by_is_not_read_from_a_data_part(new_environment, database, metadata, expected):
    environment = new_environment(database)
    bridge = environment.start_replica()
    task = bridge.send_message()
    parts = [Part(data={"metadata": {"matchedBy": "private"}})]
    bridge.turns[0].emit_artifact(Artifact("output", parts, metadata=metadata))
    bridge.finish_turn("")
    detail = environment.get_result(bridge.core.db.read(read_detail, task.id, bridge.core.cipher))
    assert detail.matched_by == expected


def test_searches_alerts_and_errors(new_hub, new_admin, database):
    hub = new_hub()
    for member in "ab":
        hub.add_agent(member, ManualReplyScript())
    admin = new_admin(hub, state={"database": database}, projects=PROJECTS, push=LOOPBACK_WEBHOOKS)
    bridge = admin.bridge

    # Any id finds a task.
    message_id = 'order "7" é%'
    first, second = (
        bridge.send_message(text, messageId=message_id, headers={"X-Request-Id": f"request-{text}"})["id"]
        for text in ("1", "2")
    )
    assert admin.list_task_ids("--id", "request-1") == [first]
    assert admin.list_task_ids("--id", message_id) == [second, first]
    cursor = admin.get_json("tasks", "--id", message_id, "--limit", "1")["next_cursor"]
    assert admin.list_task_ids("--id", message_id, "--cursor", cursor) == [first]
    assert admin.list_task_ids("--id", message_id, "--state", "open") == []
    assert admin.list_task_ids("--id", "order") == []

    # Every member of a pool is paused.
    admin.get_text("pause", "demo/a")
    admin.get_text("pause", "demo/b")
    queued = bridge.send_message("3", "team", wait=False, headers={"X-Request-Id": "request-3"})["id"]
    assert admin.list_task_ids("--id", "request-3") == [queued]
    assert "an operator to resume" in json.dumps(bridge.get_task(queued, "team")["status"])
    assert "An operator to resume a member of the pool" in admin.get_text("task", queued)
    assert [text for text in list_alert_texts(admin) if "paused" in text] == [
        "Every member of demo/team is paused. Waiting tasks: 1"
    ]
    assert "queued or hold an agent: 1" in admin.invoke("erase", queued, "--dry-run").stderr
    admin.get_text("resume", "demo/a")
    busy = bridge.send_message("4", "team", wait=False)["id"]
    assert "to finish other work" in json.dumps(bridge.get_task(busy, "team")["status"])
    assert "demo/b is paused. Waiting tasks of its pool demo/team: 1" in list_alert_texts(admin)

    for arguments, expected in [
        (("keys", "create", "partner", "--agent", "helper"), "such as demo/helper"),
        (("keys", "create", "partner", "--agent", "demo/hidden"), "demo/hidden is not exposed"),
        (("keys", "create", "partner", "--agent", "other/helper"), "other/helper is not exposed"),
        (("cancel", "--agent", "helper", "--yes"), "such as demo/helper"),
        (("cancel", "--agent", "demo/typo", "--yes"), "There is no agent or pool demo/typo"),
        (("tasks", "--agent", "helper"), "such as demo/helper"),
        (("redeliver", "nope"), "There is no task nope"),
        (("redeliver", first), "has no webhook"),
        (("erase",), "Pass either TASK_ID or --caller"),
        (("status", "--minutes", "0"), "The period must be between 1 and"),
    ]:
        assert expected in admin.get_error(*arguments), arguments
    admin.get_text("keys", "create", "partner", "--agent", "demo", "--agent", "demo/team")
    assert "No matching event" in admin.invoke("redeliver", "--since", "1h").stderr

    with closing(admin.log_in("viewer")) as viewer:
        viewer.post("/api/tasks/cancel", json={"agent": "demo/team"})
        viewer.post("/api/tasks/erase", json={"caller": "key:partner"})
    [cancel], [erase] = map(admin.list_audit_records, ("cancel_tasks", "erase_tasks"))
    assert (cancel["outcome"], cancel["filter"]) == ("denied", {"agent": "demo/team"})
    assert (erase["outcome"], erase["caller"]) == ("denied", "key:partner")

    send_with_webhook(bridge, "5", f"http://127.0.0.1:{reserve_port()}/")
    expected_alert = "Webhooks that keep failing and are still being retried: 1"
    wait_until(lambda: expected_alert in list_alert_texts(admin), 30)


def test_crashed_agent_without_a_task_is_not_shown_as_idle(new_hub, new_admin):
    hub = new_hub()
    hub.add_agent("a")
    call_in_reactor(hub.add_agent("b").simulate_crash)
    admin = new_admin(hub, projects=PROJECTS)
    assert re.search(r"demo/a +free.*\n +demo/b +crashed", admin.get_text("agents"))
    with closing(admin.log_in("viewer")) as viewer:
        assert viewer.get("/agents").text.count(">Crashed<") == 1
    assert "The Hub reports a crash of demo/b. Waiting tasks: 0" in list_alert_texts(admin)
