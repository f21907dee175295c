"""Subscribes to topic patterns through the Hub's host callbacks, in the background."""

from collections.abc import Iterable
from contextlib import suppress

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from txaio.tx import make_logger

from plugin_rpc.broker import BrokerError
from plugin_rpc.errors import LinkDown
from plugin_rpc.methods import CANCEL_SUBSCRIPTION, REQUEST_SUBSCRIPTION
from plugin_rpc.mux import RpcClient

log = make_logger()

INITIAL_RETRY_DELAY = 1.0
MAX_RETRY_DELAY = 30.0


class Subscriber:
    """Reconciles one connection's subscriptions. Retries, because a Hub rejects callbacks during startup."""

    def __init__(self, clock: IReactorTime, host: RpcClient) -> None:
        self._clock = clock
        self._host = host
        self._requested_patterns: set[str] = set()
        self._active_patterns: set[str] = set()
        self._job: Deferred[None] | None = None

    def set_patterns(self, patterns: Iterable[str]) -> None:
        self._requested_patterns = set(patterns)
        if self._job is None or self._job.called:
            self._job = Deferred.fromCoroutine(self._reconcile_patterns())

    def stop(self) -> None:
        if self._job is not None:
            self._job.cancel()

    async def _reconcile_patterns(self) -> None:
        delay = INITIAL_RETRY_DELAY
        with suppress(CancelledError, LinkDown):
            while changes := sorted(self._requested_patterns ^ self._active_patterns):
                if not all([await self._toggle_subscription(pattern) for pattern in changes]):
                    await deferLater(self._clock, delay)
                    delay = min(2 * delay, MAX_RETRY_DELAY)

    async def _toggle_subscription(self, pattern: str) -> bool:
        method = CANCEL_SUBSCRIPTION if pattern in self._active_patterns else REQUEST_SUBSCRIPTION
        try:
            await self._host.call_method(method, {"Pattern": pattern})
        except BrokerError as error:
            log.debug("The Hub rejected {pattern}: {refusal!r}", pattern=pattern, refusal=str(error))
            return False
        self._active_patterns ^= {pattern}
        return True
