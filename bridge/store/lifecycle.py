"""Task creation, follow-up messages and cancellation. Each operation is one transaction."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from bridge.protocol.errors import LimitExceeded, TaskNotCancelable, UnsupportedOperation
from bridge.protocol.model import (
    INTERRUPTED,
    STATE_NAMES,
    TERMINAL,
    Event,
    Message,
    Part,
    Role,
    StatusUpdate,
    Task,
    TaskState,
    TaskStatus,
)
from bridge.store import contexts, dispatch, events, queue, retry_keys, rows, slots, tasks, webhooks
from bridge.store.dispatch import Placement
from bridge.store.ids import generate_id
from bridge.store.reservations import ReservationMatch, list_reserved_slots, match_reservation
from bridge.store.rows import Phase, Pool, RowRequest, Slot, TaskRecord
from bridge.store.tasks import TaskKey
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest
from bridge.store.webhooks import Registration

# Starts the status of a task whose input request a new task in its context has superseded.
SUPERSEDED_PREFIX = "The conversation continues in task "


class Submission(Struct, kw_only=True, gc=False):
    key: TaskKey
    turn_request: TurnRequest
    token: bytes | None
    message: Message
    # A follow-up uses its task's pool, even if that is not `pool_key`.
    is_follow_up: bool
    pool_key: str
    # None for a pool of one.
    members: Pool | None
    # When the configuration that lists `members` was loaded, in milliseconds of store time.
    config_loaded_at: int
    # The `contextId` that the caller sent, or empty if the core generated the message's.
    requested_context_id: str
    webhook: Registration | None
    retry_key: bytes | None
    retry_window_ms: int
    # Given the length of the queue, returns the error for the limit that the turn would exceed, if any.
    check_limits: Callable[[Transaction, int], LimitExceeded | None]
    # Whether a new task that exceeds a limit is stored as failed, instead of being rejected.
    fail_over_limit: bool


class SubmissionResult(Struct, gc=False):
    task_id: str
    # The sequence number that precedes this turn's events. None for a retry of an earlier send.
    seq: int | None
    # Whether a turn is now running or queued because of this send.
    is_accepted: bool


def build_agent_status(
    task_id: str, context_id: str, state: TaskState, text: str, now: float, data_parts: Sequence[Part] = ()
) -> StatusUpdate:
    parts = [Part(text), *data_parts] if text else [*data_parts]
    message = Message(Role.AGENT, parts, generate_id(now), context_id, task_id) if parts else None
    return StatusUpdate(task_id, context_id, TaskStatus(state, message))


def _add_submission_rows(request: RowRequest, submission: Submission) -> None:
    request.slot_keys.add(submission.pool_key)
    if submission.is_follow_up:
        request.task_ids.add(submission.key.id)
    if submission.retry_key:
        request.keys[retry_keys.TABLE].add(submission.retry_key)
    if submission.members is not None:
        request.keys[contexts.TABLE].add(contexts.compute_key(submission.pool_key, submission.turn_request))
        if submission.members.parent_key:
            request.slot_keys.add(submission.members.parent_key)


@rows.prefetch_rows(_add_submission_rows)
def submit_turn(txn: Transaction, submission: Submission) -> SubmissionResult:
    task = tasks.lock_task(txn, submission.key) if submission.is_follow_up else None
    pool, retry_key = rows.get_slot(txn, task.pool_key if task else submission.pool_key), submission.retry_key
    if submission.members is not None and submission.members.parent_key:
        rows.get_slot(txn, submission.members.parent_key)  # takes the lock before the first change
    if retry_key and (task_id := retry_keys.find_task_id(txn, retry_key, submission.retry_window_ms)):
        return SubmissionResult(task_id, None, is_accepted=False)
    result = _submit_follow_up(txn, submission, pool, task) if task else _create_task(txn, submission, pool)
    if retry_key and result.is_accepted:
        retry_keys.store_key(txn, retry_key, result.task_id, submission.retry_window_ms)
    return result


@rows.prefetch_rows(lambda request, key: request.task_ids.add(key.id))
def cancel_task(txn: Transaction, key: TaskKey) -> None:
    task = tasks.lock_task(txn, key)
    if task.state in TERMINAL:
        raise TaskNotCancelable(f"Task {key.id} is already {STATE_NAMES[TaskState(task.state)]}")
    pool = rows.get_slot(txn, task.pool_key)
    events.append_events(
        txn, key.id, [events.build_status_update(key.id, task.context_id, TaskState.CANCELED)]
    )
    slots.cancel_turn(txn, pool, key.id)


def _create_task(txn: Transaction, submission: Submission, pool: Slot) -> SubmissionResult:
    key, context_id = submission.key, submission.turn_request.context_id
    reserved_slot, match = match_reservation(txn, pool, key, submission.requested_context_id)
    # A task that takes the reservation bypasses the queue, so `limits.queued_per_agent` does not apply.
    limit_error = submission.check_limits(txn, 0 if match else pool.queue_length)
    if limit_error and not submission.fail_over_limit:
        raise limit_error
    if not limit_error and _update_members(txn, submission, pool):
        reserved_slot, match = match_reservation(txn, pool, key, submission.requested_context_id)
    if match is ReservationMatch.CONTEXT and reserved_slot and reserved_slot.task_id and not limit_error:
        text = SUPERSEDED_PREFIX + key.id
        status = build_agent_status(
            reserved_slot.task_id, context_id, TaskState.CANCELED, text, txn.now / 1000
        )
        events.append_events(txn, reserved_slot.task_id, [status])
    placement = dispatch.choose_slot(txn, pool, submission.turn_request, reserved_slot)
    state = TaskState.SUBMITTED
    initial_events: list[Event] = [Task(key.id, TaskStatus(state), context_id, history=[submission.message])]
    if limit_error or placement.can_start:
        state, text = (TaskState.FAILED, limit_error.message) if limit_error else (TaskState.WORKING, "")
        initial_events.append(build_agent_status(key.id, context_id, state, text, txn.now / 1000))
    events.insert_events(txn, TaskRecord(*key, context_id, pool.key, txn.replica), state, initial_events)
    if submission.webhook:
        webhooks.register_from_start(txn, key.id, submission.webhook)
    if not limit_error:
        _claim_or_enqueue(txn, submission, pool, placement, reserved_slot)
    return SubmissionResult(key.id, 0, is_accepted=not limit_error)


def _submit_follow_up(
    txn: Transaction, submission: Submission, pool: Slot, task: TaskRecord
) -> SubmissionResult:
    key, turn_request = submission.key, submission.turn_request
    if task.state not in INTERRUPTED:
        raise UnsupportedOperation(
            f"Task {key.id} is {STATE_NAMES[TaskState(task.state)]} and is not waiting for input. "
            "To go on with the conversation, send its contextId without a taskId"
        )
    if limit_error := submission.check_limits(txn, pool.queue_length):
        raise limit_error
    _update_members(txn, submission, pool)
    if submission.webhook:
        webhooks.register_webhook(txn, key, submission.webhook)
    submitted_status = events.build_status_update(key.id, task.context_id, TaskState.SUBMITTED)
    seq = events.append_events(txn, key.id, [submission.message, submitted_status])
    reserved_slot = next((slot for slot in list_reserved_slots(txn, pool) if slot.task_id == key.id), None)
    placement = dispatch.choose_slot(txn, pool, turn_request, reserved_slot)
    if placement.can_start:
        events.append_events(
            txn, key.id, [events.build_status_update(key.id, task.context_id, TaskState.WORKING)]
        )
    turn_request.seq, turn_request.worked_ms = seq - 1, task.worked_ms
    _claim_or_enqueue(txn, submission, pool, placement, reserved_slot)
    return SubmissionResult(key.id, seq, is_accepted=True)


def _update_members(txn: Transaction, submission: Submission, pool: Slot) -> bool:
    """Call after the limits are checked, because a rejection that follows a change rolls back the batch."""
    members = submission.members
    if members is None or pool.key != submission.pool_key:
        return False
    if members.parent_key:
        dispatch.inherit_pause(txn, pool, members.parent_key)
    return dispatch.update_pool(txn, pool.key, members, submission.config_loaded_at)


def _claim_or_enqueue(
    txn: Transaction, submission: Submission, pool: Slot, placement: Placement, reserved_slot: Slot | None
) -> None:
    turn_request, token = submission.turn_request, submission.token
    if placement.slot is not None and placement.can_start:
        dispatch.claim_slot(txn, pool, placement.slot, turn_request, token, submission.message)
    elif reserved_slot is not None:
        if reserved_slot.phase == Phase.RESERVED:  # the slot or its pool is paused
            slots.release_slot(txn, reserved_slot)
        else:  # the turn that requested input is still draining
            slots.end_turn(txn, reserved_slot, Phase.ENDED)
        queue.enqueue_turn(txn, pool, reserved_slot, turn_request, token, queue.FIRST_ROUND)
    else:
        queue.enqueue_turn(txn, pool, placement.slot, turn_request, token)
