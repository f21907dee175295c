"""The pinned Claude Code, started from an empty environment against the mock model."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.tools import ROOT
from tests.support.waiting import wait_until

CLAUDE = Path(importlib.util.find_spec("claude_agent_sdk").origin).parent / "_bundled" / "claude"
TIMEOUT = 60
OFFLINE_VARIABLES = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
}


def copy_plugin(directory):
    """Copy the plugin's files to `directory`. Claude Code copies, or writes to, the plugin directory."""
    for name in (".claude-plugin", "bridge", "plugin_rpc", "etc"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("types"))
    shutil.copy(ROOT / "pyproject.toml", directory)
    return directory


class Machine:
    """An isolated environment with empty home, config, temporary and working directories."""

    def __init__(self, directory, model):
        self.home, self.config, self.tmp, self.work = (
            directory / n for n in ("home", "config", "tmp", "work")
        )
        for path in (self.home, self.config, self.tmp, self.work):
            path.mkdir()
        self.user, self.python = None, sys.executable
        self.bin = directory / "bin"
        self.bin.mkdir()
        (self.bin / "python3").symlink_to(Path(sys.executable).resolve())
        self.environment = {
            "HOME": str(self.home),
            "CLAUDE_CONFIG_DIR": str(self.config),
            "TMPDIR": str(self.tmp),
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "ANTHROPIC_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": model.url,
            "GIT_ALLOW_PROTOCOL": "file",
            **OFFLINE_VARIABLES,
        }

    def drop_privileges(self):
        """Run later sessions as `nobody` if the tests run as root, for whom bypassPermissions is rejected."""
        if os.geteuid() != 0:
            return
        # The tests' own interpreter may be a symlink through root's home directory.
        environment = self.home.parent / "venv"
        subprocess.run([self.bin / "python3", "-m", "venv", "--without-pip", environment], check=True)
        (site_packages,) = environment.glob("lib/*/site-packages")
        (site_packages / "tests.pth").write_text(sysconfig.get_path("purelib"))
        self.user, self.python = "nobody", str(environment / "bin/python")
        for path in (self.home.parent, *self.home.parent.rglob("*")):
            shutil.chown(path, self.user, follow_symlinks=False)

    def run_claude(self, *arguments, stdin=""):
        result = subprocess.run(
            [CLAUDE, *arguments],
            env=self.environment,
            cwd=self.work,
            input=stdin,
            text=True,
            capture_output=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start_session(
        self,
        *,
        options=None,
        allow=(),
        deny=(),
        mode="dontAsk",
        plugin=ROOT,
        session_factory=None,
        **variables,
    ):
        """Start a session that loads the plugin from the directory `plugin` and uses `self.python`."""
        settings = {
            "pluginConfigs": {"a2a@inline": {"options": {"port": 0, "grpcPort": 0, **(options or {})}}},
            "permissions": {"allow": list(allow), "deny": list(deny)},
        }
        (self.config / "settings.json").write_text(json.dumps(settings))
        arguments = ["--plugin-dir", str(plugin), "--permission-mode", mode]
        return (session_factory or Session)(self, arguments, {"A2A_PLUGIN_PYTHON": self.python, **variables})


def list_child_processes(pid):
    """Return the command line of each child process of `pid`, keyed by process ID."""
    command_lines = {}
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            command_lines[child.pid] = " ".join(child.cmdline())
    return command_lines


class Session:
    """A headless session whose input stays open."""

    def __init__(self, machine, arguments=(), variables=None):
        self.machine = machine
        self.output = []
        formats = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
        self.process = subprocess.Popen(
            [CLAUDE, "-p", *formats, *arguments],
            env=machine.environment | (variables or {}),
            cwd=machine.work,
            user=machine.user,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        threading.Thread(target=self._read_output, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        try:
            self.process.wait(TIMEOUT)
        finally:
            self.process.kill()

    def send_input(self, text):
        """Send `text` as user input. Return a function that waits for its result."""
        line_id = str(uuid.uuid4())
        self._write_message(
            {"type": "user", "uuid": line_id, "message": {"role": "user", "content": str(text)}}
        )

        def wait_for_result(timeout=TIMEOUT):
            return self._wait_for_output(
                lambda item: item["type"] == "result" and line_id in str(item), timeout
            )

        return wait_for_result

    def run_prompt(self, text, timeout=TIMEOUT):
        return self.send_input(text)(timeout).get("result")

    def queue_input(self, text):
        """Send `text` during a turn, and wait until Claude Code has queued it."""
        start_index = len(self.output)
        self.send_input(text)
        wait_until(lambda: any(item.get("state") == "queued" for item in self.output[start_index:]), TIMEOUT)

    def interrupt_turn(self):
        request_id = str(uuid.uuid4())
        self._write_message(
            {"type": "control_request", "request_id": request_id, "request": {"subtype": "interrupt"}}
        )
        self._wait_for_output(lambda item: request_id in str(item))

    def wait_for_ui_text(self, text):
        """Wait for a log line, toast or status line that contains `text`, and return its full text."""
        return self._wait_for_output(
            lambda i: i.get("subtype", "").startswith("ui_") and text in str(i.get("text"))
        )["text"]

    def _wait_for_output(self, predicate, timeout=TIMEOUT):
        try:
            return wait_until(lambda: next(filter(predicate, list(self.output)), None), timeout)
        except AssertionError:
            raise AssertionError(f"Claude Code's last output: {self.output[-6:]}") from None

    def _write_message(self, item):
        self.process.stdin.write(json.dumps(item) + "\n")
        self.process.stdin.flush()

    def _read_output(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output.append(json.loads(line))
