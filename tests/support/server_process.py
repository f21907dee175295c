"""`large_output_server` in its own process, for tests of its memory and its file descriptors."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc

from tests.support.bridge import API_KEY, BridgeProcess, merge_settings
from tests.support.tools import ROOT

GRPC_METADATA = (("x-api-key", API_KEY), ("a2a-agent", "demo/helper"))
_GRPC_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    # Keeps the flow-control window at 64 KiB, so an unread message stays in the server.
    ("grpc.http2.bdp_probe", 0),
]
_SETTINGS = {
    "bridge": {"listen_address": "127.0.0.1:0", "grpc_listen_address": "127.0.0.1:0"},
    "auth": {"scheme": "apiKey", "api_key": API_KEY},
    "projects": [{"slug": "demo"}],
}


class ServerProcess(BridgeProcess):
    """The sockets and channels that it opens are closed with `clients`."""

    def __init__(self, directory, settings, descriptor_limit):
        super().__init__(directory, settings)
        self.clients = ExitStack()
        self._descriptor_limit = descriptor_limit

    def spawn_process(self):
        self.write_config()
        command = [sys.executable, "-m", "tests.support.large_output_server", "--config", self.config_path]
        if self._descriptor_limit:
            command = ["sh", "-c", f'ulimit -n {self._descriptor_limit} && exec "$@"', "sh", *command]
        env = {"PATH": os.environ["PATH"], "HOME": str(self.directory), "PYTHONPATH": str(ROOT)}
        self._log_start = 0
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory, env=env)

    @property
    def http_port(self):
        return int(self.url.rpartition(":")[2])

    def get_memory(self, field="VmRSS"):
        """Return the resident bytes, or their peak with `VmHWM`."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024

    def connect(self, port=None, source_host="127.0.0.1"):
        """Open a socket with a 64 KiB receive buffer, so that unread data stays in the server."""
        connection = self.clients.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.settimeout(60)
        connection.bind((source_host, 0))
        connection.connect(("127.0.0.1", port or self.http_port))
        return connection

    def open_channel(self):
        return self.clients.enter_context(grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}", _GRPC_OPTIONS))


@contextmanager
def run_server(directory, *, descriptor_limit=None, **changes):
    server = ServerProcess(directory, merge_settings(_SETTINGS, changes), descriptor_limit)
    try:
        with server.clients:
            yield server.start()
    finally:
        server.close()
    assert "traceback" not in server.log.lower(), server.log


AGENT_PATH = "/projects/demo/agents/helper"
