"""Unsent turns whose caller has lost access. They wait outside the queue, so they delay no other turn."""

from msgspec.structs import replace

from bridge.protocol.model import TaskState
from bridge.store import rows, slots
from bridge.store.outages import MAX_TASKS_PER_WRITE, set_task_status
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest, read_turn_requests


def list_turns(txn: Transaction, after: TurnRequest | None) -> list[TurnRequest]:
    """Return the page of turns that follows `after`, in queue order."""
    return _read_turn_requests(
        txn,
        "(round, task_id) > (?, ?) ORDER BY round, task_id",
        *((after.round, after.task_id) if after else (-(2**31), "")),
    )


def list_expired_turns(txn: Transaction, timeout_ms: int) -> list[TurnRequest]:
    return _read_turn_requests(txn, "suspended_at <= ? ORDER BY suspended_at", txn.now - timeout_ms)


def resume_turn(txn: Transaction, turn_request: TurnRequest) -> None:
    """Return the turn to its pool. `turn_request` replaces the stored request."""
    if row := _delete_turn(txn, turn_request):
        pool_key, token = row
        slots.requeue_turn(txn, rows.get_slot(txn, pool_key), replace(turn_request), token)


def fail_turn(txn: Transaction, turn_request: TurnRequest, reason: str) -> None:
    if _delete_turn(txn, turn_request):
        set_task_status(txn, turn_request, TaskState.FAILED, reason)


def _delete_turn(txn: Transaction, turn_request: TurnRequest) -> tuple[str, bytes | None] | None:
    """Return the pool key and token, or None if the task was canceled or another replica resumed it."""
    rows.find_task(txn, turn_request.task_id)
    sql = "DELETE FROM bridge_suspended_turns WHERE task_id = ? RETURNING lane, token"
    return next(iter(txn.execute_returning(sql, turn_request.task_id)), None)


def _read_turn_requests(txn: Transaction, clauses: str, *params: object) -> list[TurnRequest]:
    sql = f"SELECT ticket FROM bridge_suspended_turns WHERE {clauses} LIMIT ?"
    return read_turn_requests(txn, sql, *params, MAX_TASKS_PER_WRITE)
