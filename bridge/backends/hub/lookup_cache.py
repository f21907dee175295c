"""A TTL cache of Hub lookups. Concurrent loads of one key share one request."""

from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from bridge.scheduling.single_flight import SingleFlight

MAX_ENTRIES = 10_000


class LookupCache[V]:
    """Neither None nor an exception is cached."""

    def __init__(self, clock: IReactorTime, ttl: float) -> None:
        self._clock = clock
        self._ttl = ttl
        # Each value and its expiry time, in ascending order of that. A `TTLCache` lookup is far slower.
        self._entries: OrderedDict[Hashable, tuple[V, float]] = OrderedDict()
        self._fetches: SingleFlight[V] = SingleFlight()

    def get(self, key: Hashable) -> V | None:
        try:
            value, expires_at = self._entries[key]
        except KeyError:
            return None
        return value if self._clock.seconds() < expires_at else None

    def put(self, key: Hashable, value: V | None) -> None:
        self._entries.pop(key, None)
        while self._entries and (
            len(self._entries) >= MAX_ENTRIES or self.get(next(iter(self._entries))) is None
        ):
            self._entries.popitem(last=False)
        if value is not None:
            self._entries[key] = value, self._clock.seconds() + self._ttl

    def load(self, key: Hashable, fetch: Callable[[], Coroutine[Any, Any, V]]) -> Deferred[V]:
        """Call `fetch` and cache its result, or join the in-flight fetch for `key`."""

        async def fetch_and_cache() -> V:
            value = await fetch()
            self.put(key, value)
            return value

        return self._fetches.join_call(key, fetch_and_cache)
