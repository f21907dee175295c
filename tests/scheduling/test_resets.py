import signal
import socket
import struct

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


CLIENT_COUNT = 20


@pytest.mark.parametrize("final_bytes", [b"POST /half", b"GET /healthz HTTP/1.1\r\n\r\n"])
def test_reset_immediately_after_data_closes_the_connection(new_hub, new_bridge, final_bytes):
    bridge = new_bridge(new_hub())
    host, _, port = bridge.url.partition("//")[2].partition(":")
    clients = [socket.create_connection((host, port)) for _ in range(CLIENT_COUNT)]
    for client in clients:
        client.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        assert b'"ok"' in client.recv(4096)
    open_descriptor_count = bridge.get_metric("process_open_fds")
    # While the process is stopped, the data and the reset coalesce into one poll event.
    bridge.process.send_signal(signal.SIGSTOP)
    for client in clients:
        client.sendall(final_bytes)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
    bridge.process.send_signal(signal.SIGCONT)
    # The margin allows for database readers, which open their files lazily.
    wait_until(lambda: bridge.get_metric("process_open_fds") < open_descriptor_count - CLIENT_COUNT / 2)
