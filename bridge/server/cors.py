"""CORS headers for `bridge.cors_origins`, and Origin and Host checks for a server without authentication."""

from functools import lru_cache
from urllib.parse import urlsplit

from bridge.auth.authenticator import Authenticator
from bridge.config.addresses import is_loopback
from bridge.config.snapshot import Snapshot
from bridge.http.server_transaction import HttpTransaction
from bridge.protocol.errors import PermissionDenied

_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST, DELETE",
    "Access-Control-Allow-Headers": "Authorization, X-API-Key, Content-Type, A2A-Version, A2A-Extensions, "
    "X-A2A-Extensions, Last-Event-ID, If-None-Match, Cache-Control, X-Request-ID, traceparent, tracestate, "
    "MCP-Protocol-Version, Mcp-Method, Mcp-Name",
    "Access-Control-Max-Age": "600",
}
_EXPOSED_HEADERS = "A2A-Extensions, X-A2A-Extensions, ETag, Retry-After, WWW-Authenticate, X-Request-ID"


def is_anonymous_server(authenticator: Authenticator, snapshot: Snapshot) -> bool:
    """Return whether no credential is required.

    A client certificate does not count, because a browser sends it for any origin.
    """
    return not authenticator.build_security(snapshot).schemes


class CorsPolicy:
    def __init__(self, authenticator: Authenticator, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        settings = snapshot.bridge
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_origins}
        self._is_anonymous = is_anonymous_server(authenticator, snapshot)
        self._checks_host = self._is_anonymous and is_loopback(_parse_host(settings.listen_address))
        self._public_host = urlsplit(settings.external_url).hostname

    def apply_policy(self, transaction: HttpTransaction) -> bool:
        """Add CORS headers. Return whether this is a preflight request. Raises `PermissionDenied`."""
        if self._checks_host:
            # DNS rebinding: a site can resolve its own host name to 127.0.0.1 and become same-origin.
            host = _parse_host(transaction.headers.get("host", "localhost"))
            if host != self._public_host and not is_loopback(host):
                raise PermissionDenied(
                    "This server has no authentication, so Host must be loopback or match bridge.external_url"
                )
        headers = transaction.response_headers
        if self._origins:
            headers["Vary"] = "Origin"
        origin = transaction.headers.get("origin")
        if origin is None:
            return False
        if origin.lower() not in self._origins and "*" not in self._origins:
            if self._is_anonymous:
                raise PermissionDenied("The Origin header is not listed in bridge.cors_origins")
            return False
        headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else origin
        headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
        if transaction.method == "OPTIONS":
            headers |= _PREFLIGHT_HEADERS
        return transaction.method == "OPTIONS"


@lru_cache(maxsize=16)
def _parse_host(authority: str) -> str:
    try:
        return urlsplit("//" + authority).hostname or ""
    except ValueError:
        return ""
