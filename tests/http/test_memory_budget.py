"""Random sequences of writer operations preserve the budget's invariants."""

import random
from contextlib import closing

import pytest
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import Clock

from bridge.http.memory_budget import EVICTION_INTERVAL, MIN_WAITING_BYTES, MemoryBudget, Reservation

LIMIT = 10 * MIN_WAITING_BYTES
MAX_SIZE = 2 * LIMIT
STALL_TIMEOUT = 1


class Writer:
    """Holds `size` bytes until `read` fires, or until it is cancelled or evicted."""

    def __init__(self, budget, owner, size):
        self.held_bytes, self.read = 0, Deferred()
        self.running = Deferred.fromCoroutine(self._write_payload(budget, owner, size))
        self.running.addErrback(lambda failure: failure.trap(CancelledError))

    async def _write_payload(self, budget, owner, size):
        with closing(Reservation(budget, owner, self.read.cancel)) as reservation:
            if not reservation.try_acquire(size):
                await reservation.acquire(size)
            self.held_bytes = size
            reservation.start_write(STALL_TIMEOUT)
            try:
                await self.read
            finally:
                self.held_bytes = 0


@pytest.mark.parametrize("seed", range(20))
def test_the_total_is_exact_and_bounded_and_every_writer_is_served(seed):
    rng, clock, writers = random.Random(seed), Clock(), []
    budget = MemoryBudget(clock, lambda: LIMIT)
    for _ in range(300):
        action = rng.choice(["start", "start", "read", "cancel", "advance"])
        if action == "start" or not writers:
            writers.append(Writer(budget, rng.choice("abc"), rng.randrange(MIN_WAITING_BYTES, MAX_SIZE)))
        elif action == "advance":
            clock.advance(EVICTION_INTERVAL)
        elif action == "cancel":
            rng.choice(writers).running.cancel()
        elif holders := [writer for writer in writers if writer.held_bytes]:
            rng.choice(holders).read.callback(None)
        writers = [writer for writer in writers if not writer.running.called]
        assert budget.used_bytes == sum(writer.held_bytes for writer in writers) < LIMIT + MAX_SIZE
        assert budget.is_full() or all(writer.held_bytes for writer in writers)
    clock.pump([EVICTION_INTERVAL] * 8 * len(writers))
    assert all(writer.held_bytes or writer.running.called for writer in writers)


def test_a_late_timer_evicts_no_writer():
    clock = Clock()
    budget = MemoryBudget(clock, lambda: LIMIT)
    first, second = Writer(budget, "a", LIMIT), Writer(budget, "b", LIMIT)
    clock.advance(10 * STALL_TIMEOUT)
    assert (first.held_bytes, second.held_bytes) == (LIMIT, 0)
    clock.advance(EVICTION_INTERVAL)
    assert (first.held_bytes, second.held_bytes) == (0, LIMIT)
