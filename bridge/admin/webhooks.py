"""Lists failed webhook deliveries, and rewinds webhooks so that their events are delivered again."""

from collections.abc import AsyncIterator
from typing import Literal
from urllib.parse import urlsplit

from bridge.admin.cursors import decode_cursor, encode_cursor
from bridge.admin.errors import NotFound
from bridge.admin.model import (
    RedeliverRequest,
    Text,
    Timestamp,
    WebhookAttempt,
    WebhookFailure,
    WebhookPage,
    WebhookQuery,
    WebhookSummary,
)
from bridge.admin.times import convert_to_store_time, convert_to_wall_time
from bridge.store import events, rows
from bridge.store.cipher import DecryptionError, SecretCipher
from bridge.store.database import Database
from bridge.store.dialect import Row, Statement
from bridge.store.outbox import WebhookKey
from bridge.store.transaction import Transaction
from bridge.store.webhook_failures import parse_recent_attempts
from bridge.store.webhooks import decrypt_config

_SORT_KEY = "f.last_failed_at, f.task_id, f.webhook_id, f.seq"
_SELECT_FAILURES = f"""SELECT {_SORT_KEY}, f.host, f.attempt_count, f.recent_attempts, f.first_failed_at,
    f.is_dropped, w.delivered_seq, w.due_at
    FROM bridge_webhook_failures f
    LEFT JOIN bridge_webhooks w ON w.task_id = f.task_id AND w.id = f.webhook_id"""
_NEWEST_FIRST = "ORDER BY f.last_failed_at DESC, f.task_id DESC, f.webhook_id DESC, f.seq DESC"


def list_webhooks(txn: Transaction, task_id: str, cipher: SecretCipher) -> list[WebhookSummary]:
    sql = "SELECT id, config, delivered_seq, due_at FROM bridge_webhooks WHERE task_id = ? ORDER BY id"
    return [
        WebhookSummary(
            webhook_id,
            _decrypt_host(cipher, task_id, config),
            delivered_seq,
            due_at and convert_to_wall_time(txn, due_at),
        )
        for webhook_id, config, delivered_seq, due_at in txn.fetch_all(sql, task_id)
    ]


def list_failures(txn: Transaction, query: WebhookQuery) -> WebhookPage:
    conditions: dict[str, tuple[object, ...]] = {}
    if query.task_id:
        conditions["f.task_id = ?"] = (query.task_id,)
    if query.since is not None:
        conditions["f.last_failed_at >= ?"] = (convert_to_store_time(txn, query.since),)
    if query.cursor:
        conditions[f"({_SORT_KEY}) < (?, ?, ?, ?)"] = decode_cursor(
            query.cursor, tuple[Timestamp, Text, Text, Timestamp]
        )
    # For one task, the addition keeps the planner from choosing the index by time.
    is_dropped = "f.is_dropped + 0 = ?" if query.task_id else "f.is_dropped = ?"
    sql = f"{_SELECT_FAILURES} WHERE {' AND '.join((is_dropped, *conditions))} {_NEWEST_FIRST} LIMIT ?"
    params = [value for values in conditions.values() for value in values]
    statements: list[Statement] = [
        (sql, (flag, *params, query.limit + 1)) for flag in ((1,) if query.dropped_only else (0, 1))
    ]
    results = txn.fetch_many(statements)
    failure_rows = sorted(
        (row for result in results for row in result), key=lambda row: row[:4], reverse=True
    )
    page_rows = failure_rows[: query.limit]
    return WebhookPage(
        [_build_failure(txn, row) for row in page_rows],
        encode_cursor(page_rows[-1][:4]) if len(failure_rows) > query.limit else "",
    )


def count_dropped_events(txn: Transaction, age_ms: int) -> int:
    sql = "SELECT count(*) FROM bridge_webhook_failures WHERE is_dropped = 1 AND last_failed_at >= ?"
    return int(txn.fetch_all(sql, txn.now - age_ms)[0][0])


def count_failing_webhooks(txn: Transaction, min_attempt_count: int) -> int:
    sql = """SELECT count(*) FROM bridge_webhooks w WHERE w.due_at IS NOT NULL AND EXISTS (
        SELECT 1 FROM bridge_webhook_failures f WHERE f.task_id = w.task_id AND f.webhook_id = w.id
        AND f.seq > w.delivered_seq AND f.is_dropped + 0 = 0 AND f.attempt_count >= ?)"""
    return int(txn.fetch_all(sql, min_attempt_count)[0][0])


