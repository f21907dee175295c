"""Runs the real command in a subprocess, and a simulated Hub in the test process."""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from bridge.hubsim import web
from bridge.hubsim.dialer import Dialer
from bridge.hubsim.hub import Hub
from bridge.hubsim.profile import NEWER
from bridge.hubsim.scripts import echo_prompt
from tests.support.reactor import call_in_reactor, reactor
from tests.support.sockets import reserve_port
from tests.support.waiting import wait_until

COMMAND = str(Path(sys.executable).with_name("scion-a2a-bridge"))
API_KEY = "test-key-0123456789-0123456789-0123456789"
HUB_KEY = bytes(range(32))
LOOPBACK_WEBHOOKS = {"allow_networks": ["127.0.0.1/32"]}
_ADDRESSES = (("bridge", "listen_address"), ("bridge", "grpc_listen_address"), ("plugin", "listen_address"))


class SimulatedHub:
    """Has the project `demo` with the agent `helper`. Mutate `hub` only through `call_in_reactor`."""

    def __init__(self, profile=NEWER, script=echo_prompt, seed=None):
        self.hub = Hub(reactor, profile, merge_window=0, signing_key=HUB_KEY, seed=seed)
        self.project = self.hub.add_project("demo")
        self.agent = self.add_agent("helper", script)
        self._ports = ExitStack()
        self.server = call_in_reactor(web.start_server, reactor, self.hub, reserve_port(self._ports))
        self._dialers = []

    def add_agent(self, slug, script=echo_prompt, **settings):
        return call_in_reactor(self.hub.add_agent, self.project, slug, script, **settings)

    def dial_bridge(self, bridge, config=None, protocol="netrpc"):
        dialer = Dialer(reactor, self.hub, bridge.plugin_address, config, protocol)
        self._dialers.append(dialer)
        call_in_reactor(dialer.start)
        return dialer

    def build_settings(self, directory):
        """Return bridge settings for this Hub, with ephemeral loopback ports and state in `directory`."""
        (directory / "hub.key").write_text(self.hub.accounts.key_file_text)
        admin = self.hub.admin
        return {
            "bridge": {"listen_address": "127.0.0.1:0"},
            "plugin": {"listen_address": "127.0.0.1:0"},
            "hub": {
                "endpoint": self.server.url,
                "user": admin.email,
                "user_id": admin.id,
                "signing_key": str(directory / "hub.key"),
            },
            "auth": {"scheme": "apiKey", "api_key": API_KEY},
            "projects": [{"slug": "demo"}],
            "state": {"database": str(directory / "state.db")},
        }

    def stop(self):
        for dialer in self._dialers:
            call_in_reactor(dialer.stop)
        call_in_reactor(self.server.stop)
        self._ports.close()


def merge_settings(settings, overrides):
    """Return `settings` with each section of `overrides` merged in."""
    return settings | {
        name: settings.get(name, {}) | section if isinstance(section, dict) else section
        for name, section in overrides.items()
    }


class BridgeProcess:
    """A bridge subprocess. After a restart it listens on the same ports."""

    def __init__(self, directory, settings, *, name="bridge", arguments=(), env=None):
        self.directory, self.settings = directory, settings
        self.config_path, self.log_path = directory / f"{name}.yaml", directory / f"{name}.log"
        self._arguments, self._env = arguments, env or {}
        self.http = httpx.Client(headers={"X-API-Key": API_KEY}, timeout=60, trust_env=False)
        self.process = None
        self._ports = ExitStack()

    def write_config(self, **overrides):
        self.settings = merge_settings(self.settings, overrides)
        self.config_path.write_text(yaml.safe_dump(self.settings))

    def spawn_process(self):
        self.write_config()
        env = {"PATH": os.environ["PATH"], "HOME": str(self.directory)} | self._env
        command = [COMMAND, "--config", self.config_path, *self._arguments]
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory, env=env)

    def start(self):
        for section, key in _ADDRESSES:
            if (address := self.settings.get(section, {}).get(key, "")).endswith(":0"):
                self.write_config(**{section: {key: f"{address[:-2]}:{reserve_port(self._ports)}"}})
        self.spawn_process()
        record = self.wait_for_log("Serving A2A")
        self.url, self.plugin_address, self.grpc_port = (
            record["url"],
            record["plugin"],
            record["grpc_port"],
        )
        return self

    def wait_for_log(self, text):
        """Wait for and return the first log record since the last start that contains `text`."""

        def find_log_lines():
            is_running = self.process.poll() is None
            with self.log_path.open("rb") as log:
                log.seek(self._log_start)
                log_text = log.read().decode()
            matching_lines = [
                line for line in log_text.splitlines(keepends=True) if text in line and line.endswith("\n")
            ]
            assert matching_lines or is_running, log_text
            return matching_lines

        return json.loads(wait_until(find_log_lines, 60)[0])

    @property
    def log(self):
        return self.log_path.read_text()

    def stop(self, signal_number=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(signal_number)
        return self.process.wait(30)

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        if self.process:
            self.kill()
        self.http.close()
        self._ports.close()

    def get_metric_samples(self):
        families = text_string_to_metric_families(self.http.get(f"{self.url}/metrics").text)
        return [sample for family in families for sample in family.samples]

    def get_metric(self, name, **labels):
        [value] = (s.value for s in self.get_metric_samples() if (s.name, s.labels) == (name, labels))
        return value

    def get_agent_url(self, agent="helper"):
        return f"{self.url}/projects/demo/agents/{agent}"

    def call_rpc(self, method, params, agent="helper", **options):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.http.post(f"{self.get_agent_url(agent)}/jsonrpc", json=body, **options)

    def send_message(self, text, agent="helper", *, wait=True, headers=None, **fields):
        """Call SendMessage and return the task's JSON."""
        message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}], **fields}
        params = {"message": message, "configuration": {"returnImmediately": not wait}}
        reply = self.call_rpc("SendMessage", params, agent, headers=headers).json()
        assert "result" in reply, reply
        return reply["result"]["task"]

    def get_task(self, task_id, agent="helper", **options):
        return self.call_rpc("GetTask", {"id": task_id}, agent, **options).json()["result"]


def get_answer_text(task):
    """Return the text of the last artifact of the completed `task`."""
    assert task["status"]["state"] == "TASK_STATE_COMPLETED", task
    return "".join(part["text"] for part in task["artifacts"][-1]["parts"])
