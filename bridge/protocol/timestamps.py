"""Formats Unix times as RFC 3339 timestamps in UTC. Each function caches its last result."""

import time
from functools import lru_cache


@lru_cache(maxsize=1)
def format_second(unix_time: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(unix_time))


@lru_cache(maxsize=1)
def format_timestamp(milliseconds: int) -> str:
    seconds, fraction = divmod(milliseconds, 1000)
    return f"{format_second(seconds)}.{fraction:03}Z"
