"""Detects that a turn's agent lacks the memory of its context's earlier turns."""

from twisted.internet.interfaces import IReactorTime

from bridge.backends.hub import provisions
from bridge.backends.hub.lookup_cache import LookupCache
from bridge.store.database import Database
from bridge.store.slots import split_slot_key
from bridge.store.transaction import Transaction
from bridge.tasks.turn import Turn

CONTEXT_LOST = "The earlier context is lost: this message goes to an agent that has no memory of it"
PROJECT_TTL = 5


class ContextLossDetector:
    def __init__(self, db: Database, clock: IReactorTime) -> None:
        self._db = db
        self._has_provisions: LookupCache[bool] = LookupCache(clock, PROJECT_TTL)

    def is_loss_impossible(self, project: str, replaced_at: float) -> bool:
        """True if `is_context_lost` would need no read to return False, given `not turn.is_context_lost`."""
        return not replaced_at and self._has_provisions.get(project) is False

    async def is_context_lost(self, turn: Turn, replaced_at: float) -> bool:
        """`replaced_at` is when the slot's agent was found to be recreated, in store time, or 0."""
        if turn.is_context_lost:
            return True
        if not replaced_at:
            # Saves a read per turn in a project where the bridge has created no agent.
            has_provisions = self._has_provisions.get(turn.agent.project)
            if has_provisions is None:
                has_provisions = await self._load_has_provisions(turn.agent.project)
            if not has_provisions:
                return False
        previous = await self._db.read(_find_previous_task, turn)
        if previous is None:
            return False
        pool_key, updated_at = previous
        is_rerouted = split_slot_key(pool_key)[1] != split_slot_key(turn.pool_key)[1]
        return is_rerouted or updated_at < replaced_at * 1000

    async def _load_has_provisions(self, project: str) -> bool:
        async def read_records() -> bool:
            return await self._db.read(provisions.has_records, project)

        return await self._has_provisions.load(project, read_records)


def _find_previous_task(txn: Transaction, turn: Turn) -> tuple[str, int] | None:
    """Return the pool key and the store time in milliseconds of the context's last answer or question."""
    row = txn.fetch_one(
        """SELECT lane, updated_at + clock_offset FROM bridge_tasks
        WHERE context_id = ? AND owner = ? AND agent = ?
        AND state IN ('TASK_STATE_COMPLETED', 'TASK_STATE_INPUT_REQUIRED')
        ORDER BY updated_at DESC LIMIT 1""",
        turn.context_id,
        turn.caller.id,
        str(turn.agent),
    )
    return (row[0], row[1]) if row else None
