"""The HTTP/1.1 client for the Hub, with keep-alive connections, parsed by llhttp.

It replaces treq, which costs a third of a task's total CPU time.
It stores no cookies, follows no redirects and never retries a POST.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

import httptools
from twisted.internet.defer import Deferred, DeferredSemaphore, maybeDeferred
from twisted.internet.error import ConnectionDone
from twisted.internet.interfaces import IDelayedCall, IProtocolFactory, IReactorTime
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure

from bridge.http.client_request import (
    CLOSE_TIMEOUT,
    MAX_HEAD_BYTES,
    ClientRequest,
    ClientResponse,
    RequestTimeout,
)
from bridge.http.direct_write import DirectWriteProtocol
from bridge.http.endpoints import build_protocol_factory

SWEEP_INTERVAL = 1


class Endpoint(Hashable, Protocol):
    """Equal endpoints share connections. `connect` completes after any TLS handshake."""

    def connect(self, factory: IProtocolFactory, /) -> Deferred[Any]: ...


class HttpPool:
    def __init__(
        self,
        clock: IReactorTime,
        max_idle_per_endpoint: int,
        idle_timeout: float,
        non_retryable_idle_timeout: float = math.inf,
    ) -> None:
        """A non-retryable request reuses only a connection idle for under `non_retryable_idle_timeout`."""
        self.clock = clock
        self._non_retryable_idle_timeout = min(non_retryable_idle_timeout, idle_timeout)
        self._max_idle_per_endpoint = max_idle_per_endpoint
        self._idle_timeout = idle_timeout
        # The time at which each connection became idle, in ascending order.
        self._idle: dict[Endpoint, dict[_Connection, float]] = {}
        self._requests: set[ClientRequest] = set()
        self._sweep_timer: IDelayedCall | None = None

    def send_request(
        self, endpoint: Endpoint, request: ClientRequest, semaphore: DeferredSemaphore | None = None
    ) -> Deferred[ClientResponse]:
        """Fails with `TransportError`. The request's `deadline` includes the wait for `semaphore`."""
        self._requests.add(request)
        request.cleanup_callbacks.append(self._requests.remove)
        if self._sweep_timer is None:
            self._sweep_timer = self.clock.callLater(SWEEP_INTERVAL, self._sweep_expired)
        if semaphore is None:
            self._dispatch_request(endpoint, request)
        else:
            _chain_deferred(
                request, semaphore.acquire(), partial(self._on_semaphore_acquired, endpoint, request)
            )
        return request.result

    def close(self) -> None:
        for request in list(self._requests):
            request.fail("the bridge is stopping")
        self._close_idle_connections(float("inf"))
        if self._sweep_timer is not None:
            self._sweep_timer.cancel()
            self._sweep_timer = None

    def open_connection(self, endpoint: Endpoint, request: ClientRequest) -> None:
        factory = build_protocol_factory(partial(_Connection, self, endpoint))
        _chain_deferred(
            request,
            maybeDeferred(endpoint.connect, factory),
            lambda connection: connection.start_request(request),
        )

    def add_idle_connection(self, endpoint: Endpoint, connection: _Connection) -> None:
        idle = self._idle.setdefault(endpoint, {})
        if len(idle) < self._max_idle_per_endpoint:
            idle[connection] = self.clock.seconds()
        else:
            connection.close()

    def remove_idle_connection(self, endpoint: Endpoint, connection: _Connection) -> None:
        self._idle.get(endpoint, {}).pop(connection, None)

    def _on_semaphore_acquired(
        self, endpoint: Endpoint, request: ClientRequest, semaphore: DeferredSemaphore
    ) -> None:
        request.cleanup_callbacks.append(lambda _: semaphore.release())
        if request.deadline > self.clock.seconds():  # otherwise the sweep times it out, unsent
            self._dispatch_request(endpoint, request)

    def _dispatch_request(self, endpoint: Endpoint, request: ClientRequest) -> None:
        if idle := self._idle.get(endpoint):
            if not request.is_retryable:
                # Rotating through the reusable connections keeps them all reusable for the next burst.
                oldest_allowed = self.clock.seconds() - self._non_retryable_idle_timeout
                for connection, idle_since in idle.items():
                    if idle_since > oldest_allowed:
                        del idle[connection]
                        connection.start_request(request)
                        return
            connection, idle_since = idle.popitem()
            if request.is_retryable and self.clock.seconds() < idle_since + self._idle_timeout:
                connection.start_request(request)
                return
            connection.close()
        self.open_connection(endpoint, request)

    def _sweep_expired(self) -> None:
        """Expire idle connections and overdue requests. One timer covers all deadlines."""
        now = self.clock.seconds()
        self._close_idle_connections(now)
        busy = self._requests or self._idle
        self._sweep_timer = self.clock.callLater(SWEEP_INTERVAL, self._sweep_expired) if busy else None
        for request in [request for request in self._requests if request.deadline <= now]:
            request.finish(RequestTimeout("the request timed out", sent=request.sent))

    def _close_idle_connections(self, now: float) -> None:
        for endpoint, idle in list(self._idle.items()):
            for connection in [key for key, since in idle.items() if since + self._idle_timeout <= now]:
                connection.close()
            if not idle:
                del self._idle[endpoint]


