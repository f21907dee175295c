"""Counts running and queued turns for the limits, without a COUNT query on every send."""

import zlib
from collections import deque

from bridge.store.transaction import Transaction
from bridge.store.writer import MAX_BATCH_QUERIES

# Maximum number of sends between two COUNT queries, which also detect other replicas' turns.
SENDS_PER_COUNT = 128
MAX_CACHED_CALLERS = 10_000
# Replicas lock a limit and count exactly once the total is within this many turns of it. That exceeds what
# the other replicas can admit during `MAX_TOTAL_AGE_MS`.
LOCK_MARGIN = 4096
MAX_TOTAL_AGE_MS = 1000
# Callers are hashed to this many locks, which bounds their use of the server's lock table.
CALLER_LOCK_COUNT = 1024

_COUNT_ALL = """SELECT coalesce(sum(waiting), 0) + count(*) FILTER (WHERE phase = 'running')
    FROM bridge_lanes WHERE is_active = 1"""
_COUNT_OWNED = """SELECT
    (SELECT count(*) FROM bridge_lanes WHERE is_active = 1 AND phase = 'running' AND owner = ?)
    + (SELECT count(*) FROM bridge_queue WHERE owner = ?)"""


class ActiveTaskCounter:
    """The last count plus the sends since then is an upper bound. Recount when that bound reaches the limit.

    Except for `add_pending_owner`, used in the writer's thread only.
    """

    def __init__(self) -> None:
        self._estimates: dict[str | None, tuple[int, int]] = {}
        # The owners found at their limit in `_full_owners_txn`, so that a batch of rejections counts once.
        self._full_owners: set[str | None] = set()
        self._full_owners_txn: Transaction | None = None
        # Whether that transaction has counted all turns.
        self._has_counted = False
        self._counted_at = 0
        # The owners that this transaction has counted under their lock.
        self._locked_owners: set[str | None] = set()
        self._pending_owners: deque[str] = deque(maxlen=MAX_BATCH_QUERIES)

    def add_pending_owner(self, owner: str) -> None:
        """Call before a send is written, so that the callers of a batch are locked and counted together."""
        self._pending_owners.append(owner)

    def count_turn(self, owner: str) -> None:
        """Include a turn that is added without a call to `is_full` in the upper bounds."""
        for key in (None, owner):
            if estimate := self._estimates.get(key):
                self._estimates[key] = estimate[0], estimate[1] + 1

    def is_full(self, txn: Transaction, owner: str | None, limit: int) -> bool:
        """Return whether `owner` has `limit` active turns. If `owner` is None, count all owners' turns.

        Can take a lock, so call it before the query's first change.
        """
        if txn is not self._full_owners_txn:
            self._full_owners, self._full_owners_txn, self._has_counted = set(), txn, False
            self._locked_owners.clear()
        if owner in self._full_owners:
            return True
        if txn.dialect.needs_locks and owner not in self._locked_owners and self._is_near_limit(txn, limit):
            self._count_under_lock(txn, owner)
        last_count, send_count = self._estimates.get(owner, (0, SENDS_PER_COUNT))
        if send_count >= SENDS_PER_COUNT or 0 < limit <= last_count + send_count:
            total = self._count_all_turns(txn, is_exact=owner is None)
            # Counting by `owner` scans its queue. Far below `limit`, the global total suffices as a bound.
            if owner is not None and (owner in self._locked_owners or 0 < limit <= total + SENDS_PER_COUNT):
                [(total,)] = txn.fetch_all(_COUNT_OWNED, owner, owner)
            last_count, send_count = int(total), 0
            if len(self._estimates) >= MAX_CACHED_CALLERS:
                self._estimates.clear()
        self._estimates[owner] = last_count, send_count + 1
        if 0 < limit <= last_count + send_count:
            self._full_owners.add(owner)
        return owner in self._full_owners

    def _is_near_limit(self, txn: Transaction, limit: int) -> bool:
        if not limit or limit <= LOCK_MARGIN:
            return bool(limit)
        if None not in self._estimates or txn.now - self._counted_at > MAX_TOTAL_AGE_MS:
            self._count_all_turns(txn, is_exact=True)
        return limit <= sum(self._estimates[None]) + LOCK_MARGIN

    def _count_under_lock(self, txn: Transaction, owner: str | None) -> None:
        if len(self._estimates) >= MAX_CACHED_CALLERS:
            self._estimates.clear()
        if owner is None:
            txn.acquire_lock("task limit")
            self._estimates[None] = self._count_all_turns(txn, is_exact=True), 0
            self._locked_owners.add(None)
            return
        owners = {owner, *(self._pending_owners.popleft() for _ in range(len(self._pending_owners)))}
        lock_names = {key: f"task limit {zlib.crc32(key.encode()) % CALLER_LOCK_COUNT}" for key in owners}
        held_names = txn.try_locks(set(lock_names.values()))
        locked_owners = [key for key in owners if lock_names[key] in held_names]
        results = txn.fetch_each(_COUNT_OWNED, [(key, key) for key in locked_owners])
        for key, [(count,)] in zip(locked_owners, results, strict=True):
            self._estimates[key] = int(count), 0
        self._locked_owners.update(locked_owners)
        txn.acquire_lock(lock_names[owner])

    def _count_all_turns(self, txn: Transaction, *, is_exact: bool) -> int:
        """Unless `is_exact`, an upper bound suffices, so that the callers of a batch share one query."""
        if not is_exact and self._has_counted and (estimate := self._estimates.get(None)):
            return sum(estimate) - 1  # the global limit was checked first, which counted this send
        [(total,)] = txn.fetch_all(_COUNT_ALL)
        self._estimates[None], self._has_counted, self._counted_at = (int(total), 1), True, txn.now
        return int(total)
