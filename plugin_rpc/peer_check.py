"""Authorizes a TCP peer on this machine by the owner of its socket. Every OS user can reach loopback."""

import os
import pwd
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from twisted.internet.defer import DeferredLock
from twisted.internet.threads import deferToThreadPool

from plugin_rpc import socket_owner
from plugin_rpc.errors import PortError
from plugin_rpc.socket_owner import Endpoint, SocketOwner

ROOT_UID = 0

# Raises PeerRejected. A peer on this machine must pass every rule of a PeerCheck.
type PeerRule = Callable[[SocketOwner], Awaitable[None]]


class PeerRejected(Exception):
    """The message gives the reason, and the setting to change if there is one."""


class ConnectedSocket(Protocol):
    def getsockname(self) -> Any: ...

    def getpeername(self) -> Any: ...


class PeerCheck:
    def __init__(self, reactor: Any, rules: Sequence[PeerRule] = ()) -> None:
        self._reactor = reactor
        self._rules = rules
        self._unmapped_uid = socket_owner.get_unmapped_uid()
        # Scans use one thread of the reactor's pool at a time, which leaves the others for DNS.
        self._scan_lock = DeferredLock()

    async def authorize_peer(self, connection: ConnectedSocket) -> SocketOwner | None:
        """Return the owner of the peer's socket, or None for a peer on another machine.

        Raises PeerRejected if a rule rejects the owner, or if the owner cannot be determined.
        """
        try:
            owner = await self._identify_peer(connection)
        except OSError as error:
            raise PeerRejected(f"its OS user cannot be determined: {error.strerror}") from None
        if owner is not None:
            for rule in self._rules:
                await rule(owner)
        return owner

    async def _identify_peer(self, connection: ConnectedSocket) -> SocketOwner | None:
        local, peer = Endpoint.parse(connection.getsockname()), Endpoint.parse(connection.getpeername())
        if not socket_owner.is_local_address(peer):
            if socket_owner.is_local_address(local):
                return None
            raise PeerRejected("the listening socket was passed in from another network namespace")
        owner = await self._find_owner(connection, peer, local)
        # After a reset, data already received is still readable, and another user's socket can have the
        # same endpoints. `getpeername` raises ENOTCONN in that case.
        connection.getpeername()
        if owner is None:
            raise PeerRejected(
                "its OS user cannot be determined: no process that is visible to this one holds its socket"
            )
        if owner.uid == self._unmapped_uid:
            raise PeerRejected("its OS user is not mapped into the user namespace of this process")
        return owner

    async def _find_owner(
        self, connection: ConnectedSocket, peer: Endpoint, local: Endpoint
    ) -> SocketOwner | None:
        scan = socket_owner.scan_processes
        if sys.platform == "linux":
            with suppress(OSError):
                return socket_owner.query_sock_diag(peer, local)
            scan = socket_owner.scan_proc_net
        async with self._scan_lock:
            connection.getpeername()  # skips the scan if the peer reset the connection while it waited
            return await deferToThreadPool(self._reactor, self._reactor.getThreadPool(), scan, peer, local)


class AllowedUsers:
    """The rule that accepts this process's user, root and `users`, which are names or numeric ids.

    `setting` names the option that holds `users`. Raises PortError for a name that does not exist.
    """

    def __init__(self, reactor: Any, users: Iterable[str], setting: str) -> None:
        self._reactor = reactor
        self._setting = setting
        self.uids = {os.geteuid(), ROOT_UID, *(resolve_uid(user, setting) for user in users)}
        self._names: dict[int, str] = {}

    async def __call__(self, owner: SocketOwner) -> None:
        if owner.uid not in self.uids:
            name = await self.get_user_name(owner.uid)
            raise PeerRejected(
                f"OS user {name} (uid {owner.uid}) is not allowed. To allow it, add {name} to {self._setting}"
            )

    async def get_user_name(self, uid: int) -> str:
        """For messages only. The user database can be a network service, so it is read in a thread."""
        if uid not in self._names:
            pool = self._reactor.getThreadPool()
            self._names[uid] = await deferToThreadPool(self._reactor, pool, _read_user_name, uid)
        return self._names[uid]


def resolve_uid(user: str, setting: str) -> int:
    if user.isascii() and user.isdecimal():
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError, ValueError:
        raise PortError(
            f"{setting}: this machine has no OS user {user!r}; correct the name, or write the numeric uid"
        ) from None


def _read_user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
