"""Installs the process's reactor and runs a command's coroutine on it."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import txaio
import uvloop
from twisted.internet import asyncioreactor
from twisted.internet.defer import Deferred
from twisted.internet.main import installReactor
from twisted.python.failure import Failure

from bridge.scheduling.reactor import UvReactor

Reactor = asyncioreactor.AsyncioSelectorReactor


def install_reactor() -> Reactor:
    """Install and return the reactor. Call this before importing Klein, which installs the default one."""
    if "twisted.internet.reactor" not in sys.modules:
        loop = uvloop.new_event_loop()
        asyncio.set_event_loop(loop)
        installReactor(UvReactor(loop))
        txaio.use_twisted()
    reactor = sys.modules["twisted.internet.reactor"]
    assert isinstance(reactor, Reactor)
    return reactor


def run[T](main: Callable[[Reactor], Coroutine[Any, Any, T]]) -> T:
    """Return what `main(reactor)` returns, or raise what it raises.

    Unless `main` has called `wait_for_stop_signal`, SIGINT and SIGTERM cancel it and raise KeyboardInterrupt.
    """
    reactor = install_reactor()
    outcome: list[T | Failure] = []
    interrupted = False

    def on_result(result: T | Failure) -> None:
        outcome.append(result)
        reactor.stop()

    def start_main() -> None:
        def on_interrupt() -> None:
            nonlocal interrupted
            interrupted = True
            deferred.cancel()

        _set_stop_handler(on_interrupt)
        deferred = Deferred.fromCoroutine(main(reactor))
        deferred.addBoth(on_result)

    reactor.callLater(0, start_main)
    reactor.run(installSignalHandlers=False)
    [result] = outcome
    if isinstance(result, Failure):
        if interrupted:
            raise KeyboardInterrupt
        result.raiseException()
    return result


def wait_for_stop_signal() -> Deferred[None]:
    """Return a Deferred that fires at the first SIGINT or SIGTERM, for graceful shutdown."""
    stopped: Deferred[None] = Deferred()
    _set_stop_handler(lambda: fire_once(stopped))
    return stopped


def fire_once(stopped: Deferred[None]) -> None:
    if not stopped.called:
        stopped.callback(None)


def _set_stop_handler(handler: Callable[[], None]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, handler)
