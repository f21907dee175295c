"""Authenticates opaque Hub tokens, which only the Hub can validate."""

import re
from collections.abc import Awaitable, Callable
from hashlib import sha256

from cachetools import FIFOCache
from twisted.internet.interfaces import IReactorTime

from bridge.auth.cache import create_cache
from bridge.protocol.caller import Caller, HubUser
from bridge.protocol.errors import Unavailable
from bridge.scheduling.single_flight import SingleFlight

# Returns a token's Hub user, or None if the Hub rejected the token. Raises Unavailable during an outage.
HubLookup = Callable[[str], Awaitable[HubUser | None]]

UAT_PREFIX = b"scion_pat_"
UAT_SCHEME = "hubUAT"
# Seconds to cache a rejection, which limits Hub load when a client retries an invalid token in a loop.
REJECTION_TTL = 5.0
MAX_LOOKUPS = 1000
_VALID_TOKEN_PATTERN = re.compile(rb"[!-~]{1,8192}")


def build_hub_caller(user: HubUser, token: str | None = None) -> Caller:
    scheme = (
        "hubJWT" if token is None else UAT_SCHEME if token.encode().startswith(UAT_PREFIX) else "hubBearer"
    )
    return Caller(f"hub:{user.id}", user.email, hub_user=user, forwarded_token=token, credential=scheme)


class HubTokenVerifier:
    def __init__(self, clock: IReactorTime, lookup: HubLookup) -> None:
        self._clock = clock
        self._lookup = lookup
        # Separate caches, so that invalid tokens cannot evict valid ones.
        self._accepted: FIFOCache[bytes, tuple[HubUser, float]] = create_cache()
        self._rejected: FIFOCache[bytes, float] = create_cache()
        self._lookups: SingleFlight[HubUser | None] = SingleFlight()

    def is_cached_as_accepted(self, token: bytes) -> bool:
        return self._accepted.get(sha256(token).digest()) is not None

    async def authenticate_token(self, token: bytes, ttl: float) -> Caller | None:
        if not _VALID_TOKEN_PATTERN.fullmatch(token):
            return None
        digest, text, now = sha256(token).digest(), token.decode(), self._clock.seconds()
        accepted = self._accepted.get(digest)
        if accepted and now < accepted[1] + ttl:
            return build_hub_caller(accepted[0], text)
        if now < (self._rejected.get(digest) or 0):
            return None
        if len(self._lookups) >= MAX_LOOKUPS and not accepted and digest not in self._lookups:
            raise Unavailable("Too many tokens are waiting for the Hub to check them", retry_after=1)
        user = await self._lookups.join_call(digest, lambda: self._fetch_user(digest, text))
        return build_hub_caller(user, text) if user else None

    async def _fetch_user(self, digest: bytes, token: str) -> HubUser | None:
        requested_at = self._clock.seconds()
        user = await self._lookup(token)
        if user:
            self._accepted[digest] = (user, requested_at)
        else:
            self._accepted.pop(digest, None)
            self._rejected[digest] = requested_at + REJECTION_TTL
        return user
