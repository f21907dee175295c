"""A slot runs one turn at a time. The replica that claims a turn owns a lease, which fences its writes."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import astuple

from bridge.protocol.model import ArtifactUpdate, Event, TaskState
from bridge.store import contexts, dispatch, events, pools, queue, rows
from bridge.store.rows import Phase, RowRequest, Slot
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest, decode_turn_request, read_messages

# The payload is the lease of a turn whose task was canceled.
CANCELED = "canceled"
# How long a pool gives no new context to a member that has failed.
SKIP_DURATION_MS = 30_000


class Requeue(Enum):
    """Where an unsent turn goes when it releases its slot."""

    # To `bridge_suspended_turns`.
    SUSPEND = auto()
    # To another member of its pool.
    MOVE = auto()


class TurnUpdate(Struct, gc=False):
    """The changes that a turn has buffered since its last write."""

    slot_key: str
    task_id: str
    lease: str
    seq: int
    events: list[Event]
    checkpoint: bytes | None
    slot_state: bytes | None
    # The slot's next phase, if `events` contains a final status.
    outcome: Phase | None
    release: bool
    outage: bytes | None
    # Applies only with `release`.
    requeue: Requeue | None
    started_at: int
    # The agent has answered and has no outage, so its pools need not skip the slot.
    is_slot_healthy: bool


def join_slot_key(backend_name: str, local_key: str) -> str:
    return f"{backend_name}:{local_key}"


@lru_cache(maxsize=pools.MAX_CACHED_POOLS)
def split_slot_key(slot_key: str) -> tuple[str, str]:
    """Return the backend's name and its own key. A task that ended before format 4 has no backend name."""
    backend_name, separator, local_key = slot_key.partition(":")
    return (backend_name, local_key) if separator else ("", slot_key)


def list_recent_slot_states(txn: Transaction, backend_name: str, age_ms: int) -> list[bytes]:
    state_rows = txn.fetch_all(
        "SELECT memory FROM bridge_lanes WHERE memory IS NOT NULL AND since >= ? AND name LIKE ?",
        txn.now - age_ms,
        join_slot_key(backend_name, "%"),
    )
    return [slot_state for (slot_state,) in state_rows]


def requeue_turn(txn: Transaction, pool: Slot, turn_request: TurnRequest, token: bytes | None) -> None:
    """Run a suspended or moved turn if a slot is free. Otherwise enqueue it in its original round."""
    slot, can_start = astuple(dispatch.choose_slot(txn, pool, turn_request))
    state = TaskState.WORKING if can_start else TaskState.SUBMITTED
    status = events.build_status_update(turn_request.task_id, turn_request.context_id, state)
    events.append_events(txn, turn_request.task_id, [status])
    if slot is not None and can_start:
        turn_request.queued_at = txn.now
        dispatch.claim_slot(txn, pool, slot, turn_request, token, *read_messages(txn, [turn_request]))
    else:
        queue.enqueue_turn(txn, pool, slot, turn_request, token, turn_request.round)


def cancel_turn(txn: Transaction, pool: Slot, task_id: str) -> None:
    """Cancel the turn of `task_id`. A running turn keeps the slot until it has drained."""
    queue.remove_turn(txn, pool, task_id)
    txn.buffer_statement("DELETE FROM bridge_suspended_turns WHERE task_id = ?", task_id)
    for slot in pools.list_group(txn, pool):
        if slot.task_id != task_id:
            continue
        if slot.phase == Phase.RESERVED:
            release_slot(txn, slot)
        elif slot.phase == Phase.INPUT_REQUIRED:
            end_turn(txn, slot, Phase.ENDED)
        elif slot.phase == Phase.RUNNING and slot.lease:
            end_turn(txn, slot, Phase.CANCELED)
            txn.notify_all(CANCELED, slot.lease)


def _add_update_rows(request: RowRequest, update: TurnUpdate) -> None:
    request.slot_keys.add(update.slot_key)
    if update.events:
        request.task_ids.add(update.task_id)


