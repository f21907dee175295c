"""The HTTP client for other agents, issuers, webhooks and key sets. It keeps no cookies, follows no
redirects and never retries a POST.
"""

from collections.abc import Generator, Iterator, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlsplit

from treq.client import HTTPClient
from treq.cookies import IndexableCookieJar
from twisted.internet.defer import CancelledError, Deferred, succeed
from twisted.internet.error import ConnectingCancelledError
from twisted.internet.interfaces import IReactorTime
from twisted.python.url import URL
from twisted.web.client import Request, ResponseNeverReceived  # type: ignore[attr-defined]
from twisted.web.http_headers import Headers
from twisted.web.iweb import IAgent, IBodyProducer
from zope.interface import implementer
lazy from OpenSSL import SSL
lazy from service_identity import VerificationError

from bridge.http.client_connection import ConnectionPool
from bridge.http.client_request import DEFAULT_HEADERS, RequestTimeout, TransportError
from bridge.http.endpoints import EndpointFactory
from bridge.http.origin import Origin
from bridge.http.proxies import ProxyError
from bridge.http.response_stream import ResponseStream
from bridge.http.url_cache import cache_url_parser
from bridge.scheduling.coroutines import run_with_timeout
from bridge.scheduling.deferreds import start_coroutine

# The size limit of a card, key set, metadata document or token response.
MAX_DOCUMENT_BYTES = 1024 * 1024
_SAFE_URL_CHARACTERS = "/?%:@!$&'()*+,;=[]"


async def fetch_trusted_document(
    reactor: Any, url: str, timeout: float, headers: Mapping[str, str] = frozendict()
) -> bytes:
    """GET a key set or metadata document, never in cleartext through a proxy. Raises `TransportError`."""
    client = TreqClient(EndpointFactory(reactor, allow_cleartext_proxy=False), reactor)

    async def fetch_body() -> bytes:
        response = await client.start_request("GET", url, headers)
        if response.status != HTTPStatus.OK:
            response.abort()
            raise TransportError(f"HTTP {response.status}", sent=True)
        return await response.read_body(MAX_DOCUMENT_BYTES)

    try:
        return await run_with_timeout(reactor, timeout, fetch_body())
    except TimeoutError:
        raise RequestTimeout(f"the request timed out after {timeout:g} s", sent=True) from None


class TreqClient:
    def __init__(
        self,
        endpoint_factory: EndpointFactory,
        clock: IReactorTime,
        max_idle_per_origin: int = 0,
        idle_timeout: float = 0,
    ) -> None:
        self._endpoint_factory = endpoint_factory
        self._pool = ConnectionPool(clock, max_idle_per_origin, idle_timeout)

    def start_request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> HttpExchange:
        """Await the result for the response headers, then read or abort the body.

        Run both steps in one `run_with_timeout`: treq's own timeout stops at the response headers.
        """
        return HttpExchange(self._endpoint_factory, self._pool, method, url, headers, body)

    async def close(self) -> None:
        await self._pool.closeCachedConnections()  # type: ignore[no-untyped-call]


