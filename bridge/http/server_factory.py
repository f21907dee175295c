"""The connections of an HTTP server: their limit, eviction, timeouts and shutdown."""

from collections.abc import Callable, Coroutine
from itertools import islice
from typing import Any, Protocol

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IAddress, IReactorTime
from twisted.internet.protocol import ServerFactory

from bridge.http.server_connection import HttpConnection
from bridge.http.server_transaction import HttpTransaction
from bridge.http.unauthenticated import UnauthenticatedConnections
from bridge.scheduling.descriptors import get_accept_batch_size
from bridge.scheduling.throttled_warning import ThrottledWarning
from bridge.scheduling.timeouts import Timeouts

# Seconds for which input is discarded after a rejection. An earlier close could reset the connection
# before the client reads the response.
LINGER_TIMEOUT = 5.0
# Interval at which a half-closed connection is checked for a reset.
RESET_POLL_INTERVAL = 1.0
# Delay before an idle connection is closed at shutdown. A request in transit would otherwise get a reset.
SHUTDOWN_GRACE_TIMEOUT = 0.5
# At the connection limit, a connection that is unauthenticated or idle for this many seconds is evictable.
MIN_EVICTION_AGE = 1.0
# Maximum connections examined in the search for an idle one.
MAX_EVICTION_CANDIDATES = 100

Handler = Callable[[HttpTransaction], Coroutine[Any, Any, None]]


class RequestLimits(Protocol):
    @property
    def request_bytes(self) -> int: ...

    @property
    def request_deadline(self) -> float: ...


class HttpFactory(ServerFactory):
    noisy = False

    def __init__(
        self,
        handler: Handler,
        clock: IReactorTime,
        get_limits: Callable[[], RequestLimits],
        get_max_connections: Callable[[], int],
        get_peer_certificate: Callable[[Any], bytes],
    ) -> None:
        self.handler = handler
        self.get_limits = get_limits
        self.get_peer_certificate = get_peer_certificate
        self._get_max_connections = get_max_connections
        self.connections: set[HttpConnection] = set()
        self.is_closing = False
        self.read_timeouts = Timeouts(clock, self._get_request_timeout, HttpConnection.on_read_timeout)
        self.write_timeouts = Timeouts(clock, self._get_request_timeout, HttpConnection.abort)
        self.linger_timeouts = Timeouts(clock, lambda: LINGER_TIMEOUT, HttpConnection.abort)
        self.reset_poll_timeouts = Timeouts(clock, lambda: RESET_POLL_INTERVAL, HttpConnection.abort_if_reset)
        self.shutdown_grace_timeouts = Timeouts(
            clock, lambda: SHUTDOWN_GRACE_TIMEOUT, HttpConnection.close_if_idle
        )
        self.unauthenticated = UnauthenticatedConnections[HttpConnection]()
        self._limit_warning = ThrottledWarning(
            clock,
            "The HTTP port has its limit of {limit} connections. A new one from {address} replaces an "
            "unauthenticated or idle one, or else gets 503. See limits.connections and `ulimit -n`",
        )
        self._clock = clock
        self._close_waiters: list[Deferred[None]] = []

    def buildProtocol(self, addr: IAddress | None) -> HttpConnection:
        return HttpConnection(self, getattr(addr, "host", "local"))

    def add_connection(self, connection: HttpConnection) -> bool:
        """Return whether `connection` is within the connection limit, after evicting another if needed."""
        limit, now = self._get_max_connections(), self._clock.seconds()
        evicted = None
        if len(self.connections) >= limit:
            self._limit_warning.report(limit=limit, address=connection.address)
            evicted = self._find_evictable(connection.address, now - MIN_EVICTION_AGE)
        # Evicting a connection that was itself over the limit frees no capacity.
        is_admitted = len(self.connections) < limit or (evicted is not None and not evicted.is_over_limit)
        self.connections.add(connection)
        self.unauthenticated.add(connection, now)
        if evicted:
            evicted.abort()
            self.remove_connection(evicted)
        return is_admitted

    def _find_evictable(self, new_address: str, idle_before: float) -> HttpConnection | None:
        if evictable := self.unauthenticated.find_evictable(
            new_address, idle_before, get_accept_batch_size()
        ):
            return evictable
        candidates = islice(self.read_timeouts.iter_started_before(idle_before), MAX_EVICTION_CANDIDATES)
        return next((candidate for candidate in candidates if candidate.is_idle()), None)

    def close_when_idle(self) -> None:
        self.is_closing = True
        for connection in list(self.connections):
            connection.is_closing = True
            self.shutdown_grace_timeouts.restart(connection)

    async def wait_closed(self, grace: float) -> None:
        """Wait until all connections close. Abort those that are still open after `grace` seconds."""
        if self.connections:
            timer = self._clock.callLater(grace, self._abort_all)
            self._close_waiters.append(closed := Deferred[None]())
            await closed
            if timer.active():
                timer.cancel()

    def remove_connection(self, connection: HttpConnection) -> None:
        self.connections.discard(connection)
        self.unauthenticated.discard(connection)
        for timeouts in (
            self.read_timeouts,
            self.write_timeouts,
            self.linger_timeouts,
            self.reset_poll_timeouts,
            self.shutdown_grace_timeouts,
        ):
            timeouts.cancel(connection)
        while self._close_waiters and not self.connections:
            self._close_waiters.pop().callback(None)

    def _get_request_timeout(self) -> float:
        return self.get_limits().request_deadline

    def _abort_all(self) -> None:
        for connection in list(self.connections):
            connection.abort()
