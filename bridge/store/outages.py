"""Reports a slot's outage in the status of its queued tasks, and fails those that time out."""

from msgspec import Struct

from bridge.protocol.model import TaskState
from bridge.store import events, pools, queue, rows
from bridge.store.lifecycle import build_agent_status
from bridge.store.rows import RowRequest
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest, read_turn_requests

# Bounds the time for which one transaction holds the pool's lock.
MAX_TASKS_PER_WRITE = 50

_SELECT_QUEUED = "SELECT ticket FROM bridge_queue WHERE target = ? AND status_reason"


class QueueUpdate(Struct, kw_only=True):
    """The target state of the tasks queued for the slot `slot_key`, or for any member if that is a pool."""

    slot_key: str
    # The encoded outage, stored so that the statuses are cleared after a restart too.
    outage: bytes
    # `Outage.reason`, or empty to clear the statuses.
    reason: str = ""
    status_text: str = ""
    # Tasks queued at or before this time, in milliseconds, fail with `failure_text`.
    expiry_cutoff: int | None = None
    failure_text: str = ""


def read_member_outages(txn: Transaction, pool_key: str) -> list[tuple[bytes | None, int]]:
    """Return the stored outage and `skipped_until` of each member, or nothing if no turn is queued."""
    row = txn.fetch_one("SELECT members FROM bridge_lanes WHERE name = ? AND waiting > 0", pool_key)
    if row is None:
        return []
    match, params = txn.dialect.match_any(pools.decode_pool(row[0]).slot_keys)
    return txn.fetch_all(
        f"SELECT outage, skipped_until FROM bridge_lanes WHERE name {match} ORDER BY name", *params
    )


def has_pending_tasks(txn: Transaction, update: QueueUpdate) -> bool:
    return bool(_find_outdated_tasks(txn, update, 1) or _find_expired_tasks(txn, update, 1))


def apply_update(txn: Transaction, update: QueueUpdate) -> None:
    """Apply `update` to at most `MAX_TASKS_PER_WRITE` tasks. Repeat while `has_pending_tasks`."""
    slot = rows.get_slot(txn, update.slot_key)
    outdated = _find_outdated_tasks(txn, update, MAX_TASKS_PER_WRITE)
    expired = [] if outdated else _find_expired_tasks(txn, update, MAX_TASKS_PER_WRITE)
    rows.load_rows(txn, RowRequest(task_ids=[turn_request.task_id for turn_request in outdated + expired]))
    if outdated and slot.outage is None and slot.members is None:
        slot.outage = update.outage
        rows.save_slot(txn, slot)
    for turn_request in outdated:
        set_task_status(txn, turn_request, TaskState.SUBMITTED, update.status_text)
        sql = "UPDATE bridge_queue SET status_reason = ? WHERE task_id = ?"
        txn.buffer_statement(sql, update.reason, turn_request.task_id)
    for turn_request in expired:
        set_task_status(txn, turn_request, TaskState.FAILED, update.failure_text)
        pool = rows.get_slot(txn, rows.get_task(txn, turn_request.task_id).pool_key)
        queue.delete_turn(txn, pool, turn_request.task_id)


def set_task_status(txn: Transaction, turn_request: TurnRequest, state: TaskState, text: str) -> None:
    status = build_agent_status(turn_request.task_id, turn_request.context_id, state, text, txn.now / 1000)
    events.append_events(txn, turn_request.task_id, [status])


def _find_outdated_tasks(txn: Transaction, update: QueueUpdate, limit: int) -> list[TurnRequest]:
    # Unlike `<>`, each of these comparisons is an index range, which skips the rows that are up to date.
    for operator in "<>":
        sql = f"{_SELECT_QUEUED} {operator} ? ORDER BY status_reason LIMIT ?"
        if turn_requests := read_turn_requests(txn, sql, update.slot_key, update.reason, limit):
            return turn_requests
    return []


def _find_expired_tasks(txn: Transaction, update: QueueUpdate, limit: int) -> list[TurnRequest]:
    if update.expiry_cutoff is None:
        return []
    sql = f"{_SELECT_QUEUED} = ? AND queued_at <= ? ORDER BY queued_at LIMIT ?"
    return read_turn_requests(txn, sql, update.slot_key, update.reason, update.expiry_cutoff, limit)
