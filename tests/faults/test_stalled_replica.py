"""A replica is stopped with SIGSTOP while the server has received only part of its INSERT."""

import base64
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest

from tests.support.bridge import get_answer_text
from tests.support.commands import ManualReplyScript, build_send_params
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

FILE_BYTES = 9 * 1024 * 1024
FREEZE_AFTER_BYTES = 512 * 1024


@contextmanager
def run_proxy(server_port, on_large_statement):
    """Forward connections, and call `on_large_statement` when a client has sent `FREEZE_AFTER_BYTES`."""

    def forward_bytes(source, target, on_limit):
        byte_count = 0
        with suppress(OSError), closing(source):
            while data := source.recv(65536):
                if byte_count < FREEZE_AFTER_BYTES <= byte_count + len(data):
                    on_limit()
                byte_count += len(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept_connections():
        with suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", server_port))
                for args in ((client, server, on_large_statement), (server, client, lambda: None)):
                    args[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=forward_bytes, args=args, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        threading.Thread(target=accept_connections, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def test_other_replicas_continue_and_take_over(new_hub, new_bridge, postgres):
    hub, url, is_frozen = new_hub(script=(script := ManualReplyScript())), postgres.create_database(), []
    hub.add_agent("other")

    def freeze_replica():
        if not is_frozen:
            frozen.process.send_signal(signal.SIGSTOP)
            is_frozen.append(True)

    with run_proxy(postgres.port, freeze_replica) as port, ThreadPoolExecutor() as threads:
        frozen = new_bridge(
            hub, state={"database": url.replace(f":{postgres.port}/", f":{port}/"), "lease": "3s"}
        )
        live = new_bridge(hub, state={"database": url, "lease": "3s"})
        task = frozen.send_message("hi", wait=False)
        wait_until(lambda: hub.agent.prompt_count)
        params = build_send_params("large")
        params["message"]["parts"].append(
            {"raw": base64.b64encode(bytes(FILE_BYTES)).decode(), "filename": "f"}
        )
        threads.submit(frozen.call_rpc, "SendMessage", params)
        try:
            wait_until(lambda: is_frozen)
            assert get_answer_text(live.send_message("hi", "other")) == "echo: hi"
            wait_until(lambda: "Aborted 1 write transactions" in live.log)
            wait_until(lambda: live.get_metric("a2a_bridge_running_turns"))
            script.send_reply()
            wait_until(lambda: live.get_task(task["id"])["status"]["state"] == "TASK_STATE_COMPLETED")
            with psycopg.connect(url) as connection:
                assert connection.execute("SELECT count(*) FROM bridge_tasks").fetchone() == (2,)
        finally:
            frozen.kill()
    assert hub.agent.prompt_count == 1
