"""Selects a security requirement that the configured credentials satisfy, and applies it to requests."""

import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from bridge.client.errors import BadInput, SignInFailed, Unreachable
from bridge.client.notices import OnSignIn
from bridge.client.oauth import Grant, OAuth
from bridge.client.options import OPTIONS_BY_FIELD, ClientOptions
from bridge.client.origins import CredentialKind, CredentialOrigins, Origin
from bridge.client.schemes import ANONYMOUS, Requirement, SchemeRequirement
from bridge.protocol.errors import InvalidAgentResponse, Unauthenticated

MAX_REQUIREMENTS = 16
# gRPC metadata keys that end in -bin accept only binary values.
_FIELD_NAME = re.compile(r"[A-Za-z0-9_.-]+(?<!-bin)", re.ASCII | re.IGNORECASE)
_HEADER_VALUE = re.compile(r"[ -~]+")
_FRAMING_HEADERS = frozenset(
    {"host", "content-length", "content-type", "transfer-encoding", "connection", "te"}
)


class RequestCredentials(NamedTuple):
    """The credential headers and query parameters of one request. Header names are lowercase."""

    headers: dict[str, str]
    query: dict[str, str]


class Keyring(NamedTuple):
    """The configured credentials, and the `api_key` and `token` passed explicitly for `agent_origin`."""

    options: ClientOptions
    origins: CredentialOrigins
    oauth: OAuth
    on_sign_in: OnSignIn
    agent_origin: Origin
    api_key: str
    token: str


class _AuthPlan:
    def __init__(self, requirement: Requirement) -> None:
        self.requirement = requirement
        self.static_credentials = RequestCredentials({}, {})
        self.grant: Grant | None = None
        self.is_explicit = False


