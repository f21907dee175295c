"""For a turn that keeps its slot after an input request, because its agent waits for the answer."""

from collections.abc import Sequence
from enum import Enum, auto

from bridge.protocol.model import INTERRUPTED, StatusUpdate, TaskState
from bridge.store import events, queue, rows
from bridge.store.lifecycle import SUPERSEDED_PREFIX
from bridge.store.rows import Phase
from bridge.store.transaction import Transaction
from bridge.store.turn_request import decode_turn_request


class InputRequestState(Enum):
    PENDING = auto()
    # A follow-up, or a new task in the same context, runs as soon as the turn releases its slot.
    ANSWERED = auto()
    CANCELED = auto()


def get_input_request_state(txn: Transaction, task_id: str) -> InputRequestState:
    if not (seq := events.find_status_seq(txn, task_id)):
        return InputRequestState.CANCELED  # the task was purged
    event = events.read_event(txn, task_id, seq)
    assert isinstance(event, StatusUpdate)
    state, message = event.status.state, event.status.message
    if state in INTERRUPTED:
        return InputRequestState.PENDING
    is_superseded = message is not None and (message.parts[0].text or "").startswith(SUPERSEDED_PREFIX)
    return (
        InputRequestState.ANSWERED
        if state is TaskState.SUBMITTED or is_superseded
        else InputRequestState.CANCELED
    )


def withdraw_input_request(txn: Transaction, slot_key: str, lease: str) -> bool:
    """Make the turn run again, unless its request was answered or canceled. Return whether it is running."""
    slot = rows.get_slot(txn, slot_key)
    if slot.lease != lease or slot.turn_request is None:
        return False
    if slot.phase == Phase.INPUT_REQUIRED:
        request = decode_turn_request(slot.turn_request)
        task = rows.get_task(txn, request.task_id)
        task.worked_ms = request.worked_ms  # the turn's time is added again at its next input request
        for state in (TaskState.SUBMITTED, TaskState.WORKING):
            events.append_events(txn, task.id, [events.build_status_update(task.id, task.context_id, state)])
        slot.phase = Phase.RUNNING.value
        rows.save_slot(txn, slot)
    return slot.phase == Phase.RUNNING


def list_abandoned_slots(txn: Transaction, slot_keys: Sequence[str]) -> list[str]:
    """Return those of `slot_keys` that are free and have a state, but no queued or suspended answer."""
    match, params = txn.dialect.match_any(slot_keys)
    sql = f"""SELECT name FROM bridge_lanes WHERE name {match} AND phase = 'free' AND memory IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM bridge_queue q WHERE target = name AND lane = last_pool AND q.round = ?)
        AND NOT EXISTS (SELECT 1 FROM bridge_suspended_turns s WHERE s.round = ? AND lane = last_pool)"""
    return [key for (key,) in txn.fetch_all(sql, *params, queue.FIRST_ROUND, queue.FIRST_ROUND)]


def clear_abandoned_state(txn: Transaction, slot_key: str) -> bytes | None:
    """Remove and return the slot's state, if the slot is still abandoned."""
    slot = rows.get_slot(txn, slot_key)
    if not list_abandoned_slots(txn, [slot_key]):
        return None
    state, slot.state = slot.state, None
    rows.save_slot(txn, slot)
    return state
