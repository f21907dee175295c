"""The port that a Hub dials when the operator runs the plugin."""

import errno
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any

from twisted.internet.interfaces import IProtocolFactory
from twisted.internet.protocol import ServerFactory
from twisted.internet.threads import deferToThreadPool
from txaio.tx import make_logger

from plugin_rpc.broker import Broker
from plugin_rpc.errors import PortError
from plugin_rpc.peer_check import AllowedUsers
from plugin_rpc.protocol_detector import ProtocolDetector
from plugin_rpc.sandbox_check import UnsandboxedPeers
from plugin_rpc.service import Service
from plugin_rpc.settings import PortSettings, split_address
from plugin_rpc.user_filter import UserFilter
lazy from plugin_rpc import tls

log = make_logger()

ALLOWED_USERS_SETTING = "plugin.allowed_users"


class PluginPort:
    def __init__(
        self,
        address: str,
        listener: Any,
        detector: ProtocolDetector,
        clean_up: Callable[[], None] = lambda: None,
    ) -> None:
        self.address = address
        """HOST:PORT as bound, or the socket's path for a launched plugin."""
        self._listener = listener
        self._detector = detector
        self._clean_up = clean_up

    async def stop(self) -> None:
        if listener := self._listener:
            self._listener = None
            await listener.stopListening()
            await self._detector.close()
            self._clean_up()


async def open_plugin_port(
    reactor: Any, broker: Broker, settings: PortSettings, listening: socket.socket | None = None
) -> PluginPort:
    """Serve net/rpc and gRPC on one TCP port, or raise PortError.

    `listening` is a socket that is already open at `settings.address`.
    """
    detector = ProtocolDetector(reactor, Service(broker), settings)
    factory, host, port = await prepare_listener(reactor, settings, detector)
    with listening or _bind_socket(host, port, settings.address) as bound_socket:
        listener = reactor.adoptStreamPort(bound_socket.fileno(), bound_socket.family, factory)
        port = bound_socket.getsockname()[1]
    cleanup = ExitStack()
    if split_address(settings.address)[0].lower() == "localhost":
        _reserve_ipv6_loopback(port, cleanup)
    address = f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
    return PluginPort(address, listener, detector, cleanup.close)


def _reserve_ipv6_loopback(port: int, cleanup: ExitStack) -> None:
    """A gRPC Hub may dial `localhost` at ::1 first, and would send its secrets to any user listening there.

    A bound socket that is not listening refuses that connection, so the Hub falls back to 127.0.0.1.
    """
    try:
        cleanup.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", port))
    except OSError as error:  # any other error means that this machine has no ::1
        if error.errno == errno.EADDRINUSE:
            log.warn(
                "Another program has [::1]:{port}, which a Hub that dials localhost may reach instead of "
                "this plugin; stop that program, or give the Hub the address 127.0.0.1:{port}",
                port=port,
            )


async def prepare_listener(
    reactor: Any, settings: PortSettings, factory: IProtocolFactory
) -> tuple[IProtocolFactory, IPv4Address | IPv6Address, int]:
    """Wrap `factory` in TLS and peer filters, and resolve the address. Binds no socket. Raises PortError."""
    if bool(settings.id_token_audience) != bool(settings.id_token_subjects):
        raise PortError(
            "ID tokens on the plugin port need both an audience and the allowed subjects, "
            "since any Google account can get a token for any audience"
        )
    if settings.tls_cert_file or settings.tls_key_file or settings.tls_client_ca_file:
        factory = tls.wrap_with_tls_files(reactor, settings, factory)
    if settings.allowed_peers:
        factory = _PeerFilter([_parse_network(peer) for peer in settings.allowed_peers], factory)
    if not settings.requires_credential:
        allowed_users = AllowedUsers(reactor, settings.allowed_users, ALLOWED_USERS_SETTING)
        uid = settings.sandboxed_uid
        other_rules = [] if uid is None or sys.platform != "linux" else [UnsandboxedPeers(reactor, uid)]
        factory = UserFilter(reactor, allowed_users, factory, other_rules)
    elif settings.allowed_users:
        raise PortError(
            f"{ALLOWED_USERS_SETTING} has no effect with plugin.tls.client_ca or plugin.id_token, "
            "which authenticate every peer; remove it"
        )

    name, port = split_address(settings.address)
    host = await _resolve_host(reactor, name)
    if not host.is_loopback:
        _check_remote_access(settings)
    return factory, host, port


def _check_remote_access(settings: PortSettings) -> None:
    if not settings.allow_remote:
        raise PortError(
            f"the plugin address {settings.address} is not loopback, and any client that connects can forge "
            "agents' replies; use localhost, or set plugin.allow_remote"
        )
    if not (settings.allowed_peers or settings.requires_credential):
        log.warn(
            "Anyone who can reach {address} can reconfigure this plugin and forge agents' replies; "
            "list the allowed peers, or require client certificates or ID tokens",
            address=settings.address,
        )


async def _resolve_host(reactor: Any, name: str) -> IPv4Address | IPv6Address:
    """Resolve `name` to one address, preferring IPv4, as a Hub does when it dials."""
    if name.lower() == "localhost":
        return ip_address("127.0.0.1")
    if not name:
        return ip_address("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    try:
        return ip_address(name)
    except ValueError:
        pass
    try:
        address_infos = await deferToThreadPool(
            reactor, reactor.getThreadPool(), socket.getaddrinfo, name, None
        )
    except (OSError, UnicodeError) as error:
        raise PortError(f"cannot resolve the plugin address {name!r}: {error}") from None
    return min((ip_address(entry[4][0]) for entry in address_infos), key=lambda address: address.version)


def _bind_socket(host: IPv4Address | IPv6Address, port: int, address: str) -> socket.socket:
    is_ipv6 = host.version == 6
    try:
        bound_socket = socket.create_server(
            (str(host), port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=is_ipv6 and host.is_unspecified and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        if error.errno == errno.EADDRINUSE:
            reason += "; stop the program that has it, or change plugin.listen_address"
        raise PortError(f"cannot open the plugin port {address}: {reason}") from None
    bound_socket.setblocking(False)
    return bound_socket


def _parse_network(peer: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(peer.strip(), strict=False)
    except ValueError:
        raise PortError(
            f"the allowed peer {peer!r} is not an IP address or a range like 10.0.0.0/8"
        ) from None


class _PeerFilter(ServerFactory):
    """Rejects peers outside `networks` before the TLS handshake or any other processing."""

    noisy = False

    def __init__(self, networks: list[IPv4Network | IPv6Network], inner: IProtocolFactory) -> None:
        self._networks = networks
        self._inner = inner

    def buildProtocol(self, addr: Any) -> Any:
        peer = ip_address(addr.host)
        peer = getattr(peer, "ipv4_mapped", None) or peer
        if any(peer in network for network in self._networks):
            return self._inner.buildProtocol(addr)
        log.warn("Rejected a plugin connection from {peer}: it is not an allowed peer", peer=str(peer))
        return None
