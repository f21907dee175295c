"""Checks the Google ID token that a Hub sends with `auth_type: google_id_token`."""

import json
import math
from typing import Any

import jwt
from twisted.internet.defer import DeferredLock
from txaio.tx import make_logger

from plugin_rpc.settings import PortSettings

log = make_logger()

ISSUERS = ("https://accounts.google.com", "accounts.google.com")
KEY_SET_TTL = 3600
MIN_REFETCH_INTERVAL = 10  # rate-limits the fetches that unknown key ids trigger
FETCH_TIMEOUT = 5
CLOCK_SKEW_SECONDS = 30


class TokenRejected(Exception):
    pass


class KeysUnavailable(Exception):
    pass


class IdTokenChecker:
    def __init__(self, reactor: Any, settings: PortSettings) -> None:
        if settings.fetch_document is None:
            raise ValueError("id_token_audience requires fetch_document")
        self._fetch_document = settings.fetch_document
        self._reactor = reactor
        self._audience = settings.id_token_audience
        self._subjects = {subject.strip().lower() for subject in settings.id_token_subjects} - {""}
        self._keys_url = settings.id_token_keys_url
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_at = self._attempted_at = -math.inf
        self._fetch_lock = DeferredLock()

    async def verify_token(self, authorization: str) -> str:
        """Return the token's verified email address, or else its subject."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise TokenRejected("a Google ID token is required: set auth_type to google_id_token on the Hub")
        try:
            claims = jwt.decode(
                token,
                await self._get_key(jwt.get_unverified_header(token).get("kid")),
                algorithms=["RS256"],
                audience=self._audience,
                issuer=ISSUERS,
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "sub"]},
            )
        except jwt.PyJWTError as error:
            raise TokenRejected(f"the ID token is not valid: {error}") from None
        email = str(claims.get("email", "")).lower() if claims.get("email_verified") is True else ""
        if self._subjects.isdisjoint((claims["sub"], email)):
            raise TokenRejected(f"{email or claims['sub']} is not among the plugin's allowed subjects")
        return email or str(claims["sub"])

    async def _get_key(self, key_id: str | None) -> jwt.PyJWK:
        if key_id not in self._keys or self._reactor.seconds() - self._fetched_at > KEY_SET_TTL:
            async with self._fetch_lock:
                await self._refresh_keys()
        if not self._keys:
            raise KeysUnavailable("the plugin cannot fetch Google's signing keys")
        if key_id not in self._keys:
            raise TokenRejected("the ID token is not signed by a current Google key")
        return self._keys[key_id]

    async def _refresh_keys(self) -> None:
        """Fetch the key set, at most once per MIN_REFETCH_INTERVAL. On failure, keep the cached keys."""
        if self._reactor.seconds() - self._attempted_at < MIN_REFETCH_INTERVAL:
            return
        try:
            body = await self._fetch_document(self._reactor, self._keys_url, FETCH_TIMEOUT)
            self._keys = {key.key_id: key for key in jwt.PyJWKSet.from_dict(json.loads(body)).keys}
            self._fetched_at = self._reactor.seconds()
        except Exception as error:
            log.warn("Cannot fetch signing keys from {url}: {error!r}", url=self._keys_url, error=error)
        self._attempted_at = self._reactor.seconds()
