"""Gives turns to slots: a new turn at once if a slot is free, and queued turns just before the commit.

At each commit no free slot has a queued turn that it could run. So whatever frees a slot, or lets it run more
turns, must call `request_dispatch`.
"""

from collections import Counter
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from bridge.protocol.model import Message, TaskState
from bridge.store import contexts, events, pools, queue, rows
from bridge.store.ids import get_random_bytes
from bridge.store.queue import QueuedTurn, QueueKey
from bridge.store.rows import Phase, Pool, RowRequest, Slot
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest, encode_turn_request, read_messages

# The payload is a `Claim` for this replica to run.
CLAIMED = "claimed"


class PreparedTurn(Protocol):
    """A backend's own record of a turn that it can send as soon as the claim is committed."""

    @property
    def checkpoint(self) -> object: ...


class Claim(Struct, gc=False):
    # A copy, because a later query of the batch can change the row.
    slot: Slot
    turn_request: TurnRequest
    message: Message
    is_resumed: bool = False
    # Set if the claim's transaction also stored the first checkpoint.
    prepared: PreparedTurn | None = None


class Placement(Struct, gc=False):
    # The slot that the turn must use, or None for any member.
    slot: Slot | None
    can_start: bool


class _Assignment(NamedTuple):
    slot: Slot
    turn: QueuedTurn


def choose_slot(
    txn: Transaction, pool: Slot, turn_request: TurnRequest, reserved_slot: Slot | None = None
) -> Placement:
    """`reserved_slot` is the slot whose input request the turn answers."""
    if reserved_slot is not None:
        is_paused = pool.paused_at or reserved_slot.paused_at
        return Placement(reserved_slot, reserved_slot.phase == Phase.RESERVED and not is_paused)
    if pool.members is None:
        return Placement(pool, pools.can_claim_slot(txn, pool))
    if (slot_key := contexts.find_slot_key(txn, pool, turn_request)) in pools.decode_pool(
        pool.members
    ).slot_keys:
        slot = rows.get_slot(txn, slot_key)
        return Placement(slot, not pool.paused_at and pools.can_claim_slot(txn, slot))
    free_slot = None if pool.paused_at else pools.find_free_member(txn, pool)
    return Placement(free_slot, free_slot is not None)


def claim_slot(
    txn: Transaction, pool: Slot, slot: Slot, turn_request: TurnRequest, token: bytes | None, message: Message
) -> None:
    _start_turn(txn, pool, slot, turn_request, token, message)
    if pool.queue_length:
        contexts.update_queue_targets(txn, [(pool, turn_request)])


def _start_turn(
    txn: Transaction, pool: Slot, slot: Slot, turn_request: TurnRequest, token: bytes | None, message: Message
) -> None:
    if pool.members is not None:
        contexts.bind_context(txn, pool, slot, turn_request)
    slot.phase, slot.started_at, slot.update_seq, slot.checkpoint = str(Phase.RUNNING), txn.now, 0, None
    slot.task_id, slot.owner, slot.last_pool_key = turn_request.task_id, turn_request.caller.id, pool.key
    slot.turn_request, slot.token = encode_turn_request(turn_request), token
    lease_slot(txn, slot, turn_request, message, is_resumed=False)


def lease_slot(
    txn: Transaction, slot: Slot, turn_request: TurnRequest, message: Message, *, is_resumed: bool
) -> None:
    """Run the slot's turn on this replica, under a new lease."""
    slot.lease_owner, slot.lease = txn.replica, get_random_bytes(8).hex()
    rows.save_slot(txn, slot)
    txn.notify_local(CLAIMED, Claim(replace(slot), turn_request, message, is_resumed))


def request_dispatch(txn: Transaction, slot: Slot) -> None:
    """If `slot` is free, offer it to the queued turns of its pools."""
    if slot.phase == Phase.FREE and pools.list_queued_pools(txn, slot):
        txn.cache.dispatch_slots[slot.key] = slot
        txn.before_commit[_start_queued_turns] = None


def request_pool_dispatch(txn: Transaction, pool: Slot) -> None:
    if pool.queue_length:
        for slot in pools.list_members(txn, pool):
            request_dispatch(txn, slot)


def update_pool(txn: Transaction, pool_key: str, members: Pool, loaded_at: int) -> bool:
    """Return whether `members` replaced the stored value. See `pools.set_members`."""
    pool = rows.get_slot(txn, pool_key)
    if has_changed := pools.set_members(txn, pool, members, loaded_at):
        request_pool_dispatch(txn, pool)
    return has_changed


