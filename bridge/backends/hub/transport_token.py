"""The Google ID token that authenticates requests to IAP or Cloud Run in front of a Hub."""

import math
import os
from collections.abc import Callable
from datetime import UTC
from importlib.util import find_spec
from typing import Any

from twisted.internet.threads import deferToThreadPool
from txaio.tx import make_logger
lazy import requests
lazy from google.auth.compute_engine import IDTokenCredentials
lazy from google.auth.transport.requests import Request

from bridge.config.errors import ConfigError
from bridge.http.client_request import TransportError
from bridge.scheduling.clock import get_wall_time
from bridge.scheduling.coroutines import run_with_timeout
from bridge.scheduling.single_flight import SingleFlight

log = make_logger()

RENEWAL_MARGIN = 5 * 60
# A request waits for the renewal only if the token expires within this many seconds.
EXPIRY_MARGIN = 30
MIN_FETCH_INTERVAL = 5
SOCKET_TIMEOUT = 2
# Also covers the DNS lookup and the import of google-auth.
FETCH_TIMEOUT = 10
NO_TOKEN_MESSAGE = "no transport token from the metadata server"

_TOKEN_VARIABLE = "SCION_TRANSPORT_TOKEN"
_AUDIENCE_VARIABLES = ("SCION_TRANSPORT_AUDIENCE", "SCION_HUB_OIDC_AUDIENCE")
_HEADERS_BY_MODE = {"iap": "Proxy-Authorization", "cloudrun_invoker": "X-Serverless-Authorization"}


class TransportToken:
    """Either a fixed `token`, or one that is fetched for `audience` and renewed on use."""

    def __init__(self, reactor: Any, header_name: str, *, token: str = "", audience: str = "") -> None:
        self._reactor = reactor
        self._header_name = header_name
        self._token = token
        self._audience = audience
        # Wall time.
        self._expires_at = math.inf if token else -math.inf
        # Monotonic time.
        self._attempted_at = -math.inf
        self._fetch_error = ""
        self._fetches: SingleFlight[None] = SingleFlight()

    async def get_headers(self) -> dict[str, str]:
        """Raises `TransportError` if there is no valid token. A Hub credential overrides `Authorization`."""
        remaining_ttl = self._expires_at - get_wall_time(self._reactor)
        if (
            remaining_ttl <= RENEWAL_MARGIN
            and self._reactor.seconds() >= self._attempted_at + MIN_FETCH_INTERVAL
        ):
            if remaining_ttl <= EXPIRY_MARGIN:
                await self._fetches.join_call(None, self._renew_token)
            elif not self._fetches:
                self._fetches.join_call(None, self._renew_token)  # never fails, and ends by FETCH_TIMEOUT
        if get_wall_time(self._reactor) >= self._expires_at:
            cause = self._fetch_error or "the token has expired"
            raise TransportError(f"{NO_TOKEN_MESSAGE}: {cause}", sent=False)
        return {self._header_name: f"Bearer {self._token}"}

    async def _renew_token(self) -> None:
        async def fetch_in_thread() -> Any:
            pool = self._reactor.getThreadPool()
            return await deferToThreadPool(self._reactor, pool, _fetch_id_token, self._audience)

        try:
            self._token, self._expires_at = await run_with_timeout(
                self._reactor, FETCH_TIMEOUT, fetch_in_thread()
            )
        except Exception as error:
            # Callers see `_fetch_error`, so only the log has the URL and the audience.
            self._fetch_error = str(error) if isinstance(error, TransportError) else type(error).__name__
            log.warn(
                "Cannot fetch a transport token for {audience}: {error}",
                audience=self._audience,
                error=str(error) or self._fetch_error,
            )
        else:
            self._fetch_error = ""
        self._attempted_at = self._reactor.seconds()


def load_transport_token(reactor: Any) -> TransportToken | None:
    """Read the Go bridge's environment variables. Does no network I/O. Raises `ConfigError`."""
    header_name = _HEADERS_BY_MODE.get(_get_variable("SCION_TRANSPORT_MODE").lower(), "Authorization")
    if token := _get_variable(_TOKEN_VARIABLE):
        return TransportToken(reactor, header_name, token=token)
    audience_variable = next(filter(_get_variable, _AUDIENCE_VARIABLES), None)
    if audience_variable is None or _get_variable("SCION_METADATA_MODE"):
        return None
    if not (find_spec("google.auth") and find_spec("requests")):
        raise ConfigError(audience_variable, "needs the gcp extra: pip install 'scion-a2a-bridge[gcp]'")
    return TransportToken(reactor, header_name, audience=_get_variable(audience_variable))


def _get_variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _fetch_id_token(audience: str) -> tuple[str, float]:
    """Return a token from the metadata server, and its expiry time. This blocks."""
    credentials_type: Callable[..., Any] = IDTokenCredentials
    credentials = credentials_type(None, audience, use_metadata_identity_endpoint=True, bind_id_token=False)
    with requests.Session() as session:
        # The token must not pass through HTTP_PROXY.
        session.trust_env = False

        def send_request(**arguments: Any) -> Any:
            """Raise an error that google-auth does not retry: its retries would hold the thread for 15 s."""
            try:
                response = Request(session)(**arguments | {"timeout": SOCKET_TIMEOUT})
            except Exception as error:
                raise ConnectionError(error) from error
            if response.status != 200:
                raise TransportError(f"HTTP {response.status}", sent=False)
            return response

        credentials.refresh(send_request)
    return credentials.token, credentials.expiry.replace(tzinfo=UTC).timestamp()
