"""Start-up, `check`, the `acp` command, and local agents beside a Hub."""

import os
import re
import subprocess
import sys

import httpx
import pytest

from tests.support.bridge import COMMAND
from tests.support.jsonrpc_caller import build_message, get_answer
from tests.support.local_agents import PYTHON, SCRIPT, build_scripted_agent
from tests.support.reactor import call_in_reactor
from tests.support.tools import ROOT, require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def run_command(bridge, *arguments, path=os.environ["PATH"]):
    bridge.write_config()
    command = [COMMAND, *arguments, "--config", bridge.config_path]
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": path}, timeout=120)


def test_start_up_fails_with_the_fix_if_there_is_no_sandbox(new_local_bridge):
    bridge = new_local_bridge()
    result = run_command(bridge, path="/nonexistent")
    assert result.returncode == 1 and "apt install bubblewrap" in result.stderr
    assert bridge.find_host() is None


def test_check_reports_each_agent(new_local_bridge):
    bridge = new_local_bridge(
        build_scripted_agent(),
        build_scripted_agent("keyless", env={"NO_CREDENTIAL": "1"}),
        build_scripted_agent("missing", command=["no-such-agent"]),
    )
    result = run_command(bridge, "check")
    assert "these failed: local/keyless, local/missing" in result.stderr, result
    assert "ok    local/helper" in result.stdout and "no valid model credential" in result.stdout
    assert "no-such-agent: No such file" in result.stdout and "Hub" not in result.stdout
    assert not bridge.host_directory.exists()


def test_a_wrapper_replaces_bubblewrap_and_no_sandbox_denies_every_tool(new_local_bridge):
    bridge = new_local_bridge(
        build_scripted_agent(wrapper=["/usr/bin/env", "MOUNTED={workspace}"]),
        build_scripted_agent("bare", sandbox="none"),
    ).start()
    assert get_answer(bridge.send_message('shell test "$MOUNTED" = "$PWD" && echo equal')) == "equal"
    assert get_answer(bridge.send_message("ask read", "bare")) == "id-reject_once"


def test_only_the_card_that_is_set_public_needs_no_credential(new_local_bridge):
    cards = {"agents": [{"agent": f"local/{name}", "public": True} for name in ("helper", "missing")]}
    bridge = new_local_bridge(build_scripted_agent(), build_scripted_agent("private"), cards=cards).start()
    base_url = f"{bridge.url}/projects/local/agents"
    statuses = [httpx.get(f"{base_url}/{name}").status_code for name in ("helper", "private", "missing")]
    assert statuses == [200, 401, 401]
    assert httpx.get(f"{base_url}/helper/rest/tasks").status_code == 401


def test_beside_a_hub_the_plugin_port_rejects_only_the_sandbox(new_local_bridge, new_hub, tmp_path):
    hub = new_hub()
    bridge = new_local_bridge(base_settings=hub.build_settings(tmp_path)).start()
    hub.dial_bridge(bridge)
    wait_until(lambda: '"broker":"connected"' in bridge.http.get(f"{bridge.url}/readyz").text)
    host, port = bridge.plugin_address.split(":")
    program = f"import socket; socket.create_connection(('{host}', {port})).recv(1)"
    assert "ConnectionResetError" in get_answer(bridge.send_message(f'shell {PYTHON} -c "{program}"'))
    assert "runs in a sandbox" in bridge.wait_for_log("Rejected a plugin connection")["msg"]
    assert "/projects/demo/agents/helper" in bridge.http.get(f"{bridge.url}/agents").text


def test_the_directory_lists_local_agents_while_the_hub_is_down(new_local_bridge, new_hub, tmp_path):
    hub = new_hub()
    bridge = new_local_bridge(base_settings=hub.build_settings(tmp_path))
    call_in_reactor(hub.server.stop)
    assert "/projects/local/agents/helper" in bridge.start().http.get(f"{bridge.url}/agents").text
    wait_until(lambda: bridge.http.get(f"{bridge.url}/readyz").status_code == 200, 60)


def test_the_acp_command_serves_one_agent_with_a_generated_key(tmp_path):
    require_program("bwrap")
    options = ["--listen", "127.0.0.1:0", "--env", "MODEL_KEY", "--allow", "execute"]
    mounts = ["--read-only-path", sys.base_prefix, "--read-only-path", SCRIPT]
    command = [COMMAND, "acp", *options, *mounts, "--", PYTHON, "-IS", SCRIPT]
    env = {"PATH": os.environ["PATH"], "MODEL_KEY": "from the shell"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes) as process:
        try:
            summary, _, *send_lines = (process.stdout.readline() for _ in range(4))
            url = re.search(r"http://[\d.:]+/projects/local/agents/agent", summary)[0]
            script = "".join(send_lines).replace("scion-a2a-bridge send", f"{COMMAND} send")
            script = script.replace(" Hello", " 'say hello'")
            assert subprocess.check_output(["sh", "-c", script], env=env, text=True, timeout=120) == "hello\n"
            params = {"message": build_message("ask execute\nshell echo; echo $MODEL_KEY")}
            body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
            assert httpx.post(url, json=body).status_code == 401
            headers = {"X-API-Key": (tmp_path / "a2a-acp-state/api-key").read_text().strip()}
            task = httpx.post(url, json=body, headers=headers, timeout=60).json()["result"]["task"]
            assert get_answer(task) == "id-allow_once\nfrom the shell"
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("option", "value", "reason"),
    [
        ("--env", "MODEL_KEY", "the environment variable MODEL_KEY is not set"),
        ("--read-only-path", "/nonexistent", "/nonexistent does not exist"),
        ("--workspace-template", "/dev/null", "/dev/null is not a directory"),
    ],
)
def test_an_error_of_the_acp_command_names_the_option(tmp_path, option, value, reason):
    command = [COMMAND, "acp", "--listen", "127.0.0.1:0", option, value, "--", "true"]
    env = {"PATH": os.environ["PATH"]}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert f"Error: {option}: {reason}" in result.stderr and not result.stdout


def test_the_hosts_units_pass_systemd_analyze_verify(tmp_path):
    for unit in ROOT.glob("systemd/scion-a2a-agent-host.*"):
        text = unit.read_text().replace("/opt/scion-a2a-bridge/bin/scion-a2a-bridge", COMMAND)
        (tmp_path / unit.name).write_text(text)
    command = [require_program("systemd-analyze"), "verify", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "agent-host" not in result.stderr, result.stderr
