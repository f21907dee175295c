"""Subscriptions to a task's events. Each stores only a cursor, so a slow subscriber delays no other."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure

from bridge.protocol.model import Message, Task
from bridge.scheduling.background_jobs import BackgroundJobs
from bridge.scheduling.deferreds import DirectDeferred, create_fired_deferred
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import events, tasks
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.store.events import MAX_PAGE_BYTES, MAX_PAGE_EVENTS, AppendedEvents, EventEntry
from bridge.store.transaction import Transaction

# Interval of the fallback poll, which detects events whose NOTIFY was lost.
POLL_INTERVAL = 2

_NO_END_SEQ = sys.maxsize


class PageRange(NamedTuple):
    """Identifies entries that a stream has returned, so that they can be discarded and read again."""

    first_seq: int
    last_seq: int
    is_first_final: bool
    # Set if the first entry is a snapshot of the whole task.
    history_length: int | None

    @classmethod
    def from_entries(cls, entries: Sequence[EventEntry]) -> PageRange:
        first = entries[0]
        history_length = len(first.event.history) if isinstance(first.event, Task) else None
        return cls(first.seq, entries[-1].seq, first.is_final, history_length)


def _read_page(txn: Transaction, task_id: str, page: PageRange) -> list[EventEntry]:
    """Return no entries if the task has been purged."""
    entries, cursor = [], page.first_seq - 1
    if page.history_length is not None and (loaded := events.load_task(txn, task_id, page.first_seq)):
        snapshot = EventEntry.from_event(page.first_seq, loaded[0].build_task(page.history_length))
        snapshot.is_final = page.is_first_final
        entries, cursor = [snapshot], page.first_seq
    while cursor < page.last_seq and (stored := events.read_events_after(txn, task_id, cursor)):
        entries += [
            entry for entry in stored if entry.seq <= page.last_seq and type(entry.event) is not Message
        ]
        cursor = stored[-1].seq
    return entries


class EventBuffer:
    """State shared by the subscriptions of one task: recent events, and one database read for each cursor."""

    __slots__ = (
        "_db",
        "_is_subscribed",
        "_jobs",
        "_pending_cursors",
        "_recent_byte_count",
        "_stalled",
        "head",
        "recent_entries",
        "subscriptions",
        "task_id",
    )

    def __init__(self, db: Database, task_id: str, stalled: set[EventBuffer], jobs: BackgroundJobs) -> None:
        self._db = db
        self._jobs = jobs
        self._stalled = stalled
        self.task_id = task_id
        self.head = 0
        self.subscriptions: dict[EventSubscription, None] = {}
        self.recent_entries: list[EventEntry] = []
        self._recent_byte_count = 0
        self._pending_cursors: set[int] = set()
        self._is_subscribed = not db.shared

    def subscribe_replica(self) -> None:
        """Subscribe this replica to notifications of the events that other replicas write."""
        if not self._is_subscribed:
            self._is_subscribed = True
            self._db.write(events.subscribe_replica, self.task_id).addCallbacks(
                self.sync_head, self._on_subscribe_failure
            )

    def _on_subscribe_failure(self, failure: Failure) -> None:
        failure.trap(StoreUnavailable)
        self._is_subscribed = False

    def advance_head(self, head: int, entries: Sequence[EventEntry] = (), byte_count: int = 0) -> None:
        """Advance to `head` and serve waiting subscriptions. `entries` are consecutive events up to it."""
        if head > self.head:
            self.head = head
        if entries:
            if self.recent_entries and self.recent_entries[-1].seq + 1 == entries[0].seq:
                self.recent_entries += entries
                self._recent_byte_count += byte_count
            else:
                self.recent_entries, self._recent_byte_count = [*entries], byte_count
        for subscription in [*self.subscriptions]:
            subscription.poll_buffer()
        for subscription in self.subscriptions:
            if subscription.cursor < self.head:
                if self._recent_byte_count >= MAX_PAGE_BYTES or len(self.recent_entries) > MAX_PAGE_EVENTS:
                    self._keep_last_page()
                return
        self.recent_entries, self._recent_byte_count = [], 0

    def _keep_last_page(self) -> None:
        page = self.recent_entries[-_get_page_length(reversed(self.recent_entries)) :]
        # A stalled subscriber would keep an oversized event in memory indefinitely.
        if len(page[0].json) > MAX_PAGE_BYTES:
            del page[0]
        self.recent_entries, self._recent_byte_count = page, sum(len(entry.json) for entry in page)

    def sync_head(self, head: int) -> None:
        """Advance to `head` if it is newer, so that all subscriptions see an event that one has detected."""
        if head > self.head:
            self.advance_head(head)

    def get_page_after(self, cursor: int) -> list[EventEntry]:
        """Return the page after `cursor`, which precedes `head`, or start a database read and return []."""
        start = cursor + 1 - self.recent_entries[0].seq if self.recent_entries else -1
        if 0 <= start < len(self.recent_entries):
            page = self.recent_entries[start : start + MAX_PAGE_EVENTS]
            return page if self._recent_byte_count < MAX_PAGE_BYTES else page[: _get_page_length(page)]
        if cursor not in self._pending_cursors:
            self._pending_cursors.add(cursor)
            self._jobs.start_job(self._read_from_database(cursor), "read a task's events")
        return []

    def reload_page(self, page: PageRange) -> Deferred[list[EventEntry]]:
        return self._db.read(_read_page, self.task_id, page)

    async def _read_from_database(self, cursor: int) -> None:
        try:
            entries = await self._db.read(events.read_events_after, self.task_id, cursor)
        except StoreUnavailable:
            self._stalled.add(self)
            return
        finally:
            self._pending_cursors.discard(cursor)
        for subscription in [
            subscription for subscription in self.subscriptions if subscription.cursor == cursor
        ]:
            subscription.deliver_page(entries)
        if entries:
            self.sync_head(entries[-1].seq)


def _get_page_length(entries: Iterable[EventEntry]) -> int:
    count = size = 0
    for count, entry in enumerate(entries, 1):
        size += len(entry.json)
        if size >= MAX_PAGE_BYTES or count == MAX_PAGE_EVENTS:
            break
    return count


class EventSubscription:
    """Ends after the next terminal or interrupted status. Always `close` it."""

    __slots__ = (
        "_buffer",
        "_end_seq",
        "_initial_head",
        "_prepended_entries",
        "_registry",
        "_waiter",
        "cursor",
    )

    def __init__(
        self, registry: EventBufferRegistry | None = None, buffer: EventBuffer | None = None
    ) -> None:
        self._registry = registry
        self._buffer = buffer
        self.cursor = 0
        self._prepended_entries: Sequence[EventEntry] = ()
        self._initial_head = 0
        self._end_seq = 0 if buffer is None else _NO_END_SEQ
        self._waiter: Deferred[Sequence[EventEntry]] | None = None

    @classmethod
    def from_entry(cls, entry: EventEntry) -> EventSubscription:
        subscription = cls()
        subscription.prepend_entries([entry])
        return subscription

    def set_cursor(
        self, cursor: int, head: int, *, first: EventEntry | None = None, has_ended: bool = False
    ) -> None:
        """Move to `cursor`. An input request before `head` was answered, so it does not end the stream."""
        assert self._buffer is not None
        self.cursor, self._initial_head, self._prepended_entries = cursor, head, [first] if first else ()
        self._buffer.sync_head(head)
        if has_ended:
            self._end_seq = head
        else:
            self._buffer.subscribe_replica()

    def prepend_entries(self, entries: Sequence[EventEntry]) -> None:
        self._prepended_entries = entries

    def read_entries(self) -> Deferred[Sequence[EventEntry]]:
        """Fire with the next entries when any are available, or with none at the end of the stream."""
        if self._prepended_entries:
            first, self._prepended_entries = self._prepended_entries, ()
            return create_fired_deferred(first)
        if self.cursor >= self._end_seq:
            return create_fired_deferred(())
        waiter = self._waiter = DirectDeferred()
        self.poll_buffer()
        return waiter

    def reload_page(self, page: PageRange) -> Deferred[list[EventEntry]]:
        """Reread entries that `read_entries` has returned. A closed subscription returns none."""
        return self._buffer.reload_page(page) if self._buffer else create_fired_deferred([])

    def poll_buffer(self) -> None:
        if (
            self._waiter is not None
            and self._buffer is not None
            and self.cursor < self._buffer.head
            and (page := self._buffer.get_page_after(self.cursor))
        ):
            self.deliver_page(page)

    def deliver_page(self, page: Sequence[EventEntry]) -> None:
        """Pass `page` to the pending `read_entries` call. An empty page means that the task was purged."""
        if self._waiter is None:
            return
        if not page:
            self.close()
            return
        visible_entries = []
        for entry in page:
            self.cursor = entry.seq
            if type(entry.event) is not Message:  # follow-up messages appear only in the task's history
                visible_entries.append(entry)
            if entry.is_final and entry.seq >= self._initial_head and self._end_seq == _NO_END_SEQ:
                self._end_seq = entry.seq
                break
        if visible_entries:
            waiter, self._waiter = self._waiter, None
            waiter.callback(visible_entries)
        else:
            self.poll_buffer()

    def deliver_transient_entry(self, entry: EventEntry) -> bool:
        """Deliver `entry`, which is not stored, to a read that waits at `entry.seq`. False if none does."""
        if self._waiter is None or self.cursor != entry.seq:
            return False
        waiter, self._waiter = self._waiter, None
        waiter.callback([entry])
        return True

    @property
    def is_exhausted(self) -> bool:
        """Whether `read_entries` has returned the last entry."""
        return self.cursor >= self._end_seq and not self._prepended_entries

    @property
    def is_closed(self) -> bool:
        return self._buffer is None

    def close(self) -> None:
        if self._registry is not None and self._buffer is not None:
            self._registry.remove_subscription(self._buffer, self)
        self._buffer, self._prepended_entries, self._end_seq = None, (), 0
        if self._waiter is not None:
            waiter, self._waiter = self._waiter, None
            waiter.callback(())


class EventBufferRegistry:
    def __init__(self, db: Database, clock: IReactorTime) -> None:
        self._db = db
        self._buffers: dict[str, EventBuffer] = {}
        # The buffers whose database read failed. The next poll retries them.
        self._stalled: set[EventBuffer] = set()
        self._jobs = BackgroundJobs(clock)
        self._poll_job = PeriodicJob(clock, POLL_INTERVAL, self._poll_heads, "look for new events")
        self._poll_job.start()
        db.add_listener(events.APPENDED, self._on_events_appended)
        db.add_listener(events.HEAD_ADVANCED, self._on_head_advanced)

    def open_subscription(self, task_id: str) -> EventSubscription:
        """Call before reading or writing the task, so that no event is missed in between."""
        buffer = self._buffers.get(task_id)
        if buffer is None:
            buffer = self._buffers[task_id] = EventBuffer(self._db, task_id, self._stalled, self._jobs)
        subscription = EventSubscription(self, buffer)
        buffer.subscriptions[subscription] = None
        return subscription

    def remove_subscription(self, buffer: EventBuffer, subscription: EventSubscription) -> None:
        del buffer.subscriptions[subscription]
        if not buffer.subscriptions:
            del self._buffers[buffer.task_id]

    def stop(self) -> None:
        self._poll_job.stop()
        self._jobs.cancel_jobs()

    def _on_events_appended(self, appended: AppendedEvents) -> None:
        if buffer := self._buffers.get(appended.task_id):
            buffer.advance_head(appended.entries[-1].seq, appended.entries, appended.byte_count)

    def _on_head_advanced(self, text: str) -> None:
        task_id, _, head = text.partition(" ")
        self._sync_head(task_id, int(head))

    def _sync_head(self, task_id: str, head: int) -> None:
        if buffer := self._buffers.get(task_id):
            buffer.sync_head(head)

    async def _poll_heads(self) -> None:
        if self._db.shared and self._buffers:
            with suppress(StoreUnavailable):
                for task_id, head in await self._db.read(tasks.read_last_seqs, list(self._buffers)):
                    self._sync_head(task_id, head)
        stalled = list(self._stalled)
        self._stalled.clear()
        for buffer in stalled:
            buffer.advance_head(buffer.head)
