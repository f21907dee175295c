"""Accepts connections, and dispatches each to net/rpc or gRPC based on its first bytes."""

from typing import Any

from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.error import ConnectionClosed
from twisted.internet.interfaces import IAddress, ISSLTransport, ITCPTransport
from twisted.internet.protocol import Protocol, ServerFactory, connectionDone
from twisted.python.failure import Failure
from txaio.tx import make_logger

from plugin_rpc.broker import Peer
from plugin_rpc.limits import CLOSE_TIMEOUT, MAX_CONNECTIONS, PREFACE_TIMEOUT
from plugin_rpc.netrpc_plugin import PluginConnection
from plugin_rpc.relay import GrpcBackend, Relay
from plugin_rpc.service import Service
from plugin_rpc.settings import PortSettings
from plugin_rpc.user_filter import LocalUserAddress

log = make_logger()

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
YAMUX_VERSION = b"\x00"
TLS_HANDSHAKE = b"\x16"


class ProtocolDetector(ServerFactory):
    noisy = False

    def __init__(self, reactor: Any, service: Service, settings: PortSettings) -> None:
        self.reactor = reactor
        self.service = service
        self.grpc = GrpcBackend(reactor, service, settings)
        self.accepts_netrpc = not (settings.grpc_only or settings.id_token_audience)
        self.connections: dict[DetectingConnection, None] = {}  # oldest first

    def buildProtocol(self, addr: IAddress | None) -> DetectingConnection:
        if len(self.connections) >= MAX_CONNECTIONS:
            # Evict instead of rejecting: otherwise stale connections could prevent the Hub from connecting.
            links = self.service.links
            evicted = min(
                self.connections,
                key=lambda connection: links.index(connection) if connection in links else -1,
            )
            evicted.abort_connection(
                f"{MAX_CONNECTIONS} connections are open, and this one is the least recently used"
            )
        return DetectingConnection(self, addr)

    async def close(self) -> None:
        self.service.ignore_quit()
        await gatherResults([connection.close() for connection in list(self.connections)])
        await self.grpc.stop()


class DetectingConnection(Protocol):
    transport: Any

    def __init__(self, detector: ProtocolDetector, address: Any) -> None:
        self._detector = detector
        self._address = address
        self._first_bytes = b""
        self._protocol: Protocol | None = None
        self._closed: Deferred[None] = Deferred()

    def connectionMade(self) -> None:
        self._detector.connections[self] = None
        self._peer = getattr(self.transport.getPeer(), "host", "the launching host")
        self._timer = self._detector.reactor.callLater(
            PREFACE_TIMEOUT, self.abort_connection, f"it sent no protocol preface within {PREFACE_TIMEOUT} s"
        )
        if ITCPTransport.providedBy(self.transport):
            self.transport.setTcpNoDelay(True)

    def dataReceived(self, data: bytes) -> None:
        if self._protocol is None:
            data = self._first_bytes + data
            self._protocol = self._select_protocol(data)
            if self._protocol is None:
                return
            self._cancel_timer()
            self._protocol.makeConnection(self.transport)
        self._protocol.dataReceived(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._detector.connections.pop(self, None)
        self._cancel_timer()
        if self._protocol is not None:
            self._protocol.connectionLost(reason)
        elif not reason.check(ConnectionClosed):
            log.warn("TLS failed on the plugin port for {peer}: {why}", peer=self._peer, why=reason.value)
        self._detector.service.on_connection_closed(self)
        self._closed.callback(None)

    def abort_connection(self, reason: str) -> None:
        log.warn("Dropping a plugin connection from {peer}: {reason}", peer=self._peer, reason=reason)
        self._detector.connections.pop(self, None)
        self.transport.abortConnection()

    def close(self) -> Deferred[None]:
        """Flush buffered output and close. Abort the connection after CLOSE_TIMEOUT seconds."""
        self._cancel_timer()
        self._timer = self._detector.reactor.callLater(CLOSE_TIMEOUT, self.transport.abortConnection)
        self.transport.unregisterProducer()
        self.transport.loseConnection()
        return self._closed

    def _select_protocol(self, data: bytes) -> Protocol | None:
        if data.startswith(HTTP2_PREFACE):
            return Relay(self._detector.grpc, self, self._describe_peer())
        if HTTP2_PREFACE.startswith(data):
            self._first_bytes = data
        elif data.startswith(YAMUX_VERSION):
            if self._detector.accepts_netrpc:
                return PluginConnection(
                    self._detector.reactor, self._detector.service, self, self._describe_peer()
                )
            self.abort_connection(
                "it uses net/rpc, but this port accepts only gRPC; set `mode: grpc` on the Hub"
            )
        elif data.startswith(TLS_HANDSHAKE):
            self.abort_connection("it uses TLS, but this port has no certificate")
        else:
            self.abort_connection("it uses neither go-plugin's net/rpc nor gRPC")
        return None

    def _describe_peer(self) -> Peer:
        address = self._address
        if not hasattr(address, "host"):
            return Peer("launching host")
        if isinstance(address, LocalUserAddress):
            return Peer(f"user:{address.user_name}", address.host)
        certificate: Any = ISSLTransport.providedBy(self.transport) and self.transport.getPeerCertificate()
        if certificate:
            return Peer(f"certificate:{certificate.to_cryptography().subject.rfc4514_string()}", address.host)
        return Peer("remote", address.host)

    def _cancel_timer(self) -> None:
        if self._timer.active():
            self._timer.cancel()
