"""Caches of parsed URLs. They can be cleared together, because a webhook's URL can contain a secret."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

MAX_CACHED_URLS = 512

# The standard library caches the results of `urlsplit`.
_cached_parsers: list[Any] = [urlsplit]


def cache_url_parser[T](parse_url: Callable[[str], T]) -> Callable[[str], T]:
    cached_parser = lru_cache(MAX_CACHED_URLS)(parse_url)
    _cached_parsers.append(cached_parser)
    return cached_parser


def clear_url_caches() -> None:
    for cached_parser in _cached_parsers:
        cached_parser.cache_clear()
