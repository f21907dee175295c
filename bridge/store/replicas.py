"""Replica heartbeats, and failover of the turns of expired replicas."""

from collections.abc import Callable

from msgspec import Struct

from bridge.store import dispatch, rows, slots
from bridge.store.rows import Phase, RowRequest, Slot
from bridge.store.transaction import Transaction

# A replica has shut down, so its slots can be taken over immediately.
REPLICA_STOPPED = "left"
# The next heartbeat recovers the remaining slots.
MAX_RECOVERED_SLOTS = 8192
# The SQL condition for a slot or webhook whose lease owner has been evicted or has stopped.
IS_ORPHANED = "holder IS NOT NULL AND holder NOT IN (SELECT id FROM bridge_replicas)"


class HeartbeatResult(Struct):
    # The slot key and phase of each lease that this replica owns.
    leases: dict[str, tuple[str, str]]
    queued_count: int
    # The slots that need `recover_blocked_slots`, because another replica held their lock.
    blocked_slot_keys: list[str]


def delete_all_replicas(txn: Transaction) -> None:
    """For a single-process database, in which every existing row belongs to a process that has exited."""
    txn.execute("DELETE FROM bridge_replicas")


def deregister_replica(txn: Transaction) -> None:
    txn.execute("DELETE FROM bridge_replicas WHERE id = ?", txn.replica)
    txn.notify_all(REPLICA_STOPPED)


def write_heartbeat(
    txn: Transaction, lease_ms: int, reservation_timeout_ms: int, evict: bool
) -> HeartbeatResult:
    """Renew this replica's lease and recover slots. Never waits for a pool's lock."""
    txn.buffer_statement(
        """INSERT INTO bridge_replicas VALUES (?, ?)
        ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at""",
        txn.replica,
        txn.now + lease_ms,
    )
    if evict:
        txn.buffer_statement(
            f"""DELETE FROM bridge_replicas WHERE id IN
            (SELECT id FROM bridge_replicas WHERE expires_at < ? {txn.dialect.skip_locked})""",
            txn.now,
        )
    blocked_slot_keys = _recover_slots(txn, reservation_timeout_ms)
    owned_slots, [(queued_count,)] = txn.fetch_many(
        [
            ("SELECT lease, name, phase FROM bridge_lanes WHERE is_active = 1 AND holder = ?", [txn.replica]),
            ("SELECT coalesce(sum(waiting), 0) FROM bridge_lanes WHERE is_active = 1", ()),
        ]
    )
    leases = {lease: (slot_key, phase) for lease, slot_key, phase in owned_slots}
    return HeartbeatResult(leases, int(queued_count), blocked_slot_keys)


def recover_blocked_slots(txn: Transaction, slot_key: str, reservation_timeout_ms: int) -> list[str]:
    """Wait for the lock of `slot_key`, and then recover all slots as a heartbeat does.

    Return the slots that are still blocked.
    """
    rows.get_slot(txn, slot_key)
    return _recover_slots(txn, reservation_timeout_ms)


def reclaim_turns(
    txn: Transaction, leases: dict[str, str], reset_slot: Callable[[Transaction, Slot], None] | None = None
) -> dict[str, str]:
    """Resume the turns that this replica claimed in a commit whose acknowledgement was lost.

    `leases` is by slot key. Wait for the lock of its first slot, and return the items that are still blocked.
    `reset_slot` is called with each slot before it gets its new lease.
    """
    rows.load_rows(txn, RowRequest(list(leases)))
    rows.get_slot(txn, next(iter(leases)))
    blocked_keys = txn.cache.blocked_keys
    locked_slots = [rows.get_slot(txn, key) for key in leases if key not in blocked_keys]
    owned_slots = [slot for slot in locked_slots if slot.lease == leases[slot.key]]
    if reset_slot is not None:
        for slot in owned_slots:
            reset_slot(txn, slot)
    slots.take_over_turns(txn, owned_slots)
    return {key: lease for key, lease in leases.items() if key in blocked_keys}


def _recover_slots(txn: Transaction, reservation_timeout_ms: int) -> list[str]:
    """End expired reservations and skips, and resume expired replicas' turns. Return the blocked slots."""
    reserved_before = txn.now - reservation_timeout_ms
    orphaned_leases: dict[str, str | None] = dict(
        txn.fetch_all(
            f"""SELECT name, CASE WHEN {IS_ORPHANED} THEN lease END FROM bridge_lanes WHERE is_active = 1
            AND ((phase = 'held' AND since <= ?) OR skipped_until BETWEEN 1 AND ? OR ({IS_ORPHANED}))
            LIMIT ?""",
            reserved_before,
            txn.now,
            MAX_RECOVERED_SLOTS,
        )
    )
    rows.load_rows(txn, RowRequest(list(orphaned_leases)))
    blocked_keys, orphaned_slots = txn.cache.blocked_keys, []
    # The slots were selected before they were locked, so each condition is checked again.
    for slot in (rows.get_slot(txn, key) for key in orphaned_leases if key not in blocked_keys):
        if 0 < slot.skipped_until <= txn.now:
            slot.skipped_until = 0
            rows.save_slot(txn, slot)
            dispatch.request_dispatch(txn, slot)
        if slot.phase == Phase.RESERVED and slot.started_at <= reserved_before:
            slots.release_slot(txn, slot)
        elif slot.lease is not None and slot.lease == orphaned_leases[slot.key]:
            orphaned_slots.append(slot)
    slots.take_over_turns(txn, orphaned_slots)
    return [key for key in orphaned_leases if key in blocked_keys]
