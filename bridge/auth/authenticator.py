"""Authenticates `Credentials` and returns a `Caller`, for every binding and scheme."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from twisted.internet.defer import Deferred, gatherResults

from bridge.auth import card_schemes, challenges, stored_callers
from bridge.auth.credentials import Credentials
from bridge.auth.errors import TokenExpired
from bridge.auth.hub_tokens import UAT_PREFIX, HubLookup, HubTokenVerifier
from bridge.auth.limits import AuthFailureLimiter, TokenBuckets
from bridge.auth.policy import ANONYMOUS, Policy
from bridge.config.snapshot import Oidc, Snapshot
from bridge.protocol.caller import Caller
from bridge.protocol.errors import A2AError, LimitExceeded, Unauthenticated, Unavailable
from bridge.protocol.security import Security
from bridge.scheduling.clock import get_wall_time
lazy from bridge.auth.certificates import authenticate_certificate  # jwt and cryptography are slow to import
lazy from bridge.auth.jwts import HubJwtVerifier
lazy from bridge.auth.oidc import Issuer, authorize_claims, find_issuer

# Brute force is infeasible for a random key of this length, so a lockout does not apply to it.
MIN_LOCKOUT_EXEMPT_KEY_LENGTH = 32


class Authenticator:
    def __init__(
        self,
        reactor: Any,
        *,
        hub_lookup: HubLookup | None = None,
        hub_signing_key: Callable[[], bytes | None] = lambda: None,
    ) -> None:
        self._reactor = reactor
        self._hub_tokens = HubTokenVerifier(reactor, hub_lookup) if hub_lookup else None
        self._hub_signing_key = hub_signing_key
        self._last_policy = Policy(Snapshot())
        # The issuers of `_last_policy`, by URL and discovery URL.
        self._issuers: dict[tuple[str, str], Issuer] = {}
        self._failures = AuthFailureLimiter()
        # Separate caches, so that unauthenticated clients cannot evict the buckets of callers.
        self._caller_buckets = TokenBuckets()
        self._address_buckets = TokenBuckets()

    async def authenticate(self, snapshot: Snapshot, credentials: Credentials) -> Caller:
        """Authenticate one request and apply the rate and authentication failure limits.

        Raises Unauthenticated, PermissionDenied, LimitExceeded or Unavailable.
        """
        limit = snapshot.limits.auth_failures_per_minute
        lockout = None
        if self._failures:
            lockout = self._failures.get_lockout_error(
                self.get_client_address(snapshot, credentials), limit, self._get_time()
            )
        try:
            caller = await self._identify_caller(self._get_policy(snapshot), credentials, lockout)
        except TokenExpired:
            # Not a failure: the users of a hosted client share its addresses, and all their tokens expire.
            self.check_address_rate_limit(snapshot, credentials)
            raise
        except Unauthenticated as error:
            secrets = credentials.api_key.strip(), credentials.bearer
            # A request without credentials is not a failure: clients send one to get the challenge.
            if has_secret := any(secrets):
                self._failures.record_failure(
                    self.get_client_address(snapshot, credentials), secrets, limit, self._get_time()
                )
            self.check_address_rate_limit(snapshot, credentials)
            raise lockout if lockout and has_secret else error from None
        if caller is ANONYMOUS:
            self.check_address_rate_limit(snapshot, credentials)
        elif snapshot.rate_limit.enabled:
            self._caller_buckets.consume_token(caller.id, snapshot.rate_limit, self._get_time())
        return caller

    def check_address_rate_limit(self, snapshot: Snapshot, credentials: Credentials) -> None:
        """Apply the per-address rate limit to an unauthenticated request. Raises LimitExceeded."""
        if snapshot.rate_limit.enabled:
            self._address_buckets.consume_token(
                self.get_client_address(snapshot, credentials), snapshot.rate_limit, self._get_time()
            )

    async def revalidate_caller(
        self, snapshot: Snapshot, credentials: Credentials, caller: Caller, refresh_margin: float = 0
    ) -> Caller | None:
        """Return an open stream's `caller` with current permissions, or None if `credentials` are invalid.

        Applies no limit and is cheap enough to call every few seconds. During an outage, returns `caller`.
        Queries the Hub again if the cached token lookup expires within `refresh_margin` seconds.
        """
        try:
            if caller.forwarded_token and self._hub_tokens:
                await self._hub_tokens.authenticate_token(
                    caller.forwarded_token.encode(), snapshot.auth.uat_cache_ttl - refresh_margin
                )
            current = await self._identify_caller(self._get_policy(snapshot), credentials, None)
        except Unavailable:
            return caller
        except A2AError:
            return None
        return current if current.id == caller.id else None

    def refresh_caller(self, snapshot: Snapshot, caller: Caller) -> Caller:
        """Return a queued turn's `caller` with its rights under `snapshot`. Raises Unauthenticated."""
        return stored_callers.refresh_caller(self._get_policy(snapshot), caller)

    def get_client_address(self, snapshot: Snapshot, credentials: Credentials) -> str:
        """Return the client address used for rate limits and audit records."""
        return credentials.get_client_address(snapshot.rate_limit.trust_proxy)

    def build_challenges(self, snapshot: Snapshot, credentials: Credentials, error: A2AError) -> list[str]:
        """Return the WWW-Authenticate header values for an `error` raised by `authenticate`."""
        return challenges.build_challenges(self._get_policy(snapshot), credentials, error)

    def build_security(self, snapshot: Snapshot) -> Security:
        """Return the enabled security schemes, for agent cards."""
        return card_schemes.build_security(self._get_policy(snapshot), self._get_issuer)

    async def prefetch_issuers(self, snapshot: Snapshot) -> str:
        """Fetch each issuer's metadata and keys before the first request. Return the errors, or ""."""
        issuers = dict.fromkeys(map(self._get_issuer, self._get_policy(snapshot).oidc))
        await gatherResults([Deferred.fromCoroutine(issuer.refresh_keys()) for issuer in issuers])
        return "; ".join(issuer.refresh_error for issuer in issuers if issuer.refresh_error)

    async def _identify_caller(
        self, policy: Policy, credentials: Credentials, lockout: LimitExceeded | None
    ) -> Caller:
        certificate_identity = (
            self._authenticate_certificate(credentials) if policy.needs_certificate else ANONYMOUS
        )
        if not policy.needs_secret:
            return certificate_identity
        key, token = credentials.api_key.strip(), credentials.bearer
        # Check one key per request. Otherwise a caller could add guesses to its valid key and never fail.
        candidate_key = (
            key if key and policy.checks_key_header else token if policy.checks_bearer_key else b""
        )
        caller = (
            None
            if lockout and len(candidate_key) < MIN_LOCKOUT_EXEMPT_KEY_LENGTH
            else policy.find_caller_by_key(candidate_key)
        )
        if candidate_key and token and token != candidate_key:
            # For the same reason, a valid token overrides the key, and an invalid token is ignored.
            with suppress(A2AError):
                caller = (
                    await self._authenticate_token(policy, b"" if caller else key, token, lockout) or caller
                )
        elif caller is None:
            caller = await self._authenticate_token(policy, key, token, lockout)
        if caller is None:
            raise Unauthenticated(challenges.format_error_message(policy, has_credential=bool(key or token)))
        return caller

    async def _authenticate_token(
        self, policy: Policy, key: bytes, token: bytes, lockout: LimitExceeded | None
    ) -> Caller | None:
        if policy.oidc and token and (caller := await self._authenticate_oidc_token(policy.oidc, token)):
            return caller
        return await self._authenticate_hub_token(policy, key, token, lockout) if policy.hub_scheme else None

    def _authenticate_certificate(self, credentials: Credentials) -> Caller:
        if not credentials.certificate:
            raise Unauthenticated("A client certificate is required")
        return authenticate_certificate(credentials.certificate, get_wall_time(self._reactor))

    async def _authenticate_oidc_token(self, sections: tuple[Oidc, ...], token: bytes) -> Caller | None:
        issuer = find_issuer([self._get_issuer(settings) for settings in sections], token)
        return authorize_claims(await issuer.verify_token(token), sections) if issuer else None

    async def _authenticate_hub_token(
        self, policy: Policy, key: bytes, token: bytes, lockout: LimitExceeded | None
    ) -> Caller | None:
        if policy.hub_scheme == "hubJWT":
            if not (signing_key := self._hub_signing_key()):
                raise Unavailable("The bridge has no Hub signing key to check tokens with")
            return self._hub_jwts.authenticate_token(token, signing_key, get_wall_time(self._reactor))
        if self._hub_tokens is None:
            raise Unavailable("The bridge has no Hub to check tokens with")
        prefix = UAT_PREFIX if policy.hub_scheme == "hubUAT" else b""
        token = token if token and token.startswith(prefix) else key
        # A locked-out address must not brute-force Hub tokens through the bridge.
        if not token.startswith(prefix) or (lockout and not self._hub_tokens.is_cached_as_accepted(token)):
            return None
        return await self._hub_tokens.authenticate_token(token, policy.snapshot.auth.uat_cache_ttl)

    def _get_policy(self, snapshot: Snapshot) -> Policy:
        if self._last_policy.snapshot is not snapshot:
            self._last_policy = Policy(snapshot)
            keys = set(map(_get_issuer_key, self._last_policy.oidc))
            self._issuers = {key: issuer for key, issuer in self._issuers.items() if key in keys}
        return self._last_policy

    def _get_issuer(self, settings: Oidc) -> Issuer:
        key = _get_issuer_key(settings)
        if key not in self._issuers:
            self._issuers[key] = Issuer(self._reactor, *key)
        return self._issuers[key]

    @cached_property
    def _hub_jwts(self) -> HubJwtVerifier:
        return HubJwtVerifier()

    def _get_time(self) -> float:
        now: float = self._reactor.seconds()
        return now


def _get_issuer_key(settings: Oidc) -> tuple[str, str]:
    return settings.issuer.rstrip("/"), settings.discovery_url
