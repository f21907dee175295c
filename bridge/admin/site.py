"""The admin listener's site: limits, the Host and origin checks, and the security headers of every route."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from twisted.internet.defer import Deferred
from twisted.protocols.policies import WrappingFactory
from twisted.python.failure import Failure
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Request, Site

from bridge.admin import web
from bridge.admin.errors import Forbidden
from bridge.admin.operators import Operator
from bridge.config.addresses import parse_http_host

MAX_BODY_BYTES = 16 * 1024 * 1024
MAX_CONNECTIONS = 256
IDLE_TIMEOUT = 60

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "scion-a2a-bridge",
}
_TOO_LARGE_RESPONSE = b"HTTP/1.1 413 Content Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class AdminHttpRequest(Request):
    """Twisted reads a whole body before it routes the request, so the size limit applies here."""

    operator: Operator | None = None
    has_metrics_token = False
    _body_bytes = 0

    def handleContentChunk(self, data: bytes) -> None:
        was_too_large = self._body_bytes > MAX_BODY_BYTES
        self._body_bytes += len(data)
        if self._body_bytes <= MAX_BODY_BYTES:
            super().handleContentChunk(data)  # type: ignore[no-untyped-call]
        elif not was_too_large:
            self.channel.write(_TOO_LARGE_RESPONSE)
            self.channel.loseConnection()

    def requestReceived(self, command: bytes, path: bytes, version: bytes) -> None:
        if self._body_bytes <= MAX_BODY_BYTES:
            super().requestReceived(command, path, version)  # type: ignore[no-untyped-call]


class AdminSite(Site):
    noisy = False

    def __init__(self, root: Resource, reactor: Any) -> None:
        super().__init__(  # type: ignore[no-untyped-call]
            root, AdminHttpRequest, timeout=IDLE_TIMEOUT, reactor=reactor, parsePOSTFormSubmission=False
        )

    def log(self, request: Any) -> None:
        """Write no access log, since a login link's query is a secret."""

    def acceptableProtocols(self) -> list[bytes]:
        return [b"http/1.1"]


class LimitedFactory(WrappingFactory):
    """Keeps the admin listener from using up the file descriptors that callers need."""

    noisy = False

    def buildProtocol(self, addr: Any) -> Any:
        return super().buildProtocol(addr) if len(self.protocols) < MAX_CONNECTIONS else None

    def abort_connections(self) -> None:
        for protocol in list(self.protocols):
            protocol.transport.abortConnection()


class RootResource(Resource):
    """Checks and authenticates a request, and then passes it to the resource for its first path segment."""

    isLeaf = True

    def __init__(
        self,
        resources: dict[bytes, Any],
        default_resource: Any,
        external_url: str,
        authenticate: Callable[[Any], Awaitable[None]],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._resources = resources
        self._default_resource = default_resource
        self._external_origin = external_url.lower()
        self._external_host = parse_http_host(external_url)
        self._authenticate = authenticate

    def render(self, request: Any) -> int:
        for name, value in _HEADERS.items():
            request.setHeader(name, value)
        handler = Deferred.fromCoroutine(self._handle_request(request, request.notifyFinish()))
        handler.addErrback(lambda failure: web.describe_failure(failure))
        return NOT_DONE_YET

    async def _handle_request(self, request: Any, finished: Deferred[None]) -> None:
        finished.addErrback(lambda _: None)
        try:
            self._check_host(request)
            self._check_origin(request)
            await self._authenticate(request)
            resource = self._resources.get(next(iter(request.postpath), b""), self._default_resource)
        except Exception:
            body = web.render_json_error(request, Failure())
            if not finished.called:
                request.write(body)
                request.finish()
        else:
            if not finished.called:  # otherwise the client has disconnected
                request.render(resource)

    def _check_host(self, request: Any) -> None:
        """DNS rebinding needs a name that the attacker controls, so any IP address is accepted."""
        host = parse_http_host(f"http://{web.get_header(request, 'Host')}")
        with suppress(ValueError):
            ip_address(host)
            return
        if not host or host not in ("localhost", self._external_host):
            raise Forbidden(
                "The Host header must be localhost, an IP address or the host of admin.external_url"
            )

    def _check_origin(self, request: Any) -> None:
        """A browser sends one of the two headers with each POST. Another client needs the token."""
        site, origin = web.get_header(request, "Sec-Fetch-Site"), web.get_header(request, "Origin").lower()
        if request.method in (b"GET", b"HEAD"):
            # Another site may link to a page, but not load anything.
            is_allowed = (
                site in ("", "none", "same-origin") or web.get_header(request, "Sec-Fetch-Mode") == "navigate"
            )
        elif site:
            is_allowed = site == "same-origin"
        elif origin:
            is_same_host = (
                bool(parse_http_host(origin))
                and urlsplit(origin).netloc == web.get_header(request, "Host").lower()
            )
            is_allowed = is_same_host or origin == self._external_origin
        else:
            is_allowed = not web.get_header(request, "Cookie")
        if not is_allowed:
            raise Forbidden("The request comes from another origin")
