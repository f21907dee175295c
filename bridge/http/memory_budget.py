"""Bounds the total memory of outgoing payloads that their peers have not read yet.

A writer builds its payload and calls `try_acquire`. If that fails, it discards the payload, awaits `acquire`
and builds the payload again, so a waiting writer holds no payload.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from operator import attrgetter

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime

from bridge.scheduling.throttled_warning import ThrottledWarning

# A smaller payload costs less than the connection or call that carries it.
MIN_COUNTED_BYTES = 8 * 1024
# A smaller payload is counted but never waits, so large ones do not delay ordinary calls.
MIN_WAITING_BYTES = 128 * 1024
EVICTION_INTERVAL = 0.25


class Reservation:
    """One writer's share of a `MemoryBudget`. Always close it."""

    __slots__ = ("_budget", "_is_closed", "abort", "owner", "size", "stalls_at", "waiter")

    def __init__(
        self, budget: MemoryBudget, owner: Hashable, abort: Callable[[], None] | None = None
    ) -> None:
        """`abort` must make the writer fail and free its payload. It is required only with `start_write`."""
        self._budget = budget
        self._is_closed = False
        self.owner = owner
        self.abort = abort
        self.size = 0
        self.stalls_at = math.inf
        self.waiter: Deferred[None] | None = None

    def try_acquire(self, size: int) -> bool:
        if size >= MIN_COUNTED_BYTES:
            if self._budget.is_full():
                self._budget.schedule_eviction()
                if size >= MIN_WAITING_BYTES:
                    return False
            self.resize(size)
        return True

    async def acquire(self, size: int) -> None:
        """Wait until the budget is below its limit. Call it directly after `try_acquire` has failed."""
        self.waiter = Deferred()
        self._budget.add_waiter(self, size)
        try:
            await self.waiter
        finally:
            self.waiter = None
            self._budget.remove_waiter(self)

    def stop_waiting(self) -> None:
        """Make a pending `acquire` return with nothing acquired."""
        if self.waiter is not None:
            self.waiter.callback(None)

    def resize(self, size: int) -> None:
        """Count `size` bytes whether or not they fit. 0 releases the reservation for reuse."""
        if size != self.size and not self._is_closed:
            change, self.size, self.stalls_at = size - self.size, size, math.inf
            self._budget.record_change(self, change)

    def start_write(self, timeout: float) -> None:
        """Allow eviction if neither this method nor `resize` is called again within `timeout` seconds."""
        if self.size:
            self.stalls_at = self._budget.clock.seconds() + timeout

    def close(self) -> None:
        self.resize(0)
        self._is_closed = True


class MemoryBudget:
    """Admits a payload while the total is under the limit, so a payload of any size is eventually sent."""

    def __init__(self, clock: IReactorTime, get_limit: Callable[[], int]) -> None:
        self.clock = clock
        self.used_bytes = 0
        self._get_limit = get_limit
        self._holders: set[Reservation] = set()
        self._bytes_by_owner: Counter[Hashable] = Counter()
        # Each owner's waiting reservations and their sizes, oldest first.
        self._waiters: dict[Hashable, dict[Reservation, int]] = {}
        self._is_granting = False
        self._eviction: IDelayedCall | None = None
        self._eviction_warning = ThrottledWarning(
            clock,
            "Closing a connection of {caller} that stopped reading a response, because unread responses "
            "fill limits.response_buffer_bytes ({limit})",
        )

    def is_full(self) -> bool:
        return 0 < self._get_limit() <= self.used_bytes

    def record_change(self, reservation: Reservation, change: int) -> None:
        self.used_bytes += change
        self._bytes_by_owner[reservation.owner] += change
        if not self._bytes_by_owner[reservation.owner]:
            del self._bytes_by_owner[reservation.owner]
        if reservation.size:
            self._holders.add(reservation)
        else:
            self._holders.discard(reservation)
        if change < 0:
            self._grant_waiters()

    def add_waiter(self, reservation: Reservation, size: int) -> None:
        self._waiters.setdefault(reservation.owner, {})[reservation] = size

    def remove_waiter(self, reservation: Reservation) -> None:
        if queue := self._waiters.get(reservation.owner):
            queue.pop(reservation, None)
            if not queue:
                del self._waiters[reservation.owner]

    def schedule_eviction(self) -> None:
        if self._eviction is None:
            due_at = self.clock.seconds() + EVICTION_INTERVAL
            self._eviction = self.clock.callLater(EVICTION_INTERVAL, self._evict_stalled, due_at)

    def _grant_waiters(self) -> None:
        """Grant first to the owner with the fewest reserved bytes, so that its queue is not starved."""
        if self._is_granting:
            return
        self._is_granting = True
        try:
            while self._waiters and not self.is_full():
                owner = min(self._waiters, key=self._bytes_by_owner.__getitem__)
                queue = self._waiters[owner] = self._waiters.pop(owner)  # ties rotate
                reservation, size = next(iter(queue.items()))
                self.remove_waiter(reservation)
                reservation.resize(size)
                reservation.stop_waiting()
        finally:
            self._is_granting = False

    def _evict_stalled(self, due_at: float) -> None:
        self._eviction = None
        self._grant_waiters()  # a reload may have raised the limit
        now = self.clock.seconds()
        # After a late timer, a write may look stalled only because the reactor was busy.
        if now - due_at <= EVICTION_INTERVAL:
            stalled = [holder for holder in self._holders if holder.stalls_at <= now]
            for holder in sorted(stalled, key=attrgetter("stalls_at")):
                if holder.abort and holder.size and self.is_full():
                    self._eviction_warning.report(caller=holder.owner, limit=self._get_limit())
                    holder.abort()
                    holder.close()
        if self._waiters:
            self.schedule_eviction()