def check_webhook_exists(txn: Transaction, task_id: str, webhook_id: str) -> None:
    """An empty `webhook_id` matches any webhook of the task. Raises `NotFound`."""
    webhook_ids = [
        row[0] for row in txn.fetch_all("SELECT id FROM bridge_webhooks WHERE task_id = ?", task_id)
    ]
    if not webhook_ids or webhook_id not in ("", *webhook_ids):
        raise NotFound(f"The task {task_id} has no webhook {webhook_id}".strip())


async def redeliver_events(db: Database, request: RedeliverRequest) -> AsyncIterator[WebhookKey]:
    """Yield each webhook that was rewound."""
    for task_id, webhook_id, cursor in await db.read(_list_rewinds, request):
        if await db.write(_rewind_webhook, key := WebhookKey(task_id, webhook_id), cursor):
            yield key


def _list_rewinds(txn: Transaction, request: RedeliverRequest) -> list[Row]:
    """Return the key of each selected webhook, and the cursor before its first selected event."""
    conditions: dict[str, object] = {"f.task_id = ?": request.task_id} if request.task_id else {}
    if request.webhook_id:
        conditions["f.webhook_id = ?"] = request.webhook_id
    if request.since is not None:
        by_time = (
            "f.last_failed_at >= ?" if request.task_id else "f.is_dropped IN (0, 1) AND f.last_failed_at >= ?"
        )
        conditions[by_time] = convert_to_store_time(txn, request.since)
    return txn.fetch_all(
        f"""SELECT f.task_id, f.webhook_id, min(f.previous_seq)
        FROM bridge_webhook_failures f JOIN bridge_webhooks w ON w.task_id = f.task_id AND w.id = f.webhook_id
        WHERE {" AND ".join(conditions)} AND (f.is_dropped = 1 OR w.delivered_seq < f.seq)
        GROUP BY f.task_id, f.webhook_id""",
        *conditions.values(),
    )


def _rewind_webhook(txn: Transaction, key: WebhookKey, cursor: int) -> bool:
    """Ending the lease keeps a delivery in flight from advancing the cursor again."""
    rows.find_task(txn, key.task_id)
    row_count = txn.execute(
        """UPDATE bridge_webhooks SET attempts = 0, due_at = ?, holder = NULL,
        delivered_seq = CASE WHEN delivered_seq < ? THEN delivered_seq ELSE ? END
        WHERE task_id = ? AND id = ?""",
        txn.now,
        cursor,
        cursor,
        *key,
    )
    sql = "UPDATE bridge_webhook_failures SET is_dropped = 0 WHERE task_id = ? AND webhook_id = ? AND seq > ?"
    txn.buffer_statement(sql, *key, cursor)
    txn.notify_local(events.WEBHOOKS_DUE)
    return row_count > 0


def _build_failure(txn: Transaction, row: Row) -> WebhookFailure:
    last_failed_at, task_id, webhook_id, seq, host, attempt_count, attempt_lines, first_failed_at = row[:8]
    is_dropped, delivered_seq, due_at = row[8:]
    status: Literal["retrying", "dropped", "delivered", "deleted"]
    if delivered_seq is None:
        status = "deleted"
    else:
        status = "dropped" if is_dropped else "retrying" if delivered_seq < seq else "delivered"
    attempts = [
        WebhookAttempt(convert_to_wall_time(txn, failed_at), error)
        for failed_at, error in parse_recent_attempts(attempt_lines)
    ]
    return WebhookFailure(
        *(task_id, webhook_id, seq, host, status, attempt_count, attempts[0].error),
        recent_attempts=attempts,
        first_failed_at=convert_to_wall_time(txn, first_failed_at),
        last_failed_at=convert_to_wall_time(txn, last_failed_at),
        next_attempt_at=convert_to_wall_time(txn, due_at) if due_at and status == "retrying" else None,
    )


def _decrypt_host(cipher: SecretCipher, task_id: str, encrypted_config: bytes) -> str:
    """The rest of the URL often contains a secret."""
    try:
        return urlsplit(decrypt_config(cipher, task_id, encrypted_config).url).hostname or ""
    except DecryptionError, ValueError:
        return ""
