"""Operators pause a pool of Hub agents by its name."""

import pytest

from bridge.config.errors import ConfigError
from bridge.config.overlay import Overlay, apply_overlay
from bridge.config.snapshot import AgentPool, Project, Snapshot
from bridge.hubsim.agent import Template
from tests.support.bridge import get_answer_text
from tests.support.commands import ManualReplyScript, wait_for_answer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_paused_pool_queues_tasks_while_its_member_answers(new_hub, new_admin):
    projects = [{"slug": "demo", "pools": [{"name": "team", "agents": ["helper"]}]}]
    admin = new_admin(new_hub(), projects=projects)
    bridge = admin.bridge
    admin.get_text("pause", "demo/team")
    task_id = bridge.send_message("queued", "team", wait=False)["id"]
    assert get_answer_text(bridge.send_message("direct")) == "echo: direct"
    [pool] = (agent for agent in admin.get_json("agents") if agent["is_pool"])
    assert (pool["name"], pool["is_paused"], pool["waiting_count"]) == ("demo/team", True, 1)

    admin.get_text("resume", "demo/team")
    wait_until(lambda: bridge.get_task(task_id, "team")["status"]["state"] == "TASK_STATE_COMPLETED")


def test_pool_with_isolation_is_paused_and_drained_as_a_whole(new_hub, new_admin):
    hub, script = new_hub(), ManualReplyScript()
    hub.hub.templates["dev"] = Template(script=script)
    pool = {"name": "team", "template": "dev", "max_agents": 2, "isolation": "caller"}
    admin = new_admin(hub, projects=[{"slug": "demo", "pools": [pool]}])
    bridge = admin.bridge
    assert "paused" not in [alert["kind"] for alert in admin.get_json("status")["alerts"]]
    bridge.send_message("running", "team", wait=False)
    wait_until(lambda: script.turns, 30)
    assert "still running" in admin.get_error("drain", "demo/team", "--timeout", "0")
    queued = bridge.send_message("queued", "team", wait=False)
    script.send_reply(0)
    summary = admin.get_json("drain", "demo/team")
    assert (summary["is_pool"], summary["is_paused"], summary["waiting_count"]) == (True, True, 1)

    admin.get_text("resume", "demo/team")
    script.send_reply(1)
    assert wait_for_answer(bridge, queued["id"], agent="team") == "echo: queued"


def test_unexposed_member_is_listed_only_under_its_pool(new_hub, new_admin):
    projects = [{"slug": "demo", "pools_only": True, "pools": [{"name": "team", "agents": ["helper"]}]}]
    admin = new_admin(new_hub(), projects=projects)
    admin.get_text("pause", "demo/helper")
    [pool] = admin.get_json("agents")
    assert pool["name"] == "demo/team"
    assert [(slot["name"], slot["is_paused"]) for slot in pool["slots"]] == [("demo/helper", True)]
    admin.get_text("resume", "demo/helper")


def test_member_of_a_template_pool_is_listed_only_under_its_pool(new_hub, new_admin):
    hub = new_hub()
    hub.hub.templates["dev"] = Template(script=ManualReplyScript())
    projects = [{"slug": "demo", "pools": [{"name": "team", "template": "dev", "max_agents": 1}]}]
    admin = new_admin(hub, projects=projects)
    admin.bridge.send_message("running", "team", wait=False)
    agents = {agent["name"]: agent for agent in admin.get_json("agents")}
    assert set(agents) == {"demo/helper", "demo/team"}
    [member] = agents["demo/team"]["slots"]
    assert member["phase"] == "running"
    assert admin.get_json("pause", member["name"])["slots"][0]["is_paused"]


def test_pool_error_names_the_source_of_the_projects():
    projects = (Project(slug="demo", pools=(AgentPool(name="team", agents=()),)),)
    with pytest.raises(ConfigError, match=r"^projects\[0\]"):
        apply_overlay(Snapshot(projects=projects), Overlay())
    with pytest.raises(ConfigError, match=r"^projects_json\[0\]"):
        apply_overlay(Snapshot(), Overlay({"projects_json": projects}))