def set_paused(txn: Transaction, key: str, is_paused: bool) -> None:
    """Pause or resume the slot or pool `key`. A running turn continues, and new turns are queued.

    The pools whose `parent_key` is `key` copy its `paused_at`, unless they were paused separately.
    """
    slot = rows.get_slot(txn, key)
    child_keys = pools.list_child_pool_keys(txn, key)
    rows.load_rows(txn, RowRequest(child_keys))
    children = [rows.get_slot(txn, child_key) for child_key in child_keys]
    previous, paused_at = slot.paused_at, (slot.paused_at or txn.now) if is_paused else 0
    for row in (slot, *children):
        if row.paused_at in (0, previous):
            _set_pause_time(txn, row, paused_at)


def inherit_pause(txn: Transaction, pool: Slot, parent_key: str) -> None:
    """Call at each send, because `set_paused` skips the pools that are idle or do not exist yet."""
    if (paused_at := rows.get_slot(txn, parent_key).paused_at) and not pool.paused_at:
        _set_pause_time(txn, pool, paused_at)


def _set_pause_time(txn: Transaction, slot: Slot, paused_at: int) -> None:
    slot.paused_at = paused_at
    rows.save_slot(txn, slot)
    # Pausing the last member that has not failed makes the others eligible, so this applies to a pause too.
    for pool in pools.list_group(txn, slot):
        request_pool_dispatch(txn, pool)


def _start_queued_turns(txn: Transaction) -> None:
    """Each pass costs two round trips. Another is needed only if two slots chose turns of one context."""
    free_slots = list(txn.cache.dispatch_slots.values())
    while free_slots:
        assignments, free_slots = _assign_turns(txn, free_slots)
        request = RowRequest(task_ids=[turn.request.task_id for _, turn in assignments])
        for _, turn in assignments:
            if turn.context_key is not None:
                request.keys[contexts.TABLE].add(turn.context_key)
        messages = read_messages(txn, [turn.request for _, turn in assignments], request)
        queue.dequeue_turns(txn, [turn for _, turn in assignments])
        claims = []
        for (slot, turn), message in zip(assignments, messages, strict=True):
            pool, turn_request = rows.get_slot(txn, turn.pool_key), turn.request
            status = events.build_status_update(
                turn_request.task_id, turn_request.context_id, TaskState.WORKING
            )
            events.append_events(txn, turn_request.task_id, [status])
            _start_turn(txn, pool, slot, turn_request, turn.token, message)
            claims.append((pool, turn_request))
        contexts.update_queue_targets(txn, claims)


def _assign_turns(txn: Transaction, free_slots: list[Slot]) -> tuple[list[_Assignment], list[Slot]]:
    """Return each slot's next turn, and the slots that must choose again after those are claimed."""
    queue_keys = [_list_queue_keys(txn, slot) for slot in free_slots]
    heads = queue.read_heads(txn, Counter(key for keys in queue_keys for key in keys))
    assignments, undecided_slots, context_keys = [], [], set()
    for slot, keys in zip(free_slots, queue_keys, strict=True):
        candidates = [heads[key] for key in keys if heads[key]]
        if not candidates:
            if slot.outage is not None and not slot.paused_at:
                slot.outage = None
                rows.save_slot(txn, slot)
            continue
        turns = min(candidates, key=lambda turns: _get_sort_key(slot, turns[0]))
        if turns[0].context_key is not None and turns[0].context_key in context_keys:
            undecided_slots.append(slot)
        else:
            context_keys.add(turns[0].context_key)
            assignments.append(_Assignment(slot, turns.popleft()))
    return assignments, undecided_slots


def _list_queue_keys(txn: Transaction, slot: Slot) -> list[QueueKey]:
    keys = []
    for pool in pools.list_queued_pools(txn, slot):
        if pool.paused_at or slot.paused_at:
            continue
        keys.append(QueueKey(slot.key, pool.key))
        if pool is not slot and pools.is_member_eligible(txn, pool, slot):
            keys.append(QueueKey(pool.key, pool.key))
    return keys


def _get_sort_key(slot: Slot, turn: QueuedTurn) -> tuple[bool, bool, str, int, int]:
    """The answer to an input request is first. Otherwise a slot serves its pools in rotation."""
    round = turn.request.round
    is_served = turn.pool_key <= (slot.last_pool_key or "")
    return round != queue.FIRST_ROUND, is_served, turn.pool_key, round, turn.position
