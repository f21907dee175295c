"""Prevents a restored backup from resending a prompt that was sent after the backup was taken."""

from bridge.protocol.model import TaskState
from bridge.store import events, rows, slots
from bridge.store.lifecycle import build_agent_status
from bridge.store.transaction import Transaction

# It has one row, which a backup omits. An empty table therefore marks a restored database.
MARKER_TABLE = "bridge_live_marker"
MAX_TASKS_PER_WRITE = 25
FAILURE_REASON = (
    "Delivery unknown: the bridge was restored from a backup in which this message was not yet sent. "
    "The agent may have received it since, so it is not sent again"
)


def fail_unsent_tasks(txn: Transaction) -> int:
    """In a restored database, fail one batch of tasks with unsent prompts. Call until it returns 0."""
    if has_live_marker(txn):
        return 0
    txn.acquire_lock(MARKER_TABLE)
    if has_live_marker(txn):  # another replica has just finished
        return 0
    task_rows = txn.fetch_all(
        """SELECT id, context_id, lane FROM bridge_tasks WHERE id IN (
            SELECT task_id FROM bridge_queue UNION ALL SELECT task_id FROM bridge_suspended_turns
            UNION ALL SELECT task_id FROM bridge_lanes WHERE phase = 'running' AND note IS NULL LIMIT ?)""",
        MAX_TASKS_PER_WRITE,
    )
    for task_id, context_id, pool_key in task_rows:
        status = build_agent_status(task_id, context_id, TaskState.FAILED, FAILURE_REASON, txn.now / 1000)
        events.append_events(txn, task_id, [status])
        slots.cancel_turn(txn, rows.get_slot(txn, pool_key), task_id)
    if not task_rows:
        txn.execute(f"INSERT INTO {MARKER_TABLE} VALUES (1)")
    return len(task_rows)


def has_live_marker(txn: Transaction) -> bool:
    return txn.fetch_one(f"SELECT 1 FROM {MARKER_TABLE}") is not None
