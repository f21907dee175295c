"""Binds each context of a pool with members to the slot that holds its memory."""

import hashlib
from collections.abc import Sequence

import msgspec

from bridge.store import rows
from bridge.store.dialect import Table
from bridge.store.rows import Slot
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest

# An unbound context has an empty `slot`. Its `bound_at` is 0 if it never had memory, and so has lost none.
TABLE = Table(
    "bridge_contexts", "key bytes, slot text, bound_at bigint, used_at bigint", first_mutable_column="slot"
)


def compute_key(pool_key: str, turn_request: TurnRequest) -> bytes:
    identity = pool_key, turn_request.caller.id, turn_request.context_id
    return hashlib.sha256(msgspec.json.encode(identity)).digest()[:16]


def find_slot_key(txn: Transaction, pool: Slot, turn_request: TurnRequest) -> str:
    row = rows.find_row(txn, TABLE, compute_key(pool.key, turn_request))
    return row[1] if row else ""


def bind_context(txn: Transaction, pool: Slot, slot: Slot, turn_request: TurnRequest) -> None:
    """Bind the turn's context to `slot`, and record in `turn_request` what became of its memory.

    Call `update_queue_targets` afterwards.
    """
    key = compute_key(pool.key, turn_request)
    _, slot_key, bound_at, _ = rows.find_row(txn, TABLE, key) or (key, "", 0, 0)
    is_bound = slot_key == slot.key
    turn_request.context_bound_at = bound_at if is_bound else None
    turn_request.is_context_lost = not is_bound and bound_at != 0
    rows.save_row(txn, TABLE, (key, slot.key, bound_at if is_bound else txn.now, txn.now))


def update_queue_targets(txn: Transaction, claims: Sequence[tuple[Slot, TurnRequest]]) -> None:
    """Make the queued turns of newly bound contexts wait for their slot. `claims` has each turn's pool."""
    if keys := [
        compute_key(pool.key, turn_request)
        for pool, turn_request in claims
        if pool.queue_length and pool.members is not None and turn_request.context_bound_at is None
    ]:
        match, params = txn.dialect.match_any(keys)
        txn.buffer_statement(
            f"""UPDATE bridge_queue SET target = (SELECT slot FROM bridge_contexts WHERE key = context_key)
            WHERE context_key {match}""",
            *params,
        )


def unbind_context(txn: Transaction, pool: Slot, slot: Slot, turn_request: TurnRequest) -> None:
    """Call when the claimed `turn_request` leaves `slot` unsent."""
    if find_slot_key(txn, pool, turn_request) != slot.key:
        return  # `slot` has left the pool, and another turn has bound the context to a member
    key = compute_key(pool.key, turn_request)
    had_memory = turn_request.is_context_lost or turn_request.context_bound_at is not None
    rows.save_row(txn, TABLE, (key, "", txn.now if had_memory else 0, txn.now))
    if pool.queue_length:
        txn.buffer_statement("UPDATE bridge_queue SET target = ? WHERE context_key = ?", pool.key, key)
