"""The members of pools: which slots a pool has, which pools a slot serves, and which slots are skipped."""

from functools import lru_cache

import msgspec
from msgspec.structs import asdict

from bridge.store import rows
from bridge.store.rows import Phase, Pool, RowRequest, Slot
from bridge.store.transaction import Transaction

MAX_CACHED_POOLS = 1024


class _Source(msgspec.Struct):
    """The origin of a pool's members. Stored in the same JSON object as the `Pool`."""

    replica: str = ""
    # When `replica` loaded the configuration, in milliseconds of store time.
    loaded_at: int = 0


@lru_cache(maxsize=MAX_CACHED_POOLS)
def decode_pool(members: bytes) -> Pool:
    return msgspec.json.decode(members, type=Pool)


def list_members(txn: Transaction, pool: Slot) -> list[Slot]:
    if pool.members is None:
        return [pool]
    # A group is always loaded whole.
    return list(map(txn.cache.slots.__getitem__, decode_pool(pool.members).slot_keys))


def list_group(txn: Transaction, slot: Slot) -> list[Slot]:
    """Return the pools and slots that share the lock of `slot`. They include a pool's former members."""
    return [slot] if slot.lock_group is None else txn.cache.groups[slot.lock_group]


def list_queued_pools(txn: Transaction, slot: Slot) -> list[Slot]:
    """Return the pools that contain `slot` and have queued turns, including its own pool of one."""
    return [
        pool
        for pool in list_group(txn, slot)
        if pool.queue_length
        and (pool is slot if pool.members is None else slot.key in decode_pool(pool.members).slot_keys)
    ]


def list_eligible_members(txn: Transaction, pool: Slot) -> list[Slot]:
    """Return the members that can take a new context. If all are skipped, none is."""
    members = [slot for slot in list_members(txn, pool) if not slot.paused_at]
    return [slot for slot in members if not slot.skipped_until] or members


def is_member_eligible(txn: Transaction, pool: Slot, slot: Slot) -> bool:
    if not (slot.paused_at or slot.skipped_until):
        return True
    return any(member is slot for member in list_eligible_members(txn, pool))


def set_members(txn: Transaction, pool: Slot, members: Pool, loaded_at: int) -> bool:
    """Store `members`, merging the groups of `pool` and its slots. Return False if nothing changes.

    `loaded_at` is the store time at which this replica loaded the configuration that lists `members`.
    """
    if pool.members is not None and (
        decode_pool(pool.members) == members or _has_newer_source(txn, pool.members, loaded_at)
    ):
        return False
    rows.load_rows(txn, RowRequest(members.slot_keys))
    slots = [rows.get_slot(txn, key) for key in members.slot_keys]
    group = {row.key: row for slot in (pool, *slots) for row in list_group(txn, slot)}
    lock_group, cache = pool.lock_group or pool.key, txn.cache
    pool.members = msgspec.json.encode(asdict(members) | asdict(_Source(txn.replica, loaded_at)))
    for row in group.values():
        row.lock_group = lock_group
        rows.save_slot(txn, row)
    cache.groups[lock_group] = list(group.values())
    if pool.queue_length:
        match, params = txn.dialect.match_any(members.slot_keys)
        txn.buffer_statement(
            f"""UPDATE bridge_queue SET target = coalesce(
                (SELECT slot FROM bridge_contexts WHERE key = context_key AND slot {match}), lane)
            WHERE context_key IS NOT NULL AND lane = ?""",
            *params,
            pool.key,
        )
    return True


def _has_newer_source(txn: Transaction, stored_members: bytes, loaded_at: int) -> bool:
    """The replica must still run, so that the others' configuration applies again after a rollback."""
    source = msgspec.json.decode(stored_members, type=_Source)
    sql = "SELECT 1 FROM bridge_replicas WHERE id = ?"
    return source.loaded_at > loaded_at and txn.fetch_one(sql, source.replica) is not None


def list_queued_pool_keys(txn: Transaction) -> list[str]:
    sql = "SELECT name FROM bridge_lanes WHERE is_active = 1 AND members IS NOT NULL"
    return [key for (key,) in txn.fetch_all(sql)]


def list_child_pool_keys(txn: Transaction, parent_key: str) -> list[str]:
    """Return the pools with `parent_key` that are paused, or can start a turn without a new send."""
    sql = """SELECT name, members FROM bridge_lanes WHERE members IS NOT NULL AND name IN (
        SELECT name FROM bridge_lanes WHERE is_active = 1
        UNION SELECT last_pool FROM bridge_lanes WHERE is_active = 1
        UNION SELECT lane FROM bridge_suspended_turns)"""
    return [key for key, members in txn.fetch_all(sql) if decode_pool(members).parent_key == parent_key]


def find_free_member(txn: Transaction, pool: Slot) -> Slot | None:
    """Return the member that a new context can claim now."""
    assert pool.members is not None
    free_slots = [slot for slot in list_eligible_members(txn, pool) if can_claim_slot(txn, slot)]
    if decode_pool(pool.members).fills_in_order:
        return next(iter(free_slots), None)
    return min(free_slots, key=lambda slot: slot.started_at, default=None)


def can_claim_slot(txn: Transaction, slot: Slot) -> bool:
    """Return whether a new turn can take `slot` without overtaking a queued one."""
    return slot.phase == Phase.FREE and not slot.paused_at and slot.key not in txn.cache.dispatch_slots
