"""Counts tasks by time, agent and caller. Counts are added up in memory, so a task costs no statement."""

from collections import defaultdict
from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple

from msgspec.structs import astuple
from twisted.internet.defer import DeferredLock

from bridge.admin.model import SeriesPoint, TaskUsage, Usage
from bridge.admin.times import DAY_MS, HOUR_MS, MINUTE_MS
from bridge.protocol.model import ArtifactUpdate, JsonObject, StatusUpdate, TaskState
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import dispatch, events, interrupted_usage
from bridge.store.database import Database
from bridge.store.dialect import Table
from bridge.store.dispatch import Claim
from bridge.store.events import AppendedEvents
from bridge.store.interrupted_usage import InterruptedUsage
from bridge.store.transaction import Transaction

FLUSH_INTERVAL = 5
PURGE_INTERVAL = 3600
SERIES_POINT_COUNT = 60
# An agent reports any number. These bounds for one task keep the totals within a BIGINT.
MAX_TOKEN_COUNT = 10**10
MAX_COST = 10**6
MAX_CURRENCY_LENGTH = 8


class Scope(NamedTuple):
    name: str
    # The period that one row covers, and how long rows are kept.
    period_ms: int
    ttl_ms: int


TOTAL = Scope("total", MINUTE_MS, 7 * DAY_MS)
AGENT = Scope("agent", HOUR_MS, DAY_MS)
CALLER = Scope("caller", DAY_MS, 30 * DAY_MS)

_COUNTERS = Usage.__struct_fields__
_SUMS = ", ".join(f"sum({name})" for name in _COUNTERS)
_TABLE = Table(
    "bridge_usage",
    "scope text, started_at bigint, name text, " + ", ".join(f"{name} bigint" for name in _COUNTERS),
)
_TABLE.conflict_clause = "ON CONFLICT (scope, started_at, name) DO UPDATE SET " + ", ".join(
    f"{name} = bridge_usage.{name} + excluded.{name}" for name in _COUNTERS
)
_LOCK_NAME = "usage"


class UsageRecorder:
    """Counts the events that this replica commits. A crash or a failed write loses the unwritten counts."""

    def __init__(self, db: Database, clock: Any, on_flush: Callable[[str, Usage], None]) -> None:
        """`on_flush` receives an agent's name and its counts since the last call."""
        self._db = db
        self._on_flush = on_flush
        # By caller and agent.
        self._pending: defaultdict[tuple[str, str], Usage] = defaultdict(Usage)
        self._flush_lock = DeferredLock()
        self._flush_job = PeriodicJob(clock, FLUSH_INTERVAL, self._write_counts, "store the usage counts")
        self._purge_job = PeriodicJob(
            clock, PURGE_INTERVAL, lambda: db.write(_purge_rows), "purge usage counts"
        )
        db.add_listener(events.APPENDED, self._on_events_appended)
        db.add_listener(dispatch.CLAIMED, self._on_turn_claimed)
        db.add_listener(interrupted_usage.REPORTED, self._on_turn_interrupted)

    def start(self) -> None:
        self._flush_job.start()
        self._purge_job.start(now=True)

    async def stop(self) -> None:
        self._flush_job.stop()
        self._purge_job.stop()
        await self.flush_counts()

    async def flush_counts(self) -> None:
        """Never fails, and does not wait for a database that is known to be unwritable."""
        if not self._db.write_error:
            await self._flush_job.run_once()

    async def _write_counts(self) -> None:
        async with self._flush_lock:
            pending, self._pending = self._pending, defaultdict(Usage)
            for (_, agent), usage in pending.items():
                self._on_flush(agent, usage)
            if pending:
                await self._db.write(_add_counts, pending)

    def _on_events_appended(self, appended: AppendedEvents) -> None:
        usage = self._pending[appended.owner, appended.agent]
        for entry in appended.entries:
            event = entry.event
            if entry.seq == 1:
                usage.created += 1
            elif entry.is_final and isinstance(event, StatusUpdate):
                state = event.status.state
                usage.completed += state is TaskState.COMPLETED
                usage.failed += state in (TaskState.FAILED, TaskState.REJECTED)
                usage.canceled += state is TaskState.CANCELED
                if event.metadata:
                    _add_task_usage(usage, parse_task_usage(event.metadata))
            elif isinstance(event, ArtifactUpdate) and (metadata := event.artifact.metadata):
                # The pieces of a failed turn's answer are `unfinished`.
                usage.matched_answers += metadata.get("matchedBy") not in (None, "unfinished")
                usage.tagged_answers += metadata.get("matchedBy") == "tag"

    def _on_turn_interrupted(self, usage: InterruptedUsage) -> None:
        _add_task_usage(self._pending[usage.owner, usage.agent], parse_task_usage(usage.metadata))

    def _on_turn_claimed(self, claim: Claim) -> None:
        if claim.is_resumed:
            return
        request = claim.turn_request
        usage = self._pending[request.caller.id, str(request.agent)]
        usage.started_turns += 1
        if request.queued_at:
            usage.wait_ms += max(claim.slot.started_at - request.queued_at, 0)


