"""An HTTP/1.1 server protocol, parsed by llhttp, with size, time and connection limits.

It replaces `twisted.web`'s `HTTPChannel`, which uses more CPU than the rest of the request handling,
and buffers the whole body before a handler can reject the request.
"""

import errno
import socket
from collections import deque
from typing import TYPE_CHECKING, Any

import httptools
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IHalfCloseableProtocol, IPushProducer
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure
from txaio.tx import make_logger
from zope.interface import implementer

from bridge.http.direct_write import DirectWriteProtocol
from bridge.http.server_transaction import HttpTransaction
from bridge.http.tracebacks import release_traceback
from bridge.protocol.errors import A2AError, HttpStatusError, LimitExceeded, Unavailable
from bridge.scheduling.deferreds import DirectDeferred, start_coroutine

if TYPE_CHECKING:
    from bridge.http.server_factory import HttpFactory

log = make_logger()

MAX_HEAD_BYTES = 64 * 1024
# Maximum body bytes buffered before the handler calls `read_body`.
MAX_UNREQUESTED_BODY_BYTES = 64 * 1024
# Maximum queued requests per connection. Each uses about 100 times its wire size in memory.
MAX_PIPELINED_REQUESTS = 100


class MalformedHttp(HttpStatusError):
    reason, http_status, grpc_status = "INVALID_REQUEST", 400, "INVALID_ARGUMENT"


class HeadTooLarge(HttpStatusError):
    reason, http_status, grpc_status = "REQUEST_TOO_LARGE", 431, "RESOURCE_EXHAUSTED"


class ReadTimeout(HttpStatusError):
    reason, http_status, grpc_status = "REQUEST_TIMEOUT", 408, "DEADLINE_EXCEEDED"


