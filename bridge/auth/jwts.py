"""Verifies JWTs. Time claims are compared with the `now` parameter, not the system clock."""

from hashlib import sha256
from typing import Any

import jwt
from cachetools import FIFOCache

from bridge.auth.cache import create_cache
from bridge.auth.errors import TokenExpired
from bridge.auth.hub_tokens import build_hub_caller
from bridge.auth.names import sanitize_name
from bridge.protocol.caller import Caller, HubUser
from bridge.protocol.errors import Unauthenticated

Claims = dict[str, Any]

LEEWAY = 30.0
MAX_TOKEN_BYTES = 16 * 1024

_ERROR_MESSAGES: dict[type, str] = {
    jwt.InvalidAudienceError: "The token is for another audience",
    jwt.InvalidIssuerError: "The token is from another issuer",
    jwt.MissingRequiredClaimError: "The token must carry iss, aud and exp",
}


def decode_unverified_token(token: bytes) -> tuple[Claims, Claims] | None:
    """Return the unverified header and claims, or None if `token` is not a JWT."""
    if len(token) > MAX_TOKEN_BYTES:
        return None
    try:
        parts = jwt.decode_complete(token, options={"verify_signature": False})
    except jwt.PyJWTError, RecursionError:
        return None
    return parts["header"], parts["payload"]


def verify_token(token: bytes, key: jwt.Key | jwt.PyJWK, issuer: str, audience: str | None) -> Claims | None:
    """Return the claims, or None if `key` did not sign `token`. Does not check the validity period.

    If `audience` is None, the caller must check the audience.
    """
    try:
        return jwt.decode(
            token,
            key,
            algorithms=[key.algorithm_name],
            issuer=issuer,
            audience=audience,
            options={
                "require": ["exp"],
                "verify_aud": audience is not None,
                "verify_exp": False,
                "verify_nbf": False,
                "verify_iat": False,
            },
        )
    except jwt.PyJWTError as error:
        if message := _ERROR_MESSAGES.get(type(error)):
            raise Unauthenticated(message) from None
        return None


def check_validity_period(claims: Claims, now: float) -> None:
    expires_at, starts_at = claims["exp"], claims.get("nbf", 0)
    if not (isinstance(expires_at, int | float) and now - LEEWAY < expires_at):
        raise TokenExpired("The token has expired")
    if not (isinstance(starts_at, int | float) and starts_at <= now + LEEWAY):
        raise Unauthenticated("The token is not valid yet")


class HubJwtVerifier:
    """Verifies a token's signature once, and its validity period on every call."""

    def __init__(self) -> None:
        self._verified: FIFOCache[tuple[bytes, bytes], Claims] = create_cache()

    def authenticate_token(self, token: bytes, signing_key: bytes, now: float) -> Caller | None:
        cache_key = sha256(token).digest(), signing_key
        claims = self._verified.get(cache_key)
        if claims is None and decode_unverified_token(token):
            claims = verify_token(
                token, jwt.Key.from_secret(signing_key, "HS256"), "scion-hub", "scion-hub-api"
            )
        if not claims:
            return None
        check_validity_period(claims, now)
        email, user_id, role = (sanitize_name(claims.get(name)) for name in ("email", "uid", "role"))
        if not (email and user_id) or claims.get("type") == "refresh":
            raise Unauthenticated("The token is not a Hub user's access token")
        self._verified[cache_key] = claims
        return build_hub_caller(HubUser(email, user_id, role))
