"""The production reactor for the test process, in its own thread, so that tests can use blocking clients."""

import asyncio
import threading
import time

from twisted.internet import defer, task, threads

from bridge.cli.runtime import install_reactor
from bridge.scheduling.clock import Uptime

reactor = install_reactor()
_loop = asyncio.get_event_loop()
asyncio.set_event_loop(None)


def _run_reactor():
    asyncio.set_event_loop(_loop)
    reactor.run(installSignalHandlers=False)


threading.Thread(target=_run_reactor, name="reactor", daemon=True).start()
threading._register_atexit(lambda: reactor.threadpool and reactor.threadpool.stop())


def call_in_reactor(function, *args, **kwargs):
    """Call a plain or async function in the reactor thread and return its result."""
    return threads.blockingCallFromThread(reactor, defer.maybeDeferred, function, *args, **kwargs)


class ClockedReactor:
    """A reactor with real sockets and a fake clock that only `advance` changes."""

    def __init__(self):
        self._clock = task.Clock()
        self._clock.advance(int(time.time()))
        self.seconds, self.callLater = self._clock.seconds, self._clock.callLater
        self.get_wall_time = self._clock.seconds

    def get_uptime(self):
        return Uptime("", self.seconds())

    def __getattr__(self, name):
        return getattr(reactor, name)

    def advance(self, seconds):
        call_in_reactor(self._clock.advance, seconds)

    def run_past_timeout(self, started, seconds, function, *args):
        """Like `call_in_reactor`, but advance the clock by `seconds` when the event `started` is set."""
        [call] = call_in_reactor(lambda: [defer.maybeDeferred(function, *args)])
        assert started.wait(30)
        self.advance(seconds)
        return call_in_reactor(lambda: call)
