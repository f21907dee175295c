"""Decides when a batch waits in PostgreSQL's queue for a pool's lock, instead of trying it again later.

The queue passes a busy pool's lock between replicas in order and without a gap. A batch waits for every lock
that has blocked one query, since two replicas that each waited for one could exchange them indefinitely.
It waits in sorted order, before it takes any other lock. `WAIT_TIMEOUT_MS` ends a deadlock that a hash
collision causes.
"""

from collections import Counter
from collections.abc import Sequence

from bridge.store.batch import Query
from bridge.store.dialect import Statement
from bridge.store.rows import POOL_LOCK_KEYS, PoolLocked
from bridge.store.transaction import Transaction

WAIT_TIMEOUT_MS = 200
# After this many consecutive timeouts the holder may be frozen. Each further wait then follows a cooldown,
# so that the other pools are barely delayed. Fewer timeouts also happen when replicas are only slow.
MAX_TIMEOUT_COUNT = 4
COOLDOWN_SECONDS = 2
# A wait delays the whole batch, so a minority of its queries first polls for this many seconds.
MAX_POLL_SECONDS = 0.05

# Also passes the parameters of the next statement as settings, because `DO` takes none.
_TRY_LOCK = f"""SELECT pg_try_advisory_xact_lock({POOL_LOCK_KEYS}),
    set_config('bridge.lock_name', name, true), set_config('bridge.wait_timeout', ?, true)
    FROM (SELECT ?::text AS name) AS names"""
# The exception handler keeps a timeout from aborting the transaction.
_WAIT_FOR_LOCK = f"""DO $$ DECLARE
        name text := current_setting('bridge.lock_name'); timeout text := current_setting('lock_timeout');
    BEGIN
        PERFORM set_config('lock_timeout', current_setting('bridge.wait_timeout'), true);
        PERFORM pg_advisory_xact_lock({POOL_LOCK_KEYS});
        PERFORM set_config('lock_timeout', timeout, true);
    EXCEPTION WHEN lock_not_available THEN END $$"""


class LockContention:
    def __init__(self) -> None:
        # The locks that the next batch waits for.
        self.lock_names: frozenset[str] = frozenset()
        # Whether the running batch found one of `lock_names` held, and then needed no other pool's lock.
        # The next batch then waits without a first attempt, which would fail.
        self.should_keep_waiting = False
        self._timeout_count = 0
        self._cooldown_ends_at = 0.0

    def record_batch(self, query_count: int, blocked_queries: Sequence[Query], now: float) -> None:
        """Set `lock_names` from a finished batch. `blocked_queries` are in their original order."""
        awaited_names = self.lock_names
        self.lock_names = awaited_names if self.should_keep_waiting else frozenset()
        self.should_keep_waiting = False
        if not blocked_queries:
            self._timeout_count, self._cooldown_ends_at = 0, 0
            return
        waits = [
            (query, query.error.lock_name) for query in blocked_queries if isinstance(query.error, PoolLocked)
        ]
        for query, name in waits:
            query.contended_locks |= {name}
        counts = Counter(name for _, name in waits)
        if not awaited_names.isdisjoint(counts):
            self._timeout_count += 1
            if self._timeout_count >= MAX_TIMEOUT_COUNT:
                self._cooldown_ends_at = now + COOLDOWN_SECONDS
        if now >= self._cooldown_ends_at:
            candidates = (
                query.contended_locks
                for query, name in waits
                if 2 * counts[name] >= query_count or now - (query.blocked_at or now) >= MAX_POLL_SECONDS
            )
            self.lock_names = next(candidates, frozenset())


def wait_for_locks(txn: Transaction, lock_names: frozenset[str]) -> bool:
    """Take each pool lock, or skip it after `WAIT_TIMEOUT_MS`. Return whether any was held."""
    statements: list[Statement] = []
    for name in sorted(lock_names):
        statements += (_TRY_LOCK, (str(WAIT_TIMEOUT_MS), name)), (_WAIT_FOR_LOCK, ())
    return not all(try_rows[0][0] for try_rows in txn.fetch_many(statements)[::2])
