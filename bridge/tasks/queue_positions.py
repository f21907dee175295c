"""Reports queue positions. They are never stored, since each turn would rewrite the whole queue."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import batched

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from bridge.protocol.model import Message, Part, Role, StatusUpdate, TaskState, TaskStatus
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import queue
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.store.events import EventEntry
from bridge.store.queue import MAX_EXACT_POSITION, QueuePosition
from bridge.tasks.streams import EventSubscription

REPORT_INTERVAL = 2
# Many updates are sent in small groups, `READ_DELAY` seconds apart, so that requests are served between them.
MAX_REPORTS_PER_READ = 32
READ_DELAY = 0.01


def build_position_status(task_id: str, entry: QueuePosition) -> TaskStatus:
    """The text is the same whether the slot is running, draining or reserved, so it reveals no other task."""
    position = entry.position or f"over {MAX_EXACT_POSITION}"
    awaited = "an operator to resume the agent" if entry.is_paused else "the agent to finish other work"
    text = f"Waiting for {awaited}. Position in the queue: {position}"
    message_id = f"{task_id}-{entry.last_seq}-{entry.position or 0}{'-paused' * entry.is_paused}"
    message = Message(Role.AGENT, [Part(text)], message_id, entry.context_id, task_id)
    return TaskStatus(TaskState.SUBMITTED, message)


class PositionReporter:
    """Sends a status update to each stream of a queued task when the position has changed."""

    def __init__(self, db: Database, clock: IReactorTime) -> None:
        self._db = db
        self._clock = clock
        # The task id of each subscription, and the position that it last received, or None if one is due.
        self._subscriptions: dict[EventSubscription, tuple[str, QueuePosition | None]] = {}
        self._paused_keys: set[str] = set()
        self._job = PeriodicJob(clock, REPORT_INTERVAL, self._report_positions, "report queue positions")
        self._job.start()

    def add_subscription(self, subscription: EventSubscription, task_id: str) -> None:
        """`subscription` is removed once it is closed or its task is not in a queue."""
        self._subscriptions[subscription] = task_id, None

    def stop(self) -> None:
        self._job.stop()

    async def _report_positions(self) -> None:
        if not self._subscriptions:
            return
        with suppress(StoreUnavailable):
            paused_keys = await self._db.read(queue.read_paused_keys)
            # Copied first, since a task that is queued after the read is not in `exact_positions`.
            entries = list(self._subscriptions.items())
            exact_positions = await self._db.read(queue.read_exact_positions)
            has_pause_changed = paused_keys != self._paused_keys
            outdated_subscriptions = [
                subscription
                for subscription, (task_id, reported) in entries
                if has_pause_changed
                or reported is None
                or reported.position != exact_positions.get(task_id)
                or subscription.is_closed
            ]
            for index, subscriptions in enumerate(
                batched(outdated_subscriptions, MAX_REPORTS_PER_READ, strict=False)
            ):
                if index:
                    await deferLater(self._clock, READ_DELAY)
                await self._report_to_subscriptions(subscriptions, exact_positions)
            self._paused_keys = paused_keys

    async def _report_to_subscriptions(
        self, subscriptions: Sequence[EventSubscription], exact_positions: dict[str, int]
    ) -> None:
        task_ids = list({self._subscriptions[subscription][0] for subscription in subscriptions})
        positions = await self._db.read(queue.read_positions, task_ids, exact_positions)
        for subscription in subscriptions:
            task_id, reported_position = self._subscriptions[subscription]
            position = positions.get(task_id)
            if position is None or subscription.is_closed:
                del self._subscriptions[subscription]
            elif position != reported_position:
                status = build_position_status(task_id, position)
                update = StatusUpdate(task_id, position.context_id, status)
                is_sent = subscription.deliver_transient_entry(
                    EventEntry.from_event(position.last_seq, update)
                )
                self._subscriptions[subscription] = task_id, position if is_sent else None
