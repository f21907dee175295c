"""Operators' login with OpenID Connect: the authorization code flow with PKCE, and roles from claims."""

import base64
import secrets
from hashlib import sha256
from http import HTTPStatus
from typing import Any
from urllib.parse import quote_plus, urlencode

import msgspec
from msgspec import Struct

from bridge.admin.errors import AdminError, Forbidden, IssuerUnavailable, NotAuthenticated
from bridge.admin.operators import Operator, Role
from bridge.auth.claim_rules import check_claims
from bridge.auth.discovery import FETCH_TIMEOUT, Metadata
from bridge.auth.names import sanitize_name
from bridge.auth.oidc import Issuer
from bridge.config.addresses import is_safe_for_secrets
from bridge.config.loader import read_secret
from bridge.config.snapshot import AdminOidc, Oidc
from bridge.http.client_request import TransportError
from bridge.http.endpoints import EndpointFactory
from bridge.http.treq_client import TreqClient
from bridge.protocol.errors import A2AError, PermissionDenied
from bridge.scheduling.coroutines import run_with_timeout

MAX_TOKEN_RESPONSE_BYTES = 256 * 1024


class LoginAttempt(Struct):
    """The secrets of one login, which the browser holds in an encrypted cookie."""

    state: str
    nonce: str
    code_verifier: str
    redirect_uri: str


class _TokenResponse(Struct):
    id_token: str


class OidcLogin:
    def __init__(self, reactor: Any, settings: AdminOidc) -> None:
        """Raises ConfigError."""
        self._reactor = reactor
        self._settings = settings
        self._client_secret = read_secret("", settings.client_secret_file, "admin.oidc.client_secret_file")
        self._issuer = Issuer(reactor, settings.issuer.rstrip("/"), settings.discovery_url)

    async def start_login(self, redirect_uri: str) -> tuple[str, LoginAttempt]:
        """Return the URL of the issuer's login page."""
        endpoint = (await self._get_metadata()).authorization_endpoint
        state, nonce, code_verifier = (secrets.token_urlsafe(32) for _ in range(3))
        query = {
            "response_type": "code",
            "client_id": self._settings.client_id,
            "redirect_uri": redirect_uri,
            "scope": " ".join(dict.fromkeys(("openid", *self._settings.scopes))),
            "state": state,
            "nonce": nonce,
            "code_challenge": base64.urlsafe_b64encode(sha256(code_verifier.encode()).digest()).rstrip(b"="),
            "code_challenge_method": "S256",
        }
        url = f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(query)}"
        return url, LoginAttempt(state, nonce, code_verifier, redirect_uri)

    async def finish_login(self, attempt: LoginAttempt, code: str) -> dict[str, Any]:
        """Return the verified claims of the ID token."""
        token_endpoint = (await self._get_metadata()).token_endpoint
        try:
            id_token = await run_with_timeout(
                self._reactor, FETCH_TIMEOUT, self._request_id_token(token_endpoint, attempt, code)
            )
            claims = await self._issuer.verify_token(id_token.encode())
        except (TransportError, TimeoutError, ValueError) as error:
            raise IssuerUnavailable(f"The issuer's token endpoint returned no ID token: {error}") from None
        except A2AError as error:
            raise NotAuthenticated(error.message) from None
        if claims.get("nonce") != attempt.nonce:
            raise NotAuthenticated("The ID token is for another login. Log in again")
        return claims

    def build_operator(self, claims: dict[str, Any]) -> Operator:
        """Apply the current settings to verified `claims`. Raises `AdminError` if they grant no role."""
        settings, audience = self._settings, claims.get("aud")
        is_for_client = settings.client_id in (audience if isinstance(audience, list) else [audience])
        subject = sanitize_name(claims.get("sub"))
        if not (is_for_client and subject and Oidc(issuer=settings.issuer).has_issuer(claims.get("iss"))):
            raise NotAuthenticated("The ID token is not for admin.oidc.issuer and admin.oidc.client_id")
        rules = {
            Role.VIEWER: settings.viewer,
            Role.OPERATOR: settings.operator,
            Role.CONTENT_READER: settings.content_reader,
        }
        roles = frozenset(role for role, rule in rules.items() if rule and _has_claims(claims, rule))
        operator = Operator(
            f"oidc:{claims['iss']}#{subject}", sanitize_name(claims.get("email")) or subject, roles
        )
        if not roles:
            operator.write_audit_log("login", "denied")
            raise Forbidden(f"{operator.name} has no role. See admin.oidc in the bridge's settings")
        return operator

    async def _get_metadata(self) -> Metadata:
        await self._issuer.refresh_keys()
        if (metadata := self._issuer.metadata) is None:
            raise IssuerUnavailable("The issuer cannot be reached. The bridge's log has the cause")
        if not all(map(is_safe_for_secrets, (metadata.authorization_endpoint, metadata.token_endpoint))):
            raise IssuerUnavailable("The issuer has no https authorization_endpoint and token_endpoint")
        return metadata

    async def _request_id_token(self, token_endpoint: str, attempt: LoginAttempt, code: str) -> str:
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": attempt.redirect_uri,
            "code_verifier": attempt.code_verifier,
        }
        if self._client_secret:
            credential = f"{quote_plus(self._settings.client_id)}:{quote_plus(self._client_secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(credential.encode()).decode()}"
        else:
            form["client_id"] = self._settings.client_id
        client = TreqClient(EndpointFactory(self._reactor, allow_cleartext_proxy=False), self._reactor)
        response = await client.start_request("POST", token_endpoint, headers, urlencode(form).encode())
        body = await response.read_body(MAX_TOKEN_RESPONSE_BYTES)
        if response.status != HTTPStatus.OK:
            raise AdminError(f"The issuer rejected the authorization code with HTTP {response.status}")
        return msgspec.json.decode(body, type=_TokenResponse).id_token


def _has_claims(claims: dict[str, Any], required_claims: dict[str, tuple[str, ...]]) -> bool:
    try:
        check_claims(claims, "", Oidc(required_claims=required_claims))
    except PermissionDenied:
        return False
    return True
