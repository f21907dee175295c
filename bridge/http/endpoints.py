"""Opens every outbound HTTP connection: the address guard, then TCP, a proxy tunnel and TLS."""

import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache
from twisted.internet.abstract import isIPAddress, isIPv6Address
from twisted.internet.defer import Deferred
from twisted.internet.endpoints import HostnameEndpoint, TCP4ClientEndpoint
from twisted.internet.error import ConnectError, DNSLookupError
from twisted.internet.interfaces import IHandshakeListener, IProtocolFactory
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.python.failure import Failure
from zope.interface import implementer
lazy from twisted.internet.ssl import optionsForClientTLS
lazy from twisted.protocols.tls import TLSMemoryBIOFactory

from bridge.http.client_request import MAX_HEAD_BYTES, USER_AGENT
from bridge.http.origin import Origin
from bridge.http.proxies import Proxy, ProxyError, is_proxy_bypassed, select_proxy
from bridge.scheduling.coroutines import run_with_timeout

CONNECT_TIMEOUT = 10
# Applies to every address of a guarded host except the last.
FALLBACK_TIMEOUT = 3
# Each host's TLS options hold a copy of the trusted CAs. A change to the CAs applies within the TTL.
MAX_TLS_OPTIONS = 32
TLS_OPTIONS_TTL = 300

_HEAD_END = re.compile(rb"\n\r?\n")
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] +([0-9]{3})")


@dataclass(frozen=True, eq=False)
class EndpointFactory:
    reactor: Any
    # Returns the TLS connection creator for a host. The default trusts the system's CAs.
    create_tls_options: Callable[[str], Any] | None = None
    # The address guard. It returns a host's allowed IP addresses, and raises if there is none.
    resolve_host: Callable[[str], Awaitable[Sequence[object]]] | None = None
    # If false, HTTP_PROXY is ignored, so that no proxy can read or modify the traffic.
    allow_cleartext_proxy: bool = True
    # If false, no proxy is used.
    allow_proxy: bool = True
    _tls_options: TTLCache[tuple[str, bool], Any] = field(
        default_factory=lambda: TTLCache(MAX_TLS_OPTIONS, TLS_OPTIONS_TTL), init=False
    )

    def get_tls_options(self, host: str, *, is_proxy: bool = False) -> Any:
        """The result is cached, because loading the system's CAs blocks the reactor for about 10 ms."""
        options = self._tls_options.get((host, is_proxy))
        if options is None:
            create_options = (None if is_proxy else self.create_tls_options) or optionsForClientTLS
            options = self._tls_options[host, is_proxy] = create_options(host)
        return options

    def create_endpoint(self, origin: Origin) -> Endpoint:
        return Endpoint(self, origin)


@dataclass(frozen=True, eq=False)
class Endpoint:
    factory: EndpointFactory
    origin: Origin

    def get_forwarding_proxy(self) -> Proxy | None:
        """Return the proxy to which requests are sent in absolute form, if any. Raises `ProxyError`."""
        # A forwarding proxy would resolve a guarded name again, possibly to a forbidden address.
        is_guarded_name = self.factory.resolve_host is not None and not _is_ip_address(self.origin.host)
        return None if self.origin.is_secure or is_guarded_name else self._select_proxy()

    def connect(self, protocol_factory: IProtocolFactory, /) -> Deferred[Any]:
        """The protocol is built after the TLS handshake, so a failure means that no request was sent."""
        return Deferred.fromCoroutine(self._connect_protocol(protocol_factory))

    def _select_proxy(self) -> Proxy | None:
        is_allowed = self.origin.is_secure or self.factory.allow_cleartext_proxy
        return select_proxy(self.origin) if is_allowed and self.factory.allow_proxy else None

    async def _connect_protocol(self, protocol_factory: IProtocolFactory) -> Any:
        tls_options = self.factory.get_tls_options(self.origin.host) if self.origin.is_secure else None
        connection = await self._connect_to_origin()
        if tls_options is not None:
            connection = await connection.start_tls(tls_options)
        return connection.attach_protocol(protocol_factory)

    async def _connect_to_origin(self) -> _Connection:
        proxy, resolve_host = self._select_proxy(), self.factory.resolve_host
        if resolve_host is None:
            return await self._connect_to_target(self.origin, proxy)
        addresses = await resolve_host(self.origin.host)
        *earlier, last = (self.origin._replace(host=str(address)) for address in addresses)
        for target in earlier:
            with suppress(ConnectError, ProxyError, TimeoutError):
                attempt = self._connect_to_target(target, proxy)
                return await run_with_timeout(self.factory.reactor, FALLBACK_TIMEOUT, attempt)
        return await self._connect_to_target(last, proxy)

    async def _connect_to_target(self, target: Origin, proxy: Proxy | None) -> _Connection:
        """`target` is the origin, or one of its allowed addresses, which NO_PROXY can also match."""
        if proxy is None or is_proxy_bypassed(target):
            return await self._open_socket(target)
        try:
            connection = await self._open_socket(proxy.origin)
        except (ConnectError, DNSLookupError) as error:
            raise ProxyError(f"{proxy} cannot be reached: {error}") from error
        if proxy.origin.is_secure:
            tls_options = self.factory.get_tls_options(proxy.origin.host, is_proxy=True)
            connection = await connection.start_tls(tls_options)
        if self.get_forwarding_proxy() is None:
            await connection.open_tunnel(proxy, target)
        return connection

    async def _open_socket(self, target: Origin) -> _Connection:
        # `TCP4ClientEndpoint` also accepts an IPv6 literal, and does no DNS lookup for either family.
        # `HostnameEndpoint` rejects underscores, which container names can have.
        use_tcp_endpoint = _is_ip_address(target.host) or "_" in target.host
        endpoint_type: Any = TCP4ClientEndpoint if use_tcp_endpoint else HostnameEndpoint
        endpoint = endpoint_type(self.factory.reactor, target.host, target.port, CONNECT_TIMEOUT)
        connection = _Connection()
        await endpoint.connect(build_protocol_factory(lambda: connection))
        connection.transport.setTcpNoDelay(True)
        return connection


