"""Repeats a request that a server rejected with 429, after the delay that the server specifies."""

import time
from collections.abc import Awaitable, Callable
from email.utils import mktime_tz, parsedate_tz

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from bridge.client.http import Response
from bridge.protocol.errors import LimitExceeded

# Seconds that one request may spend on retries, if the caller sets no timeout.
DEFAULT_RETRY_TIMEOUT = 120
MIN_RETRY_DELAY = 1


def parse_retry_after(response: Response) -> float | None:
    """Return the delay in seconds. A date is relative to the `Date` header, because clocks differ."""
    value = response.get_header("retry-after").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    retry_at = _parse_http_date(value)
    if retry_at is None:
        return None
    return max(0, retry_at - (_parse_http_date(response.get_header("date")) or time.time()))


async def retry_rate_limited[T](
    clock: IReactorTime,
    timeout: float,
    request: Callable[[], Awaitable[T]],
    can_retry: Callable[[], bool] = lambda: True,
) -> T:
    """Raise LimitExceeded without a retry if `retry_after` is None or ends after `timeout` seconds."""
    deadline = clock.seconds() + timeout
    while True:
        try:
            return await request()
        except LimitExceeded as error:
            if error.retry_after is None or not can_retry():
                raise
            delay = max(MIN_RETRY_DELAY, error.retry_after)
            if clock.seconds() + delay >= deadline:
                message = f"{error.message.rstrip('.')}. Retry after {delay:g} s"
                raise LimitExceeded(message, retry_after=delay) from None
        await deferLater(clock, delay)


def _parse_http_date(value: str) -> float | None:
    try:
        return mktime_tz(fields) if (fields := parsedate_tz(value)) else None
    except ValueError, OverflowError:
        return None
