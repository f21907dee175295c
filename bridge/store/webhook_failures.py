"""Records failed webhook attempts, in one row for each event, so that operators can redeliver them."""

from bridge.store import rows
from bridge.store.outbox import Delivery
from bridge.store.transaction import Transaction

MAX_RECENT_ATTEMPTS = 10
MAX_ERROR_LENGTH = 200
# `recent_attempts` has one line for each attempt, newest first: its store time, a space and its error.
_MAX_LINE_LENGTH = MAX_ERROR_LENGTH + 20


def record_failure(txn: Transaction, failed: Delivery, host: str, error: str, is_dropped: bool) -> None:
    if rows.find_task(txn, failed.key.task_id) is None:
        return
    txn.buffer_statement(
        f"""INSERT INTO bridge_webhook_failures VALUES (?, ?, ?, ?, ?, 1, ?, ?, ?, ?)
        ON CONFLICT (task_id, webhook_id, seq) DO UPDATE SET host = excluded.host,
        attempt_count = bridge_webhook_failures.attempt_count + 1,
        recent_attempts = substr(excluded.recent_attempts || bridge_webhook_failures.recent_attempts,
            1, {MAX_RECENT_ATTEMPTS * _MAX_LINE_LENGTH}),
        last_failed_at = excluded.last_failed_at, is_dropped = excluded.is_dropped""",
        *failed.key,
        failed.seq,
        failed.cursor,
        host,
        f"{txn.now} {' '.join(error.split())[:MAX_ERROR_LENGTH]}\n",
        txn.now,
        txn.now,
        int(is_dropped),
    )


def parse_recent_attempts(text: str) -> list[tuple[int, str]]:
    """Return the store time and the error of each attempt, newest first."""
    fields = (line.partition(" ") for line in text.splitlines()[:MAX_RECENT_ATTEMPTS])
    return [(int(failed_at), error) for failed_at, _, error in fields]
