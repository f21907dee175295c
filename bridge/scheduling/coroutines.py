"""Async helpers: a timeout wrapper, and a coroutine whose result several waiters share."""

from collections.abc import Coroutine
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure


async def run_with_timeout[T](
    clock: IReactorTime, timeout: float | None, coroutine: Coroutine[Any, Any, T]
) -> T:
    """Run `coroutine`. After `timeout` seconds, cancel it and raise TimeoutError in place of its error."""
    deferred = Deferred.fromCoroutine(coroutine)
    if timeout is not None:
        deferred.addTimeout(timeout, clock, onTimeoutCancel=_on_timeout)
    return await deferred


def _on_timeout(result: object, timeout: float) -> Any:
    if isinstance(result, Failure):
        raise TimeoutError
    return result


class SharedCoroutine[T]:
    """Starts `coroutine` immediately and caches its result. Cancelling a waiter does not cancel it."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._outcome: list[Any] = []
        self._waiters: list[Deferred[T]] = []
        self._deferred = Deferred.fromCoroutine(coroutine).addBoth(self._on_result)

    @property
    def is_done(self) -> bool:
        return bool(self._outcome)

    def wait(self) -> Deferred[T]:
        waiter: Deferred[T] = Deferred(self._waiters.remove)
        if self.is_done:
            waiter.callback(self._outcome[0])
        else:
            self._waiters.append(waiter)
        return waiter

    def cancel(self) -> None:
        self._deferred.cancel()

    def _on_result(self, outcome: T | Failure) -> None:
        self._outcome.append(outcome)
        while self._waiters:
            self._waiters.pop(0).callback(outcome)
