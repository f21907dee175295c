"""Decides whether a new task answers the input request for which its slot is reserved.

Many clients cannot send a `taskId`. Without this, their answer would wait behind its own question.
"""

from enum import Enum, auto

from msgspec import UNSET

from bridge.protocol.model import INTERRUPTED, StatusUpdate, TaskState
from bridge.store import events, pools, rows
from bridge.store.rows import Phase, Slot
from bridge.store.tasks import TaskKey
from bridge.store.transaction import Transaction

_RESERVED_PHASES = frozenset((Phase.RESERVED, Phase.INPUT_REQUIRED))


class ReservationMatch(Enum):
    # The same caller, with no ids. Several people can share a key, so the input request stays open.
    CALLER = auto()
    # The same caller and context. The new task supersedes the input request.
    CONTEXT = auto()


def list_reserved_slots(txn: Transaction, pool: Slot) -> list[Slot]:
    """Return the members that wait for the answer to an input request, or will once they have drained."""
    return [slot for slot in pools.list_members(txn, pool) if slot.phase in _RESERVED_PHASES]


def match_reservation(
    txn: Transaction, pool: Slot, key: TaskKey, context_id: str
) -> tuple[Slot, ReservationMatch] | tuple[None, None]:
    """`context_id` is the one that the caller sent, or empty. Runs no query unless a slot is reserved."""
    for slot in list_reserved_slots(txn, pool):
        # Before format 5, a reservation did not store its owner.
        if slot.task_id is None or slot.owner not in (key.owner, None):
            continue
        task = rows.get_task(txn, slot.task_id)
        if (task.owner, task.agent) != (key.owner, key.agent) or task.state not in INTERRUPTED:
            continue
        if context_id == task.context_id:
            return slot, ReservationMatch.CONTEXT
        if not context_id and not _is_approval_request(txn, task.id):
            return slot, ReservationMatch.CALLER
    return None, None


def _is_approval_request(txn: Transaction, task_id: str) -> bool:
    """An approval request is `auth-required`, or has a data part that describes what to approve."""
    event = events.read_event(txn, task_id, events.find_status_seq(txn, task_id))
    assert isinstance(event, StatusUpdate)
    parts = event.status.message.parts if event.status.message else []
    return event.status.state is TaskState.AUTH_REQUIRED or any(part.data is not UNSET for part in parts)
