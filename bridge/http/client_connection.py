"""Twisted's HTTP client connection and pool, with the limits that an untrusted server requires."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure
from twisted.web.client import HTTP11ClientProtocol, HTTPConnectionPool  # type: ignore[attr-defined]

from bridge.http.client_request import CLOSE_TIMEOUT, MAX_HEAD_BYTES, TransportError
from bridge.http.direct_write import DirectWriteProtocol
from bridge.http.endpoints import build_protocol_factory


class ConnectionPool(HTTPConnectionPool):
    # The retry wrapper would hide the connection, which a request needs in order to abort it.
    retryAutomatically = False

    def __init__(self, clock: IReactorTime, max_idle_per_origin: int, idle_timeout: Any) -> None:
        super().__init__(clock, persistent=max_idle_per_origin > 0)  # type: ignore[no-untyped-call]
        self.maxPersistentPerHost = max_idle_per_origin
        self.cachedConnectionTimeout = idle_timeout

    def _factory(self, on_idle: Callable[[Any], None], _description: str) -> Any:  # type: ignore[override]
        return build_protocol_factory(partial(_ClientConnection, self._reactor, on_idle))


class _ClientConnection(HTTP11ClientProtocol):
    transport: Any

    def __init__(self, clock: IReactorTime, on_idle: Callable[[Any], None]) -> None:
        super().__init__(self._on_response_end)  # type: ignore[no-untyped-call]
        self._clock = clock
        self._on_idle = on_idle
        self.request_count = 0
        # The bytes received for the current response's headers, or None after the headers.
        self._head_bytes: int | None = None
        self._is_aborted = False
        self._abort_reason: Failure | None = None

    def makeConnection(self, transport: Any) -> None:
        wrapper: Any = _RequestTransport(transport, self._clock)
        super().makeConnection(wrapper)  # type: ignore[no-untyped-call]

    def request(self, request: Any) -> Any:
        self.request_count += 1
        self._head_bytes = 0
        response = super().request(request).addCallback(self._on_response_start)
        self.transport.flush_writes()  # the body's producer writes all of it at once
        return response

    def abort_request(self, request_number: int) -> None:
        """Abort the connection, unless the response has ended and the connection is idle or reused."""
        if request_number == self.request_count and self.state == "WAITING":
            self._is_aborted = True
            self.transport.abortConnection()

    def dataReceived(self, data: bytes) -> None:
        if self._head_bytes is not None:
            if self._head_bytes > MAX_HEAD_BYTES:
                cause = f"the response headers are too large: they are over {MAX_HEAD_BYTES} bytes"
                self._abort_reason = Failure(TransportError(cause, sent=True))
                self.abort_request(self.request_count)
                return
            self._head_bytes += len(data)
        super().dataReceived(data)  # type: ignore[no-untyped-call]

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.transport.on_connection_lost()
        super().connectionLost(self._abort_reason or reason)  # type: ignore[no-untyped-call]

    def _on_response_start(self, response: Any) -> Any:
        self._head_bytes = None
        return response

    def _on_response_end(self, _connection: object) -> None:
        """Twisted would also reuse a connection after an HTTP/1.0 response or `Connection: Close`."""
        parser: Any = self._parser
        options = b",".join(parser.connHeaders.getRawHeaders(b"Connection", [])).lower()
        if self._is_aborted or parser.response.version[1:] < (1, 1) or b"close" in options:
            self.transport.loseConnection()
        else:
            self._on_idle(self)


class _RequestTransport:
    """Wraps a transport, to send each request with one system call.

    Aborts the transport if `loseConnection` does not complete within `CLOSE_TIMEOUT`.
    """

    def __init__(self, transport: Any, clock: IReactorTime) -> None:
        self._transport = transport
        self._clock = clock
        self._timer: IDelayedCall | None = None
        self._is_open = True
        self._writer = DirectWriteProtocol()
        self._writer.makeConnection(transport)  # type: ignore[no-untyped-call]
        self._pending_writes: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._pending_writes.append(data)

    def writeSequence(self, data: Iterable[bytes]) -> None:
        self._pending_writes += data

    def flush_writes(self) -> None:
        data, self._pending_writes = b"".join(self._pending_writes), []
        self._writer.write(data)

    def loseConnection(self) -> None:
        """The pool also calls this for an idle connection that the server has closed."""
        if self._is_open:
            self._is_open = False
            self._timer = self._clock.callLater(CLOSE_TIMEOUT, self._transport.abortConnection)
            self._transport.loseConnection()

    def on_connection_lost(self) -> None:
        self._writer.connectionLost()
        self._is_open = False
        if self._timer is not None and self._timer.active():
            self._timer.cancel()
