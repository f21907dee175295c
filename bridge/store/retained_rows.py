"""Keeps cached slots and tasks from one SQLite write transaction to the next, which then reads none of them.

They are discarded after a rollback, and after any change to their tables that bypassed the cache.
"""

from bridge.store.dialect import SqlConnection
from bridge.store.row_cache import RowCache
from bridge.store.transaction import Transaction

MAX_RETAINED_ROWS = 2048


class RetainedRows:
    """Used in the writer's thread only."""

    def __init__(self) -> None:
        self._cache: RowCache | None = None
        self._version: object = None

    def restore_rows(self, txn: Transaction, connection: SqlConnection) -> None:
        """Call once `txn` has begun, before it reads a row."""
        cache, self._cache = self._cache, None
        # The value is specific to the connection, and changes when another connection commits.
        version = connection, txn.fetch_all("PRAGMA data_version")
        if cache is not None and version == self._version:
            txn.cache.slots, txn.cache.groups, txn.cache.tasks = cache.slots, cache.groups, cache.tasks
        self._version = version

    def retain_rows(self, txn: Transaction) -> None:
        """Call after `txn` has committed."""
        cache = txn.cache
        if not cache.is_bypassed and len(cache.slots) + len(cache.tasks) <= MAX_RETAINED_ROWS:
            self._cache = cache
