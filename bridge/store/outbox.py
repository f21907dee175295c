"""Advances each webhook's cursor through its task's events. Only the row's lease owner may advance it."""

from typing import NamedTuple

from bridge.protocol.model import EVENT_MEMBERS, FINAL_STATES, ArtifactUpdate, Event, Message, TaskState
from bridge.store import events, rows
from bridge.store.replicas import IS_ORPHANED
from bridge.store.transaction import Transaction

MAX_CLAIMS_PER_WRITE = 200
# Each 0.3 delivery contains the whole task. Above this size, its history is omitted.
MAX_HISTORY_BYTES = 256 * 1024
# Bounds of the delay between two rounds of attempts.
MIN_REDELIVERY_DELAY_MS = 15 * 1000
MAX_REDELIVERY_DELAY_MS = 3600 * 1000

_LEASE_CONDITION = "task_id = ? AND id = ? AND holder = ? AND delivered_seq = ?"


class WebhookKey(NamedTuple):
    task_id: str
    id: str


class Delivery(NamedTuple):
    key: WebhookKey
    dialect: str
    encrypted_config: bytes
    # Failed attempts in the current round.
    attempts: int
    # The cursor before and after this delivery.
    cursor: int
    seq: int
    # None if no event between `cursor` and `seq` is of a kind that is delivered.
    event: Event | None
    trace: str = ""
    # The task's owner and agent.
    owner: str = ""
    agent: str = ""


def count_deliveries(txn: Transaction) -> tuple[int, int, int]:
    """Return the counts of webhooks that have pending events, are claimable, and have an expired owner."""
    [(backlog, due, orphaned)] = txn.fetch_all(
        f"""SELECT count(*), count(*) FILTER (WHERE holder IS NULL AND due_at <= ?),
        count(*) FILTER (WHERE {IS_ORPHANED}) FROM bridge_webhooks WHERE due_at IS NOT NULL""",
        txn.now,
    )
    return backlog, due, orphaned


def claim_due_webhooks(txn: Transaction) -> list[tuple[WebhookKey, bytes]]:
    """Lease the webhooks that are due, and return their keys and encrypted configurations."""
    claimed_rows = txn.execute_returning(
        f"""WITH due AS MATERIALIZED (
            SELECT task_id, id FROM bridge_webhooks WHERE holder IS NULL AND due_at <= ?
            AND ? IN (SELECT id FROM bridge_replicas) ORDER BY holder, due_at LIMIT ?
            {txn.dialect.skip_locked})
        UPDATE bridge_webhooks SET holder = ? WHERE (task_id, id) IN (SELECT task_id, id FROM due)
        RETURNING due_at, task_id, id, config""",
        txn.now,
        txn.replica,
        MAX_CLAIMS_PER_WRITE,
        txn.replica,
    )
    return [
        (WebhookKey(task_id, webhook_id), config) for _, task_id, webhook_id, config in sorted(claimed_rows)
    ]


def release_leases(txn: Transaction) -> None:
    txn.execute(
        "UPDATE bridge_webhooks SET holder = NULL WHERE due_at IS NOT NULL AND holder = ?", txn.replica
    )


def release_orphaned_leases(txn: Transaction) -> None:
    txn.execute(
        f"""UPDATE bridge_webhooks SET holder = NULL WHERE (task_id, id) IN (SELECT task_id, id
        FROM bridge_webhooks WHERE due_at IS NOT NULL AND {IS_ORPHANED} {txn.dialect.skip_locked})"""
    )


