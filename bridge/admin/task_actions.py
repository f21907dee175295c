"""Cancels and erases tasks, in batches that are small enough not to delay other writes."""

from collections.abc import AsyncIterator

from twisted.internet.defer import FirstError, gatherResults

from bridge.admin import task_search
from bridge.admin.model import CancelRequest, EraseRequest, EraseResult, TaskFilter
from bridge.protocol.model import TERMINAL, TaskState
from bridge.store import conversations, events, retention, rows, slots
from bridge.store.database import Database
from bridge.store.ids import get_min_id_at
from bridge.store.lifecycle import build_agent_status
from bridge.store.transaction import Transaction

BATCH_SIZE = 50
CANCEL_TEXT = "An operator canceled this task"

_IS_ERASABLE = """state NOT IN ('TASK_STATE_SUBMITTED', 'TASK_STATE_WORKING')
    AND id NOT IN (SELECT task_id FROM bridge_lanes WHERE is_active = 1 AND task_id IS NOT NULL)"""


@rows.prefetch_rows(lambda request, task_id: request.task_ids.add(task_id))
def cancel_task(txn: Transaction, task_id: str) -> bool:
    """Return False if the task has ended or does not exist."""
    task = rows.find_task(txn, task_id)
    if task is None or task.state in TERMINAL:
        return False
    pool = rows.get_slot(txn, task.pool_key)
    status = build_agent_status(task_id, task.context_id, TaskState.CANCELED, CANCEL_TEXT, txn.now / 1000)
    events.append_events(txn, task_id, [status])
    slots.cancel_turn(txn, pool, task_id)
    return True


def get_next_task_id(db: Database) -> str:
    """Return a bound that is greater than the id of each task that exists."""
    return get_min_id_at(int(db.clock.seconds() * 1000) + 1)


async def cancel_matching_tasks(db: Database, request: CancelRequest) -> AsyncIterator[list[str]]:
    """Yield the ids of each canceled batch. Queued tasks are first, so that none takes a freed slot."""
    max_task_id = request.max_task_id or get_next_task_id(db)
    for state in task_search.list_states(request) or task_search.OPEN_STATES:
        before_id = max_task_id
        while task_ids := await db.read(_list_task_ids, request, state, before_id):
            before_id = task_ids[-1]
            writes = [db.write(cancel_task, task_id) for task_id in task_ids]
            try:
                results = await gatherResults(writes, consumeErrors=True)
            except FirstError as error:
                error.subFailure.raiseException()
            yield [task_id for task_id, is_canceled in zip(task_ids, results, strict=True) if is_canceled]


def count_erasable_tasks(txn: Transaction, request: EraseRequest) -> EraseResult:
    condition, value = _build_erase_condition(request)
    [(total_count, erasable_count)] = txn.fetch_all(
        f"SELECT count(*), count(*) FILTER (WHERE {_IS_ERASABLE}) FROM bridge_tasks WHERE {condition}", value
    )
    return EraseResult(erasable_count, total_count - erasable_count)


def erase_batch(txn: Transaction, request: EraseRequest) -> int | None:
    """Delete some of the tasks, and return their count. Return None if no erasable task remains."""
    condition, value = _build_erase_condition(request)
    candidates = txn.fetch_all(
        f"SELECT id, last_seq FROM bridge_tasks WHERE {condition} AND {_IS_ERASABLE} LIMIT ?",
        value,
        BATCH_SIZE,
    )
    if not candidates:
        return None
    conversation_ids = conversations.read_conversation_ids(txn, [task_id for task_id, _ in candidates])
    erased_count = retention.delete_unchanged_tasks(txn, candidates)  # takes the locks, so it comes first
    conversations.record_erasures(txn, conversation_ids)
    txn.notify_all(retention.TASKS_ERASED)
    return erased_count


def _list_task_ids(txn: Transaction, task_filter: TaskFilter, state: TaskState, before_id: str) -> list[str]:
    return task_search.list_ids_by_creation(txn, task_filter, (state,), before_id, BATCH_SIZE)


def _build_erase_condition(request: EraseRequest) -> tuple[str, str]:
    return ("id = ?", request.task_id) if request.task_id else ("owner = ?", request.caller)