def build_protocol_factory(create_protocol: Callable[[], Protocol]) -> Any:
    factory: Any = Factory.forProtocol(create_protocol)
    factory.noisy = False
    return factory


def _is_ip_address(host: str) -> bool:
    return isIPAddress(host) or isIPv6Address(host)


@implementer(IHandshakeListener)
class _Connection(Protocol):
    """A connection that is being set up. After `attach_protocol`, it forwards events to that protocol."""

    transport: Any

    def __init__(self) -> None:
        self._protocol: Any = None
        self._received = b""
        # Pending during a TLS handshake or a CONNECT request.
        self._waiter: Deferred[None] | None = None

    def attach_protocol(self, protocol_factory: Any) -> Any:
        protocol = self._protocol = protocol_factory.buildProtocol(self.transport.getPeer())
        protocol.makeConnection(self.transport)
        return protocol

    async def start_tls(self, options: Any) -> _Connection:
        """Return the connection inside TLS, after the handshake."""
        inner = _Connection()
        handshake = inner._create_waiter(self.transport)
        self.attach_protocol(TLSMemoryBIOFactory(options, True, build_protocol_factory(lambda: inner)))
        await handshake
        return inner

    async def open_tunnel(self, proxy: Proxy, target: Origin) -> None:
        lines = [f"CONNECT {target.address} HTTP/1.1", f"Host: {target.address}", f"User-Agent: {USER_AGENT}"]
        if proxy.authorization:
            lines.append(f"Proxy-Authorization: {proxy.authorization}")
        response = self._create_waiter(self.transport)
        self.transport.write("\r\n".join([*lines, "", ""]).encode())
        await response
        head, self._received = self._received, b""
        match = _STATUS_LINE.match(head) if _HEAD_END.search(head) else None
        if match is None or not match[1].startswith(b"2"):
            self.transport.abortConnection()
            outcome = f"HTTP {match[1].decode()}" if match else "no valid HTTP response"
            raise ProxyError(f"{proxy} answered CONNECT with {outcome}")

    def handshakeCompleted(self) -> None:
        self._notify_waiter(None)

    def dataReceived(self, data: bytes) -> None:
        if self._protocol is not None:
            self._protocol.dataReceived(data)
            return
        self._received += data
        if len(self._received) > MAX_HEAD_BYTES or _HEAD_END.search(self._received):
            self._notify_waiter(None)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        protocol, self._protocol = self._protocol, None
        if protocol is None:
            self._notify_waiter(reason)
        else:
            protocol.connectionLost(reason)

    def _create_waiter(self, transport: Any) -> Deferred[None]:
        self._waiter = Deferred(lambda _: transport.abortConnection())
        return self._waiter

    def _notify_waiter(self, result: Any) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.called:
            waiter.callback(result)
