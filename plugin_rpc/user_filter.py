"""Applies the peer check to each connection of the plugin port, before any of its bytes are read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IProtocolFactory
from twisted.internet.protocol import Protocol, ServerFactory
from txaio.tx import make_logger

from plugin_rpc.peer_check import AllowedUsers, PeerCheck, PeerRejected, PeerRule

log = make_logger()


class LocalUserAddress(NamedTuple):
    """What the wrapped factory's `buildProtocol` receives for an accepted peer on this machine."""

    host: str
    port: int
    user_name: str


class UserFilter(ServerFactory):
    """A rejected connection never reaches `inner`, so it cannot displace the Hub's at MAX_CONNECTIONS."""

    noisy = False

    def __init__(
        self,
        reactor: Any,
        allowed_users: AllowedUsers,
        inner: IProtocolFactory,
        other_rules: Sequence[PeerRule] = (),
    ) -> None:
        self._allowed_users = allowed_users
        self._check = PeerCheck(reactor, [allowed_users, *other_rules])
        self._inner = inner
        self._is_stopped = False

    def buildProtocol(self, addr: Any) -> Protocol:
        return _PendingConnection(self)

    def stopFactory(self) -> None:
        self._is_stopped = True

    async def admit_connection(self, transport: Any) -> None:
        """Attach a protocol from `inner` to the paused `transport`, or abort it."""
        address, protocol = transport.getPeer(), None
        try:
            if owner := await self._check.authorize_peer(transport.getHandle()):
                user_name = await self._allowed_users.get_user_name(owner.uid)
                address = LocalUserAddress(address.host, address.port, user_name)
            if transport.connected and not self._is_stopped:
                protocol = self._inner.buildProtocol(address)
        except PeerRejected as error:
            log.warn(
                "Rejected a plugin connection from {peer}: {reason}", peer=address.host, reason=str(error)
            )
        except Exception:
            log.failure("The peer check of a plugin connection from {peer} failed", peer=address.host)
        if protocol is None:
            transport.abortConnection()
            return
        transport.protocol = protocol
        transport.resumeProducing()
        protocol.makeConnection(transport)


class _PendingConnection(Protocol):
    transport: Any

    def __init__(self, user_filter: UserFilter) -> None:
        self._filter = user_filter

    def connectionMade(self) -> None:
        self.transport.pauseProducing()
        Deferred.fromCoroutine(self._filter.admit_connection(self.transport))
