"""Applies each running turn's outage to the tasks that are queued behind it."""

import msgspec
from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime

from bridge.config.live import LiveConfig
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import outages
from bridge.store.database import Database
from bridge.store.outages import QueueUpdate
from bridge.tasks.outage import REPORT_DELAY, Outage
from bridge.tasks.turn import Turn
from bridge.tasks.wait_texts import format_unsent_failure, format_waiting_status

UPDATE_INTERVAL = 0.5
# Statuses are cleared this long after an outage, so an intermittent one does not rewrite them repeatedly.
CLEAR_DELAY = 10


class OutageMonitor:
    """Runs no query without an outage. During one, it writes only to tasks whose status must change."""

    def __init__(self, db: Database, config: LiveConfig, clock: IReactorTime) -> None:
        self._db = db
        self._config = config
        # The running turns that have an outage, by slot key.
        self._turns: dict[str, Turn] = {}
        self._job = PeriodicJob(clock, UPDATE_INTERVAL, self._update_queues, "update the queued tasks")

    def start(self) -> None:
        self._job.start()

    def stop(self) -> None:
        self._job.stop()

    def add_turn(self, turn: Turn) -> None:
        self._turns[turn.slot_key] = turn

    def remove_turn(self, turn: Turn) -> None:
        if self._turns.get(turn.slot_key) is turn:
            del self._turns[turn.slot_key]

    async def _update_queues(self) -> None:
        pool_turns = {turn.pool_key: turn for turn in self._turns.values() if turn.pool_key != turn.slot_key}
        for turn in pool_turns.values():
            await self._update_pool_queue(turn)
        for slot_key in list(self._turns):
            await self._update_queue(slot_key)

    async def _update_pool_queue(self, turn: Turn) -> None:
        """Update the tasks that any member can run. Every replica derives the same state from stored rows."""
        while members := await self._db.read(outages.read_member_outages, turn.pool_key):
            outage = _merge_outages(members)
            if outage is None:
                update: QueueUpdate | None = QueueUpdate(slot_key=turn.pool_key, outage=b"")
            else:
                update = self._build_update(turn.pool_key, outage, turn.outage.reported_at)
            if update is None or not await self._db.read(outages.has_pending_tasks, update):
                return
            await self._db.write(outages.apply_update, update)

    async def _update_queue(self, slot_key: str) -> None:
        while turn := self._turns.get(slot_key):
            assert turn.outage.state is not None
            if (update := self._build_update(slot_key, turn.outage.state, turn.outage.reported_at)) is None:
                return
            if not await self._db.read(outages.has_pending_tasks, update):
                self._finish_update(update)
                return
            await self._db.write(outages.apply_update, update)

    def _finish_update(self, update: QueueUpdate) -> None:
        """Call when all queued tasks match `update`. The slot's turn may have changed since it was built."""
        turn = self._turns.get(update.slot_key)
        if turn is None:
            return
        if turn.outage.get_active_outage() is None:
            if not update.reason:
                turn.outage.state = None
                self.remove_turn(turn)
        elif (
            update.expiry_cutoff is not None
            and turn.checkpoint is None
            and turn.queued_at <= update.expiry_cutoff
        ):
            turn.time_out(update.failure_text)

    def _build_update(self, slot_key: str, outage: Outage, reported_at: float) -> QueueUpdate | None:
        now = self._db.clock.seconds()
        update = QueueUpdate(slot_key=slot_key, outage=msgspec.json.encode(outage))
        if outage.ended_at is not None:
            return update if now >= outage.ended_at + CLEAR_DELAY else None
        if now < outage.started_at + REPORT_DELAY:
            return None
        timeout = self._config.current.timeouts.task
        update.reason, update.status_text = outage.reason, format_waiting_status(outage.reason, timeout)
        if timeout and reported_at >= outage.started_at + timeout:
            update.expiry_cutoff = int((reported_at - timeout) * 1000)
            update.failure_text = format_unsent_failure(outage.reason, timeout)
        return update


def _merge_outages(members: list[tuple[bytes | None, int]]) -> Outage | None:
    """A pool's outage lasts while each member has one or is skipped. Return None if a member is healthy."""
    if any(stored is None and not skipped_until for stored, skipped_until in members):
        return None
    states = [msgspec.json.decode(stored, type=Outage) for stored, _ in members if stored is not None]
    if not states:
        return None
    ended_at = min((state.ended_at for state in states if state.ended_at is not None), default=None)
    return replace(states[0], started_at=max(state.started_at for state in states), ended_at=ended_at)
