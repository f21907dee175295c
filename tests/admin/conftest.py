import json
import re

import httpx
import pytest
from click.testing import CliRunner

from bridge.admin.sessions import SESSION_KEY_HEADER
from bridge.cli.main import cli
from tests.support.commands import read_log_records
from tests.support.core_environment import bridge, environment, new_environment  # noqa: F401


class AdminCommands:
    """Runs the real `admin` commands, in this process, against a running bridge."""

    def __init__(self, process):
        self.bridge = process
        self.url = process.wait_for_log("Serving A2A")["admin_url"]

    def invoke(self, *arguments, input=None):
        command = ["admin", *arguments, "--config", str(self.bridge.config_path)]
        env = {"SUDO_USER": "alice", "HOME": str(self.bridge.directory)}
        return CliRunner().invoke(cli, command, input, env, catch_exceptions=False)

    def get_text(self, *arguments, input=None):
        result = self.invoke(*arguments, input=input)
        assert result.exit_code == 0, result.output
        return result.stdout

    def get_json(self, *arguments):
        return json.loads(self.get_text(*arguments, "--json"))

    def get_error(self, *arguments, input=None):
        result = self.invoke(*arguments, input=input)
        assert result.exit_code != 0, result.output
        return result.stderr

    def list_task_ids(self, *filters):
        return [task["id"] for task in self.get_json("tasks", *filters)["tasks"]]

    def create_browser(self, **options):
        """Return a client with a cookie jar, and the headers that a browser and the console's script add."""

        def store_session_key(response):
            if match := re.search(rb'data-session-key="(.+?)"', response.read()):
                browser.headers[SESSION_KEY_HEADER] = match[1].decode()

        browser = httpx.Client(
            base_url=self.url,
            headers={"Sec-Fetch-Site": "same-origin"},
            event_hooks={"response": [store_session_key]},
            trust_env=False,
            **options,
        )
        return browser

    def log_in(self, *roles):
        browser = self.create_browser()
        browser.get(self.get_json("login", *(f"--role={role}" for role in roles))["url"]).raise_for_status()
        return browser

    def list_audit_records(self, action):
        return [
            record for record in read_log_records(self.bridge) if record.get("action") == f"admin.{action}"
        ]


@pytest.fixture
def new_admin(new_bridge):
    """A factory of `AdminCommands`, each for a new bridge with an admin listener."""

    def create_admin(hub, admin=None, **overrides):
        return AdminCommands(
            new_bridge(hub, admin={"listen_address": "127.0.0.1:0"} | (admin or {}), **overrides)
        )

    return create_admin