def get_next_delivery(txn: Transaction, key: WebhookKey) -> Delivery | None:
    """Return None if the webhook `key` has been deleted, or this replica does not own its lease."""
    row = txn.fetch_one(
        """SELECT w.dialect, w.config, w.trace, w.attempts, w.delivered_seq,
        t.last_seq, t.state, t.owner, t.agent
        FROM bridge_webhooks w JOIN bridge_tasks t ON t.id = w.task_id
        WHERE w.task_id = ? AND w.id = ? AND w.holder = ?""",
        *key,
        txn.replica,
    )
    if row is None:
        return None
    dialect, config, trace, attempts, cursor, last_seq, state, owner, agent = row
    sends_whole_task = dialect == "0.3"
    # Skip the caller's own messages. For 0.3, skip chunks too: a whole task per chunk has quadratic size.
    skipped_kinds = EVENT_MEMBERS[Message], EVENT_MEMBERS[ArtifactUpdate if sends_whole_task else Message]
    event_row = txn.fetch_one(
        """SELECT seq FROM bridge_events WHERE task_id = ? AND seq > ? AND seq <= ? AND kind NOT IN (?, ?)
        ORDER BY seq LIMIT 1""",
        key.task_id,
        cursor,
        last_seq,
        *skipped_kinds,
    )
    seq = event_row[0] if event_row else last_seq
    has_late_output = cursor < last_seq and TaskState(state) in FINAL_STATES
    event: Event | None = None
    if (
        sends_whole_task
        and (event_row or has_late_output)
        and (loaded := events.load_task(txn, key.task_id, seq))
    ):
        fold, size = loaded
        event = fold.build_task(0 if size > MAX_HISTORY_BYTES else None)
    elif event_row and not sends_whole_task:
        event = events.read_event(txn, key.task_id, seq)
    return Delivery(key, dialect, config, attempts, cursor, seq, event, trace, owner, agent)


@rows.prefetch_rows(lambda request, delivery: request.task_ids.add(delivery.key.task_id))
def advance_cursor(txn: Transaction, delivery: Delivery) -> bool:
    """Move the cursor to `delivery.seq`. Return whether the webhook may have more events to deliver."""
    # Without the task's lock, a concurrent event could find the webhook due just before this clears `due_at`.
    task = rows.find_task(txn, delivery.key.task_id)
    sql = f"UPDATE bridge_webhooks SET delivered_seq = ?, attempts = 0 WHERE {_LEASE_CONDITION}"
    txn.buffer_statement(sql, delivery.seq, *delivery.key, txn.replica, delivery.cursor)
    if task is not None and delivery.seq < task.last_seq:
        return True
    sql = f"UPDATE bridge_webhooks SET due_at = NULL, holder = NULL WHERE {_LEASE_CONDITION}"
    txn.buffer_statement(sql, *delivery.key, txn.replica, delivery.seq)
    return False


def schedule_retry(txn: Transaction, failed: Delivery, delay_ms: int) -> None:
    """Release the lease, so that any replica can retry `failed` after `delay_ms`."""
    txn.buffer_statement(
        f"UPDATE bridge_webhooks SET attempts = attempts + 1, due_at = ?, holder = NULL "
        f"WHERE {_LEASE_CONDITION}",
        txn.now + delay_ms,
        *failed.key,
        txn.replica,
        failed.cursor,
    )


def schedule_redelivery(txn: Transaction, failed: Delivery, window_ms: int, is_endpoint_down: bool) -> int:
    """Schedule another round for `failed` and return its delay in ms. Return 0 if the event is to be dropped.

    The status that a task ended or paused with is redelivered, as is any event after it. Earlier artifacts
    are redelivered only if `is_endpoint_down`, so an artifact that the receiver rejects cannot block that
    status. The delay equals the age of the task's last status, so it doubles with no stored round count.
    """
    task_id = failed.key.task_id
    rows.find_task(txn, task_id)  # a concurrent event must see the delay in order to end it
    row = txn.fetch_one(
        """SELECT t.state, t.updated_at + t.clock_offset, e.kind
        FROM bridge_tasks t JOIN bridge_events e ON e.task_id = t.id WHERE t.id = ? AND e.seq = ?""",
        task_id,
        failed.seq,
    )
    if row is None:
        return 0
    state, status_at, kind = row
    is_outcome = TaskState(state) in FINAL_STATES and events.find_status_seq(txn, task_id) <= failed.seq
    is_retained_artifact = is_endpoint_down and kind == EVENT_MEMBERS[ArtifactUpdate]
    age_ms: int = max(txn.now - status_at, 0)
    if age_ms >= window_ms or not (is_outcome or is_retained_artifact):
        return 0
    delay_ms = min(max(age_ms, MIN_REDELIVERY_DELAY_MS), MAX_REDELIVERY_DELAY_MS, window_ms - age_ms)
    txn.buffer_statement(
        f"UPDATE bridge_webhooks SET attempts = 0, due_at = ?, holder = NULL WHERE {_LEASE_CONDITION}",
        txn.now + delay_ms,
        *failed.key,
        txn.replica,
        failed.cursor,
    )
    return delay_ms
