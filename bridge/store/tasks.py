"""Task queries. Each filters by owner and agent, so another caller's task is reported as not found."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from msgspec import Struct
from twisted.internet.defer import Deferred

from bridge.protocol.errors import InvalidParams, TaskNotFound
from bridge.protocol.fold import TaskFold
from bridge.protocol.model import (
    EVENT_MEMBERS,
    INTERRUPTED,
    TERMINAL,
    Artifact,
    ArtifactUpdate,
    StatusUpdate,
    TaskState,
)
from bridge.store import events, rows
from bridge.store.database import Database
from bridge.store.rows import TaskRecord
from bridge.store.transaction import Transaction

# A `ListTasks` page ends early once this many bytes of events have been read.
MAX_LIST_BYTES = 16 * 1024 * 1024
MAX_IDS_PER_QUERY = 500


class TaskKey(NamedTuple):
    id: str
    owner: str
    agent: str


class TaskRow(Struct):
    context_id: str
    state: TaskState
    last_seq: int


class ListQuery(Struct, kw_only=True):
    owner: str
    agent: str
    context_id: str
    state: TaskState | None
    updated_since: int | None
    page_size: int
    # The `updated_at` and id of the previous page's last task.
    before: tuple[int, str] | None
    include_artifacts: bool
    history_length: int | None
    # The count that the first page returned, so that later pages do not repeat it.
    total: int | None = None


def get_task_row(txn: Transaction, key: TaskKey) -> TaskRow:
    row = txn.fetch_one(
        "SELECT context_id, state, last_seq FROM bridge_tasks WHERE id = ? AND owner = ? AND agent = ?",
        *key,
    )
    if row is None:
        raise TaskNotFound.from_id(key.id)
    return TaskRow(row[0], TaskState(row[1]), row[2])


def lock_task(txn: Transaction, key: TaskKey) -> TaskRecord:
    """Like `get_task_row`, for a write."""
    task = rows.find_task(txn, key.id)
    if task is None or (task.owner, task.agent) != (key.owner, key.agent):
        raise TaskNotFound.from_id(key.id)
    return task


def load_task(
    txn: Transaction, key: TaskKey, max_seq: int | None = None, history_length: int | None = None
) -> tuple[TaskFold, int]:
    """Return the task's state at event `max_seq` (default: the last), and that sequence number."""
    last_seq = get_task_row(txn, key).last_seq
    seq = max_seq or last_seq
    loaded = events.load_task(txn, key.id, seq, history_length)
    if loaded is None:
        raise TaskNotFound.from_id(key.id)
    return loaded[0], seq


def get_resume_point(txn: Transaction, key: TaskKey, after: int) -> tuple[int, bool]:
    """Return `last_seq`, and whether a subscription that resumes after event `after` ends at it."""
    task = get_task_row(txn, key)
    if not 0 <= after <= task.last_seq:
        raise InvalidParams(f"Task {key.id} has no event {after}", field="Last-Event-ID")
    if task.state not in INTERRUPTED:
        return task.last_seq, task.state in TERMINAL
    # Artifact events can follow the status of a pending input request.
    status_row = txn.fetch_one(
        "SELECT 1 FROM bridge_events WHERE task_id = ? AND seq > ? AND seq <= ? AND kind = ? LIMIT 1",
        key.id,
        after,
        task.last_seq,
        EVENT_MEMBERS[StatusUpdate],
    )
    return task.last_seq, status_row is not None


def read_task_page(txn: Transaction, query: ListQuery) -> tuple[list[TaskFold], int, tuple[int, str] | None]:
    """Return the tasks newest first, the total count and the next page's position. Use `read_snapshot`."""
    filters: dict[str, object] = {"owner = ?": query.owner, "agent = ?": query.agent}
    if query.context_id:
        filters["context_id = ?"] = query.context_id
    if query.state is not None:
        filters["state = ?"] = query.state.value
    if query.updated_since is not None:
        filters["updated_at >= ?"] = query.updated_since
    from_clause, params = f"FROM bridge_tasks WHERE {' AND '.join(filters)}", list(filters.values())
    total = query.total
    if total is None:
        total = txn.fetch_all(f"SELECT count(*) {from_clause}", *params)[0][0]
    if query.before:
        from_clause += " AND (updated_at, id) < (?, ?)"
        params += query.before
    # A covering index has these columns, which avoids a random table read for each task.
    page_rows = txn.fetch_all(
        f"SELECT updated_at, id, state {from_clause} ORDER BY updated_at DESC, id DESC LIMIT ?",
        *params,
        query.page_size + 1,
    )
    folds: list[TaskFold] = []
    remaining_bytes = MAX_LIST_BYTES
    for task_count, (updated_at, task_id, state) in enumerate(page_rows, 1):
        if query.include_artifacts:
            loaded = events.load_task(txn, task_id, history_length=query.history_length)
        else:
            loaded = events.load_without_artifacts(
                txn, task_id, TaskState(state), updated_at, query.history_length
            )
        assert loaded is not None
        folds.append(loaded[0])
        remaining_bytes -= loaded[1]
        if task_count < len(page_rows) and (task_count == query.page_size or remaining_bytes <= 0):
            return folds, total, (updated_at, task_id)
    return folds, total, None


def read_last_seqs(txn: Transaction, task_ids: Sequence[str]) -> list[tuple[str, int]]:
    """Return the `last_seq` of each task. Access to `task_ids` must already be authorized."""
    seqs = []
    for ids in batched(task_ids, MAX_IDS_PER_QUERY, strict=False):
        match, params = txn.dialect.match_any(ids)
        seqs += txn.fetch_all(f"SELECT id, last_seq FROM bridge_tasks WHERE id {match}", *params)
    return seqs


def add_late_output(db: Database, task_id: str, artifact: Artifact) -> Deferred[None]:
    """Store `artifact`, which arrived after its turn ended. Idempotent, also across replicas."""
    return db.write(_add_late_output, task_id, artifact)


def _add_late_output(txn: Transaction, task_id: str, artifact: Artifact) -> None:
    if rows.find_task(txn, task_id) and (loaded := events.load_task(txn, task_id)):
        task = loaded[0].build_task()
        if all(stored.artifact_id != artifact.artifact_id for stored in task.artifacts):
            events.append_events(
                txn, task_id, [ArtifactUpdate(task_id, task.context_id, artifact, last_chunk=True)]
            )
