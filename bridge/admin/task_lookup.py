"""Finds tasks by a message id or a request id. Neither has an index, which every task would pay for."""

from typing import Any

import msgspec
from cachetools import TTLCache
from msgspec import Struct

from bridge.admin import task_search
from bridge.admin.model import MAX_PAGE_SIZE, TaskFilter
from bridge.admin.reader import AdminReader
from bridge.store.transaction import Transaction
from bridge.tasks.requests import find_request_task_ids

MAX_SCANNED_TASKS = 10_000
MAX_SCANNED_EVENT_BYTES = 64 * 1024
# A live page repeats its search, so a scan's result is reused for this many seconds.
SCAN_TTL = 10
MAX_CACHED_SCANS = 64


class _Event(Struct, rename="camel"):
    """The members of a task, a message, a status update or a status that lead to a message id."""

    message_id: str = ""
    history: tuple[_Event, ...] = ()
    status: _Event | None = None
    message: _Event | None = None

    def has_message_id(self, message_id: str) -> bool:
        return self.message_id == message_id or any(
            child.has_message_id(message_id) for child in (*self.history, self.status, self.message) if child
        )


class TaskLookup:
    def __init__(self, reader: AdminReader, is_postgres: bool, clock: Any) -> None:
        self._reader = reader
        self._is_postgres = is_postgres
        self._scans: TTLCache[tuple[object, ...], list[str]] = TTLCache(
            MAX_CACHED_SCANS, SCAN_TTL, clock.seconds
        )

    async def find_task_ids(self, task_filter: TaskFilter) -> list[str]:
        """Return the tasks that have `task_filter.id` as a request id or a message id."""
        if task_ids := find_request_task_ids(task_filter.id):
            return task_ids[:MAX_PAGE_SIZE]
        key = task_filter.id, task_filter.since, task_filter.until
        if (scanned_ids := self._scans.get(key)) is None:
            scanned_ids = await self._reader.read_snapshot(_scan_messages, task_filter, self._is_postgres)
            self._scans[key] = scanned_ids
        return scanned_ids


def _scan_messages(txn: Transaction, task_filter: TaskFilter, is_postgres: bool) -> list[str]:
    """Search the newest tasks in the filter's period. The database scans them, which releases the GIL."""
    period = task_search.build_time_conditions(txn, task_filter)
    [(min_id, max_id)] = txn.fetch_all(
        f"""SELECT min(id), max(id) FROM
        (SELECT t.id FROM bridge_tasks t WHERE {period.sql} ORDER BY t.id DESC LIMIT ?) AS newest""",
        *period.params,
        MAX_SCANNED_TASKS,
    )
    if min_id is None:
        return []
    offset = "position(? IN body)" if is_postgres else "instr(body, ?)"
    event_rows = txn.fetch_all(
        f"""SELECT task_id, body FROM bridge_events WHERE in_history = 1 AND task_id BETWEEN ? AND ?
        AND CASE WHEN size <= ? THEN {offset} ELSE 0 END > 0 ORDER BY task_id DESC LIMIT ?""",
        min_id,
        max_id,
        MAX_SCANNED_EVENT_BYTES,
        b'"messageId":' + msgspec.json.encode(task_filter.id),
        MAX_PAGE_SIZE,
    )
    # The same bytes can be in a data part or in metadata, which a search must not reveal to a viewer.
    return list(
        {
            task_id: None
            for task_id, body in event_rows
            if msgspec.json.decode(body, type=_Event).has_message_id(task_filter.id)
        }
    )
