"""Routes that Hubs call: the scheduled sweep, and the OIDC proxy for a Hub behind IAP or Cloud Run."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from cachetools import TLRUCache
from msgspec import json
from twisted.internet.interfaces import IReactorTime

from bridge.auth.card_schemes import OPENID_PATH
from bridge.auth.jwts import HubJwtVerifier
from bridge.http.client_request import TransportError
from bridge.http.server_transaction import HttpTransaction
from bridge.protocol.errors import PermissionDenied, Unauthenticated, Unavailable
from bridge.scheduling.clock import get_wall_time
from bridge.scheduling.single_flight import SingleFlight
from bridge.scheduling.throttled_warning import ThrottledWarning
from bridge.server.gateway import Gateway
from bridge.server.http_bindings import JSON, MethodNotAllowed
from bridge.server.publisher import JWKS_PATH
from bridge.server.request_context import RequestContext

SWEEP_PATH = "/internal/sweep"
# The Hub's keys and the card's key never share a key set: each would then be trusted in the other's role.
HUB_JWKS_PATH = "/.well-known/hub-jwks.json"
DOCUMENT_TTL = 300
# Bounds the rate at which unauthenticated callers can cause requests to a Hub that returns errors.
FAILURE_TTL = 5

# Takes a path below `hub.endpoint` and returns the response body. Raises `TransportError`.
FetchHubDocument = Callable[[str], Awaitable[bytes]]


class HubRoutes:
    def __init__(
        self,
        gateway: Gateway,
        clock: IReactorTime,
        signing_key: bytes | None,
        fetch_hub_document: FetchHubDocument | None,
    ) -> None:
        """The OIDC proxy is enabled if `fetch_hub_document` is set."""
        self._gateway = gateway
        self._clock = clock
        self._signing_key = signing_key
        self._verifier = HubJwtVerifier()
        self._jwks_path = JWKS_PATH if gateway.cards.jwks is None else HUB_JWKS_PATH
        self._documents = DocumentCache(clock, fetch_hub_document) if fetch_hub_document else None
        self.paths = {SWEEP_PATH}
        if self._documents:
            self.paths |= {OPENID_PATH, HUB_JWKS_PATH, self._jwks_path}

    async def serve_request(self, transaction: HttpTransaction, context: RequestContext, path: str) -> None:
        """`path` is one of `paths`."""
        allowed_methods = ["POST"] if path == SWEEP_PATH else ["GET", "HEAD"]
        if transaction.method not in allowed_methods:
            raise MethodNotAllowed.from_transaction(transaction, allowed_methods)
        if path == SWEEP_PATH:
            # Periodic jobs expire tasks and delete old events, so the request needs no action.
            self._authenticate_scheduler(context.credentials.bearer)
            await transaction.send_response(200, JSON, b'{"status":"ok"}')
        else:
            self._gateway.authenticator.check_address_rate_limit(context.snapshot, context.credentials)
            await self._serve_document(transaction, path, context.snapshot.bridge.external_url)

    def _authenticate_scheduler(self, token: bytes) -> None:
        if self._signing_key is None:
            raise Unavailable("The sweep needs hub.signing_key or hub.signing_key_secret")
        caller = self._verifier.authenticate_token(token, self._signing_key, get_wall_time(self._clock))
        if caller is None or caller.hub_user is None:
            raise Unauthenticated("The sweep needs a bearer token that the Hub signed")
        if caller.hub_user.role != "service":
            raise PermissionDenied("The sweep needs a token with the role service")

    async def _serve_document(self, transaction: HttpTransaction, path: str, external_url: str) -> None:
        assert self._documents is not None
        status, body = await self._documents.get_document(OPENID_PATH if path == OPENID_PATH else JWKS_PATH)
        if status != 200:
            await transaction.send_response(status, "text/plain", body)
            return
        if path == OPENID_PATH:
            body = json.encode(json.decode(body) | {"jwks_uri": external_url.rstrip("/") + self._jwks_path})
        transaction.response_headers["Cache-Control"] = f"public, max-age={DOCUMENT_TTL}"
        await transaction.send_response(200, JSON, body)


class DocumentResponse(NamedTuple):
    status: int
    # A JSON object if `status` is 200, else an error message.
    body: bytes


class DocumentCache:
    """Caches the Hub's documents, and failures to read them, by path. Concurrent misses share one fetch."""

    def __init__(self, clock: IReactorTime, fetch_document: FetchHubDocument) -> None:
        self._fetch_document = fetch_document
        self._responses: TLRUCache[str, DocumentResponse] = TLRUCache(2, _get_expiry_time, clock.seconds)
        self._fetches: SingleFlight[DocumentResponse] = SingleFlight()
        self._fetch_warning = ThrottledWarning(clock, "Cannot read the Hub's {path}: {error}")

    async def get_document(self, path: str) -> DocumentResponse:
        return self._responses.get(path) or await self._fetches.join_call(
            path, lambda: self._load_document(path)
        )

    async def _load_document(self, path: str) -> DocumentResponse:
        try:
            response = DocumentResponse(200, await self._fetch_document(path))
            json.decode(response.body, type=dict)  # raises ValueError unless it is a JSON object
        except (TransportError, ValueError, RecursionError) as error:
            self._fetch_warning.report(path=path, error=str(error))
            status = 502 if isinstance(error, TransportError) else 500
            response = DocumentResponse(status, f"Cannot read the Hub's {path}".encode())
        self._responses[path] = response
        return response


def _get_expiry_time(_path: str, response: DocumentResponse, now: float) -> float:
    return now + (DOCUMENT_TTL if response.status == 200 else FAILURE_TTL)
