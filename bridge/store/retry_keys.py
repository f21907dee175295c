"""Maps a send to its task, so that a retry starts no second turn.

A key is valid while its task is open, and for the retry window after the send or the task's last status.
"""

from bridge.protocol.model import TERMINAL
from bridge.store import rows
from bridge.store.dialect import Table
from bridge.store.transaction import Transaction

# If two replicas route a send and its retry to different pools, the primary key rejects the second insert.
TABLE = Table("bridge_retries", "key bytes, task_id text, expires_at bigint")
_TERMINAL_STATES = ", ".join(f"'{state}'" for state in sorted(TERMINAL))
# The parameters are the current time and the start of the retry window.
_IS_VALID = f"""(expires_at > ? OR EXISTS (SELECT 1 FROM bridge_tasks WHERE id = bridge_retries.task_id AND (
    state NOT IN ({_TERMINAL_STATES}) OR updated_at + clock_offset > ?)))"""


def find_task_id(txn: Transaction, key: bytes, window_ms: int) -> str | None:
    if rows.find_row(txn, TABLE, key) is None:
        return None
    sql = f"SELECT task_id FROM bridge_retries WHERE key = ? AND {_IS_VALID}"
    row = txn.fetch_one(sql, key, txn.now, txn.now - window_ms)
    return row[0] if row else None


def store_key(txn: Transaction, key: bytes, task_id: str, window_ms: int) -> None:
    if rows.find_row(txn, TABLE, key) is not None:
        sql = f"DELETE FROM bridge_retries WHERE key = ? AND NOT {_IS_VALID}"
        txn.execute(sql, key, txn.now, txn.now - window_ms)
    rows.save_row(txn, TABLE, (key, task_id, txn.now + window_ms))


def delete_expired_keys(txn: Transaction, window_ms: int, limit: int) -> int:
    sql = f"""DELETE FROM bridge_retries WHERE key IN
        (SELECT key FROM bridge_retries WHERE expires_at <= ? AND NOT {_IS_VALID} LIMIT ?
        {txn.dialect.skip_locked})"""
    return txn.execute(sql, txn.now, txn.now, txn.now - window_ms, limit)
