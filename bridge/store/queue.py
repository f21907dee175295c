"""A pool's queue: round-robin between callers, and FIFO for each caller.

Each queued turn belongs to a round. A caller has at most one turn in a round, and rounds run in order.
A turn's `target` is the slot that must run it, or the pool's key if any member can.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import NamedTuple

from bridge.store import contexts, pools, rows
from bridge.store.rows import Slot
from bridge.store.tasks import MAX_IDS_PER_QUERY
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest, decode_turn_request, encode_turn_request

# Sorts before every other round.
FIRST_ROUND = -1
# Bounds the rows that are read for a position, so that its cost does not grow with the queue.
MAX_EXACT_POSITION = 100


_IN_ORDER = "FROM bridge_queue WHERE target = ? AND lane = ? ORDER BY round, place LIMIT ?"
_INSERT_TURN = """INSERT INTO bridge_queue
    (task_id, lane, owner, target, context_key, place, ticket, token, queued_at, round)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, {round})"""
_INSERT_IN_ROUND = _INSERT_TURN.format(round="?")
# The round after both the pool's current one and the caller's last one.
_INSERT_IN_NEXT_ROUND = _INSERT_TURN.format(
    round="1 + coalesce((SELECT max(round) FROM bridge_queue WHERE owner = ? AND lane = ? AND round > ?), ?)"
)


class QueueKey(NamedTuple):
    target: str
    pool_key: str


class QueuedTurn(NamedTuple):
    pool_key: str
    position: int
    request: TurnRequest
    token: bytes | None
    # None in a pool of one.
    context_key: bytes | None


class QueuePosition(NamedTuple):
    # 1 for the next turn, or None beyond `MAX_EXACT_POSITION`.
    position: int | None
    context_id: str
    last_seq: int
    # Whether an operator has paused the turn's pool, its target or every member of its pool.
    is_paused: bool


def read_positions(
    txn: Transaction, task_ids: Sequence[str], exact_positions: Mapping[str, int] | None = None
) -> dict[str, QueuePosition]:
    """Return the positions of those `task_ids` that are queued and whose status reports no outage.

    Pass a result of `read_exact_positions` as `exact_positions` to save reading the heads of the queues.
    """
    positions: dict[str, QueuePosition] = {}
    positions_by_queue: dict[QueueKey, Mapping[str, int]] = {}
    paused_pools: dict[QueueKey, bool] = {}
    for ids in batched(task_ids, MAX_IDS_PER_QUERY, strict=False):
        match, params = txn.dialect.match_any(ids)
        for task_id, target, pool_key, context_id, last_seq, is_paused, members in txn.fetch_all(
            f"""SELECT id, target, bridge_queue.lane, context_id, last_seq, EXISTS (
                SELECT 1 FROM bridge_lanes WHERE name IN (target, bridge_queue.lane) AND paused_at > 0),
                (SELECT members FROM bridge_lanes WHERE name = target)
            FROM bridge_queue JOIN bridge_tasks ON id = task_id WHERE task_id {match} AND status_reason = ''
            """,
            *params,
        ):
            if (key := QueueKey(target, pool_key)) not in positions_by_queue:
                positions_by_queue[key] = (
                    _read_head_positions(txn, [key]) if exact_positions is None else exact_positions
                )
                paused_pools[key] = members is not None and _is_each_member_paused(txn, members)
            position = positions_by_queue[key].get(task_id)
            positions[task_id] = QueuePosition(
                position, context_id, last_seq, bool(is_paused) or paused_pools[key]
            )
    return positions


def read_exact_positions(txn: Transaction) -> dict[str, int]:
    """Return the position of each task that is within `MAX_EXACT_POSITION` in any queue."""
    return _read_head_positions(txn, txn.fetch_all("SELECT DISTINCT target, lane FROM bridge_queue"))


def _read_head_positions(txn: Transaction, keys: Sequence[tuple[str, str]]) -> dict[str, int]:
    results = txn.fetch_each(f"SELECT task_id {_IN_ORDER}", [(*key, MAX_EXACT_POSITION) for key in keys])
    return {task_id: index for id_rows in results for index, (task_id,) in enumerate(id_rows, 1)}


def read_paused_keys(txn: Transaction) -> set[str]:
    sql = "SELECT name FROM bridge_lanes WHERE is_active = 1 AND paused_at > 0"
    return {key for (key,) in txn.fetch_all(sql)}


def _is_each_member_paused(txn: Transaction, members: bytes) -> bool:
    slot_keys = pools.decode_pool(members).slot_keys
    match, params = txn.dialect.match_any(slot_keys)
    [(count,)] = txn.fetch_all(
        f"SELECT count(*) FROM bridge_lanes WHERE name {match} AND paused_at > 0", *params
    )
    return bool(count == len(slot_keys))


def enqueue_turn(
    txn: Transaction,
    pool: Slot,
    slot: Slot | None,
    turn_request: TurnRequest,
    token: bytes | None,
    round: int | None = None,
) -> None:
    """Queue the turn for `slot`, or for any member. By default it joins the caller's next round."""
    pool.queue_length += 1
    pool.last_position += 1
    rows.save_slot(txn, pool)
    owner = turn_request.caller.id
    values = (
        turn_request.task_id,
        pool.key,
        owner,
        (slot or pool).key,
        None if pool.members is None else contexts.compute_key(pool.key, turn_request),
        pool.last_position,
        encode_turn_request(turn_request),
        token,
        txn.now,
    )
    if round is None:
        txn.buffer_statement(_INSERT_IN_NEXT_ROUND, *values, owner, pool.key, pool.round, pool.round)
    else:
        txn.buffer_statement(_INSERT_IN_ROUND, *values, round)


def read_heads(txn: Transaction, counts: Mapping[QueueKey, int]) -> dict[QueueKey, deque[QueuedTurn]]:
    """Return the first `counts[key]` turns for each key."""
    sql = f"SELECT round, queued_at, place, ticket, token, context_key {_IN_ORDER}"
    results = txn.fetch_each(sql, [(*key, count) for key, count in counts.items()])
    heads: dict[QueueKey, deque[QueuedTurn]] = {key: deque() for key in counts}
    for key, turn_rows in zip(counts, results, strict=True):
        for round, queued_at, position, encoded_request, token, context_key in turn_rows:
            turn_request = decode_turn_request(encoded_request)
            turn_request.round, turn_request.queued_at = round, queued_at
            heads[key].append(QueuedTurn(key.pool_key, position, turn_request, token, context_key))
    return heads


def dequeue_turns(txn: Transaction, turns: Sequence[QueuedTurn]) -> None:
    for turn in turns:
        pool = rows.get_slot(txn, turn.pool_key)
        pool.round = max(pool.round, turn.request.round)
        pool.queue_length -= 1
        rows.save_slot(txn, pool)
    if turns:
        match, params = txn.dialect.match_any([turn.request.task_id for turn in turns])
        txn.buffer_statement(f"DELETE FROM bridge_queue WHERE task_id {match}", *params)


def delete_turn(txn: Transaction, pool: Slot, task_id: str) -> None:
    """The task `task_id` must be queued."""
    pool.queue_length -= 1
    rows.save_slot(txn, pool)
    txn.buffer_statement("DELETE FROM bridge_queue WHERE task_id = ?", task_id)


def remove_turn(txn: Transaction, pool: Slot, task_id: str) -> None:
    """Like `delete_turn`, for a task that may not be queued."""
    if pool.queue_length and txn.fetch_one("SELECT 1 FROM bridge_queue WHERE task_id = ?", task_id):
        delete_turn(txn, pool, task_id)
