"""The bridge, the host or an agent stops during a turn."""

import subprocess

import psutil
import pytest

from tests.support.bridge import COMMAND
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import (
    build_scripted_agent,
    get_approval_id,
    get_state,
    get_status_text,
    list_agent_texts,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

_COUNTED_SCRIPT = "shell echo run >> runs; echo before\nwait go\nsay  after"


def test_a_turn_and_an_approval_survive_kill_9(new_local_bridge):
    bridge = new_local_bridge().start()
    running = bridge.send_message(_COUNTED_SCRIPT, wait=False)
    asking = bridge.send_message("ask edit")
    bridge.wait_for_text(running["id"], "before")
    bridge.kill()
    workspace = bridge.find_workspace("runs")
    (workspace / "go").touch()
    bridge.start()
    task = bridge.wait_for_state(running["id"], "completed")
    assert list_agent_texts(task) == ["before", " after", "before after"]
    assert (workspace / "runs").read_text() == "run\n"
    answered = bridge.send_message(f"allow {get_approval_id(asking)}", taskId=asking["id"])
    assert get_answer(answered) == "id-allow_once"

    # A clean stop also ends the host that the killed bridge started, and a context survives that.
    bridge.send_message("remember kept\nsay ok", contextId="memory")
    assert bridge.stop() == 0
    wait_until(lambda: bridge.find_host() is None)
    assert get_answer(bridge.start().send_message("recall", contextId="memory")) == "history: kept"


def test_the_hosts_death_fails_its_turns_and_repeats_no_prompt(new_local_bridge):
    bridge = new_local_bridge(build_scripted_agent(max_processes=2)).start()
    running = bridge.send_message(_COUNTED_SCRIPT, wait=False)
    asking = bridge.send_message("ask edit")
    queued = bridge.send_message("say queued", wait=False)
    workspace = bridge.find_workspace("runs")
    host = bridge.find_host()
    agent_processes = host.children(recursive=True)
    host.kill()
    for task in (running, asking):
        assert "The prompt was not repeated" in get_status_text(bridge.wait_for_state(task["id"], "failed"))
    assert get_answer(bridge.wait_for_state(queued["id"], "completed")) == "queued"
    assert (workspace / "runs").read_text() == "run\n"
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(agent_processes, 1)[1])


def test_a_separate_host_keeps_its_turn_through_a_clean_restart(new_local_bridge, tmp_path):
    directory = tmp_path / "host"
    bridge = new_local_bridge(agent_host={"socket": str(directory / "host.sock")})
    bridge.host_directory = directory
    with subprocess.Popen([COMMAND, "agent-host", "--directory", directory]) as host:
        try:
            wait_until((directory / "host.sock").exists, 60)
            running = bridge.start().send_message(_COUNTED_SCRIPT, wait=False)
            workspace = bridge.find_workspace("runs")
            assert bridge.stop() == 0
            bridge.start()
            (workspace / "go").touch()
            assert get_answer(bridge.wait_for_state(running["id"], "completed")) == "before after"
        finally:
            host.terminate()
    assert host.returncode == 0
    waiting = bridge.send_message("say later", wait=False)
    wait_until(lambda: "the agent host is not running" in str(bridge.get_task(waiting["id"])["status"]))
    assert bridge.http.get(f"{bridge.url}/readyz").status_code == 503


def test_the_task_timeout_interrupts_the_agent_and_retention_removes_the_workspace(new_local_bridge):
    bridge = new_local_bridge(timeouts={"task": "3s"}).start()
    # On a loaded machine, the agent's start can take the whole timeout.
    wait_until(lambda: get_state(bridge.send_message("say a", contextId="warm")) == "completed", 60)
    task = bridge.send_message("shell mkdir -p cache/a; chmod 500 cache\nwait nothing", contextId="warm")
    assert get_state(task) == "failed" and "timeouts.task" in get_status_text(task)
    workspace = bridge.find_workspace("canceled")
    bridge.stop()
    bridge.write_config(state={"retention": "1ms"})
    bridge.start()
    wait_until(lambda: not workspace.parent.exists())
