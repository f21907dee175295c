"""Resolves caller-supplied webhook hosts in a dedicated thread pool."""

import socket
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred, DeferredSemaphore
from twisted.internet.task import deferLater
from twisted.internet.threads import deferToThreadPool
from twisted.python.threadpool import ThreadPool

from bridge.scheduling.single_flight import SingleFlight

MAX_LOOKUPS = 32

# Returns a host's addresses in order of preference, or an empty list if it does not resolve.
Resolver = Callable[[str], Awaitable[list[str]]]


class SystemResolver:
    """Concurrent lookups of one host share a thread. A queued lookup with no waiters is skipped."""

    def __init__(self, reactor: Any, getaddrinfo: Callable[..., Any] = socket.getaddrinfo) -> None:
        self._reactor = reactor
        self._getaddrinfo = getaddrinfo
        self._lookups: SingleFlight[list[str]] = SingleFlight()
        self._free_threads = DeferredSemaphore(MAX_LOOKUPS)
        self._threads = ThreadPool(0, MAX_LOOKUPS, "webhook-dns")
        # A lookup cannot be interrupted, and must not keep the process alive.
        self._threads.threadFactory = partial(threading.Thread, daemon=True)  # type: ignore[assignment]
        self._threads.start()

    def __call__(self, host: str) -> Deferred[list[str]]:
        async def run_lookup() -> list[str]:
            async with self._free_threads:
                await deferLater(self._reactor, 0)  # prevents recursion when a long queue drains
                if not self._lookups.is_awaited(host):
                    return []
                return await deferToThreadPool(self._reactor, self._threads, self._resolve_host, host)

        return self._lookups.join_call(host, run_lookup)

    def _resolve_host(self, host: str) -> list[str]:
        try:
            return [entry[4][0] for entry in self._getaddrinfo(host, None, type=socket.SOCK_STREAM)]
        except OSError, UnicodeError:
            return []
