"""Reads one task: what it waits for, its timeline, and its events with or without their content."""

import re
from datetime import datetime
from itertools import pairwise
from typing import Literal

import msgspec
from msgspec import Struct

from bridge.admin import webhooks
from bridge.admin.errors import NotFound
from bridge.admin.model import (
    MAX_PAGE_SIZE,
    EventSummary,
    RawEvent,
    TaskContent,
    TaskDetail,
    TaskSummary,
    TaskUsage,
    TimelineSpan,
    Wait,
    WebhookQuery,
)
from bridge.admin.queue_state import SlotRow, read_slots
from bridge.admin.task_search import COLUMNS, build_summary
from bridge.admin.usage import parse_task_usage
from bridge.protocol.model import (
    EVENT_MEMBERS,
    STATE_NAMES,
    ArtifactUpdate,
    JsonObject,
    StatusUpdate,
    TaskState,
)
from bridge.store import approvals, events, queue
from bridge.store.cipher import SecretCipher
from bridge.store.transaction import Transaction

MAX_LISTED_EVENTS = 200
MAX_TIMELINE_STATUSES = 2000
# An answer is followed by its files, so it is searched among this many of the last artifacts.
MAX_SEARCHED_ARTIFACTS = 16
TAIL_BYTES = 1024

# A "]" ends the artifact's parts, so a match with none after it is not inside a data part.
_MATCHED_BY = re.compile(rb'"matchedBy":"([\w-]+)"[^]]*\Z')
_SPAN_KINDS: dict[str, Literal["queue", "turn", "input"]] = {
    "submitted": "queue",
    "working": "turn",
    "input-required": "input",
    "auth-required": "input",
}


# These decode an event without its content.
class _Status(Struct):
    state: TaskState
    timestamp: datetime


class _StatusEvent(Struct):
    status: _Status
    metadata: JsonObject = {}


def read_summary(txn: Transaction, task_id: str) -> tuple[TaskSummary, int]:
    """Return the task and its event count. Raises `NotFound`."""
    row = txn.fetch_one(f"SELECT {COLUMNS}, t.last_seq FROM bridge_tasks t WHERE t.id = ?", task_id)
    if row is None:
        raise NotFound(f"There is no task {task_id}")
    return build_summary(row[:-1]), row[-1]


def read_detail(txn: Transaction, task_id: str, cipher: SecretCipher) -> TaskDetail:
    task, event_count = read_summary(txn, task_id)
    statuses = _read_statuses(txn, task)
    event_rows = txn.fetch_all(
        "SELECT seq, kind, size FROM bridge_events WHERE task_id = ? AND seq > ? ORDER BY seq",
        task_id,
        event_count - MAX_LISTED_EVENTS,
    )
    slot = next(iter(read_slots(txn, "task_id = ?", task_id).values()), None)
    return TaskDetail(
        task=task,
        waiting_for=_find_wait(txn, task, slot),
        slot=slot.summary.name if slot else "",
        replica=slot.summary.replica if slot else "",
        matched_by=_find_matched_by(txn, task_id),
        timeline=_build_timeline(list(statuses.values())),
        events=[
            EventSummary(seq, kind, size, *statuses.get(seq, ("", None))) for seq, kind, size in event_rows
        ],
        event_count=event_count,
        usage=_find_usage(txn, task_id),
        webhooks=webhooks.list_webhooks(txn, task_id, cipher),
        webhook_failures=webhooks.list_failures(txn, WebhookQuery(task_id, limit=MAX_PAGE_SIZE)).failures,
    )


def read_content(txn: Transaction, task_id: str, after: int) -> TaskContent:
    _, event_count = read_summary(txn, task_id)
    sql = """SELECT seq, kind, body FROM bridge_events WHERE task_id = ? AND seq IN (
        SELECT seq FROM (SELECT seq, sum(size) OVER (ORDER BY seq) - size AS start_offset FROM bridge_events
            WHERE task_id = ? AND seq > ? AND seq <= ?) AS sizes WHERE start_offset < ?) ORDER BY seq"""
    event_rows = txn.fetch_all(sql, task_id, task_id, after, after + MAX_LISTED_EVENTS, events.MAX_PAGE_BYTES)
    raw_events = [RawEvent(seq, kind, msgspec.Raw(body)) for seq, kind, body in event_rows]
    has_more = raw_events and raw_events[-1].seq < event_count
    return TaskContent(raw_events, raw_events[-1].seq if has_more else None)


