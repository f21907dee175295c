"""The size limit of every cache to which unauthenticated clients can add entries."""

from cachetools import FIFOCache

MAX_ENTRIES = 20_000


def create_cache[K, V]() -> FIFOCache[K, V]:
    """Return a cache that evicts the least recently written entry."""
    return FIFOCache(MAX_ENTRIES)
