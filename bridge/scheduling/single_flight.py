"""Deduplicates concurrent calls that have the same key."""

from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure


class SingleFlight[T]:
    """Each waiter has its own Deferred, so cancelling one affects neither the call nor other waiters."""

    def __init__(self) -> None:
        self._waiters: dict[Hashable, list[Deferred[T]]] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._waiters

    def is_awaited(self, key: Hashable) -> bool:
        return any(not waiter.called for waiter in self._waiters[key])

    def join_call(self, key: Hashable, call: Callable[[], Coroutine[Any, Any, T]]) -> Deferred[T]:
        waiter: Deferred[T] = Deferred()
        if key in self._waiters:
            self._waiters[key].append(waiter)
        else:
            self._waiters[key] = [waiter]
            Deferred.fromCoroutine(call()).addBoth(self._notify_waiters, key)
        return waiter

    def _notify_waiters(self, result: T | Failure, key: Hashable) -> None:
        for waiter in self._waiters.pop(key):
            if not waiter.called:
                waiter.callback(result)
