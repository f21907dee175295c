"""Distinguishes the Hub from a sandboxed process that has the same OS user and network. Linux only."""

import os
from contextlib import suppress
from typing import Any

from twisted.internet.defer import DeferredLock
from twisted.internet.threads import deferToThreadPool

from plugin_rpc.peer_check import PeerRejected
from plugin_rpc.socket_owner import SocketOwner


class UnsandboxedPeers:
    """The rule that accepts the user `uid` only from a process in this process's PID namespace.

    It looks for such a process instead of a sandboxed one, which can hide its descriptors or exit.
    """

    def __init__(self, reactor: Any, uid: int) -> None:
        self._reactor = reactor
        self._uid = uid
        # Scans use one thread of the reactor's pool at a time, which leaves the others for DNS.
        self._scan_lock = DeferredLock()

    async def __call__(self, owner: SocketOwner) -> None:
        if owner.uid != self._uid:
            return
        async with self._scan_lock:
            pool = self._reactor.getThreadPool()
            if not await deferToThreadPool(self._reactor, pool, _is_held_in_own_namespace, owner.inode):
                raise PeerRejected(
                    "it has the OS user of the local agents, and runs in a sandbox or a container. If it is "
                    "the Hub, run it as another OS user, or set plugin.tls.client_ca"
                )


def _is_held_in_own_namespace(inode: int) -> bool:
    own_namespace, socket_link = os.readlink("/proc/self/ns/pid"), f"socket:[{inode}]"
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/pid") != own_namespace:
                continue
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}") == socket_link:
                        return True
    return False