def parse_task_usage(metadata: JsonObject) -> TaskUsage:
    """`metadata` is that of a task's final status."""
    fields = metadata.get("usage") or {}
    return TaskUsage(
        min(max(fields.get("inputTokens", 0), 0), MAX_TOKEN_COUNT),
        min(max(fields.get("outputTokens", 0), 0), MAX_TOKEN_COUNT),
        min(fields.get("cost", 0), MAX_COST),
        fields.get("currency", "")[:MAX_CURRENCY_LENGTH],
    )


def _add_task_usage(usage: Usage, task_usage: TaskUsage) -> None:
    usage.input_tokens += task_usage.input_tokens
    usage.output_tokens += task_usage.output_tokens
    if task_usage.currency.upper() == "USD":
        usage.cost_micro_usd += round(task_usage.cost * 1e6)


def add_usage(first: Usage, second: Usage) -> Usage:
    return Usage(*map(add, astuple(first), astuple(second), strict=True))


def read_usage_by_name(txn: Transaction, scope: Scope) -> dict[str, Usage]:
    """Return the totals of the periods that began within `scope.ttl_ms`."""
    sql = f"SELECT name, {_SUMS} FROM bridge_usage WHERE scope = ? AND started_at > ? GROUP BY name"
    return {
        name: Usage(*map(int, counts))
        for name, *counts in txn.fetch_all(sql, scope.name, txn.wall_time - scope.ttl_ms)
    }


def read_series(txn: Transaction, step_ms: int, point_count: int = SERIES_POINT_COUNT) -> list[SeriesPoint]:
    """The last point is the period that contains the current time."""
    first_index = txn.wall_time // step_ms - point_count + 1
    sql = f"SELECT started_at / ?, {_SUMS} FROM bridge_usage WHERE scope = ? AND started_at >= ? GROUP BY 1"
    usage_by_index = {
        index: Usage(*map(int, counts))
        for index, *counts in txn.fetch_all(sql, step_ms, TOTAL.name, first_index * step_ms)
    }
    return [
        SeriesPoint(index * step_ms, usage_by_index.get(index) or Usage())
        for index in range(first_index, first_index + point_count)
    ]


def _add_counts(txn: Transaction, pending: dict[tuple[str, str], Usage]) -> None:
    txn.acquire_lock(_LOCK_NAME)  # replicas would otherwise deadlock on the rows
    totals: defaultdict[tuple[str, int, str], Usage] = defaultdict(Usage)
    for (caller, agent), usage in pending.items():
        for scope, name in ((TOTAL, ""), (AGENT, agent), (CALLER, caller)):
            key = scope.name, txn.wall_time - txn.wall_time % scope.period_ms, name
            totals[key] = add_usage(totals[key], usage)
    for key, usage in totals.items():
        txn.buffer_row(_TABLE, key, (*key, *astuple(usage)))


def _purge_rows(txn: Transaction) -> None:
    txn.acquire_lock(_LOCK_NAME)
    for scope in (TOTAL, AGENT, CALLER):
        sql = "DELETE FROM bridge_usage WHERE scope = ? AND started_at < ?"
        txn.buffer_statement(sql, scope.name, txn.wall_time - scope.ttl_ms)
