"""Installing the plugin as a user does, on a machine that has only Python."""

import json
import os
import tomllib

import pytest

from tests.support.claude_session import Session, copy_plugin, list_child_processes
from tests.support.git_repository import create_git_repository
from tests.support.jsonrpc_caller import JsonRpcCaller, get_answer
from tests.support.peers import download_wheels
from tests.support.sockets import reserve_port
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow


PLUGIN = "a2a@claude-a2a"
INSTALL_TIMEOUT = 400


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    return copy_plugin(tmp_path_factory.mktemp("clone"))


@pytest.fixture
def machine(create_machine, clone):
    machine = create_machine()
    machine.environment["PATH"] = str(machine.bin)
    machine.run_claude("plugin", "marketplace", "add", clone)
    machine.run_claude("plugin", "install", PLUGIN, "--config", "port=0", "--config", "grpcPort=0")
    return machine


def configure_pip(machine, wheels):
    (machine.home / ".pip").mkdir(exist_ok=True)
    (machine.home / ".pip" / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = {wheels}\n")


def test_the_plugin_and_its_marketplace_are_valid(create_machine, clone):
    assert "Validation passed" in create_machine().run_claude("plugin", "validate", "--strict", clone)


def test_the_plugin_installs_from_a_git_url(create_machine, tmp_path):
    machine = create_machine()
    # Claude Code rejects a file URL, so git maps an https URL to it. GIT_ALLOW_PROTOCOL forbids the network.
    url = f"https://127.0.0.1:{reserve_port()}/scion-a2a-bridge.git"
    (machine.home / ".gitconfig").write_text(
        f'[url "{create_git_repository(tmp_path)}"]\ninsteadOf = {url}\n'
    )
    machine.run_claude("plugin", "marketplace", "add", url)
    machine.run_claude("plugin", "install", PLUGIN, "--config", "port=0", "--config", "grpcPort=0")
    with Session(machine, variables={"A2A_PLUGIN_PYTHON": machine.python}) as session:
        assert "Serving" in session.run_prompt("/a2a-serve")


@pytest.mark.timeout(2 * INSTALL_TIMEOUT)
def test_clean_install_reports_missing_prerequisites_and_then_serves(machine, model):
    key = "a-saved-secret"
    machine.run_claude("plugin", "configure", PLUGIN, "--values-stdin", stdin=json.dumps({"apiKey": key}))
    assert key not in (machine.config / "settings.json").read_text()
    # A project's modules must not shadow the plugin's.
    for name in ("bridge.py", "json.py", "venv.py", "pip.py"):
        (machine.work / name).write_text("raise SystemExit('the project was imported')")

    python = machine.bin / "python3"
    hidden = python.rename(machine.bin / "hidden")
    with Session(machine) as session:
        assert "needs Python 3.15 or newer on PATH" in session.run_prompt("/a2a-serve")
        hidden.rename(python)
        configure_pip(machine, machine.work)
        assert "could not install its Python packages" in session.run_prompt("/a2a-serve", INSTALL_TIMEOUT)

        requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        configure_pip(machine, download_wheels(requirements, ROOT / "etc" / "constraints.txt"))
        output = session.run_prompt("/a2a-serve", INSTALL_TIMEOUT)
        session.wait_for_ui_text("Installing Python packages")
        assert (
            get_answer(JsonRpcCaller(output, {"X-API-Key": key}).send_message(model.add_script("Installed.")))
            == "Installed."
        )
        assert JsonRpcCaller(output).http.get("/a2a/rest/tasks").status_code == 401

        (environment,) = (machine.config / "plugins" / "data").glob("*/*")
        command_lines = " ".join(list_child_processes(session.process.pid).values())
        assert str(environment) in command_lines and key not in command_lines

    configure_pip(machine, machine.work)
    outdated = environment.with_name("env-outdated")
    outdated.mkdir()
    for directory in (environment, outdated):
        os.utime(directory, (0, 0))
    with Session(machine) as second_session:
        assert "Serving" in second_session.run_prompt("/a2a-serve --transports http")
    assert list(environment.parent.iterdir()) == [environment]
