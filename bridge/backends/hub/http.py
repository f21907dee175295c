"""The Hub backend's HTTP transport: single requests and server-sent event streams."""

from collections.abc import Callable
from typing import Any, Protocol
from urllib.parse import urlsplit

from msgspec import Struct
from twisted.internet.defer import Deferred, DeferredSemaphore, succeed

from bridge.backends.hub.transport_token import TransportToken, load_transport_token
from bridge.http.client_request import DEFAULT_HEADERS, BufferedRequest, ClientRequest, ClientResponse
from bridge.http.endpoints import EndpointFactory
from bridge.http.origin import Origin
from bridge.http.pool import HttpPool
from bridge.http.sse_parser import SseParser
lazy from bridge.http.treq_client import fetch_trusted_document

MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_EVENT_BYTES = 4 * 1024 * 1024
MAX_IDLE_CONNECTIONS = 256
IDLE_CONNECTION_TIMEOUT = 15
# A POST on a connection that is closing has an unknown outcome, and a proxy's idle timeout can be 1 s.
POST_IDLE_TIMEOUT = 0.5
# The Hub sends a heartbeat every 30 s.
STREAM_IDLE_TIMEOUT = 75
DOCUMENT_TIMEOUT = 10


class Body(Struct, frozen=True, gc=False):
    data: bytes
    media_type: str = "application/json"


class Http(Protocol):
    """Paths start at /api/. Requests and streams fail with `TransportError`, and can be cancelled."""

    def send_request(
        self, method: str, path: str, token: str, body: Body | None, timeout: float, trace: str = ""
    ) -> Deferred[ClientResponse]: ...

    def stream_events(
        self, path: str, token: str, on_open: Callable[[], None], on_data: Callable[[bytes], None]
    ) -> Deferred[ClientResponse]:
        """Call `on_data` for each server-sent event. The result fires when the stream is rejected or ends."""

    def close(self) -> Deferred[Any]: ...


class _EventStreamRequest(ClientRequest):
    def __init__(
        self,
        target: str,
        headers: dict[str, str],
        clock: Any,
        on_open: Callable[[], None],
        on_data: Callable[[bytes], None],
    ) -> None:
        super().__init__("GET", target, headers, None, clock.seconds() + STREAM_IDLE_TIMEOUT)
        self._clock = clock
        self._on_open = on_open
        self._on_data = on_data
        self._parser = SseParser()

    def on_response_start(self) -> None:
        if self.status == 200 and self.headers.get("content-type", "").startswith("text/event-stream"):
            self._on_open()

    def on_body_data(self, data: bytes) -> None:
        self.deadline = self._clock.seconds() + STREAM_IDLE_TIMEOUT
        if self.status == 200:
            for _, event_data in self._parser.feed(data):
                self._on_data(event_data)
        else:
            self.body += data
        if len(self.body) + len(self._parser.pending_data) > MAX_EVENT_BYTES:
            self.fail("an event is too large")


class PooledHttp:
    def __init__(self, reactor: Any, endpoint: str, concurrent_reads: int) -> None:
        self._reactor = reactor
        url = urlsplit(endpoint.rstrip("/"))
        origin = Origin.from_parts(url)
        # Requests carry tokens, so they use a proxy only inside TLS.
        self._endpoint = EndpointFactory(reactor, allow_cleartext_proxy=False).create_endpoint(origin)
        self._common_headers = {"Host": origin.host_header, **DEFAULT_HEADERS}
        self._prefix = url.path
        self._pool = HttpPool(reactor, MAX_IDLE_CONNECTIONS, IDLE_CONNECTION_TIMEOUT, POST_IDLE_TIMEOUT)
        self._transport_token = load_transport_token(reactor)
        self._read_semaphore = DeferredSemaphore(concurrent_reads)

    def send_request(
        self, method: str, path: str, token: str, body: Body | None, timeout: float, trace: str = ""
    ) -> Deferred[ClientResponse]:
        headers = self._build_headers(token)
        if trace:
            headers["traceparent"] = trace
        if body is not None:
            headers["Content-Type"] = body.media_type
        deadline = self._reactor.seconds() + timeout
        data = body.data if body else None
        return self._submit_request(
            headers,
            lambda headers: BufferedRequest(
                method, self._prefix + path, headers, data, deadline, MAX_BODY_BYTES
            ),
            self._read_semaphore if method == "GET" else None,
        )

    def stream_events(
        self, path: str, token: str, on_open: Callable[[], None], on_data: Callable[[bytes], None]
    ) -> Deferred[ClientResponse]:
        return self._submit_request(
            self._build_headers(token) | {"Accept": "text/event-stream"},
            lambda headers: _EventStreamRequest(
                self._prefix + path, headers, self._reactor, on_open, on_data
            ),
        )

    def close(self) -> Deferred[Any]:
        self._pool.close()
        return succeed(None)

    def _submit_request(
        self,
        headers: dict[str, str],
        build_request: Callable[[dict[str, str]], ClientRequest],
        semaphore: DeferredSemaphore | None = None,
    ) -> Deferred[ClientResponse]:
        if self._transport_token is None:
            return self._pool.send_request(self._endpoint, build_request(headers), semaphore)

        async def send_with_token(transport_token: TransportToken) -> ClientResponse:
            request = build_request(await transport_token.get_headers() | headers)
            return await self._pool.send_request(self._endpoint, request, semaphore)

        return Deferred.fromCoroutine(send_with_token(self._transport_token))

    def _build_headers(self, token: str) -> dict[str, str]:
        headers = self._common_headers.copy()
        if token:
            headers["Authorization"] = "Bearer " + token
        return headers


async def fetch_hub_document(
    reactor: Any, endpoint: str, transport_token: TransportToken, path: str
) -> bytes:
    """GET a public document with no Hub credential. Raises `TransportError`."""
    headers = await transport_token.get_headers()
    return await fetch_trusted_document(reactor, endpoint.rstrip("/") + path, DOCUMENT_TIMEOUT, headers)
