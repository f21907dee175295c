"""A Deferred and a coroutine driver for hot paths. Both interoperate with Twisted's, at a third of the CPU.

Most Deferreds have one consumer, so Twisted's loop over a chain of callbacks is pure overhead for them.
"""

from collections.abc import Callable, Coroutine, Generator
from contextvars import Context, copy_context
from typing import Any

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure


class DirectDeferred[T](Deferred[T]):
    """Calls its consumer directly, and runs the callback chain only if that is not empty. Never pause it."""

    # Slots, and one class for coroutines too, let the interpreter specialize every attribute access.
    __slots__ = (
        "_awaited",
        "_callbacks",
        "_canceller",
        "_consumer",
        "_context",
        "_coroutine",
        "_runningCallbacks",
        "called",
        "result",
    )

    _context: Context
    _coroutine: Coroutine[Any, Any, T]

    def __init__(self, canceller: Callable[[Deferred[Any]], None] | None = None) -> None:
        self._callbacks, self._canceller, self.called = [], canceller, False
        self._runningCallbacks = False
        self._consumer: Callable[[Any], None] | None = None
        # What the coroutine last awaited, if this is a coroutine's result.
        self._awaited: Deferred[Any] | None = None

    def add_consumer(self, consumer: Callable[[T | Failure], None]) -> None:
        """Equivalent to `addBoth(consumer)`. Later callbacks receive None."""
        if self._consumer is not None or self._callbacks or self.called:
            self.addBoth(consumer)
        else:
            self._consumer = consumer

    def callback(self, result: T | Failure) -> None:
        if self.called:
            super()._startRunCallbacks(result)  # raises AlreadyCalledError, except after `cancel`
            return
        self.called, self._canceller, self.result = True, None, result
        if (consumer := self._consumer) is None:
            if isinstance(result, Failure):
                self._runCallbacks()  # arranges for an unhandled failure to be logged
        else:
            # A callback that `consumer` adds must wait until it returns.
            self._consumer, self._runningCallbacks = None, True
            try:
                consumer(result)
            except BaseException:
                self.result, self._runningCallbacks = Failure(), False
                self._runCallbacks()
            else:
                self.result, self._runningCallbacks = None, False
        if self._callbacks:
            self._runCallbacks()

    # `errback` and `cancel` call this.
    _startRunCallbacks = callback  # type: ignore[assignment]

    def __await__(self) -> Generator[Deferred[T], Any, T]:
        if not self.called:
            return (yield self)  # type: ignore[no-any-return]
        if self.paused or isinstance(self.result, Failure):
            return (yield from self.__iter__())
        return self.result  # type: ignore[return-value]

    def _resume_coroutine(self, result: object) -> None:
        try:
            if isinstance(result, Failure):
                awaited = self._context.run(result.throwExceptionIntoGenerator, self._coroutine)
            else:
                awaited = self._context.run(self._coroutine.send, result)
        except StopIteration as stop:
            result = stop.value
        except BaseException:
            result = Failure()
        else:
            self._awaited = awaited
            if type(awaited) is DirectDeferred:
                awaited.add_consumer(self._resume_coroutine)
            elif isinstance(awaited, Deferred):
                awaited.addBoth(self._resume_coroutine)
            else:
                self._resume_coroutine(Failure(RuntimeError(f"Cannot await {awaited!r}: not a Deferred")))
            return
        self.callback(result)  # type: ignore[arg-type]
        del result  # a failure's traceback refers to this frame, which would form a reference cycle

    def cancel(self) -> None:
        if self.called or self._awaited is None:
            super().cancel()
        else:
            self._awaited.cancel()


def create_fired_deferred[T](result: T) -> DirectDeferred[T]:
    """Equivalent to Twisted's `succeed`."""
    deferred: DirectDeferred[T] = DirectDeferred()
    deferred.callback(result)
    return deferred


def start_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> DirectDeferred[T]:
    """Equivalent to `Deferred.fromCoroutine`: cancelling the result cancels what `coroutine` awaits."""
    deferred: DirectDeferred[T] = DirectDeferred()
    deferred._coroutine, deferred._context = coroutine, copy_context()
    deferred._resume_coroutine(None)
    return deferred
