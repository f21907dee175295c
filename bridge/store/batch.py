"""Runs a batch of write queries in one transaction: prefetch, queries, deferred work, then the commit."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, field
from twisted.python.failure import Failure

from bridge.protocol.errors import A2AError
from bridge.scheduling.deferreds import DirectDeferred
from bridge.store import rows
from bridge.store.engine import Engine
from bridge.store.transaction import LockUnavailable, PendingNotification, Transaction


class Query(Struct, eq=False):
    function: Callable[..., Any]
    args: tuple[object, ...]
    deferred: DirectDeferred[Any] = field(default_factory=DirectDeferred)
    result: object = None
    error: Exception | None = None
    # Whether `result` or `error` is the outcome of a transaction that has ended.
    is_finished: bool = False
    # Whether its batch ended before it, so that it must run in the next one.
    is_postponed: bool = False
    # When the query first failed with `LockUnavailable`.
    blocked_at: float | None = None
    # The pool locks that have blocked it.
    contended_locks: frozenset[str] = frozenset()
    notifications: Sequence[PendingNotification] = ()
    # On a transaction's last query, the notifications of `Transaction.before_commit`.
    commit_notifications: Sequence[PendingNotification] = ()

    def fire_deferred(self) -> None:
        if self.error is None:
            self.deferred.callback(self.result)
        else:
            self.deferred.errback(Failure(self.error))

    def set_error(self, error: Exception) -> None:
        self.error, self.notifications, self.commit_notifications = error, (), ()
        self.is_postponed = False


# A topic, and the function that receives the transaction and its payloads for that topic.
PrecommitListener = tuple[str, Callable[[Transaction, list[Any]], None]]


def run_queries(
    engine: Engine,
    txn: Transaction,
    queries: list[Query],
    listeners: Sequence[PrecommitListener],
    max_dispatch_count: float = math.inf,
) -> Transaction:
    """Run `queries` and return `txn` uncommitted. After an exception it must be rolled back.

    Once `max_dispatch_count` slots have been freed for queued turns, the remaining queries are postponed.
    """
    request = rows.RowRequest()
    for query in queries:
        if add_rows := rows.PREFETCH_FUNCTIONS.get(query.function):
            add_rows(request, *query.args)
    # The first round trip precedes the commit's, so that a stale connection fails where a retry is safe.
    rows.load_rows(txn, request)
    for query in queries:
        txn.has_changes = False
        txn.notifications = query.notifications = []
        if query.error is not None or query.commit_notifications:  # from an earlier attempt
            query.error, query.commit_notifications = None, ()
        query.is_postponed = len(txn.cache.dispatch_slots) >= max_dispatch_count
        if query.is_postponed:
            continue
        try:
            query.result = query.function(txn, *query.args)
        except (A2AError, LockUnavailable) as error:
            if txn.has_changes:
                raise
            query.set_error(error)
    txn.notifications = queries[-1].commit_notifications = []
    for function in txn.before_commit:
        function(txn)
    notifications = list_notifications(queries)
    for listener_topic, listener in listeners:
        if payloads := [payload for topic, payload, _ in notifications if topic == listener_topic]:
            listener(txn, payloads)
    if engine.shared and (
        broadcasts := {(topic, text): None for topic, text, is_broadcast in notifications if is_broadcast}
    ):
        engine.notify(txn, list(broadcasts))
    return txn


def list_notifications(queries: list[Query]) -> list[PendingNotification]:
    notifications: list[PendingNotification] = []
    for query in queries:
        notifications += query.notifications
        notifications += query.commit_notifications
    return notifications


def pop_notifications(queries: list[Query], topic: str) -> list[PendingNotification]:
    """Remove the notifications of `topic` from `queries`, and return them in their order."""
    popped = [each for each in list_notifications(queries) if each[0] == topic]
    for query in queries:
        query.notifications = [each for each in query.notifications if each[0] != topic]
        query.commit_notifications = [each for each in query.commit_notifications if each[0] != topic]
    return popped
