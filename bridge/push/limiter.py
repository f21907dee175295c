"""Limits concurrent POSTs, so that unresponsive endpoints do not delay responsive ones."""

from collections.abc import Callable, Coroutine, Hashable
from enum import Enum, auto
from typing import Any
from weakref import WeakValueDictionary

from cachetools import FIFOCache
from twisted.internet.defer import Deferred, DeferredSemaphore
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from bridge.push.guard import Target
from bridge.scheduling.deferreds import start_coroutine
from bridge.scheduling.descriptors import get_webhook_connection_limit

# These two limits apply to each `LatencyClass` separately.
MAX_POSTS = 256
MAX_POSTS_PER_HOST = 32
MAX_POSTS_PER_PATH = 16
SLOW_LATENCY_THRESHOLD = 2
MAX_TRACKED_ENDPOINTS = 20_000


class LatencyClass(Enum):
    """The latency of an endpoint's last POST. Each class has its own concurrency limits."""

    FAST = auto()
    SLOW = auto()
    UNKNOWN = auto()
    # Some receivers have a path for each task, and some hosts serve many receivers.
    UNKNOWN_ON_SLOW_HOST = auto()


class DeliveryLimiter:
    def __init__(self, clock: IReactorTime) -> None:
        self._clock = clock
        self._semaphores: WeakValueDictionary[Hashable, DeferredSemaphore] = WeakValueDictionary()
        # By the hash of a host or path, since a path can be long. The least recently used comes first.
        self._slow: FIFOCache[int, bool] = FIFOCache(MAX_TRACKED_ENDPOINTS)

    def run_delivery(self, target: Target, post: Callable[[], Coroutine[Any, Any, bool]]) -> Deferred[bool]:
        """Return True to be called again: `post` returned True, or the latency class of `target` changed."""
        latency_class = self._get_latency_class(target)
        per_path = self._get_semaphore(_get_path_key(target), MAX_POSTS_PER_PATH)
        per_host = self._get_semaphore((latency_class, _get_host_key(target)), MAX_POSTS_PER_HOST)
        per_class = self._get_semaphore(
            latency_class, min(MAX_POSTS, get_webhook_connection_limit() // len(LatencyClass))
        )

        acquired: list[DeferredSemaphore] = []

        async def post_unless_reclassified() -> bool:
            # Acquire the narrowest semaphore first, so that a waiter on one path blocks no other path.
            for semaphore in (per_path, per_host, per_class):
                await semaphore.acquire()
                acquired.append(semaphore)
            if self._get_latency_class(target) is latency_class:
                return await post()
            # Each release resumes the next waiter synchronously, so a long queue would overflow the stack.
            await deferLater(self._clock, 0)
            return True

        def release_semaphores[T](result: T) -> T:
            while acquired:
                acquired.pop().release()
            return result

        return start_coroutine(post_unless_reclassified()).addBoth(release_semaphores)

    def record_latency(self, target: Target, seconds: float) -> None:
        """Record that a POST to `target` took `seconds`, whether it succeeded or failed."""
        for key in map(hash, (_get_host_key(target), _get_path_key(target))):
            self._slow[key] = seconds >= SLOW_LATENCY_THRESHOLD

    def _get_latency_class(self, target: Target) -> LatencyClass:
        slow = self._slow.get(hash(_get_path_key(target)))
        if slow is None:
            return (
                LatencyClass.UNKNOWN_ON_SLOW_HOST
                if self._slow.get(hash(_get_host_key(target)))
                else LatencyClass.UNKNOWN
            )
        return LatencyClass.SLOW if slow else LatencyClass.FAST

    def _get_semaphore(self, name: Hashable, size: int) -> DeferredSemaphore:
        return self._semaphores.get(name) or self._semaphores.setdefault(name, DeferredSemaphore(size))


def _get_host_key(target: Target) -> Hashable:
    return target.host, target.port


def _get_path_key(target: Target) -> Hashable:
    return target.host, target.port, target.path
