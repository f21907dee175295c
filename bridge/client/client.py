"""Entry point of the Python API. A Client holds the connections and tokens for any number of agents."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from twisted.internet.interfaces import IReactorTime

from bridge.client.agent import Agent
from bridge.client.bindings import Binding, JsonRpcBinding, RestBinding
from bridge.client.card_verifier import CardVerifier
from bridge.client.channel import Channel
from bridge.client.credentials import Keyring, OriginCredentials
from bridge.client.discovery import CardFinder
from bridge.client.endpoints import Endpoint
from bridge.client.errors import BadInput
from bridge.client.http import HttpClient
from bridge.client.notices import OnSignIn
from bridge.client.oauth import OAuth
from bridge.client.options import OPTIONS_BY_FIELD, ClientOptions
from bridge.client.origins import KINDS, CredentialOrigins, Origin
from bridge.client.rate_limits import DEFAULT_RETRY_TIMEOUT, retry_rate_limited
from bridge.client.schemes import Requirement, SchemeRequirement, infer_requirements
from bridge.client.tls import ClientTls
from bridge.client.tool_specs import Transport
from bridge.protocol.errors import InvalidAgentResponse
from bridge.protocol.model import JsonObject
lazy from bridge.client.grpc_binding import GrpcBinding  # grpc and the stubs are slow to import


class Client:
    def __init__(self, reactor: Any, options: ClientOptions, clock: IReactorTime | None = None) -> None:
        """gRPC needs `asyncioreactor`. Raises BadInput if the credential origins are malformed."""
        self.options = options
        self.clock: IReactorTime = clock or reactor
        self._origins = CredentialOrigins(options.credential_origins)
        self._tls = ClientTls(options)
        self._http = HttpClient(
            reactor, self.clock, self._tls, self._origins if options.client_tls_cert else None
        )
        self._oauth = OAuth(reactor, self.clock, self._http, options, self._origins)
        self._verifier = CardVerifier(self.clock, self._http, options)

    async def connect(
        self,
        url: str,
        *,
        transport: Transport | None = None,
        version: str | None = None,
        endpoint_url: str = "",
        extensions: Sequence[str] = (),
        api_key: str = "",
        token: str = "",
        on_sign_in: OnSignIn = lambda notice: None,
        on_assumption: Callable[[str], object] = lambda assumption: None,
        retry_timeout: float | None = None,
    ) -> Agent:
        """Fetch and verify the card. `api_key` and `token` override the options, for `url`'s host only.

        `transport`, `version` and `endpoint_url` override the card. `retry_timeout` is the number of
        seconds that one request may wait for rate limits.
        """
        url = _add_default_scheme(url.strip())
        retry_timeout = DEFAULT_RETRY_TIMEOUT if retry_timeout is None else retry_timeout
        agent_origin = _parse_origin(url)
        _require_unicode(endpoint_url)
        if not all(uri.isascii() and uri.isprintable() for uri in extensions):
            raise BadInput("An extension is named by a URI, in ASCII")
        keyring = self._create_keyring(agent_origin, on_sign_in, api_key, token)
        card, card_requirement, base_url = await retry_rate_limited(
            self.clock, retry_timeout, lambda: CardFinder(self._http, self._verifier, keyring).find_card(url)
        )
        if not endpoint_url:
            card.assume_missing_endpoint(base_url)
        endpoint = card.select_endpoint(transport, version, endpoint_url.strip())
        for assumption in card.assumptions:
            on_assumption(assumption)
        if not endpoint_url and endpoint not in card.endpoints:
            on_assumption(f"The card lists no {endpoint.transport} {endpoint.version}: using {endpoint.url}")
        if agent_origin.is_secure:
            self._check_downgrade(endpoint.origin)
        # An agent can return 401 although its card declares no requirement, as the Go bridge's agents do.
        declared: list[Requirement] = [(SchemeRequirement(scheme),) for scheme in card.security.schemes]
        credentials = OriginCredentials(
            keyring,
            endpoint.origin,
            card.security.requirements or [card_requirement],
            fallback=[] if any(card.security.requirements) else declared or infer_requirements(""),
            has_query=endpoint.transport != "grpc",
        )
        channel = Channel(
            endpoint,
            lambda each: self._create_binding(each, extensions),
            credentials,
            self.clock,
            retry_timeout,
            on_version_change=None if version else on_assumption,
        )
        return Agent(card, channel, self._verifier, self.clock)

    async def list_agents(
        self,
        url: str,
        *,
        api_key: str = "",
        token: str = "",
        on_sign_in: OnSignIn = lambda notice: None,
        retry_timeout: float | None = None,
    ) -> list[JsonObject]:
        """Return the directory of the bridge at `url`. The other parameters are those of `connect`."""
        url = _add_default_scheme(url.strip())
        keyring = self._create_keyring(_parse_origin(url), on_sign_in, api_key, token)
        return await retry_rate_limited(
            self.clock,
            DEFAULT_RETRY_TIMEOUT if retry_timeout is None else retry_timeout,
            lambda: CardFinder(self._http, self._verifier, keyring).fetch_directory(url),
        )

    async def close(self) -> None:
        self._oauth.close()
        await self._http.close()

    def _create_keyring(self, origin: Origin, on_sign_in: OnSignIn, api_key: str, token: str) -> Keyring:
        return Keyring(
            self.options, self._origins, self._oauth, on_sign_in, origin, api_key.strip(), token.strip()
        )

    def _check_downgrade(self, origin: Origin) -> None:
        """Reject a cleartext, non-loopback `origin` from an https card, unless it is allowlisted."""
        is_listed = any(self._origins.is_allowed(credential_kind, origin) for credential_kind in KINDS)
        if not (origin.is_secure or origin.is_loopback or is_listed):
            raise InvalidAgentResponse(
                f"The card came over TLS, but names the unencrypted endpoint {origin}. "
                f"To send there anyway, add tls={origin} to {OPTIONS_BY_FIELD['credential_origins']}"
            )

    def _create_binding(self, endpoint: Endpoint, extensions: Sequence[str]) -> Binding:
        if endpoint.transport == "grpc":
            return GrpcBinding(self._http, self._tls, endpoint, extensions)
        binding_class = JsonRpcBinding if endpoint.transport == "jsonrpc" else RestBinding
        return binding_class(self._http, endpoint, extensions)


def _parse_origin(url: str) -> Origin:
    try:
        origin = Origin.from_url(url)
    except ValueError as error:
        raise BadInput(f"The agent's URL cannot be used: {error}") from None
    _require_unicode(url)
    return origin


def _require_unicode(url: str) -> None:
    try:
        url.encode()
    except UnicodeEncodeError:
        raise BadInput("The URL is not valid Unicode text") from None


def _add_default_scheme(url: str) -> str:
    """Complete a `url` that starts with a domain name or a host and port. Only loopback defaults to http."""
    if re.match(r"(localhost|127\.0\.0\.1|\[::1]):\d+(/|$)", url):
        return f"http://{url}"
    return f"https://{url}" if re.match(r"[\w-]+(\.[\w-]+)+(:\d+)?(/|$)", url) else url
