"""Runs long admin work on the reactor in short slices, so that it does not delay callers."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from weakref import WeakKeyDictionary

from twisted.internet.defer import DeferredLock
from twisted.internet.interfaces import IReactorTime

# In seconds. Without an idle interval, the SQL threads would wait for the GIL after each statement.
SLICE_DURATION = 0.0005
IDLE_INTERVAL = 0.001

# Concurrent jobs alternate, so their total share of the reactor's time does not grow with their number.
_locks: WeakKeyDictionary[IReactorTime, DeferredLock] = WeakKeyDictionary()


async def collect_in_slices[T](clock: IReactorTime, items: Iterable[T]) -> list[T]:
    """Return `list(items)`. A slice ends between two items, so each must be cheap to produce."""
    results: list[T] = []
    iterator, lock = iter(items), _locks.setdefault(clock, DeferredLock())
    is_exhausted = False
    while not is_exhausted:
        await lock.acquire()
        try:
            is_exhausted = _run_slice(iterator, results)
        finally:
            # `release` runs the next waiter inside the call, so a series of short jobs would recurse.
            if is_exhausted and not lock.waiting:
                lock.release()
            else:
                clock.callLater(IDLE_INTERVAL, lock.release)
    return results


def _run_slice[T](iterator: Iterator[T], results: list[T]) -> bool:
    """Return whether `iterator` is exhausted."""
    deadline = perf_counter() + SLICE_DURATION
    for item in iterator:
        results.append(item)
        if perf_counter() >= deadline:
            return False
    return True
