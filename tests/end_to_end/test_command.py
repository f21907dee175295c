"""Installation and startup of the command."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import contextmanager

import httpx
import pytest

from bridge import __version__
from tests.support.bridge import COMMAND, get_answer_text
from tests.support.git_repository import create_git_repository
from tests.support.mcp_client import parse_result, post_tool_call, read_result
from tests.support.tools import ROOT, require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def run_process(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@contextmanager
def start_demo(command, directory):
    """Start the demo and yield the client commands and the console link that it prints."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=directory, process_group=0) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output:
                output += (line := demo.stdout.readline())
                assert line, output
            assert "SIMULATED" in output
            url, api_key = re.search(r'(\S+)/mcp --header "X-API-Key: (.+)"', output).groups()
            with httpx.Client(headers={"X-API-Key": api_key}, timeout=60, trust_env=False) as client:
                response = post_tool_call(client, url, "send", {"agent": "demo/helper", "message": "Hi"})
            assert parse_result(read_result(response))["artifacts"][0]["text"].endswith("You said: Hi")
            yield (
                re.findall(r"^  ((?:curl |A2A_).*?)\n\n", output, re.M | re.S),
                re.search(r"http\S+token=\S+", output)[0],
            )
        finally:
            os.killpg(demo.pid, signal.SIGINT)
    # make waits for its child, then raises the signal again.
    assert demo.returncode == (-signal.SIGINT if command[0] == "make" else 0)


def check_demo_console(link):
    with httpx.Client(base_url=link.partition("/auth/")[0], timeout=60, trust_env=False) as client:
        client.headers["X-Session-Key"] = re.search(r'data-session-key="(.+?)"', client.get(link).text)[1]
        for state in ("Failed", "Input required", "Submitted"):
            wait_until(lambda state=state: f">{state}</span>" in client.get("/tasks").text, 30)
        wait_until(lambda: "127.0.0.1</bdi>" in client.get("/webhooks").text)
        wait_until(
            lambda: all(f'"caller-key%3A{name}"' in client.get("/keys").text for name in ("you", "partner")),
            30,
        )
        assert (
            "a2a_"
            in client.post(
                "/api/keys/create", json={"name": "new"}, headers={"Sec-Fetch-Site": "same-origin"}
            ).text
        )
        assert "member-demo/support-demo/support-2" in client.get("/agents").text
        static_paths = re.findall(r'"(/static/[^"]+)"', client.get("/").text)
        assert {client.get(path).status_code for path in static_paths} == {200}


