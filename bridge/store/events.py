"""The event log of each task. Every change to a task is an appended event with a sequence number."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from bridge.protocol.fold import TaskFold
from bridge.protocol.model import (
    EVENT_MEMBERS,
    FINAL_STATES,
    ArtifactUpdate,
    Event,
    StatusUpdate,
    Task,
    TaskState,
    TaskStatus,
)
from bridge.protocol.timestamps import format_timestamp
from bridge.store import rows
from bridge.store.dialect import Row, Table
from bridge.store.rows import TaskRecord
from bridge.store.transaction import Transaction

# The payload is an `AppendedEvents`.
APPENDED = "events"
# Sent if another replica may have subscribers of the task. The payload is "<task id> <last seq>".
HEAD_ADVANCED = "grew"
WEBHOOKS_DUE = "webhooks"
# `followed_on` is the id of the replica that created the task, or this value once another one subscribes.
_MULTIPLE_REPLICAS = "*"

# Limits of one page of events, which bound the memory that a slow subscriber retains.
MAX_PAGE_EVENTS = 512
MAX_PAGE_BYTES = 128 * 1024

# A task, and the total size in bytes of the events that were read for it.
LoadedTask = tuple[TaskFold, int]

_MAX_SEQ = 2**62
# `StatusUpdate | Task` would build a union at each use.
_STATUS_EVENTS = (StatusUpdate, Task)
_SELECT_EVENTS = "SELECT seq, kind, body FROM bridge_events WHERE task_id = ?"
# The first event that the current status and the last `OFFSET` messages need. Event 1 is the task itself.
_TAIL_SEQ = """coalesce((SELECT seq FROM bridge_events
    WHERE task_id = ? AND in_history = 1 AND seq <= ? AND kind = ? ORDER BY seq DESC LIMIT 1 OFFSET ?), 2)"""
_NON_TERMINAL_STATES = (
    TaskState.SUBMITTED,
    TaskState.WORKING,
    TaskState.INPUT_REQUIRED,
    TaskState.AUTH_REQUIRED,
)
# The valid source states by target state. None is terminal, so a finished task cannot change state.
_SOURCE_STATES = {
    TaskState.SUBMITTED: _NON_TERMINAL_STATES,
    TaskState.WORKING: (TaskState.SUBMITTED, TaskState.WORKING),
    TaskState.INPUT_REQUIRED: (TaskState.WORKING,),
    TaskState.AUTH_REQUIRED: (TaskState.WORKING,),
    TaskState.COMPLETED: (TaskState.WORKING,),
    TaskState.REJECTED: (TaskState.WORKING,),
    TaskState.FAILED: _NON_TERMINAL_STATES,
    TaskState.CANCELED: _NON_TERMINAL_STATES,
}
_EVENTS = Table(
    "bridge_events", "task_id text, seq bigint, kind text, size bigint, in_history bigint, body bytes"
)

_encode_json = msgspec.json.Encoder().encode
_DECODERS: dict[str, Callable[[bytes], Event]] = {
    member: msgspec.json.Decoder(kind).decode for kind, member in EVENT_MEMBERS.items()
}


class IllegalTransition(Exception):
    pass


class EventEntry(Struct, gc=False):
    """One event and its encodings, shared by all subscribers."""

    seq: int
    event: Event
    # The event's A2A 1.0 JSON, with no wrapper.
    json: bytes
    # Whether the event has a terminal or interrupted status.
    is_final: bool
    # Each binding caches its encoding here, so that the event is encoded once for all subscribers.
    encoding_cache: dict[Any, Any] = {}

    @classmethod
    def from_event(cls, seq: int, event: Event, json: bytes | None = None) -> EventEntry:
        is_final = isinstance(event, _STATUS_EVENTS) and event.status.state in FINAL_STATES
        return cls(seq, event, json or _encode_json(event), is_final)


class AppendedEvents(Struct, gc=False):
    task_id: str
    owner: str
    agent: str
    entries: list[EventEntry]
    # The total length of the entries' JSON.
    byte_count: int


def build_status_update(task_id: str, context_id: str, state: TaskState) -> StatusUpdate:
    return StatusUpdate(task_id, context_id, TaskStatus(state))


def append_events(txn: Transaction, task_id: str, events: Sequence[Event]) -> int:
    """Append `events` to a stored task, and return the sequence number of the last one."""
    task = rows.find_task(txn, task_id)
    state = None
    for event in events:
        if type(event) is StatusUpdate:
            state = event.status.state
    if task is None or (state is not None and task.state not in _SOURCE_STATES[state]):
        raise IllegalTransition(task_id, state)
    insert_events(txn, task, state, events)
    if task.subscriber_replica != txn.replica:
        txn.notify_all(HEAD_ADVANCED, f"{task_id} {task.last_seq}")
    if task.has_webhooks:
        # A future `due_at` with no attempts is a delay between redelivery rounds. A new event ends it.
        txn.buffer_statement(
            """UPDATE bridge_webhooks SET due_at = ?
            WHERE task_id = ? AND (due_at IS NULL OR (attempts = 0 AND due_at > ?))""",
            txn.now,
            task_id,
            txn.now,
        )
        txn.notify_local(WEBHOOKS_DUE)
    return task.last_seq


@rows.prefetch_rows(lambda request, task_id: request.task_ids.add(task_id))
def subscribe_replica(txn: Transaction, task_id: str) -> int:
    """Subscribe this replica to the task's `HEAD_ADVANCED` notifications. Return the task's `last_seq`."""
    task = rows.find_task(txn, task_id)
    if task is None:
        return 0
    if task.subscriber_replica not in (txn.replica, _MULTIPLE_REPLICAS):
        task.subscriber_replica = _MULTIPLE_REPLICAS
        rows.save_task(txn, task)
    return task.last_seq


def insert_events(
    txn: Transaction, task: TaskRecord, state: TaskState | None, events: Sequence[Event]
) -> None:
    """Store `events` and `task`, whose state they change to `state`, and notify this replica's listeners."""
    rows.save_task(txn, task)
    if state is not None:
        task.state, task.updated_at, task.clock_offset = str(state), txn.wall_time, txn.now - txn.wall_time
    entries, task_id, seq, byte_count = [], task.id, task.last_seq, 0
    for event in events:
        seq += 1
        is_in_history = type(event) is not ArtifactUpdate
        if isinstance(event, _STATUS_EVENTS):
            event.status.timestamp = format_timestamp(txn.wall_time)
            is_in_history = type(event) is Task or event.status.message is not None
        entry = EventEntry.from_event(seq, event)
        entries.append(entry)
        size = len(entry.json)
        byte_count += size
        row = task_id, seq, EVENT_MEMBERS[type(event)], size, 1 if is_in_history else 0, entry.json
        txn.buffer_row(_EVENTS, (task_id, seq), row)
    task.last_seq = seq
    txn.notify_local(APPENDED, AppendedEvents(task_id, task.owner, task.agent, entries, byte_count))


