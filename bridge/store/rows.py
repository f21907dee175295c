"""The rows that a write transaction has locked and read, so that its queries need no round trip each.

A pool's lock covers its queue, its slots, and its tasks with their events, contexts and retry keys. Pools
that share a slot form a group with one lock. These locks are only tried here. See `lock_contention.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct

from bridge.store.dialect import Row, Statement, Table
from bridge.store.row_cache import RowCache
from bridge.store.transaction import LockUnavailable, Transaction

# Names are hashed to this many advisory locks, which bounds their use of the server's lock table.
POOL_LOCK_COUNT = 4096
# The two keys of the advisory lock for the SQL value `name`.
POOL_LOCK_KEYS = f"{0xA2A1}, hashtext(name) & {POOL_LOCK_COUNT - 1}"
_LOCK_NAME = "coalesce((SELECT lock_group FROM bridge_lanes WHERE name = {0}), {0})"
_TRY_LOCKS = f"""SELECT name, pg_try_advisory_xact_lock({POOL_LOCK_KEYS})
    FROM (SELECT DISTINCT {_LOCK_NAME.format("k")} AS name
        FROM unnest(?::text[] || ARRAY(SELECT lane FROM bridge_tasks WHERE id = ANY(?::text[]))) AS k
        ORDER BY 1) AS names"""


class PoolLocked(LockUnavailable):
    def __init__(self, lock_name: str) -> None:
        super().__init__(lock_name)
        self.lock_name = lock_name


class Phase(StrEnum):
    FREE = "free"
    RUNNING = "running"
    # In these four phases the task has a final status, and the turn may still be draining.
    ENDED = "ended"
    INPUT_REQUIRED = "asked"
    CANCELED = "canceled"
    TIMED_OUT = "timed_out"
    # No turn is running, and the slot is reserved for the follow-up to an input request.
    RESERVED = "held"


class Pool(Struct, frozen=True):
    """The members of a pool."""

    slot_keys: tuple[str, ...]
    # Whether a new context takes the first free slot, instead of the one that has been free longest.
    fills_in_order: bool = False
    # If each caller has its own pool, the key that pauses all of them. Every send takes its lock too.
    parent_key: str = ""


class Slot(Struct, gc=False):
    """A row of `bridge_lanes`: a slot, which is also a pool of one, or a pool with `members`."""

    key: str
    # As a pool: the encoded `Pool`, the queue's current round, its length, and its last position.
    members: bytes | None = None
    round: int = 0
    queue_length: int = 0
    last_position: int = 0
    # The name of the lock, if that is not `key`. Changing it needs both the old and the new lock.
    lock_group: str | None = None
    # 1 if a heartbeat must read the row. An index has only those, so that idle slots cost it nothing.
    is_active: int = 0
    phase: str = Phase.FREE.value
    started_at: int = 0
    lease_owner: str | None = None
    lease: str | None = None
    update_seq: int = 0
    task_id: str | None = None
    owner: str | None = None
    turn_request: bytes | None = None
    token: bytes | None = None
    checkpoint: bytes | None = None
    state: bytes | None = None
    outage: bytes | None = None
    # The pool of the latest turn.
    last_pool_key: str | None = None
    # Nonzero while pools skip this slot after a failure. The first heartbeat after that time resets it.
    skipped_until: int = 0
    # Nonzero while an operator has paused this slot or pool, which then starts no turn.
    paused_at: int = 0


_SLOTS = Table(
    "bridge_lanes",
    """name text, members bytes, round bigint, waiting bigint, last_position bigint, lock_group text,
    is_active bigint, phase text, since bigint, holder text, lease text, step bigint, task_id text,
    owner text, ticket bytes, token bytes, note bytes, memory bytes, outage bytes, last_pool text,
    skipped_until bigint, paused_at bigint""",
    first_mutable_column="members",
)


class TaskRecord(Struct, gc=False):
    """A row of `bridge_tasks`."""

    id: str
    owner: str
    agent: str
    context_id: str
    pool_key: str
    subscriber_replica: str
    state: str = ""
    updated_at: int = 0
    clock_offset: int = 0
    last_seq: int = 0
    worked_ms: int = 0
    has_webhooks: int = 0


_TASKS = Table(
    "bridge_tasks",
    """id text, owner text, agent text, context_id text, lane text, followed_on text, state text,
    updated_at bigint, clock_offset bigint, last_seq bigint, worked_ms bigint, hooked bigint""",
    first_mutable_column="followed_on",
)


class RowRequest:
    """The rows to lock and read in one round trip."""

    __slots__ = ("keys", "slot_keys", "task_ids")

    def __init__(self, slot_keys: Sequence[str] = (), task_ids: Sequence[str] = ()) -> None:
        self.slot_keys = set(slot_keys)
        self.task_ids = set(task_ids)
        # For `find_row`.
        self.keys: defaultdict[Table, set[bytes]] = defaultdict(set)


# By query function: adds the rows that it will use to the batch's request. Others cost a round trip each.
PREFETCH_FUNCTIONS: dict[Callable[..., Any], Callable[..., None]] = {}


def prefetch_rows[**P, T](
    add_rows: Callable[[RowRequest, Any], None],
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a write query with one argument. `add_rows` receives the batch's request and that argument."""

    def register_function(function: Callable[P, T]) -> Callable[P, T]:
        PREFETCH_FUNCTIONS[function] = add_rows
        return function

    return register_function