@rows.prefetch_rows(_add_update_rows)
def apply_turn_update(txn: Transaction, update: TurnUpdate) -> str | None:
    """Store `update` and return the turn's phase, or None if `update.lease` is no longer valid."""
    slot = rows.get_slot(txn, update.slot_key)
    if slot.lease != update.lease:
        return None
    if slot.update_seq == update.seq:
        return slot.phase  # the first attempt was committed before its connection failed
    rows.save_slot(txn, slot)
    accepted_events = update.events
    if slot.phase != Phase.RUNNING:
        accepted_events = [event for event in accepted_events if isinstance(event, ArtifactUpdate)]
    elif update.outcome:
        slot.phase = str(update.outcome)
    if accepted_events:
        events.append_events(txn, update.task_id, accepted_events)
    slot.started_at = max(slot.started_at, update.started_at)
    if update.outcome == slot.phase == Phase.INPUT_REQUIRED:
        task = rows.get_task(txn, update.task_id)
        task.worked_ms += max(0, txn.now - slot.started_at)
        rows.save_task(txn, task)
    phase, slot.state, slot.outage = slot.phase, update.slot_state, update.outage
    if update.is_slot_healthy:
        slot.skipped_until = 0
    if not update.release:
        slot.update_seq, slot.checkpoint = update.seq, update.checkpoint
        if phase != Phase.RUNNING:
            slot.token = None
    elif update.requeue and phase == Phase.RUNNING:
        _release_unsent_turn(txn, slot, update.requeue)
    else:
        release_slot(txn, slot, is_reserved=phase == Phase.INPUT_REQUIRED)
    return phase


def skip_slot(txn: Transaction, slot_key: str, pool_key: str, lease: str, is_template_failure: bool) -> bool:
    """Skip the failed slot in all its pools. Return whether its turn could move to another member.

    If `is_template_failure` and the turn has moved before, also skip the members that are not created yet.
    """
    slot, pool = rows.get_slot(txn, slot_key), rows.get_slot(txn, pool_key)
    if slot.lease != lease or slot.turn_request is None:
        return False
    members, move_count = pools.list_members(txn, pool), decode_turn_request(slot.turn_request).move_count
    failed_slots = [slot]
    if is_template_failure and move_count:
        failed_slots += (member for member in members if member.phase == Phase.FREE and member.state is None)
    for failed_slot in failed_slots:
        failed_slot.skipped_until = txn.now + SKIP_DURATION_MS
        rows.save_slot(txn, failed_slot)
    # If this was the last member that had not failed, the others are eligible again.
    for queued_pool in pools.list_queued_pools(txn, slot):
        dispatch.request_pool_dispatch(txn, queued_pool)
    return move_count < len(members) and any(not member.skipped_until for member in members)


def release_slot(txn: Transaction, slot: Slot, *, is_reserved: bool = False) -> None:
    slot.phase, slot.started_at = str(Phase.RESERVED if is_reserved else Phase.FREE), txn.now
    slot.lease_owner = slot.lease = slot.turn_request = slot.token = slot.checkpoint = None
    if not is_reserved:
        slot.task_id = slot.owner = None
        dispatch.request_dispatch(txn, slot)
    if slot.outage is not None and not pools.list_queued_pools(txn, slot):
        slot.outage = None
    rows.save_slot(txn, slot)


def end_turn(txn: Transaction, slot: Slot, phase: Phase) -> None:
    slot.phase, slot.token = phase.value, None
    rows.save_slot(txn, slot)


def take_over_turns(txn: Transaction, slots: Sequence[Slot]) -> None:
    """Resume the orphaned turns of `slots` under new leases."""
    turn_requests = [decode_turn_request(slot.turn_request or b"") for slot in slots]
    for slot, turn_request, message in zip(
        slots, turn_requests, read_messages(txn, turn_requests), strict=True
    ):
        dispatch.lease_slot(txn, slot, turn_request, message, is_resumed=True)


def _release_unsent_turn(txn: Transaction, slot: Slot, requeue: Requeue) -> None:
    assert slot.turn_request is not None
    encoded_request, token = slot.turn_request, slot.token
    turn_request = decode_turn_request(encoded_request)
    pool = rows.get_slot(txn, slot.last_pool_key or slot.key)
    release_slot(txn, slot)
    if pool.members is not None and (requeue is Requeue.MOVE or turn_request.context_bound_at is None):
        contexts.unbind_context(txn, pool, slot, turn_request)
        dispatch.request_pool_dispatch(txn, pool)
    if requeue is Requeue.MOVE:
        turn_request.move_count += 1
        requeue_turn(txn, pool, turn_request, token)
    else:
        txn.buffer_statement(
            "INSERT INTO bridge_suspended_turns VALUES (?, ?, ?, ?, ?, ?)",
            *(turn_request.task_id, pool.key, turn_request.round, txn.now, encoded_request, token),
        )
