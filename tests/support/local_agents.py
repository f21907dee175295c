"""A bridge process that serves `local_agents`, and readers of its tasks."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.bridge import API_KEY, BridgeProcess, merge_settings
from tests.support.jsonrpc_caller import build_message
from tests.support.tools import require_program
from tests.support.waiting import wait_until

OTHER_KEY = "other-key-0123456789-0123456789-0123456789"
OTHER_CALLER = {"X-API-Key": OTHER_KEY}
SCRIPT = str(Path(__file__).with_name("scripted_acp_agent.py"))
PYTHON = str(Path(sys.executable).resolve())


def build_scripted_agent(name="helper", **settings):
    agent = {"name": name, "command": [PYTHON, "-IS", SCRIPT]}
    if "sandbox" not in settings and "wrapper" not in settings:
        require_program("bwrap")
        agent["read_only_paths"] = [sys.base_prefix, SCRIPT]
    return agent | settings


class LocalBridge(BridgeProcess):
    def __init__(self, directory, agents, base_settings=None, **overrides):
        settings = base_settings or {
            "bridge": {"listen_address": "127.0.0.1:0"},
            "auth": {"scheme": "apiKey", "api_key": API_KEY, "api_keys": [{"name": "b", "key": OTHER_KEY}]},
            "state": {"database": str(directory / "state.db")},
        }
        super().__init__(directory, merge_settings(settings, {"local_agents": agents, **overrides}))
        self.host_directory = directory / "state.db.agents"

    def get_agent_url(self, agent="helper"):
        return f"{self.url}/projects/local/agents/{agent}"

    def send_parts(self, *parts, agent="helper", **fields):
        reply = self.call_rpc("SendMessage", {"message": build_message(*parts, **fields)}, agent).json()
        assert "result" in reply, reply
        return reply["result"]["task"]

    def wait_for_state(self, task_id, state, agent="helper"):
        def get_matching_task():
            task = self.get_task(task_id, agent)
            return task if get_state(task) == state else None

        return wait_until(get_matching_task, 60)

    def wait_for_text(self, task_id, text):
        wait_until(lambda: text in list_agent_texts(self.get_task(task_id)), 60)

    def find_workspace(self, marker):
        """Return the workspace that has a file named `marker`."""
        pattern = f"conversations/*/workspace/{marker}"
        return wait_until(lambda: list(self.host_directory.glob(pattern)), 60)[0].parent

    def find_host(self):
        """Return the host that this bridge started, by the directory in its arguments."""
        for process in psutil.process_iter(["cmdline"]):
            if {"agent-host", str(self.host_directory)} <= set(process.info["cmdline"] or ()):
                return process
        return None

    def close(self):
        super().close()
        if host := self.find_host():
            with suppress(psutil.NoSuchProcess):
                host.kill()


def get_state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_").lower()


def get_status_text(task):
    return task["status"]["message"]["parts"][0]["text"]


def get_approval_id(task):
    assert get_state(task) == "input_required", task["status"]
    return re.search(r'Reply "allow (\w+)"', get_status_text(task))[1]


def list_agent_parts(task):
    messages = [*task.get("history", ()), task["status"].get("message", {})]
    return [part for message in messages if message.get("role") == "ROLE_AGENT" for part in message["parts"]]


def list_agent_texts(task):
    return [part["text"] for part in list_agent_parts(task) if "text" in part]
