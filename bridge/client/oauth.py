"""Selects an OAuth grant for a security scheme, and caches and renews one token per grant."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from twisted.internet.interfaces import IReactorTime

from bridge.client.errors import SignInFailed
from bridge.client.http import HttpClient, Request, decode_json, parse_peer_origin
from bridge.client.notices import OnSignIn, SignIn
from bridge.client.options import OPTIONS_BY_FIELD, ClientOptions
from bridge.client.origins import CredentialOrigins, Origin
from bridge.client.schemes import Flow, SchemeRequirement
from bridge.client.tokens import Token, TokenCache
from bridge.protocol.errors import A2AError
from bridge.scheduling.coroutines import SharedCoroutine, run_with_timeout
lazy from bridge.client.grants import IssuerClient, IssuerError  # oauthlib is slow to import

SIGN_IN_TIMEOUT = 300
GrantKind = Literal["client_credentials", "device_code", "authorization_code"]
_KINDS_BY_FLOW: dict[str, GrantKind] = {
    "client-credentials": "client_credentials",
    "device-code": "device_code",
    "pkce": "authorization_code",
}
# These scopes describe a user, so issuers reject them in the client-credentials grant.
_USER_SCOPES = ("openid", "offline_access")


class Grant(NamedTuple):
    kind: GrantKind
    token_url: str
    refresh_url: str
    # The device authorization endpoint or the authorization endpoint, depending on `kind`.
    start_url: str
    scope: str
    # For the device flow: the authorization endpoint to use if the issuer rejects that flow.
    pkce_url: str = ""

    @property
    def origins(self) -> list[Origin]:
        urls = [self.token_url, self.refresh_url]
        if self.kind != "client_credentials":
            urls.append(self.start_url)
        return [parse_peer_origin(url, "The OAuth endpoint") for url in urls]


class _Metadata(Struct):
    token_endpoint: str = ""
    authorization_endpoint: str = ""
    device_authorization_endpoint: str = ""
    grant_types_supported: list[str] | None = None


class _Attempt(NamedTuple):
    notice: SignIn | None
    token: SharedCoroutine[str]


class OAuth:
    def __init__(
        self,
        reactor: Any,
        clock: IReactorTime,
        http: HttpClient,
        options: ClientOptions,
        origins: CredentialOrigins,
    ) -> None:
        self._reactor, self._clock, self._http, self._options = reactor, clock, http, options
        self._origins = origins
        self._rejected_device_grants: set[Grant] = set()
        self._cache = TokenCache(options.oauth_token_cache)
        self._metadata: dict[str, _Metadata] = {}
        self._refreshing: dict[Grant, SharedCoroutine[str | None]] = {}
        self._starting: dict[Grant, SharedCoroutine[_Attempt]] = {}
        self._attempts: dict[Grant, _Attempt] = {}

    async def select_grant(self, required: SchemeRequirement) -> Grant:
        """Return the first usable grant, preferring client credentials, which is non-interactive."""
        scheme = required.scheme
        requested_kind = _KINDS_BY_FLOW.get(self._options.oauth_flow)
        declared: dict[GrantKind, Flow | None] = {
            "client_credentials": scheme.flows.client_credentials,
            "device_code": scheme.flows.device_code,
            "authorization_code": scheme.flows.authorization_code,
        }
        grant = self._find_usable_grant(required, declared, _Metadata())
        if grant and grant.kind == "device_code" and not grant.pkce_url and scheme.metadata_url:
            with suppress(A2AError):
                metadata = await self._fetch_metadata(scheme.metadata_url)
                grant = grant._replace(pkce_url=metadata.authorization_endpoint)
        if grant is None and scheme.metadata_url:
            metadata = await self._fetch_metadata(scheme.metadata_url)
            if not any(declared.values()):
                supported_types = metadata.grant_types_supported
                declared = {
                    kind: Flow()
                    for kind in declared
                    if supported_types is None or any(o.endswith(kind) for o in supported_types)
                }
            if requested_kind:
                declared[requested_kind] = declared.get(requested_kind) or Flow()
            grant = self._find_usable_grant(required, declared, metadata)
        if grant is not None:
            return grant
        needs_secret = declared.get("client_credentials") and not self._options.oauth_client_secret
        if needs_secret and requested_kind in (None, "client_credentials"):
            raise SignInFailed(
                f"For the client-credentials grant, set {OPTIONS_BY_FIELD['oauth_client_secret']}"
            )
        if requested_kind:
            option = OPTIONS_BY_FIELD["oauth_flow"]
            raise SignInFailed(f"{option} is {self._options.oauth_flow}, which the card does not offer")
        raise SignInFailed("The card offers no client-credentials, device-code or authorization-code flow")

    def is_interactive(self, grant: Grant) -> bool:
        cached = self._cache.get_token(self._build_cache_key(grant))
        return grant.kind != "client_credentials" and not (
            cached and (cached.refresh or self._is_fresh(cached))
        )

    async def get_token(self, grant: Grant, on_sign_in: OnSignIn, *, allow_interactive: bool) -> str:
        """Return an access token. Callers share one attempt, which survives their cancellation because the
        user may be in the middle of signing in."""
        cached = self._cache.get_token(self._build_cache_key(grant))
        if cached and self._is_fresh(cached):
            return cached.access
        if cached and cached.refresh:
            renewed = await _run_single_flight(
                self._refreshing, grant, lambda: self._refresh_token(grant, cached.refresh)
            )
            if renewed:
                return renewed
        if not allow_interactive and self.is_interactive(grant):
            raise SignInFailed("The OAuth token has expired, and renewing it requires an interactive sign-in")
        is_fallback = grant in self._rejected_device_grants
        try:
            return await self._join_attempt(grant, on_sign_in)
        except IssuerError as error:
            # Issuer metadata lists the flows of all clients, so it cannot show which this client may use.
            if (
                error.code != "unauthorized_client"
                or is_fallback
                or not grant.pkce_url
                or self._options.oauth_flow
            ):
                raise
        self._origins.require_allowed("oauth", [parse_peer_origin(grant.pkce_url, "The OAuth endpoint")])
        self._rejected_device_grants.add(grant)
        return await self._join_attempt(grant, on_sign_in)

    async def _join_attempt(self, grant: Grant, on_sign_in: OnSignIn) -> str:
        attempt = self._attempts.get(grant)
        if attempt is None or attempt.token.is_done:
            attempt = await _run_single_flight(self._starting, grant, lambda: self._start_attempt(grant))
        if attempt.notice and not attempt.token.is_done:
            on_sign_in(attempt.notice)
        return await attempt.token.wait()

    def invalidate_token(self, grant: Grant, access_token: str) -> None:
        cached = self._cache.get_token(self._build_cache_key(grant))
        if cached and cached.access == access_token:
            self._cache.set_token(self._build_cache_key(grant), Token("", cached.refresh, 0))

    def close(self) -> None:
        for refreshing in list(self._refreshing.values()):
            refreshing.cancel()
        for starting in list(self._starting.values()):
            starting.cancel()
        for attempt in list(self._attempts.values()):
            attempt.token.cancel()

    def _find_usable_grant(
        self, required: SchemeRequirement, flows: dict[GrantKind, Flow | None], metadata: _Metadata
    ) -> Grant | None:
        requested_kind = _KINDS_BY_FLOW.get(self._options.oauth_flow)
        pkce_url = (
            flows.get("authorization_code") or Flow()
        ).authorization_url or metadata.authorization_endpoint
        for kind, flow in flows.items():
            if flow is None or requested_kind not in (None, kind):
                continue
            if kind == "client_credentials":
                start_url, is_usable = "", bool(self._options.oauth_client_secret)
            else:
                device_url = flow.device_authorization_url or metadata.device_authorization_endpoint
                start_url = device_url if kind == "device_code" else pkce_url
                is_usable = bool(start_url)
            token_url = flow.token_url or metadata.token_endpoint
            if is_usable and token_url:
                scope = self._build_scope(required, kind)
                fallback_url = pkce_url if kind == "device_code" else ""
                return Grant(kind, token_url, flow.refresh_url or token_url, start_url, scope, fallback_url)
        return None

    def _build_scope(self, required: SchemeRequirement, kind: GrantKind) -> str:
        configured_scopes = self._options.oauth_scope.split()
        card_scopes = list(required.scopes)
        if any(scope.endswith("/.default") for scope in configured_scopes):
            card_scopes = []  # Entra ID rejects any other resource scope beside /.default
        elif kind == "client_credentials":
            card_scopes = [scope for scope in card_scopes if scope not in _USER_SCOPES]
        elif required.scheme.type == "openIdConnect":
            card_scopes.insert(0, "openid")
        return " ".join(dict.fromkeys(card_scopes + configured_scopes))

    async def _fetch_metadata(self, url: str) -> _Metadata:
        if url not in self._metadata:
            parse_peer_origin(url, "The issuer's metadata URL")
            response = await self._http.fetch_document(Request("GET", url))
            if response.code != 200:
                raise SignInFailed(f"The issuer's metadata at {url} answered HTTP {response.code}")
            self._metadata[url] = decode_json(response.body, _Metadata, "The issuer's metadata")
        return self._metadata[url]

    def _create_issuer(self, grant: Grant) -> IssuerClient:
        return IssuerClient(self._reactor, self._clock, self._http, self._options, grant)

    async def _refresh_token(self, grant: Grant, refresh_token: str) -> str | None:
        try:
            return await self._await_and_cache_token(
                grant, self._create_issuer(grant).refresh_access_token(refresh_token)
            )
        except SignInFailed:
            self._cache.set_token(self._build_cache_key(grant), None)
            return None

    async def _start_attempt(self, grant: Grant) -> _Attempt:
        effective_grant = grant
        if grant in self._rejected_device_grants:
            effective_grant = grant._replace(kind="authorization_code", start_url=grant.pkce_url)
        issuer = self._create_issuer(effective_grant)
        if effective_grant.kind == "device_code":
            notice, token_request = await issuer.start_device_flow()
        elif effective_grant.kind == "authorization_code":
            notice, token_request = await issuer.start_authorization_code_flow()
        else:
            notice, token_request = None, issuer.request_client_token()
        attempt = self._attempts[grant] = _Attempt(
            notice, SharedCoroutine(self._await_and_cache_token(grant, token_request))
        )
        return attempt

    async def _await_and_cache_token(self, grant: Grant, token_request: Coroutine[Any, Any, Token]) -> str:
        try:
            token = await run_with_timeout(self._clock, SIGN_IN_TIMEOUT, token_request)
        except TimeoutError:
            raise SignInFailed(
                f"The sign-in was not finished within {SIGN_IN_TIMEOUT // 60} minutes"
            ) from None
        self._cache.set_token(self._build_cache_key(grant), token)
        return token.access

    def _is_fresh(self, token: Token) -> bool:
        return self._clock.seconds() < token.renew_at

    def _build_cache_key(self, grant: Grant) -> str:
        fields = grant.kind, grant.token_url, grant.refresh_url, grant.start_url, grant.scope
        return "\n".join((self._options.oauth_client_id, self._options.oauth_audience, *fields))


async def _run_single_flight[T](
    in_flight: dict[Grant, SharedCoroutine[T]], grant: Grant, start: Callable[[], Coroutine[Any, Any, T]]
) -> T:
    if grant not in in_flight or in_flight[grant].is_done:
        in_flight[grant] = SharedCoroutine(start())
    return await in_flight[grant].wait()