def _read_statuses(txn: Transaction, task: TaskSummary) -> dict[int, tuple[str, int]]:
    """Return the state and time of each event that has a status, in the order of their sequence numbers."""
    sql = "SELECT seq, body FROM bridge_events WHERE task_id = ? AND kind = ? ORDER BY seq DESC LIMIT ?"
    status_rows = txn.fetch_all(sql, task.id, EVENT_MEMBERS[StatusUpdate], MAX_TIMELINE_STATUSES)
    statuses = {1: ("submitted", task.created_at)} if len(status_rows) < MAX_TIMELINE_STATUSES else {}
    for seq, body in reversed(status_rows):
        status = msgspec.json.decode(body, type=_StatusEvent).status
        statuses[seq] = STATE_NAMES[status.state], round(status.timestamp.timestamp() * 1000)
    return statuses


def _build_timeline(statuses: list[tuple[str, int]]) -> list[TimelineSpan]:
    changes = statuses[:1] + [status for previous, status in pairwise(statuses) if status[0] != previous[0]]
    end_times: list[int | None] = [changed_at for _, changed_at in changes[1:]]
    return [
        TimelineSpan(_SPAN_KINDS[state], started_at, ended_at)
        for (state, started_at), ended_at in zip(changes, [*end_times, None], strict=True)
        if state in _SPAN_KINDS
    ]


def _find_matched_by(txn: Transaction, task_id: str) -> str:
    """An artifact's metadata follows its parts, so only the end of its JSON is read."""
    for (tail,) in txn.fetch_all(
        f"""SELECT substr(body,
            CASE WHEN size > {TAIL_BYTES} THEN CAST(size AS INTEGER) - {TAIL_BYTES} ELSE 1 END)
        FROM bridge_events WHERE task_id = ? AND kind = ? ORDER BY seq DESC LIMIT ?""",
        task_id,
        EVENT_MEMBERS[ArtifactUpdate],
        MAX_SEARCHED_ARTIFACTS,
    ):
        if match := _MATCHED_BY.search(tail):
            return match[1].decode()
    return ""


def _find_usage(txn: Transaction, task_id: str) -> TaskUsage:
    if not (seq := events.find_status_seq(txn, task_id)):
        return TaskUsage()
    [(body,)] = txn.fetch_all("SELECT body FROM bridge_events WHERE task_id = ? AND seq = ?", task_id, seq)
    return parse_task_usage(msgspec.json.decode(body, type=_StatusEvent).metadata)


def _find_wait(txn: Transaction, task: TaskSummary, slot: SlotRow | None) -> Wait | None:
    if _SPAN_KINDS.get(task.state) == "input":
        return Wait("caller", "The caller's answer to the agent's question")
    if task.state not in _SPAN_KINDS:
        return None
    if slot is not None and slot.summary.phase == "running":
        if slot.summary.outage:
            return Wait("outage", f"The end of an outage: {slot.summary.outage}")
        for approval in approvals.list_pending(txn, "a.task_id = ?", task.id):
            return Wait("approval", f"An operator's approval of a tool call ({approval.tool_kind})")
        return Wait("agent", f"The reply of the agent {slot.summary.name}")
    if queue_row := txn.fetch_one(
        "SELECT target, status_reason FROM bridge_queue WHERE task_id = ?", task.id
    ):
        return _describe_queue_wait(txn, task.id, *queue_row)
    return Wait("access", "Access: the caller's credential was removed, or may no longer use this agent")


def _describe_queue_wait(txn: Transaction, task_id: str, target: str, outage_reason: str) -> Wait:
    if outage_reason:
        return Wait("outage", f"The end of an outage: {outage_reason}")
    entry = queue.read_positions(txn, [task_id])[task_id]
    slots = read_slots(txn)
    member_keys = slots[target].member_keys if target in slots else ()
    members = [slots[key].summary for key in member_keys or (target,) if key in slots]
    if entry.is_paused:
        paused = (
            "a member of the pool" if member_keys and not slots[target].summary.is_paused else "the agent"
        )
        return Wait("paused", f"An operator to resume {paused}", queue_position=entry.position)
    busy_member = next((member for member in members if member.task_id), None)
    if busy_member is None:
        return Wait("queue", "A free agent", queue_position=entry.position)
    phase = busy_member.phase.replace("-", " ")
    text = f"The task {busy_member.task_id}, for which {busy_member.name} is {phase}"
    return Wait("queue", text, busy_member.task_id, entry.position)