@implementer(IPushProducer, IHalfCloseableProtocol)
class HttpConnection(DirectWriteProtocol):
    """Handles transactions sequentially. Parser callbacks only store state, for `_process_transactions`."""

    def __init__(self, factory: HttpFactory, address: str) -> None:
        self.address = address
        self.is_write_paused = False
        self.is_closing = factory.is_closing
        self._factory = factory
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._target = ""
        self._headers: dict[str, str] = {}
        # Bytes received since the last `on_headers_complete` or `on_body` callback.
        self._unparsed_bytes = 0
        self._incoming: HttpTransaction | None = None
        self._transactions: deque[HttpTransaction] = deque()
        self._handler_result: DirectDeferred[None] | None = None
        self._drain_waiter: Deferred[None] | None = None
        self._is_processing = False
        self._is_reading = True
        self._is_closed = False
        self._is_lingering = False
        self.is_over_limit = False
        # Cached, because TLS renegotiation is disabled.
        self._certificate = b""

    def connectionMade(self) -> None:
        super().connectionMade()
        factory = self._factory
        self.transport.registerProducer(self, True)
        self.is_over_limit = not factory.add_connection(self)
        (factory.linger_timeouts if self.is_over_limit else factory.read_timeouts).restart(self)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        super().connectionLost(reason)
        self._is_closed = True
        self.is_write_paused = False
        self._parser = self._incoming = None
        self._transactions.clear()
        if self._handler_result is not None:
            self._handler_result.cancel()
        self._factory.remove_connection(self)

    def readConnectionLost(self) -> None:
        """Finish the response to a complete request. A FIN does not show whether the client still reads."""
        if self._is_closed:
            return
        # Reading is paused while requests are pipelined, so there is at most one transaction.
        if self._transactions and self._transactions[0].is_received:
            self._transactions[0].keep_alive = False
            self._transactions[0].send_probe()
            self.abort_if_reset()
        else:
            self._close()

    def writeConnectionLost(self) -> None:
        """Never called, because the server does not half-close."""

    def abort_if_reset(self) -> None:
        """The reactor does not watch a socket after its FIN, so poll it for a reset."""
        if self._is_closed:
            return
        if self._get_socket().getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()
        else:
            self._factory.reset_poll_timeouts.restart(self)

    def dataReceived(self, data: bytes) -> None:
        if self._parser is None:
            return
        was_idle = not (self._target or self._transactions)
        self._unparsed_bytes += len(data)
        try:
            self._parse_data(self._parser, data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self._fail_request(MalformedHttp("This is not a valid HTTP/1.1 request"))
        if self._unparsed_bytes > MAX_HEAD_BYTES:
            self._fail_request(
                HeadTooLarge(f"The headers are too large; the limit is {MAX_HEAD_BYTES} bytes")
            )
        # Restart the read timeout at a request's first byte, so that idle time does not count against it.
        if (
            was_idle
            and (self._target or self._incoming)
            and not (self._transactions and self._transactions[0].is_received)
        ):
            self._factory.read_timeouts.restart(self)
        self._process_transactions()

    def on_url(self, fragment: bytes) -> None:
        self._target += fragment.decode("latin-1")

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        if self._incoming is None:  # trailers are ignored
            name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1").rstrip(" \t")
            self._headers[name] = f"{self._headers[name]}, {value}" if name in self._headers else value

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser is None or parser.should_upgrade():
            return
        transaction = self._incoming = HttpTransaction(
            self,
            parser.get_method().decode(),
            self._target,
            self._headers,
            parser.get_http_version(),
            parser.should_keep_alive(),
            self._factory.get_limits().request_bytes,
        )
        self._target, self._headers, self._unparsed_bytes = "", {}, 0
        self._transactions.append(transaction)
        transaction.check_size(int(transaction.headers.get("content-length", 0)))
        if self.is_over_limit:
            transaction.set_error(
                Unavailable("The server has too many connections; try again", retry_after=1)
            )
        if len(self._transactions) > MAX_PIPELINED_REQUESTS:
            error = LimitExceeded(f"Only {MAX_PIPELINED_REQUESTS} requests may be pipelined", retry_after=1)
            transaction.set_error(error)
            raise error  # stops the parser

    def on_body(self, data: bytes) -> None:
        self._unparsed_bytes = 0
        if self._incoming is not None:
            self._incoming.add_body(data)

    def on_message_complete(self) -> None:
        if self._incoming is not None:
            self._incoming.is_received = True
            self._incoming = None
            self._factory.read_timeouts.cancel(self)

    def wait_for_drain(self) -> Deferred[None]:
        self._drain_waiter = Deferred()
        return self._drain_waiter

    def get_peer_certificate(self) -> bytes:
        self._certificate = self._certificate or self._factory.get_peer_certificate(self.transport)
        return self._certificate

    def getsockname(self) -> Any:
        return self._get_socket().getsockname()

    def getpeername(self) -> Any:
        return self._get_socket().getpeername()

    def _get_socket(self) -> Any:
        if self._is_closed:
            raise OSError(errno.ENOTCONN, "the connection is closed")
        return getattr(self.transport, "transport", self.transport).getHandle()  # TLS wraps the TCP transport

    def pauseProducing(self) -> None:
        if not self.is_write_paused:
            self.is_write_paused = True
            self._factory.write_timeouts.restart(self)

    def resumeProducing(self) -> None:
        self.is_write_paused = False
        self._factory.write_timeouts.cancel(self)
        waiter, self._drain_waiter = self._drain_waiter, None
        if waiter is not None:
            waiter.callback(None)

    def stopProducing(self) -> None:
        """`connectionLost` follows."""

    def update_flow_control(self) -> None:
        """Pause reading while pipelined requests or unrequested body bytes are queued. Otherwise resume."""
        first = self._transactions[0] if self._transactions else None
        is_unrequested = first is not None and not (
            first.is_received or first.is_body_requested or first.status
        )
        has_backlog = len(self._transactions) > 1 or (
            first is not None and is_unrequested and first.body_size > MAX_UNREQUESTED_BODY_BYTES
        )
        if has_backlog == self._is_reading and not self._is_closed:
            self._is_reading = not has_backlog
            (self.transport.pauseProducing if has_backlog else self.transport.resumeProducing)()

    def on_read_timeout(self) -> None:
        if self._incoming is None and not self._target:
            self._close()
        else:
            self._fail_request(ReadTimeout("Timed out reading the request (limits.request_deadline)"))
            self._process_transactions()

    def on_authenticated(self) -> None:
        self._factory.unauthenticated.discard(self)

    def is_idle(self) -> bool:
        return not self._transactions and not self._target

    def close_if_idle(self) -> None:
        if self.is_idle():
            self._close()

    def abort(self) -> None:
        self.transport.abortConnection()

    def _parse_data(self, parser: httptools.HttpRequestParser, data: bytes) -> None:
        try:
            parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client sends `Upgrade: h2c` on every request. The parser stops at that header, so the
            # request head is parsed again without it.
            self._headers.pop("upgrade", None)
            lines = [f"{parser.get_method().decode()} {self._target} HTTP/{parser.get_http_version()}"]
            lines += [f"{name}: {value}" for name, value in self._headers.items()]
            self._target, self._headers = "", {}
            self._parser = httptools.HttpRequestParser(self)
            self._parser.feed_data("\r\n".join([*lines, "", ""]).encode("latin-1") + data[upgrade.args[0] :])

    def _fail_request(self, error: A2AError) -> None:
        """Stop parsing this connection, and set `error` on the transaction for the handler to report."""
        if self._incoming is None:
            self._incoming = HttpTransaction(self, "", self._target, {}, "1.1", keep_alive=False)
            self._transactions.append(self._incoming)
        self._incoming.set_error(error)
        self._parser = None
        self._unparsed_bytes = 0

    def _process_transactions(self) -> None:
        if self._is_processing:
            return
        self._is_processing = True
        while self._transactions and not self._is_closed:
            first = self._transactions[0]
            if self._handler_result is None:
                self._handler_result = start_coroutine(self._factory.handler(first))
                self._handler_result.add_consumer(self._on_handler_done)
            if first.is_body_requested:
                first.resume_reader()
            if self._is_closed or not self._handler_result.called or not self._finish_transaction(first):
                break
        self._is_processing = False
        if self._incoming is not None or len(self._transactions) > 1 or not self._is_reading:
            self.update_flow_control()

    def _finish_transaction(self, transaction: HttpTransaction) -> bool:
        """Return whether the connection is ready for its next transaction."""
        if not transaction.is_received:
            if not transaction.keep_alive and not self._is_lingering:
                self._is_lingering = True
                self._factory.read_timeouts.cancel(self)
                self._factory.linger_timeouts.restart(self)
            return False
        self._transactions.popleft()
        self._handler_result = None
        if not transaction.keep_alive:
            self._close()
        elif self.is_closing:
            self._factory.shutdown_grace_timeouts.restart(self)
        elif not self._transactions or not self._transactions[0].is_received:
            self._factory.read_timeouts.restart(self)
        return True

    def _on_handler_done(self, failure: Failure | None) -> None:
        if failure is None:
            self._process_transactions()
        else:
            self._on_handler_failure(failure)

    def _on_handler_failure(self, failure: Failure) -> None:
        if not isinstance(failure.value, CancelledError):
            log.failure("The HTTP handler failed before completing the response", failure=failure)
        release_traceback(failure.value)
        # The traceback's frames reference `failure`. That cycle would retain the transport's buffer.
        failure.tb = None
        if not self._is_closed:
            self._is_closed = True
            self.abort()

    def _close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._parser = None
            self.transport.unregisterProducer()
            self.transport.loseConnection()
            self._factory.write_timeouts.restart(self)  # a client that never reads would keep it open
