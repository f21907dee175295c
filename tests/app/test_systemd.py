import http.client
import json
import os
import queue
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from bridge.config.snapshot import Snapshot
from tests.support.bridge import API_KEY, COMMAND, get_answer_text
from tests.support.commands import ManualReplyScript, build_send_params, wait_for_answer
from tests.support.reactor import call_in_reactor
from tests.support.socket_activation import SERVICE, SOCKET, SocketActivator
from tests.support.sockets import reserve_port
from tests.support.tools import require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_unit_files_pass_systemd_analyze_verify(tmp_path):
    for unit in (SERVICE, SOCKET):
        text = unit.read_text().replace("/opt/scion-a2a-bridge/bin/scion-a2a-bridge", COMMAND)
        (tmp_path / unit.name).write_text(text)
    command = [require_program("systemd-analyze"), "verify", tmp_path / SERVICE.name, tmp_path / SOCKET.name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "scion-a2a-bridge" not in result.stderr, result.stderr


def test_the_service_is_sandboxed():
    command = [require_program("systemd-analyze"), "security", "--offline=true", SERVICE]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0


def test_the_socket_unit_has_the_default_ports():
    defaults = Snapshot().bridge.listen_address, Snapshot().plugin.listen_address
    expected = [address.removeprefix(":").replace("localhost", "127.0.0.1") for address in defaults]
    assert re.findall(r"^ListenStream=(.*)", SOCKET.read_text(), re.M) == expected


@pytest.fixture(params=["path", "abstract"])
def notify_socket(request, tmp_path):
    """A notify socket's name and a queue of its messages. The kernel would buffer only ten datagrams."""
    name = f"@bridge-test-{os.getpid()}" if request.param == "abstract" else str(tmp_path / "notify")
    notifications = queue.SimpleQueue()

    def read_notifications():
        while notification := listener.recv(4096):
            notifications.put(notification.decode())

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener, ThreadPoolExecutor(1) as pool:
        listener.bind(name.replace("@", "\0"))
        pool.submit(read_notifications)
        yield name, notifications
        listener.shutdown(socket.SHUT_RD)


def test_sends_state_notifications_and_watchdog_pings(notify_socket, new_hub, new_bridge):
    name, notifications = notify_socket

    def read_next_state():
        while (text := notifications.get(timeout=60)) == "WATCHDOG=1":
            pass
        return text

    bridge = new_bridge(new_hub(), env={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "600000"})
    assert read_next_state() == f"READY=1\nSTATUS=Serving A2A at {bridge.url}"
    assert [notifications.get(timeout=60) for _ in range(3)] == ["WATCHDOG=1"] * 3

    for key in ("a-new-key-0123456789", "two\nlines"):
        bridge.write_config(auth={"api_key": key})
        bridge.process.send_signal(signal.SIGHUP)
        assert re.fullmatch(r"RELOADING=1\nMONOTONIC_USEC=\d+", read_next_state())
        assert read_next_state() == "READY=1"
        assert (
            get_answer_text(bridge.send_message("hi", headers={"X-API-Key": "a-new-key-0123456789"}))
            == "echo: hi"
        )
    assert "Kept the previous settings. auth.api_key" in bridge.log

    assert bridge.stop() == 0
    assert read_next_state().startswith("STOPPING=1")


@pytest.fixture
def create_activator(new_bridge):
    activators = []

    def create(hub):
        activators.append(SocketActivator(new_bridge(hub, start=False)))
        return activators[-1]

    yield create
    for unit in activators:
        for listener in unit.sockets:
            listener.close()


def get_running_task_id(reply):
    """Return the task id from the error of a blocking send that stopped waiting."""
    info = reply["error"]["data"][0]
    assert info["reason"] == "TASK_STILL_RUNNING", reply
    return info["metadata"]["taskId"]


def test_restarts_under_load_cause_no_connection_errors(new_hub, create_activator):
    hub = new_hub()
    unit = create_activator(hub)
    bridge, stop_event, sent = unit.bridge, threading.Event(), {}

    def send_messages(name, headers):
        while not stop_event.is_set():
            text = f"{name} {len(sent)}"
            reply = bridge.call_rpc("SendMessage", build_send_params(text), headers=headers).json()
            sent[text] = reply["result"]["task"]["id"] if "result" in reply else get_running_task_id(reply)

    def wait_for_traffic():
        target_count = len(sent) + 20
        wait_until(lambda: len(sent) > target_count or any(caller.done() for caller in callers), 60)

    with ThreadPoolExecutor(4) as pool:
        callers = [
            pool.submit(send_messages, n, {"Connection": "close"} if n % 2 else None) for n in range(4)
        ]
        try:
            for _ in range(3):
                unit.start_bridge()
                wait_for_traffic()
                assert bridge.stop() == 0
            queued_connection = socket.create_connection(unit.sockets[1].getsockname())
            queued_connection.close()
        finally:
            stop_event.set()
            unit.start_bridge()
        for caller in callers:
            caller.result()
    assert {text: wait_for_answer(bridge, task) for text, task in sent.items()} == {
        t: f"echo: {t}" for t in sent
    }
    assert hub.agent.prompt_count == len(sent)
    assert call_in_reactor(hub.dial_bridge(bridge).link.get_info).name == "scion-a2a-bridge"


@pytest.mark.parametrize("section", ["bridge", "plugin"])
def test_inherited_socket_on_unconfigured_address_is_rejected(new_hub, create_activator, section):
    unit = create_activator(new_hub())
    port = unit.bridge.settings[section]["listen_address"].rpartition(":")[2]
    unit.bridge.write_config(**{section: {"listen_address": f"127.0.0.2:{port}"}})
    unit.start_bridge()
    assert unit.bridge.process.wait(60) == 1
    assert f"systemd listens on port {port} of 127.0.0.1" in unit.bridge.log


def test_starts_under_systemd_socket_activate_with_credentials(new_hub, new_bridge, tmp_path):
    hub, port = new_hub(), reserve_port()
    bridge = new_bridge(hub, start=False)
    (credentials := tmp_path / "credentials").mkdir()
    (tmp_path / "hub.key").rename(credentials / "signing-key")
    (credentials / "api-key").write_text(API_KEY + "\n")
    (credentials / "state-key").write_text("A" * 43 + "=\n")
    bridge.write_config(
        bridge={"listen_address": f"localhost:{port}"}, hub={"signing_key": ""}, auth={"api_key": ""}
    )
    command = [require_program("systemd-socket-activate"), "-l", f"127.0.0.1:{port}"]
    command += ["-E", f"CREDENTIALS_DIRECTORY={credentials}", COMMAND, "--config", bridge.config_path]
    with bridge.log_path.open("wb") as log:
        bridge.process = subprocess.Popen(command, stderr=log, env={})
    wait_until(lambda: "Listening on" in bridge.log)
    bridge.url = f"http://127.0.0.1:{port}"
    assert get_answer_text(bridge.send_message("hi")) == "echo: hi"
    assert not (tmp_path / "state.db.key").exists()


def test_sigterm_returns_a_task_for_every_accepted_request(new_hub, new_bridge):
    hub = new_hub(script=(slow := ManualReplyScript()))
    bridge = new_bridge(hub)
    path = httpx.URL(bridge.get_agent_url()).path + "/jsonrpc"

    def start_send(connection, text, unsent_byte_count):
        body = json.dumps(
            {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": build_send_params(text)}
        )
        split_index = len(body) - unsent_byte_count
        headers = {"X-API-Key": API_KEY, "Content-Type": "application/json", "Content-Length": len(body)}
        connection.request("POST", path, body[:split_index], headers)
        return body[split_index:].encode()

    blocked, half_sent = (http.client.HTTPConnection(bridge.url.partition("//")[2]) for _ in range(2))
    remainder = start_send(half_sent, "half sent", 10)
    start_send(blocked, "blocked", 0)
    wait_until(lambda: slow.turns)
    bridge.process.send_signal(signal.SIGTERM)
    replies = [blocked.getresponse()]
    half_sent.send(remainder)
    replies.append(half_sent.getresponse())
    assert [reply.headers["Connection"] for reply in replies] == ["close"] * 2
    tasks = [get_running_task_id(json.load(reply)) for reply in replies]
    assert bridge.process.wait(30) == 0

    bridge.start()
    for index, (task, text) in enumerate(zip(tasks, ("blocked", "half sent"), strict=True)):
        slow.send_reply(index)
        assert wait_for_answer(bridge, task) == f"echo: {text}"