def read_events_after(txn: Transaction, task_id: str, seq: int) -> list[EventEntry]:
    """Return the page of events after `seq`. The caller must have authorized access to `task_id`."""
    sizes = txn.fetch_all(
        "SELECT size FROM bridge_events WHERE task_id = ? AND seq > ? AND seq <= ? ORDER BY seq",
        task_id,
        seq,
        seq + MAX_PAGE_EVENTS,
    )
    last_seq, total_bytes = seq, 0
    for (size,) in sizes:
        last_seq, total_bytes = last_seq + 1, total_bytes + size
        if total_bytes >= MAX_PAGE_BYTES:
            break
    return [
        EventEntry.from_event(n, _DECODERS[kind](body), body)
        for n, kind, body in _read_rows(txn, task_id, seq, last_seq)
    ]


def read_event(txn: Transaction, task_id: str, seq: int) -> Event:
    [(_, kind, body)] = _read_rows(txn, task_id, seq - 1, seq)
    return decode_event(kind, body)


def decode_event(kind: str, body: bytes) -> Event:
    return _DECODERS[kind](body)


def find_status_seq(txn: Transaction, task_id: str, before: int = _MAX_SEQ) -> int:
    """Return the number of the last status update before event `before`, or 0 if there is none."""
    row = txn.fetch_one(
        "SELECT seq FROM bridge_events WHERE task_id = ? AND seq < ? AND kind = ? ORDER BY seq DESC LIMIT 1",
        task_id,
        before,
        EVENT_MEMBERS[StatusUpdate],
    )
    return row[0] if row else 0


def load_task(
    txn: Transaction, task_id: str, max_seq: int = _MAX_SEQ, history_length: int | None = None
) -> LoadedTask | None:
    """Return the task's state at event `max_seq`, or None if the task has been purged.

    With `history_length`, only that many of the history's last messages are certain to be included.
    """
    if history_length is None:
        return _fold_rows(_read_rows(txn, task_id, 0, max_seq))
    sql = f"{_SELECT_EVENTS} AND seq <= ? AND (seq = 1 OR in_history = 0 OR seq >= {_TAIL_SEQ}) ORDER BY seq"
    return _fold_rows(
        txn.fetch_all(sql, task_id, max_seq, *_build_tail_params(task_id, max_seq, history_length))
    )


def load_without_artifacts(
    txn: Transaction, task_id: str, state: TaskState, updated_at: int, history_length: int | None
) -> LoadedTask | None:
    """Read only events that contain a message. `state` and `updated_at` supply a status that has none."""
    if history_length is None:
        event_rows = txn.fetch_all(f"{_SELECT_EVENTS} AND in_history = 1 ORDER BY seq", task_id)
    else:
        sql = f"""{_SELECT_EVENTS} AND seq = 1
            UNION ALL {_SELECT_EVENTS} AND in_history = 1 AND seq >= {_TAIL_SEQ} ORDER BY seq"""
        params = _build_tail_params(task_id, _MAX_SEQ, history_length)
        event_rows = txn.fetch_all(sql, task_id, task_id, *params)
    if loaded := _fold_rows(event_rows):
        fold, latest = loaded[0], TaskStatus(state, timestamp=format_timestamp(updated_at))
        if (fold.status.state, fold.status.timestamp) != (latest.state, latest.timestamp):
            fold.apply_event(StatusUpdate(task_id, "", latest))
    return loaded


def _build_tail_params(task_id: str, max_seq: int, history_length: int) -> Row:
    return task_id, max_seq, EVENT_MEMBERS[StatusUpdate], min(history_length, _MAX_SEQ)


def _fold_rows(event_rows: list[Row]) -> LoadedTask | None:
    events = (_DECODERS[kind](body) for _, kind, body in event_rows)
    first = next(events, None)
    if not isinstance(first, Task):
        return None
    fold = TaskFold(first)
    for event in events:
        fold.apply_event(event)
    return fold, sum(len(row[2]) for row in event_rows)


def _read_rows(txn: Transaction, task_id: str, after_seq: int, max_seq: int) -> list[Row]:
    return txn.fetch_all(
        f"{_SELECT_EVENTS} AND seq > ? AND seq <= ? ORDER BY seq", task_id, after_seq, max_seq
    )
