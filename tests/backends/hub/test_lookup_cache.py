"""Expiry of cached Hub lookups."""

import weakref

from twisted.internet.task import Clock

from bridge.backends.hub.lookup_cache import MAX_ENTRIES, LookupCache


class Value:
    pass


def test_an_entry_expires_one_ttl_after_its_last_put():
    clock = Clock()
    cache = LookupCache(clock, 10)
    cache.put("renewed", 1)
    cache.put("expired", 2)
    clock.advance(9)
    cache.put("renewed", 3)
    assert (cache.get("renewed"), cache.get("expired")) == (3, 2)
    clock.advance(1)
    assert (cache.get("renewed"), cache.get("expired")) == (3, None)


def test_a_put_releases_expired_values():
    clock = Clock()
    cache = LookupCache(clock, 10)
    cache.put("old", Value())
    reference = weakref.ref(cache.get("old"))
    clock.advance(10)
    cache.put("new", Value())
    assert reference() is None


def test_a_put_in_a_full_cache_evicts_the_oldest_entry():
    cache = LookupCache(Clock(), 10)
    for key in range(MAX_ENTRIES + 1):
        cache.put(key, str(key))
    assert (cache.get(0), cache.get(1), cache.get(MAX_ENTRIES)) == (None, "1", str(MAX_ENTRIES))
