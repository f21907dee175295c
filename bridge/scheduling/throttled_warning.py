"""A warning for an event that can occur thousands of times a second."""

import math

from twisted.internet.interfaces import IReactorTime
from txaio.tx import make_logger

log = make_logger()

WARNING_INTERVAL = 60


class ThrottledWarning:
    """Logs at most once per `WARNING_INTERVAL`. The `count` field is the occurrences since the last line."""

    def __init__(self, clock: IReactorTime, template: str) -> None:
        self._clock = clock
        self._template = template
        self._count = 0
        self._logged_at = -math.inf

    def report(self, **fields: object) -> None:
        self._count += 1
        now = self._clock.seconds()
        if now - self._logged_at >= WARNING_INTERVAL:
            count, self._count, self._logged_at = self._count, 0, now
            log.warn(self._template, count=count, **fields)
