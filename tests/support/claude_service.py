"""Runs the `claude` command against the mock model."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.claude_session import TIMEOUT
from tests.support.jsonrpc_caller import JsonRpcCaller
from tests.support.tools import require_program
from tests.support.waiting import wait_until

KEY = "the-service-key"
COMMAND = [sys.executable, "-c", "from bridge.cli.main import main; main()", "claude", "--port", "0"]


@contextmanager
def spawn_service(machine, *flags):
    """Yield the process and a caller. On exit, kill the process and any agent host that outlived it."""
    log = machine.home / "service.log"
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [*COMMAND, "--transports", "http", *flags],
            env=machine.environment | {"A2A_SERVE_API_KEY": KEY},
            cwd=machine.work,
            stderr=stderr,
        )
    children = []
    try:
        wait_until(lambda: "Sign-in" in log.read_text() or process.poll() is not None, TIMEOUT)
        caller = JsonRpcCaller(log.read_text(), {"X-API-Key": KEY})
        children = psutil.Process(process.pid).children()
        yield process, caller
    finally:
        process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.terminate()


@contextmanager
def run_service(machine, *flags):
    with spawn_service(machine, *flags) as (process, caller):
        yield caller
        process.terminate()
        assert process.wait(TIMEOUT) == 0
    log_text = (machine.home / "service.log").read_text()
    assert KEY not in log_text and "Traceback" not in log_text


@pytest.fixture(scope="module")
def machine(create_machine):
    machine = create_machine()
    (machine.home / "private.txt").write_text("swordfish")
    (machine.config / "settings.json").write_text('{"permissions": {"allow": ["Read", "Edit"]}}')
    (machine.work / "CLAUDE.md").write_text("swordfish")
    subprocess.run([require_program("git"), "init", "-q", "-b", "swordfish", machine.work], check=True)
    return machine