def load_rows(txn: Transaction, request: RowRequest, statements: Sequence[Statement] = ()) -> list[list[Row]]:
    """Cache the requested rows whose lock is free. That round trip also returns the rows of `statements`."""
    cache, dialect = txn.cache, txn.dialect
    slot_keys = list(request.slot_keys.difference(cache.slots))
    task_ids = list(request.task_ids.difference(cache.tasks))
    reads: list[Statement] = []
    # A statement of its own, so that the snapshots of the reads include the previous holder's commit.
    if takes_locks := dialect.needs_locks and bool(slot_keys or task_ids):
        reads.append((_TRY_LOCKS, (slot_keys, task_ids)))
    if slot_keys:
        match, params = dialect.match_any(slot_keys)
        sql = f"""{_SLOTS.select_clause} WHERE name {match} AND lock_group IS NULL
            UNION ALL {_SLOTS.select_clause}
            WHERE lock_group IN (SELECT lock_group FROM bridge_lanes WHERE name {match})"""
        reads.append((sql, (*params, *params)))
    if task_ids:
        match, params = dialect.match_any(task_ids)
        lock_name = _LOCK_NAME.format("lane") if takes_locks else "NULL"
        reads.append((f"SELECT {_TASKS.column_list}, {lock_name} FROM bridge_tasks WHERE id {match}", params))
    for table, keys in request.keys.items():
        match, params = dialect.match_any(list(keys))
        reads.append((f"{table.select_clause} WHERE key {match}", params))

    results = iter(txn.fetch_many([*reads, *statements]))
    if takes_locks:
        cache.locks = dict(next(results)) | cache.locks
    if slot_keys:
        _cache_slots(cache, slot_keys, next(results), takes_locks)
    if task_ids:
        _cache_tasks(cache, task_ids, next(results), takes_locks)
    for table, keys in request.keys.items():
        found_rows = {row[0]: row for row in next(results)}
        for key in keys:
            cache.rows[table, key] = found_rows.get(key)
    return list(results)


def get_slot(txn: Transaction, key: str) -> Slot:
    """Lock the slot or pool `key`, with its group. If it has no row, return a free one."""
    cache = txn.cache
    if key not in cache.slots and key not in cache.blocked_keys:
        load_rows(txn, RowRequest([key]))
    if key in cache.blocked_keys:
        raise PoolLocked(cache.blocked_keys[key])
    return cache.slots[key]


def save_slot(txn: Transaction, slot: Slot) -> None:
    """Call after each change to `slot`."""
    slot.is_active = (
        1 if slot.phase != "free" or slot.queue_length or slot.skipped_until or slot.paused_at else 0
    )
    txn.buffer_row(_SLOTS, slot.key, slot)


def find_task(txn: Transaction, task_id: str) -> TaskRecord | None:
    """Lock the task's pool, and return the task."""
    cache = txn.cache
    if task_id not in cache.tasks and task_id not in cache.blocked_keys:
        load_rows(txn, RowRequest(task_ids=[task_id]))
    if task_id in cache.blocked_keys:
        raise PoolLocked(cache.blocked_keys[task_id])
    return cache.tasks[task_id]


def get_task(txn: Transaction, task_id: str) -> TaskRecord:
    """Like `find_task`, for a task that must exist."""
    task = find_task(txn, task_id)
    assert task is not None, f"task {task_id} is not stored"
    return task


def save_task(txn: Transaction, task: TaskRecord) -> None:
    """Call after each change to `task`. For a new task, its pool must be locked."""
    txn.cache.tasks[task.id] = task
    txn.buffer_row(_TASKS, task.id, task)


def find_row(txn: Transaction, table: Table, key: bytes) -> Row | None:
    """Return the row whose first column, `key`, has that value. The pool that owns it must be locked."""
    cache = txn.cache
    if (table, key) not in cache.rows:
        request = RowRequest()
        request.keys[table].add(key)
        load_rows(txn, request)
    return cache.rows[table, key]


def save_row(txn: Transaction, table: Table, row: Row) -> None:
    txn.cache.rows[table, row[0]] = row
    txn.buffer_row(table, row[0], row)


def _cache_slots(cache: RowCache, keys: list[str], slot_rows: list[Row], needs_locks: bool) -> None:
    slots = {row[0]: Slot(*row) for row in slot_rows if row[0] not in cache.slots}
    slots |= {key: Slot(key) for key in set(keys).difference(slots)}
    if needs_locks:
        # The group may have changed between the two statements, so compare it with the lock that was taken.
        for key, slot in list(slots.items()):
            if not cache.locks.get(lock_name := slot.lock_group or key):
                cache.blocked_keys[key] = lock_name
                del slots[key]
    cache.slots |= slots
    for slot in slots.values():
        if slot.lock_group is not None:
            cache.groups[slot.lock_group].append(slot)


def _cache_tasks(cache: RowCache, task_ids: list[str], task_rows: list[Row], needs_locks: bool) -> None:
    cache.tasks.update(dict.fromkeys(task_ids))
    for row in task_rows:
        if needs_locks and not cache.locks.get(row[-1]):
            cache.blocked_keys[row[0]] = row[-1]
        else:
            cache.tasks[row[0]] = TaskRecord(*row[:-1])
