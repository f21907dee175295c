"""Rate and authentication failure limits. `limit` is passed on each call, so a reload applies immediately."""

from dataclasses import dataclass, field

from cachetools import FIFOCache

from bridge.auth.cache import create_cache
from bridge.config.snapshot import RateLimit
from bridge.protocol.errors import LimitExceeded

FAILURE_WINDOW = 60.0


class TokenBuckets:
    def __init__(self) -> None:
        self._buckets: FIFOCache[str, tuple[float, float]] = create_cache()

    def consume_token(self, client: str, limit: RateLimit, now: float) -> None:
        tokens, updated_at = self._buckets.get(client) or (limit.burst, now)
        tokens = min(limit.burst, tokens + max(now - updated_at, 0) * limit.requests_per_sec)
        is_allowed = tokens >= 1
        self._buckets[client] = (tokens - is_allowed, now)
        if not is_allowed:
            raise LimitExceeded(
                f"Rate limit exceeded: {limit.requests_per_sec:g} requests a second are allowed",
                retry_after=(1 - tokens) / limit.requests_per_sec,
            )


@dataclass(slots=True)
class _Window:
    ends_at: float
    failure_count: int = 0
    credential_hashes: set[int] = field(default_factory=set)

    def build_error(self, now: float) -> LimitExceeded:
        return LimitExceeded(
            "Too many authentication failures from this address", retry_after=self.ends_at - now
        )


class AuthFailureLimiter:
    """Counts failures and distinct credentials separately: repeating one stale key is not brute force."""

    def __init__(self) -> None:
        self._windows: FIFOCache[str, _Window] = create_cache()

    def __bool__(self) -> bool:
        return len(self._windows) > 0

    def get_lockout_error(self, address: str, limit: int, now: float) -> LimitExceeded | None:
        """Return an error if `address` has tried `limit` distinct credentials in this window, else None."""
        window = self._get_active_window(address, now)
        return window.build_error(now) if window and 0 < limit <= len(window.credential_hashes) else None

    def record_failure(self, address: str, secrets: tuple[bytes, ...], limit: int, now: float) -> None:
        """Count a failure. Raise LimitExceeded if `address` has more than `limit` in this window."""
        if not limit:
            return
        window = self._get_active_window(address, now) or _Window(now + FAILURE_WINDOW)
        self._windows[address] = window
        window.failure_count += 1
        if len(window.credential_hashes) < limit:
            window.credential_hashes.add(hash(secrets))
        if window.failure_count > limit:
            raise window.build_error(now)

    def _get_active_window(self, address: str, now: float) -> _Window | None:
        window = self._windows.get(address)
        if window and now >= window.ends_at:
            self._windows.pop(address, None)
            return None
        return window
