"""Each test runs on Twisted's implementation too, which defines the expected behaviour."""

import asyncio
import gc
import sys
import weakref
from contextlib import closing
from contextvars import ContextVar

import pytest
from twisted.internet.defer import AlreadyCalledError, CancelledError, Deferred, DeferredList, succeed
from twisted.internet.task import Clock
from twisted.logger import capturedLogs

from bridge.scheduling.deferreds import DirectDeferred, start_coroutine


@pytest.fixture(params=[Deferred, DirectDeferred])
def create_deferred(request):
    return request.param


@pytest.fixture(params=[Deferred.fromCoroutine, start_coroutine])
def start(request):
    return request.param


def collect_results(deferred):
    results = []
    deferred.addCallbacks(results.append, lambda failure: results.append(failure.type))
    return results


async def await_all(*deferreds):
    return [await deferred for deferred in deferreds]


def test_coroutine_receives_results_that_arrive_before_and_after_await(start, create_deferred):
    first, second = create_deferred(), create_deferred()
    results = collect_results(start(await_all(first, second)))
    second.callback(2)
    assert results == []
    first.callback(1)
    assert results == [[1, 2]]


@pytest.mark.parametrize("fails_before_await", [False, True])
def test_failure_is_raised_in_coroutine(start, create_deferred, fails_before_await):
    first, second = create_deferred(), create_deferred()
    results = collect_results(start(await_all(first, second)))
    if fails_before_await:
        second.errback(KeyError())
    first.callback(1)
    if not fails_before_await:
        second.errback(KeyError())
    assert results == [KeyError]


def test_callbacks_run_in_order_around_await(start, create_deferred):
    awaited, chained = create_deferred(), create_deferred()
    awaited.addCallback(lambda value: chained.addCallback(lambda other: value + other))
    results = collect_results(start(await_all(awaited)))
    later_results = collect_results(awaited)
    awaited.callback(1)
    assert results == later_results == []
    chained.callback(2)
    assert (results, later_results) == ([[3]], [None])


def test_callback_added_after_await_still_runs(start, create_deferred):
    awaited = create_deferred()
    results = collect_results(start(await_all(awaited)))
    later_results = collect_results(DeferredList([awaited]))
    awaited.callback(1)
    assert (results, later_results) == ([[1]], [[(True, None)]])


def test_cancel_reaches_innermost_canceller(start, create_deferred):
    canceled = []
    awaited = create_deferred(canceled.append)
    outer = succeed(None).addCallback(lambda _: start(await_all(start(await_all(awaited)))))
    results = collect_results(outer)
    outer.cancel()
    assert (canceled, results) == ([awaited], [CancelledError])


def test_coroutine_can_suppress_cancellation(start, create_deferred):
    first, second = create_deferred(), create_deferred()

    async def await_fallback():
        try:
            await first
        except CancelledError:
            return await second

    job = start(await_fallback())
    results = collect_results(job)
    job.cancel()
    first.callback("ignored after cancel")
    assert results == []
    second.callback(2)
    job.cancel()
    assert results == [2]


def test_timeout_cancels_coroutine(start, create_deferred):
    clock = Clock()
    results = collect_results(start(await_all(create_deferred())).addTimeout(1, clock))
    clock.advance(1)
    assert [error.__name__ for error in results] == ["TimeoutError"]


def test_second_result_is_rejected(start, create_deferred):
    awaited = create_deferred()
    start(await_all(awaited))
    awaited.callback(1)
    with pytest.raises(AlreadyCalledError):
        awaited.callback(2)


def test_coroutine_has_own_context(start, create_deferred):
    variable, awaited = ContextVar("variable", default="outer"), create_deferred()

    async def set_variable():
        variable.set("inner")
        await awaited
        return variable.get()

    results = collect_results(start(set_variable()))
    awaited.callback(None)
    assert (results, variable.get()) == (["inner"], "outer")


def test_unhandled_failure_is_logged(start):
    async def raise_error():
        raise ZeroDivisionError

    with capturedLogs() as events:
        start(raise_error())
        gc.collect(0)
    assert ZeroDivisionError in [event["log_failure"].type for event in events if "log_failure" in event]


def test_consumer_error_goes_to_next_errback():
    deferred = DirectDeferred()
    deferred.add_consumer(lambda value: 1 / value)
    results = collect_results(deferred)
    deferred.callback(0)
    assert results == [ZeroDivisionError]


def test_resumed_coroutine_can_await_the_same_result_again(start, create_deferred):
    awaited = create_deferred()
    results = collect_results(start(await_all(awaited, awaited)))
    awaited.callback(1)
    assert results == [[1, 1]]


def test_callbacks_wait_until_the_resumed_coroutine_suspends(start, create_deferred):
    awaited, calls = create_deferred(), []

    async def add_callback():
        await awaited
        awaited.addCallback(lambda _: calls.append("added by the coroutine"))
        calls.append("coroutine")

    start(add_callback())
    awaited.addCallback(lambda _: calls.append("added after the await"))
    awaited.callback(1)
    assert calls == ["coroutine", "added after the await", "added by the coroutine"]


def test_coroutine_can_cancel_itself_while_it_runs(start, create_deferred):
    first, second = create_deferred(), create_deferred()

    async def cancel_job():
        await first
        job.cancel()
        return await second

    job = start(cancel_job())
    results = collect_results(job)
    first.callback(1)
    second.callback(2)
    assert results == [2]


def test_awaiting_available_results_does_not_recurse(start, create_deferred):
    deferreds = [create_deferred() for _ in range(2 * sys.getrecursionlimit())]
    results = collect_results(start(await_all(*deferreds)))
    for deferred in reversed(deferreds):
        deferred.callback(1)
    assert results == [[1] * len(deferreds)]


def test_awaiting_an_asyncio_future_fails_the_coroutine(start, create_deferred):
    first = create_deferred()
    with closing(asyncio.new_event_loop()) as loop:
        results = collect_results(start(await_all(first, loop.create_future())))
        first.callback(1)
    assert results == [RuntimeError]


def test_handled_failure_frees_variables_without_garbage_collection(start):
    async def raise_error(payload):
        raise KeyError

    payload = set()
    reference = weakref.ref(payload)
    gc.disable()
    try:
        collect_results(start(raise_error(payload)))
        del payload
        assert reference() is None
    finally:
        gc.enable()
