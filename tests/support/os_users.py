"""Connections that belong to another OS user, and private network namespaces. Both need root on Linux."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.tools import require_program

NOBODY_UID = 65534

_FORWARDER = """
import encodings.idna, os, select, socket, sys, threading

def forward_connection(client):
    try:
        with client, socket.create_connection((host, int(port))) as server:
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    (server if source is client else client).sendall(data)
    except OSError:
        pass

uid, host, port = sys.argv[1:]
listener = socket.create_server(("127.0.0.1", 0))
os.setuid(int(uid))
print(listener.getsockname()[1], flush=True)
while True:
    threading.Thread(target=forward_connection, args=listener.accept()[:1]).start()
"""


def require_root():
    """Without root on Linux a test skips, except in CI, where it fails."""
    if sys.platform != "linux" or os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this test needs root on Linux")


@contextmanager
def forward_as_user(uid, address):
    """Yield a loopback HOST:PORT whose connections a process of `uid` forwards to `address`."""
    require_root()
    host, _, port = address.rpartition(":")
    command = [sys.executable, "-I", "-S", "-c", _FORWARDER, str(uid), host.strip("[]"), port]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def create_socket_as_user(uid, family=socket.AF_INET):
    """A TCP socket that the kernel attributes to `uid`."""
    require_root()
    tcp_socket = socket.socket(family)
    os.fchown(tcp_socket.fileno(), uid, -1)
    tcp_socket.settimeout(30)
    return tcp_socket


def run_ip(*commands):
    subprocess.run([require_program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextmanager
def enter_network_namespace():
    """Move this thread, and the processes that it starts, to a new namespace that has only loopback.

    Yields a path to the previous namespace, for `ip`.
    """
    require_root()
    with open("/proc/thread-self/ns/net") as previous:
        os.unshare(os.CLONE_NEWNET)
        try:
            run_ip("link set lo up")
            yield f"/proc/{os.getpid()}/fd/{previous.fileno()}"
        finally:
            os.setns(previous, os.CLONE_NEWNET)
