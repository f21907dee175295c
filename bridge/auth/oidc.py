"""JWTs from an OpenID Connect or OAuth 2.0 issuer."""

import json
from collections.abc import Collection, Sequence
from hashlib import sha256
from math import inf
from typing import Any

import jwt
from cachetools import FIFOCache
from txaio.tx import make_logger

from bridge.auth import jwts
from bridge.auth.cache import create_cache
from bridge.auth.claim_rules import check_claims
from bridge.auth.discovery import DiscoveryError, Metadata, discover_metadata, fetch_keys
from bridge.auth.errors import InsufficientScope
from bridge.auth.jwts import Claims
from bridge.auth.names import sanitize_name
from bridge.auth.scopes import get_client_id, list_missing_scopes
from bridge.config.snapshot import Oidc
from bridge.protocol.caller import Caller
from bridge.protocol.errors import PermissionDenied, Unauthenticated, Unavailable
from bridge.protocol.keys import RSA_ALGORITHMS
from bridge.scheduling.clock import get_wall_time
from bridge.scheduling.single_flight import SingleFlight

log = make_logger()

# Seconds to cache the key set. A key that the issuer revokes is rejected within this time.
KEYS_TTL = 300.0
# Minimum seconds between key set requests, regardless of how many tokens have an unknown key id.
REFETCH_INTERVAL = 5.0

# Asymmetric only: with an HMAC algorithm, the public key could be used to forge a signature.
_ALGORITHMS = (*RSA_ALGORITHMS, "ES256", "ES384", "ES512", "EdDSA")


class Issuer:
    """Verifies the signature and validity period of one issuer's tokens. An outage keeps the cached keys."""

    def __init__(self, reactor: Any, url: str, discovery_url: str) -> None:
        self.url = url
        self.discovery_url = discovery_url
        self.metadata_url = ""
        self.metadata: Metadata | None = None
        # Error message of the last refresh, or empty if it succeeded.
        self.refresh_error = ""
        self._reactor = reactor
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = self._attempted_at = -inf
        self._refreshes: SingleFlight[None] = SingleFlight()
        self._verified: FIFOCache[bytes, Claims] = create_cache()

    def has_verified(self, digest: bytes) -> bool:
        return digest in self._verified

    async def verify_token(self, token: bytes) -> Claims:
        """Return the claims. Raises Unauthenticated for an invalid `token`, Unavailable without keys."""
        if self._reactor.seconds() >= self._fetched_at + KEYS_TTL and not (self._keys and self.refresh_error):
            await self.refresh_keys()
        elif self.refresh_error:
            # The last refresh failed, so retry in the background instead of blocking the request.
            self._refreshes.join_call(None, self._fetch_keys)
        digest = sha256(token).digest()
        claims = self._verified.get(digest) or self._verify_signature(token)
        if claims is None:
            await self.refresh_keys()
            claims = self._verify_signature(token)
        if claims is None and self.refresh_error:
            raise Unavailable("The token's issuer cannot be reached", retry_after=REFETCH_INTERVAL)
        if claims is None:
            raise Unauthenticated("The token is not signed by a key of its issuer")
        jwts.check_validity_period(claims, get_wall_time(self._reactor))
        self._verified[digest] = claims
        return claims

    async def refresh_keys(self) -> None:
        await self._refreshes.join_call(None, self._fetch_keys)

    async def _fetch_keys(self) -> None:
        if self._reactor.seconds() < self._attempted_at + REFETCH_INTERVAL:
            return
        try:
            self.metadata_url, self.metadata = await discover_metadata(
                self._reactor, self.url, self.discovery_url
            )
            keys = await fetch_keys(self._reactor, self.metadata.jwks_uri)
        except DiscoveryError as error:
            self.refresh_error = str(error)
            log.warn("Cannot read the issuer's keys: {problem}", problem=self.refresh_error)
        else:
            if keys != self._keys:
                self._keys, self._verified = keys, create_cache()
            self.refresh_error, self._fetched_at = "", self._reactor.seconds()
        self._attempted_at = self._reactor.seconds()

    def _verify_signature(self, token: bytes) -> Claims | None:
        header, _ = jwts.decode_unverified_token(token) or ({}, {})
        if header.get("alg") not in _ALGORITHMS:
            raise Unauthenticated("The token must be a JWT signed with an asymmetric algorithm")
        issuer = self.metadata.issuer if self.metadata else self.url
        for entry in self._keys:
            key = _load_signing_key(entry, header)
            if key and (claims := jwts.verify_token(token, key, issuer, None)):
                return claims
        return None


def find_issuer(issuers: Collection[Issuer], token: bytes) -> Issuer | None:
    """Return the issuer that the `iss` claim of `token` names. The signature is not verified."""
    digest = sha256(token).digest()
    for issuer in issuers:
        if issuer.has_verified(digest):
            return issuer
    parts = jwts.decode_unverified_token(token)
    url = parts and parts[1].get("iss")
    return next(
        (issuer for issuer in issuers if isinstance(url, str) and issuer.url == url.rstrip("/")), None
    )


def _load_signing_key(entry: dict[str, Any], header: Claims) -> jwt.PyJWK | None:
    if (
        entry.get("use", "sig") != "sig"
        or entry.get("alg", header["alg"]) != header["alg"]
        or header.get("kid", entry.get("kid")) != entry.get("kid")
    ):
        return None
    try:
        return jwt.PyJWK(entry, header["alg"])
    except jwt.PyJWTError, ValueError, TypeError:
        return None


def authorize_claims(claims: Claims, sections: Sequence[Oidc]) -> Caller:
    """Return the caller if one of `sections` accepts the verified `claims`.

    Otherwise raise the error of the first section that has the token's issuer and audience.
    """
    first_error = None
    for settings in sections:
        if settings.has_issuer(claims["iss"]) and _has_audience(claims, settings):
            try:
                return _build_caller(claims, settings)
            except PermissionDenied as error:
                first_error = first_error or error
    reason = "is for another audience" if "aud" in claims else "has no aud claim, and no accepted client_id"
    raise first_error or Unauthenticated(f"The token {reason}")


def _has_audience(claims: Claims, settings: Oidc) -> bool:
    # A token that has `aud` is for that service, whichever client requested it.
    names = {settings.audience_claim, "aud"} if "aud" in claims else {settings.audience_claim}
    return all(
        settings.audience in (value if isinstance(value, list) else [value])
        for value in map(claims.get, names)
    )


def _build_caller(claims: Claims, settings: Oidc) -> Caller:
    client = get_client_id(claims)
    # `kind` distinguishes a subject from a client with the same name.
    kind, name = ("sub", sanitize_name(claims["sub"])) if claims.get("sub") else ("client", client)
    if not name:
        raise Unauthenticated("The token names no caller in sub, azp or client_id")
    check_claims(claims, name, settings)
    if missing := list_missing_scopes(claims, settings):
        raise InsufficientScope(f"The token lacks the scope {' '.join(missing)}", settings.required_scopes)
    act = claims.get("act")
    actor = sanitize_name(act.get("sub")) if isinstance(act, dict) else ""
    display_name = f"{name} via {actor}" if actor else name
    return Caller(
        f"oidc:{claims['iss']}#{kind}:{name}", display_name, client_id=client, credential=json.dumps(claims)
    )
