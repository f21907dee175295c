"""Sends one POST to a webhook's validated address, with a timeout and no redirects."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from twisted.internet import error as network_errors
lazy from OpenSSL import SSL

from bridge.http.client_request import TransportError
from bridge.http.endpoints import EndpointFactory
from bridge.http.proxies import ProxyError
from bridge.push.guard import AddressGuard, NoPublicAddress, Target
from bridge.push.limiter import MAX_POSTS_PER_HOST
from bridge.scheduling.coroutines import run_with_timeout
lazy from bridge.http.treq_client import HttpExchange, TreqClient

REQUEST_TIMEOUT = 10
MAX_RESPONSE_BYTES = 64 * 1024
# Servers close idle connections after as little as 2 s, and a POST that races with the close fails.
IDLE_TIMEOUT = 1
_RETRYABLE_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
# Statuses that do not depend on the request body. A proxy or tunnel returns them while its upstream is down.
_ENDPOINT_DOWN_STATUSES = frozenset({*range(300, 400), 401, 404, 429, 502, 503, 504, *range(520, 600)})


class DeliveryFailure(NamedTuple):
    """The cause of a failed delivery attempt."""

    # A low-cardinality metric label value.
    reason: str
    # For logs. It contains no text from the receiver.
    detail: str
    retry: bool = True
    retry_after: int = 0
    # The failure is independent of the event, so any other event would also fail.
    is_endpoint_down: bool = False
    # No redelivery round can succeed.
    is_permanent: bool = False


class WebhookSender:
    def __init__(
        self, reactor: Any, guard: AddressGuard, create_tls_options: Callable[[str], Any] | None = None
    ) -> None:
        self._reactor = reactor
        self._guard = guard
        self._endpoint_factory = EndpointFactory(reactor, create_tls_options, guard.resolve_host)
        self._client: TreqClient | None = None
        self._allowed_networks = guard.allowed_networks

    async def post_event(
        self, target: Target, headers: Mapping[str, str], body: bytes
    ) -> DeliveryFailure | None:
        exchange = self._get_client().start_request("POST", target.url, headers, body)
        try:
            await run_with_timeout(self._reactor, REQUEST_TIMEOUT, _discard_response_body(exchange))
        except (TransportError, TimeoutError) as error:
            if exchange.response is None:
                return _classify_error(error)._replace(is_endpoint_down=not exchange.sent)
        assert exchange.response is not None
        status = exchange.response.status
        if HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            return None
        retry_after = exchange.response.get_header("retry-after")
        retry = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _RETRYABLE_STATUSES
        return DeliveryFailure(
            "status",
            f"HTTP {status}",
            retry,
            int(retry_after[:9]) if retry_after.isdecimal() else 0,
            is_endpoint_down=status in _ENDPOINT_DOWN_STATUSES,
            is_permanent=status == HTTPStatus.GONE,
        )

    def _get_client(self) -> TreqClient:
        """Replace the client when `push.allow_networks` changes, so that its connections are not reused."""
        if self._client is None or self._allowed_networks != self._guard.allowed_networks:
            self._allowed_networks = self._guard.allowed_networks
            self._client = TreqClient(self._endpoint_factory, self._reactor, MAX_POSTS_PER_HOST, IDLE_TIMEOUT)
        return self._client


async def _discard_response_body(exchange: HttpExchange) -> None:
    """Read up to `MAX_RESPONSE_BYTES`, so that the connection can be reused."""
    response = await exchange
    await response.read_body(MAX_RESPONSE_BYTES)


def _classify_error(failure: TransportError | TimeoutError) -> DeliveryFailure:
    if isinstance(failure, TimeoutError):
        return DeliveryFailure("timeout", f"no answer in {REQUEST_TIMEOUT} s")
    if isinstance(failure.error, NoPublicAddress):
        return DeliveryFailure("address", str(failure))
    if isinstance(failure.error, ProxyError | TransportError):
        return DeliveryFailure("connection", str(failure))
    return DeliveryFailure("connection", _describe_connection_error(failure.error))


def _describe_connection_error(error: BaseException | None) -> str:
    """Use only the type of `error`, since its message can contain the URL or the receiver's text."""
    for error_type, cause in (
        (network_errors.ConnectionRefusedError, "connection refused"),
        (network_errors.DNSLookupError, "DNS lookup failed"),
        (network_errors.NoRouteError, "no route to host"),
        (network_errors.TimeoutError | network_errors.TCPTimedOutError, "connection timed out"),
        (network_errors.ConnectionClosed, "connection closed before a response"),
        (SSL.Error, "TLS handshake or certificate verification failed"),
    ):
        if isinstance(error, error_type):
            return cause
    return f"connection failed ({type(error).__name__})"