class OriginCredentials:
    """Authenticates the requests to one origin."""

    def __init__(
        self,
        keyring: Keyring,
        origin: Origin,
        requirements: list[Requirement],
        *,
        fallback: Sequence[Requirement] = (),
        has_query: bool = True,
    ) -> None:
        """The `fallback` requirements are tried only after a request fails with Unauthenticated."""
        self._keyring = keyring
        self._origin = origin
        self._untried = list(dict.fromkeys(requirements))[:MAX_REQUIREMENTS]
        self._fallback = list(fallback)[:MAX_REQUIREMENTS]
        self._has_query = has_query
        self._plan: _AuthPlan | None = None

    @property
    def requirement(self) -> Requirement:
        return self._plan.requirement if self._plan else ANONYMOUS

    async def get_request_credentials(self, *, allow_interactive: bool = True) -> RequestCredentials:
        if self._plan is None:
            self._plan = await self._select_plan(allow_interactive)
        plan = self._plan
        if plan.grant is None:
            return plan.static_credentials
        token = await self._keyring.oauth.get_token(
            plan.grant, self._keyring.on_sign_in, allow_interactive=allow_interactive
        )
        return RequestCredentials(
            {**plan.static_credentials.headers, "authorization": f"Bearer {token}"},
            plan.static_credentials.query,
        )

    async def call_authenticated[T](
        self, request: Callable[[RequestCredentials], Awaitable[T]], *, allow_interactive: bool = True
    ) -> T:
        """Call `request`. On Unauthenticated, renew the token once, then try the other requirements."""
        credentials = await self.get_request_credentials(allow_interactive=allow_interactive)
        renewed = False
        while True:
            plan = self._plan
            try:
                return await request(credentials)
            except Unauthenticated as auth_error:
                if plan and plan.grant and not renewed:
                    renewed = True
                    self._keyring.oauth.invalidate_token(
                        plan.grant, credentials.headers["authorization"].partition(" ")[2]
                    )
                elif plan and plan is self._plan:
                    remaining = [each for each in self._untried + self._fallback if each != plan.requirement]
                    if plan.is_explicit or not remaining:
                        raise
                    try:
                        # Do not prompt after a configured credential fails: that would mask the error.
                        self._plan = await self._select_plan(
                            allow_interactive and not plan.requirement, remaining
                        )
                    except SignInFailed:
                        if plan.requirement:
                            raise auth_error from None
                        raise
                    self._untried, self._fallback = remaining, []
            credentials = await self.get_request_credentials(allow_interactive=allow_interactive)

    async def _select_plan(
        self, allow_interactive: bool, candidates: list[Requirement] | None = None
    ) -> _AuthPlan:
        non_interactive: list[_AuthPlan] = []
        interactive: list[_AuthPlan] = []
        reasons: list[str] = []
        # Requirements that need an issuer request sort last, and are skipped if another is satisfied.
        for requirement in sorted(candidates or self._untried, key=_has_issuer):
            if (
                _has_issuer(requirement)
                and not self._keyring.token
                and any(p.requirement for p in non_interactive)
            ):
                break
            try:
                plan = await self._build_plan(requirement)
            except (SignInFailed, Unreachable, InvalidAgentResponse) as error:
                reasons.append(error.message)
                continue
            is_interactive = plan.grant and self._keyring.oauth.is_interactive(plan.grant)
            (interactive if is_interactive else non_interactive).append(plan)
        if non_interactive:
            return min(non_interactive, key=lambda plan: (not plan.is_explicit, not plan.requirement))
        if interactive and allow_interactive:
            return interactive[0]
        listing = "".join(f"\n- {reason}" for reason in dict.fromkeys(reasons))
        raise SignInFailed(f"{self._origin} needs a credential, and none can be used:{listing}")

    async def _build_plan(self, requirement: Requirement) -> _AuthPlan:
        plan = _AuthPlan(requirement)
        for required in requirement:
            match required.scheme.type, required.scheme.scheme.lower():
                case "apiKey", _:
                    self._apply_api_key(plan, required)
                case "http", "basic":
                    self._apply_basic_auth(plan)
                case "http", "bearer":
                    self._apply_bearer_token(plan)
                case "oauth2" | "openIdConnect", _:
                    await self._apply_oauth(plan, required)
                case "mutualTLS", _:
                    self._get_saved_credential("tls", "client_tls_cert", "a client certificate")
                case _:
                    raise SignInFailed(f"The sign-in scheme {required.scheme.label!r} is not supported")
        return plan

    def _apply_api_key(self, plan: _AuthPlan, required: SchemeRequirement) -> None:
        name, location = (
            required.scheme.name,
            (required.scheme.location or required.scheme.location_v03).lower(),
        )
        locations = ("header", "cookie", "query") if self._has_query else ("header", "cookie")
        if location not in locations or not _FIELD_NAME.fullmatch(name) or name.lower() in _FRAMING_HEADERS:
            raise SignInFailed(f"An API key cannot be sent in the {location} {name!r} on this transport")
        key = self._use_explicit_credential(plan, self._keyring.api_key) or self._get_saved_credential(
            "apiKey", "client_api_key", "an API key"
        )
        headers = plan.static_credentials.headers
        if location == "query":
            plan.static_credentials.query[name] = key
        elif location == "cookie":
            headers["cookie"] = "; ".join(
                filter(None, [headers.get("cookie"), f"{name}={_validate_header_value(key)}"])
            )
        else:
            headers[name.lower()] = _validate_header_value(key)

    def _apply_basic_auth(self, plan: _AuthPlan) -> None:
        username = self._get_saved_credential("basic", "client_username", "HTTP Basic")
        pair = f"{username}:{self._keyring.options.client_password}"
        plan.static_credentials.headers["authorization"] = f"Basic {b64encode(pair.encode()).decode()}"

    def _apply_bearer_token(self, plan: _AuthPlan) -> None:
        token = self._use_explicit_credential(plan, self._keyring.token) or self._get_saved_credential(
            "token", "client_token", "a token"
        )
        plan.static_credentials.headers["authorization"] = f"Bearer {_validate_header_value(token)}"

    async def _apply_oauth(self, plan: _AuthPlan, required: SchemeRequirement) -> None:
        keyring = self._keyring
        has_token = keyring.options.client_token and keyring.origins.is_allowed("token", self._origin)
        if (
            keyring.token
            or has_token
            or (keyring.options.client_token and not keyring.options.oauth_client_id)
        ):
            self._apply_bearer_token(plan)
        elif keyring.options.oauth_client_id:
            plan.grant = await keyring.oauth.select_grant(required)
            keyring.origins.require_allowed("oauth", [self._origin, *plan.grant.origins])
        else:
            raise SignInFailed(
                f"For OAuth, set {OPTIONS_BY_FIELD['oauth_client_id']} or {OPTIONS_BY_FIELD['client_token']}"
            )

    def _use_explicit_credential(self, plan: _AuthPlan, value: str) -> str:
        """Return `value` if its target host matches. The port may differ, as a gRPC endpoint's does."""
        agent_origin, origin = self._keyring.agent_origin, self._origin
        if value and (origin.host != agent_origin.host or agent_origin.is_secure > origin.is_secure):
            raise SignInFailed(f"The credential given for {agent_origin} was not sent to {origin}")
        plan.is_explicit |= bool(value)
        return value

    def _get_saved_credential(self, kind: CredentialKind, field: str, description: str) -> str:
        value: str = getattr(self._keyring.options, field)
        if not value:
            raise SignInFailed(f"For {description}, set {OPTIONS_BY_FIELD[field]}")
        self._keyring.origins.require_allowed(kind, [self._origin])
        return value


def _has_issuer(requirement: Requirement) -> bool:
    return any(required.scheme.type in ("oauth2", "openIdConnect") for required in requirement)


def _validate_header_value(secret: str) -> str:
    if not _HEADER_VALUE.fullmatch(secret):
        raise BadInput("An API key or token holds a character that cannot go in a header")
    return secret
