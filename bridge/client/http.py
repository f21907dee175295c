"""The client's HTTP requests, with its size limits, timeouts, redirect policy and errors."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urljoin, urlsplit

from twisted.internet.defer import CancelledError
from twisted.internet.interfaces import IReactorTime
from twisted.web.http_headers import Headers

from bridge.client.errors import Dropped, NoResponse, Unreachable
from bridge.client.origins import CredentialOrigins, Origin, format_origin_error
from bridge.client.tls import ClientTls
from bridge.http.client_request import ResponseTooLarge, TransportError
from bridge.http.endpoints import EndpointFactory
from bridge.http.response_stream import ResponseStream
from bridge.http.sse_parser import SseParser
from bridge.http.treq_client import MAX_DOCUMENT_BYTES, TreqClient
from bridge.protocol import wire
from bridge.protocol.errors import A2AError, InvalidAgentResponse
from bridge.scheduling.coroutines import run_with_timeout

# The timeout for cards, key sets, issuer metadata and token responses.
DOCUMENT_TIMEOUT = 30
# Timeout of a complete response, and idle timeout of a stream, in seconds.
CALL_TIMEOUT = 300
# Size limit of one response or stream. A full Claude Code outbox is 120 MiB in base64.
MAX_REPLY_BYTES = 160 * 1024 * 1024
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 4_000_000
MAX_REDIRECTS = 5
# Below the 5 s keep-alive timeout of Node and uvicorn, because a POST on a closing connection is not retried.
_IDLE_CONNECTION_TIMEOUT = 3
_MAX_IDLE_CONNECTIONS = 2
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_EMPTY_MAPPING: Mapping[str, str] = frozendict()


class Request(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str] = _EMPTY_MAPPING
    # Separate from `url`, which appears in error messages, because the query can contain an API key.
    query: Mapping[str, str] = _EMPTY_MAPPING
    body: bytes | None = None
    # False for a response that a proxy must not be able to replace, such as a key set.
    allow_cleartext_proxy: bool = True


class Response(NamedTuple):
    url: str
    code: int
    headers: Headers
    body: bytes

    def get_header(self, name: str) -> str:
        values = self.headers.getRawHeaders(name.encode(), [])
        return b", ".join(values).decode(errors="replace")

    @property
    def redirect_url(self) -> str:
        return self.get_header("location") if self.code in _REDIRECTS else ""

    @property
    def is_stream(self) -> bool:
        return self.code == 200 and self.get_header("content-type").lower().startswith("text/event-stream")


def decode_json[T](body: bytes, value_type: type[T], description: str) -> T:
    try:
        return wire.convert_value(
            wire.decode_json(body, max_depth=MAX_JSON_DEPTH, max_values=MAX_JSON_VALUES), value_type
        )
    except A2AError as error:
        raise InvalidAgentResponse(f"{description} cannot be read. {error.message}") from None


def parse_peer_origin(url: str, description: str) -> Origin:
    try:
        return Origin.from_url(url)
    except ValueError as error:
        raise InvalidAgentResponse(f"{description} {url!r} cannot be used: {error}") from None


def build_size_error(origin: Origin, limit: int) -> InvalidAgentResponse:
    return InvalidAgentResponse(f"The reply from {origin} is larger than {limit >> 20} MiB")


class HttpClient:
    def __init__(
        self, reactor: Any, clock: IReactorTime, tls: ClientTls, certificate_origins: CredentialOrigins | None
    ) -> None:
        """`certificate_origins` is None when there is no client certificate."""
        self._clock = clock
        self._certificate_origins = certificate_origins
        # Separate pools, so that a connection with the client certificate is not reused for other requests.
        self._clients = {
            (use_certificate, allow_cleartext_proxy): TreqClient(
                EndpointFactory(
                    reactor,
                    partial(tls.build_connection_creator, use_certificate=use_certificate),
                    allow_cleartext_proxy=allow_cleartext_proxy,
                ),
                reactor,
                _MAX_IDLE_CONNECTIONS,
                _IDLE_CONNECTION_TIMEOUT,
            )
            for use_certificate, allow_cleartext_proxy in product((False, True), repeat=2)
        }

    async def fetch_document(self, request: Request) -> Response:
        """Fetch at most MAX_DOCUMENT_BYTES. A GET follows redirects, without any credentials."""
        response = await self._fetch_with_limits(request, MAX_DOCUMENT_BYTES, DOCUMENT_TIMEOUT)
        for _ in range(MAX_REDIRECTS):
            if request.method != "GET" or not response.redirect_url:
                break
            try:
                target = urljoin(response.url, response.redirect_url)
            except ValueError:
                target = response.redirect_url
            if (
                Origin.from_url(response.url).is_secure
                > parse_peer_origin(target, "The redirect to").is_secure
            ):
                raise InvalidAgentResponse(f"{response.url} redirects to plain HTTP")
            target = _remove_query_fields(target, request.query)
            response = await self._fetch_with_limits(
                Request("GET", target, allow_cleartext_proxy=request.allow_cleartext_proxy),
                MAX_DOCUMENT_BYTES,
                DOCUMENT_TIMEOUT,
                False,
            )
        return response

    async def send_request(self, request: Request, timeout: float | None = CALL_TIMEOUT) -> Response:
        return await self._fetch_with_limits(request, MAX_REPLY_BYTES, timeout)

    async def stream_events(self, request: Request, on_event: Callable[[str, bytes], bool]) -> Response:
        """Call `on_event(id, data)` per SSE event until it returns True. A non-SSE body is buffered."""
        origin = Origin.from_url(request.url)
        # Compression middleware buffers events.
        request = request._replace(headers={**request.headers, "Accept-Encoding": "identity"})
        try:
            response, body = await run_with_timeout(
                self._clock, CALL_TIMEOUT, self._start_request(request, True)
            )
        except TimeoutError:
            raise NoResponse(f"{origin} did not answer within {CALL_TIMEOUT} s") from None
        if not response.is_stream:
            chunks: list[bytes] = []
            await self._read_stream(origin, body, chunks.append)
            return response._replace(body=b"".join(chunks))
        parser = SseParser()
        await self._read_stream(origin, body, lambda data: any(on_event(*e) for e in parser.feed(data)))
        return response

    def can_send_certificate(self, origin: Origin) -> bool:
        allowed_origins = self._certificate_origins
        return origin.is_secure and allowed_origins is not None and allowed_origins.is_allowed("tls", origin)

    def build_unreachable_error(self, origin: Origin, cause: str, *, sent: bool = False) -> Unreachable:
        """Build the error, with a hint if the client certificate was withheld: servers often just close."""
        is_withheld = origin.is_secure and self._certificate_origins and not self.can_send_certificate(origin)
        hint = f". {format_origin_error('tls', [origin])}" if is_withheld else ""
        return (NoResponse if sent else Unreachable)(f"No answer from {origin}: {cause.rstrip('.')}{hint}")

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    async def _fetch_with_limits(
        self, request: Request, limit: int, timeout: float | None, first_hop: bool = True
    ) -> Response:
        async def fetch_response() -> Response:
            response, body = await self._start_request(request, first_hop)
            with _convert_read_errors(Origin.from_url(request.url), limit):
                return response._replace(body=await body.read_body(limit))

        try:
            return await run_with_timeout(self._clock, timeout, fetch_response())
        except TimeoutError:
            raise NoResponse(f"{Origin.from_url(request.url)} did not answer within {timeout} s") from None

    async def _start_request(self, request: Request, first_hop: bool) -> tuple[Response, ResponseStream]:
        origin, parts = Origin.from_url(request.url), urlsplit(request.url)
        url = parts._replace(query="&".join(filter(None, [parts.query, urlencode(request.query)]))).geturl()
        client = self._clients[first_hop and self.can_send_certificate(origin), request.allow_cleartext_proxy]
        try:
            body = await client.start_request(request.method, url, request.headers, request.body)
        except TransportError as failure:
            if isinstance(failure.error, A2AError):  # the TLS options are invalid
                raise failure.error from None
            raise self.build_unreachable_error(origin, str(failure), sent=failure.sent) from None
        return Response(request.url, body.status, body.headers, b""), body

    async def _read_stream(
        self, origin: Origin, body: ResponseStream, consume: Callable[[bytes], object]
    ) -> None:
        """Pass body chunks to `consume` until it returns True. The idle timeout is `CALL_TIMEOUT`."""

        def on_chunk(data: bytes) -> object:
            idle_timer.reset(CALL_TIMEOUT)
            return consume(data)

        idle_timer = self._clock.callLater(CALL_TIMEOUT, lambda: reading.cancel())
        reading = body.read_chunks(MAX_REPLY_BYTES, on_chunk)
        try:
            with _convert_read_errors(origin, MAX_REPLY_BYTES):
                await reading
        except CancelledError:
            if idle_timer.active():
                raise
            raise Dropped(f"{origin} sent no data for {CALL_TIMEOUT} s") from None
        finally:
            if idle_timer.active():
                idle_timer.cancel()


@contextmanager
def _convert_read_errors(origin: Origin, limit: int) -> Iterator[None]:
    try:
        yield
    except ResponseTooLarge:
        raise build_size_error(origin, limit) from None
    except TransportError as error:
        raise Dropped(f"The connection to {origin} broke mid-reply: {error}") from None


def _remove_query_fields(url: str, names: Container[str]) -> str:
    """Remove the query parameters `names` from `url`. A redirect can echo the query, including an API key."""
    parts = urlsplit(url)
    fields = [field for field in parts.query.split("&") if unquote(field.partition("=")[0]) not in names]
    return parts._replace(query="&".join(fields)).geturl()
