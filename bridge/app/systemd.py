"""systemd socket activation and sd_notify messages. Both are no-ops outside systemd."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from twisted.internet.task import LoopingCall
from txaio.tx import make_logger

log = make_logger()

LISTEN_FDS_START = 3
PINGS_PER_WATCHDOG_PERIOD = 3


def get_inherited_sockets() -> list[socket.socket]:
    """Return the listening sockets inherited through socket activation.

    Call it once, before importing `twisted.internet.endpoints`, which unsets LISTEN_FDS and LISTEN_PID.
    """
    socket_count = (
        int(os.environ.pop("LISTEN_FDS", 0)) if os.environ.get("LISTEN_PID") == str(os.getpid()) else 0
    )
    listeners = [socket.socket(fileno=LISTEN_FDS_START + index) for index in range(socket_count)]
    for listener in listeners:
        listener.set_inheritable(False)
        listener.setblocking(False)
    return listeners


class Notifier:
    def __init__(self, clock: Any, *, enabled: bool) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "") if enabled else ""
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._is_serving = False
        # The reactor sends the watchdog pings, so they stop if it is blocked.
        self._watchdog_loop = LoopingCall(self._send_notification, "WATCHDOG=1")
        self._watchdog_loop.clock = clock

    def notify_ready(self, status: str) -> None:
        self._is_serving = True
        self._send_notification(f"READY=1\nSTATUS={status}")
        period = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
        if self._address and period and os.environ.get("WATCHDOG_PID") in (None, str(os.getpid())):
            self._watchdog_loop.start(period / PINGS_PER_WATCHDOG_PERIOD)

    @contextmanager
    def notify_reloading(self) -> Iterator[None]:
        if self._is_serving:
            self._send_notification(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            yield
        finally:
            if self._is_serving:
                self._send_notification("READY=1")

    def notify_stopping(self) -> None:
        self._is_serving = False
        self._send_notification("STOPPING=1\nSTATUS=Draining")

    def _send_notification(self, text: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(text.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warn("Cannot notify systemd: {cause}", cause=str(error))