@implementer(IAgent)
class HttpExchange:
    """One request, and the agent through which treq sends it. Awaiting it raises `TransportError`."""

    def __init__(
        self,
        endpoint_factory: EndpointFactory,
        pool: ConnectionPool,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
    ) -> None:
        self._endpoint_factory, self._pool = endpoint_factory, pool
        self._method, self._url, self._headers, self._body = method, url, headers, body
        # Whether the server may have received the request.
        self.sent = False
        # None until the response headers are received.
        self.response: ResponseStream | None = None

    def __await__(self) -> Generator[Any, Any, ResponseStream]:
        return self._send_request().__await__()

    def request(self, method: bytes, uri: bytes, headers: Any = None, bodyProducer: Any = None) -> Any:
        return start_coroutine(self._send_to_endpoint(method, uri, headers, bodyProducer))

    async def _send_request(self) -> ResponseStream:
        try:
            self._parsed_url = _parse_url(self._url)
            await HTTPClient(self, _NO_COOKIES, _BytesProducer).request(
                self._method,
                self._parsed_url,
                cookies=_NO_COOKIES,
                data=self._body,
                allow_redirects=False,
                unbuffered=True,
                reactor=self._endpoint_factory.reactor,
            )
        except Exception as wrapped_error:
            error = _unwrap_error(wrapped_error)
            if isinstance(error, CancelledError | ConnectingCancelledError):
                raise CancelledError from None
            raise TransportError(_describe_error(error), sent=self.sent, error=error) from None
        assert self.response is not None
        return self.response

    async def _send_to_endpoint(self, method: bytes, uri: bytes, treq_headers: Headers, body: Any) -> Any:
        url = self._parsed_url
        endpoint: Any = self._endpoint_factory.create_endpoint(url.origin)
        proxy = endpoint.get_forwarding_proxy()
        # The caller's headers are added here, because treq would copy them and append to Accept-Encoding.
        headers = Headers()
        for name, value in {"Host": url.host_header, **DEFAULT_HEADERS, **self._headers}.items():
            headers.setRawHeaders(name, [value])
        for raw_name, values in treq_headers.getAllRawHeaders():
            if not headers.hasHeader(raw_name):
                headers.setRawHeaders(raw_name, values)
        if proxy and proxy.authorization:
            headers.setRawHeaders("Proxy-Authorization", [proxy.authorization])
        target = uri if proxy else url.target.encode()
        request = Request(method, target, headers, body, self._pool.persistent)
        while True:
            connection: Any = await self._pool.getConnection(url.origin, endpoint)
            self.sent = True
            try:
                raw_response = await connection.request(request)
                break
            except ResponseNeverReceived as error:
                # The server can close an idle connection while it is being reused.
                is_cancelled = isinstance(_unwrap_error(error), CancelledError)
                if is_cancelled or method != b"GET" or connection.request_count == 1:
                    raise
        abort = partial(connection.abort_request, connection.request_count)
        response = ResponseStream(raw_response, abort, self._endpoint_factory.reactor)
        if proxy and response.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            response.abort()
            self.sent = False
            raise ProxyError(f"{proxy} answered with HTTP {response.status}")
        self.response = response
        return raw_response


class _VerbatimUrl(URL):
    """An ASCII URL that treq must not encode again, which would alter queries and reject IPv6 hosts."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.origin, parts = Origin.from_url(url), urlsplit(url)
        self.host_header = self.origin.host_header
        self.target = quote((parts.path or "/") + (parts.query and "?" + parts.query), _SAFE_URL_CHARACTERS)
        # Rebuild the URL from the origin, so that a proxy cannot parse a different host from it.
        self._text = f"{self.origin}{self.target}"

    def to_uri(self) -> URL:
        return self

    def to_text(self, with_password: bool = False) -> str:
        return self._text


# Every event of a task is sent to the same URL.
_parse_url = cache_url_parser(_VerbatimUrl)


class _EmptyCookieJar(IndexableCookieJar):
    """Stores and sends nothing, so that all requests can share it."""

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def add_cookie_header(self, request: object) -> None:
        pass

    def extract_cookies(self, response: object, request: object) -> None:
        pass


_NO_COOKIES = _EmptyCookieJar()


@implementer(IBodyProducer)
class _BytesProducer:
    """Writes the body with the headers. treq's default producer writes it in later reactor iterations."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self.length = len(body)

    def startProducing(self, consumer: Any) -> Deferred[None]:
        consumer.write(self._body)
        return succeed(None)

    def pauseProducing(self) -> None:
        pass

    resumeProducing = stopProducing = pauseProducing


def _unwrap_error(error: BaseException) -> BaseException:
    while reasons := getattr(error, "reasons", None):
        error = reasons[0].value
    return error


def _describe_error(error: BaseException) -> str:
    if isinstance(error, SSL.Error) and error.args and isinstance(error.args[0], list):
        return "TLS failed: " + ", ".join(entry[-1] for entry in error.args[0])
    if isinstance(error, VerificationError):
        return "TLS failed: the certificate is for another host"
    return str(error) or type(error).__name__
