"""Starts the bridge with sockets passed as systemd passes them."""

import fcntl
import os
import socket
import subprocess

from tests.support.bridge import COMMAND
from tests.support.tools import ROOT

SERVICE, SOCKET = (ROOT / f"systemd/scion-a2a-bridge.{kind}" for kind in ("service", "socket"))
# `exec` preserves the shell's process ID, so LISTEN_PID can be set to $$.
ACTIVATION_SCRIPT = 'LISTEN_PID=$$ LISTEN_FDS=2 exec "$@" 3<&{} 4<&{}'


class SocketActivator:
    """Binds both ports, as systemd does, and passes the sockets to each process that it starts."""

    def __init__(self, bridge):
        self.bridge = bridge
        self.sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        address, bridge.plugin_address = (
            f"127.0.0.1:{listener.getsockname()[1]}" for listener in self.sockets
        )
        bridge.url = f"http://{address}"
        bridge.write_config(
            bridge={"listen_address": address}, plugin={"listen_address": bridge.plugin_address}
        )

    def start_bridge(self):
        # Reverse the order of the settings, and use descriptors from 10 to avoid a clash with 3 and 4.
        descriptors = [
            fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, 10) for listener in reversed(self.sockets)
        ]
        command = [
            "bash",
            "-c",
            ACTIVATION_SCRIPT.format(*descriptors),
            "-",
            COMMAND,
            "--config",
            self.bridge.config_path,
        ]
        with self.bridge.log_path.open("ab") as log:
            self.bridge.process = subprocess.Popen(command, pass_fds=descriptors, stderr=log, env={})
        for descriptor in descriptors:
            os.close(descriptor)
