"""Deletes expired rows, in batches that are small enough not to delay other writes."""

from bridge.store import pools, retry_keys, rows
from bridge.store.ids import get_min_id_at
from bridge.store.rows import RowRequest
from bridge.store.transaction import Transaction

# The topic of a notification to every replica that an operator has erased tasks.
TASKS_ERASED = "tasks_erased"
MAX_TASKS_PER_WRITE = 100
MAX_ROWS_PER_WRITE = 1000
# The slot state prevents a late reply from reaching the next caller, so it is kept at least this long.
MIN_SLOT_STATE_TTL_MS = 24 * 3600 * 1000
# An agent's memory of a context outlasts the tasks, so the binding is kept at least this long.
MIN_CONTEXT_TTL_MS = 30 * 24 * 3600 * 1000
# A purge locks rows of pools that it has not locked. One replica purges at a time, so that cannot deadlock.
_LOCK_NAME = "retention"


def purge_retry_keys(txn: Transaction, window_ms: int) -> bool:
    """Delete one batch of expired keys. Each `purge_*` function returns whether more rows may remain."""
    txn.acquire_lock(_LOCK_NAME)
    return retry_keys.delete_expired_keys(txn, window_ms, MAX_ROWS_PER_WRITE) == MAX_ROWS_PER_WRITE


def purge_slots(txn: Transaction, age_ms: int) -> bool:
    """Delete free slots that have no state and, unless `age_ms` is 0, those with older state."""
    cutoff = txn.now - max(age_ms, MIN_SLOT_STATE_TTL_MS) if age_ms else 0
    txn.acquire_lock(_LOCK_NAME)
    sql = f"""DELETE FROM bridge_lanes WHERE name IN (SELECT name FROM bridge_lanes WHERE is_active = 0
        AND lock_group IS NULL AND (since < ? OR memory IS NULL) LIMIT ? {txn.dialect.skip_locked})"""
    return txn.execute(sql, cutoff, MAX_ROWS_PER_WRITE) == MAX_ROWS_PER_WRITE


def purge_pools(txn: Transaction, age_ms: int) -> bool:
    """Delete one group of pools and slots, none of which has been used for `age_ms`."""
    sql = """SELECT lock_group FROM bridge_lanes WHERE lock_group IS NOT NULL GROUP BY lock_group
        HAVING max(is_active) = 0 AND max(since) < ? AND lock_group NOT IN (SELECT lock_group
            FROM bridge_lanes WHERE lock_group IS NOT NULL
            AND name IN (SELECT lane FROM bridge_suspended_turns))
        LIMIT 1"""
    cutoff = txn.now - max(age_ms, MIN_SLOT_STATE_TTL_MS)
    if (row := txn.fetch_one(sql, cutoff)) is None:
        return False
    pool = rows.get_slot(txn, row[0])
    group = pools.list_group(txn, pool)
    # The group may have been used before it was locked.
    if not any(slot.is_active or slot.started_at >= cutoff for slot in group):
        txn.execute("DELETE FROM bridge_lanes WHERE lock_group = ?", pool.lock_group)
        # A later query of this batch would store only part of the group, so it must wait for the next one.
        txn.cache.blocked_keys.update((slot.key, slot.lock_group or slot.key) for slot in group)
    return True


def purge_contexts(txn: Transaction, age_ms: int) -> bool:
    txn.acquire_lock(_LOCK_NAME)
    sql = f"""DELETE FROM bridge_contexts WHERE key IN
        (SELECT key FROM bridge_contexts WHERE used_at < ? LIMIT ? {txn.dialect.skip_locked})"""
    return (
        txn.execute(sql, txn.now - max(age_ms, MIN_CONTEXT_TTL_MS), MAX_ROWS_PER_WRITE) == MAX_ROWS_PER_WRITE
    )


def purge_erasure_records(txn: Transaction, age_ms: int) -> bool:
    """A conversation's files expire after the same `age_ms`, so an older record is not needed."""
    txn.acquire_lock(_LOCK_NAME)
    sql = f"""DELETE FROM bridge_erased_conversations WHERE id IN
        (SELECT id FROM bridge_erased_conversations WHERE erased_at < ? LIMIT ? {txn.dialect.skip_locked})"""
    return txn.execute(sql, txn.now - age_ms, MAX_ROWS_PER_WRITE) == MAX_ROWS_PER_WRITE


def purge_tasks(txn: Transaction, age_ms: int) -> bool:
    """Delete terminal and input-required tasks that have not been updated for `age_ms`."""
    cutoff = txn.now - age_ms
    candidates = txn.fetch_all(
        """SELECT id, last_seq FROM bridge_tasks WHERE id < ? AND updated_at + clock_offset < ?
        AND state NOT IN ('TASK_STATE_SUBMITTED', 'TASK_STATE_WORKING')
        AND id NOT IN (SELECT task_id FROM bridge_lanes WHERE is_active = 1 AND task_id IS NOT NULL)
        ORDER BY id LIMIT ?""",
        get_min_id_at(cutoff),
        cutoff,
        MAX_TASKS_PER_WRITE,
    )
    if candidates:
        delete_unchanged_tasks(txn, candidates)
    return bool(candidates)


def delete_unchanged_tasks(txn: Transaction, candidates: list[tuple[str, int]]) -> int:
    """Delete some of `candidates`, each an id and its `last_seq`, and return their count.

    They must be neither queued nor in a slot. One that has changed since it was selected is kept.
    """
    rows.load_rows(txn, RowRequest(task_ids=[task_id for task_id, _ in candidates]))
    rows.find_task(txn, candidates[0][0])  # waits for one lock, so that a busy pool cannot end the purge
    locked_tasks = txn.cache.tasks
    expired_task_ids, row_count = [], 0
    for task_id, event_count in candidates:
        # The task may have changed before it was locked.
        if (task := locked_tasks[task_id]) and task.last_seq == event_count:
            locked_tasks[task_id] = None
            expired_task_ids.append(task_id)
            row_count += event_count
            if row_count >= MAX_ROWS_PER_WRITE:
                break
    if expired_task_ids:
        match, params = txn.dialect.match_any(expired_task_ids)
        for table in ("bridge_events", "bridge_webhooks", "bridge_webhook_failures"):
            txn.buffer_statement(f"DELETE FROM {table} WHERE task_id {match}", *params)
        txn.buffer_statement(f"DELETE FROM bridge_tasks WHERE id {match}", *params)
    return len(expired_task_ids)


def get_forward_step_ms(txn: Transaction) -> int:
    """Return the most that the wall clock has stepped forwards since a stored task was last updated."""
    [(max_offset,)] = txn.fetch_all("SELECT max(clock_offset) FROM bridge_tasks")
    return 0 if max_offset is None else max(int(max_offset) - (txn.now - txn.wall_time), 0)
