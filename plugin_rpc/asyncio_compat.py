"""Adapters between Deferreds and asyncio futures, which share one event loop but cannot await each other."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from twisted.python.failure import Failure


def from_asyncio[T](coroutine: Coroutine[Any, Any, T]) -> Deferred[T]:
    """Unlike `Deferred.fromFuture`, cancellation raises Twisted's `CancelledError`, which callers expect."""
    task = asyncio.ensure_future(coroutine)

    def cancel_task(_: object) -> None:
        task.cancel()

    outcome: Deferred[T] = Deferred(cancel_task)

    def on_task_done(_: object) -> None:
        error = CancelledError() if task.cancelled() else task.exception()
        if not outcome.called:
            outcome.callback(Failure(error) if error else task.result())

    task.add_done_callback(on_task_done)
    return outcome


def from_twisted[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Cancelling the returned future also cancels the Deferred of `coroutine`."""
    return Deferred.fromCoroutine(coroutine).asFuture(asyncio.get_running_loop())