def check_demo(demo_command, directory):
    require_program("curl")
    with start_demo(demo_command, directory) as (commands, console_link):
        send, stream, card, chat = (
            run_process("sh", "-c", command, input="Hi\n", check=True).stdout for command in commands
        )
        check_demo_console(console_link)
    assert get_answer_text(json.loads(send)["result"]["task"]).endswith("You said: Hello")
    events = [json.loads(line[5:])["result"] for line in stream.splitlines() if line.startswith("data:")]
    assert events[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert json.loads(card)["name"] == "helper"
    assert "You said: Hi" in chat


@pytest.mark.timeout(900)
def test_make_demo_runs_in_a_fresh_clone(tmp_path):
    require_program("make")
    url = create_git_repository(tmp_path)
    run_process("git", "clone", url, tmp_path / "clone", check=True)
    check_demo(["make", "demo", f"PYTHON={sys.executable}", "PIP_COMPILE=false"], tmp_path / "clone")


def test_pip_installs_from_a_git_url(tmp_path):
    """The dependencies come from the test environment. The wheel test checks their declarations."""
    url, target = create_git_repository(tmp_path), tmp_path / "target"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    run_process(*pip, "--target", target, f"git+{url}", check=True)
    # -S skips the .pth file of the editable install, so `bridge` can come only from `target`.
    env = {"PYTHONPATH": os.pathsep.join([str(target), sysconfig.get_path("purelib")])}
    command = [sys.executable, "-S", target / "bin/scion-a2a-bridge", "--version"]
    assert __version__ in run_process(*command, env=env, cwd=tmp_path, check=True).stdout


@pytest.mark.timeout(900)
def test_a_wheel_runs_outside_the_checkout(tmp_path):
    require_program("curl")  # skip before the slow installation
    run_process(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, check=True)
    run_process(sys.executable, "-m", "venv", tmp_path / "env", check=True)
    [wheel] = tmp_path.glob("*.whl")
    constraints = ROOT / "etc/constraints.txt"
    run_process(tmp_path / "env/bin/pip", "install", "--no-compile", "-c", constraints, wheel, check=True)
    program = tmp_path / "env/bin/scion-a2a-bridge"
    check_demo([program, "demo"], tmp_path)
    subcommands = re.findall(
        r"^  (\w+)  ", run_process(program, "--help").stdout.partition("Commands:")[2], re.M
    )
    assert {"serve", "send", "mcp", "claude", "check"} <= set(subcommands)
    for command in subcommands:  # with no extra installed
        assert run_process(program, command, "--help", cwd=tmp_path).returncode == 0, command


@pytest.mark.parametrize(
    ("option", "expected"),
    [("--help", "Commands:"), ("-help", "Commands:"), ("--version", __version__), ("-version", __version__)],
)
def test_help_and_version_do_not_import_twisted(option, expected):
    result = run_process(COMMAND, option, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert expected in result.stdout
    assert "click" in result.stderr
    assert "twisted" not in result.stderr


@pytest.mark.parametrize(
    "form", [["-config", "{}"], ["-config={}"], ["--config={}"], ["serve", "--config", "{}"]]
)
def test_every_config_flag_syntax_is_accepted(tmp_path, form):
    (tmp_path / "bad.yaml").write_text("timeouts: {send_message: soon}")
    result = run_process(COMMAND, *(argument.format(tmp_path / "bad.yaml") for argument in form))
    assert result.returncode == 1
    assert result.stderr.startswith("Error: timeouts.send_message:")


def test_a_command_may_follow_the_config_flag(tmp_path):
    (tmp_path / "send").write_text("timeouts: {send_message: soon}")
    result = run_process(COMMAND, "--config", "send", "check", cwd=tmp_path)
    assert result.stdout.startswith("FAIL  settings: timeouts.send_message:")


def test_startup_error_in_plugin_mode_has_the_error_log_prefix(tmp_path):
    plugin_env = {"SCION_PLUGIN": "scion-plugin-v1", "SCION_A2A_BRIDGE_CONFIG": "absent.yaml"}
    result = run_process(COMMAND, env=plugin_env, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("[ERROR] absent.yaml: cannot be read")


def test_warning_record_has_only_time_level_and_msg(new_hub, new_bridge):
    bridge = new_bridge(new_hub(), projects=[])
    assert bridge.wait_for_log("nothing is exposed").keys() == {"time", "level", "msg"}


@pytest.mark.parametrize(
    ("section", "key", "value", "cause"),
    [
        ("bridge", "listen_address", "127.0.0.1:{taken}", "bridge.listen_address: .* in use"),
        ("bridge", "grpc_listen_address", "127.0.0.1:{taken}", "bridge.grpc_listen_address: .* in use"),
        ("plugin", "listen_address", "127.0.0.1:{taken}", "in use.* plugin.listen_address"),
        ("plugin", "listen_address", "0.0.0.0:0", "allow_remote"),
        ("hub", "signing_key", "absent.key", "hub.signing_key: .*No such file"),
        ("cards", "signing_key", "hub.key", "cards.signing_key: .*private key"),
        ("state", "database", "hub.key/state.db", "state.database: cannot use"),
        ("state", "database", "postgresql://u:hush@127.0.0.1:{closed}/db", "state.database: .*refused"),
        ("auth", "api_key", "${{UNSET_KEY}}", "UNSET_KEY"),
    ],
)
def test_startup_error_reports_the_invalid_setting(new_hub, new_bridge, section, key, value, cause):
    with socket.create_server(("127.0.0.1", 0)) as bound_socket, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        value = value.format(taken=bound_socket.getsockname()[1], closed=closed.getsockname()[1])
        bridge = new_bridge(new_hub(), start=False, **{section: {key: value}})
        bridge.spawn_process()
        assert bridge.process.wait(60) == 1
    assert re.match(f"Error: .*{cause}", bridge.log.splitlines()[-1]), bridge.log
    assert "hush" not in bridge.log


def test_second_bridge_on_the_same_sqlite_file_fails_to_start(new_hub, new_bridge):
    hub = new_hub()
    first, second = new_bridge(hub), new_bridge(hub, start=False)
    second.spawn_process()
    assert second.process.wait(60) == 1
    assert "another bridge is using" in second.log
    assert get_answer_text(first.send_message("hi")) == "echo: hi"
