import subprocess

import pytest

from tests.admin.conftest import AdminCommands
from tests.support.bridge import COMMAND
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import get_approval_id, get_state

pytestmark = pytest.mark.slow


def test_a_paused_local_agent_queues_tasks_and_cannot_read_the_admin_token(new_local_bridge):
    bridge = new_local_bridge(admin={"listen_address": "127.0.0.1:0"}).start()
    token_path = bridge.directory / "state.db.admin-token"

    def run_admin_command(verb):
        command = [COMMAND, "admin", verb, "local/helper", "--config", bridge.config_path]
        subprocess.run(command, check=True, timeout=120)

    run_admin_command("pause")
    task = bridge.send_message(f"shell test -e {token_path} || echo absent", wait=False)
    assert get_state(task) == "submitted" and token_path.exists()
    run_admin_command("resume")
    assert get_answer(bridge.wait_for_state(task["id"], "completed")) == "absent"


def test_an_answer_that_is_queued_behind_a_pause_keeps_the_prompt_until_it_is_canceled(new_local_bridge):
    bridge = new_local_bridge(admin={"listen_address": "127.0.0.1:0"}).start()
    admin = AdminCommands(bridge)
    kept, canceled = tasks = [bridge.send_message("ask edit") for _ in range(2)]
    admin.get_text("pause", "local/helper")
    for task in tasks:
        bridge.send_message(f"allow {get_approval_id(task)}", taskId=task["id"], wait=False)
    admin.get_text("drain", "local/helper")
    bridge.call_rpc("CancelTask", {"id": canceled["id"]})
    assert (bridge.find_workspace("canceled") / "decisions").read_text() == "cancelled\n"
    admin.get_text("resume", "local/helper")
    assert get_answer(bridge.wait_for_state(kept["id"], "completed")) == "id-allow_once"


def test_a_slot_that_waits_for_its_callers_approval_is_not_shown_as_draining(new_local_bridge):
    bridge = new_local_bridge(admin={"listen_address": "127.0.0.1:0"}).start()
    task = bridge.send_message("ask edit")
    [row] = (row for row in AdminCommands(bridge).get_text("agents").splitlines() if task["id"] in row)
    assert row.split()[1] == "awaiting-approval"