def _chain_deferred(
    request: ClientRequest, deferred: Deferred[Any], on_success: Callable[[Any], object]
) -> None:
    request.cleanup_callbacks.append(lambda _: deferred.cancel())
    deferred.addCallbacks(on_success, lambda failure: request.fail(failure.getErrorMessage(), failure.value))


class _Connection(DirectWriteProtocol):
    """Handles one request at a time. Parser callbacks only store state, which `dataReceived` processes."""

    _headers: dict[str, str]
    # Bytes received since the parser last completed the headers or emitted body data.
    _unparsed_bytes: int

    def __init__(self, pool: HttpPool, endpoint: Endpoint) -> None:
        self._pool = pool
        self._endpoint = endpoint
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        # RFC 9112 allows a recipient to accept a bare LF as a line terminator.
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
        self._request: ClientRequest | None = None
        self._reused = False
        self._closed = False
        self._abort_timer: IDelayedCall | None = None
        self._reset_response_state()

    def start_request(self, request: ClientRequest) -> None:
        if self._closed:
            request.fail("the server closed the connection")
            return
        self._request = request
        request.cleanup_callbacks.append(self._abort_request)
        request.sent = True
        self.write(request.encoded)
        if not request.is_retryable:
            request.encoded = b""

    def close(self) -> None:
        if not self._closed:
            self._mark_closed()
            self._abort_timer = self._pool.clock.callLater(CLOSE_TIMEOUT, self.transport.abortConnection)
            self.transport.loseConnection()

    def dataReceived(self, data: bytes) -> None:
        request = self._request
        if request is None:
            self.close()
            return
        self._unparsed_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not self._complete:
                request.fail("the response is not HTTP", error)
                return
            self._keep_alive = False
        if self._status and not request.status:
            request.status, request.headers = self._status, self._headers
            request.on_response_start()
        if self._body:
            body, self._unparsed_bytes = b"".join(self._body), 0
            self._body.clear()
            if not request.is_finished:
                request.on_body_data(body)
        if self._complete and not request.is_finished:
            self._finish_request(request)
        elif self._unparsed_bytes > MAX_HEAD_BYTES:
            request.fail(f"the response headers are too large: they are over {MAX_HEAD_BYTES} bytes")

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        super().connectionLost(reason)
        request = self._request
        self._mark_closed()
        del self._parser  # breaks a reference cycle
        if self._abort_timer is not None and self._abort_timer.active():
            self._abort_timer.cancel()
        if request is None:
            return
        if self._status:
            chunked = self._headers.get("transfer-encoding", "").lower().endswith("chunked")
            if chunked or "content-length" in self._headers or not reason.check(ConnectionDone):
                request.fail("the response was truncated", reason.value)
            else:
                request.finish()
        elif self._reused and request.is_retryable and not self._unparsed_bytes:
            # The server closed the idle connection while it was being reused, so retry on a new one.
            self._pool.open_connection(self._endpoint, request)
        else:
            request.fail(reason.getErrorMessage(), reason.value)

    def on_message_begin(self) -> None:
        if self._complete:
            raise httptools.HttpParserError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # trailers are ignored
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").rstrip(" \t")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:  # 1xx: the final response follows
            self._headers = {}
        else:
            self._status, self._keep_alive, self._unparsed_bytes = status, self._parser.should_keep_alive(), 0

    def on_message_complete(self) -> None:
        self._complete = bool(self._status)

    def _reset_response_state(self) -> None:
        self._status, self._headers, self._unparsed_bytes = 0, {}, 0
        self._complete = self._keep_alive = False

    def _finish_request(self, request: ClientRequest) -> None:
        self._request = None
        if self._keep_alive:
            self._reused = True
            self._reset_response_state()
            self._pool.add_idle_connection(self._endpoint, self)
        else:
            self.close()
        request.finish()

    def _abort_request(self, request: ClientRequest) -> None:
        if self._request is request:
            self._mark_closed()
            self.transport.abortConnection()

    def _mark_closed(self) -> None:
        self._closed, self._request = True, None
        self._pool.remove_idle_connection(self._endpoint, self)
