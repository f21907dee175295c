"""Reads the state of the whole installation, and derives what needs attention."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bridge.admin import usage, webhooks
from bridge.admin.model import AgentSummary, Alert, Replica, Status
from bridge.admin.queue_state import QueueState, read_queue_state
from bridge.admin.task_search import IS_IN_STATE_INDEX
from bridge.admin.times import DAY_MS, MINUTE_MS
from bridge.protocol.model import INTERRUPTED
from bridge.store import approvals, outbox
from bridge.store.transaction import Transaction

# Tasks that failed within this many minutes raise an alert.
FAILURE_WINDOW_MINUTES = 15
# A webhook raises an alert once an undelivered event has failed this many times.
MIN_WEBHOOK_ALERT_ATTEMPTS = 2
# An outage of the Hub affects every agent, so each kind of alert is limited.
MAX_ALERTS_PER_KIND = 10


class StoredStatus(NamedTuple):
    # Only the fields that come from the database are set.
    status: Status
    queue_state: QueueState


def read_status(txn: Transaction, step_ms: int) -> StoredStatus:
    state = read_queue_state(txn)
    running_counts = Counter(
        row.summary.replica for row in state.slots.values() if row.summary.phase == "running"
    )
    match, params = txn.dialect.match_any([state.value for state in INTERRUPTED])
    [(input_required_count,)] = txn.fetch_all(
        f"SELECT count(*) FROM bridge_tasks t WHERE t.state {match} AND {IS_IN_STATE_INDEX}", *params
    )
    status = Status(
        checked_at=txn.wall_time,
        alerts=[*_iter_approval_alerts(txn), *_iter_history_alerts(txn)],
        replicas=[
            Replica(replica_id, expires_at >= txn.now, replica_id == txn.replica, running_counts[replica_id])
            for replica_id, expires_at in txn.fetch_all(
                "SELECT id, expires_at FROM bridge_replicas ORDER BY id"
            )
        ],
        running_count=running_counts.total(),
        waiting_count=sum(row.queue_length for row in state.slots.values()) + state.suspended_counts.total(),
        input_required_count=input_required_count,
        webhook_backlog=outbox.count_deliveries(txn)[0],
        series=usage.read_series(txn, step_ms),
        step_ms=step_ms,
    )
    return StoredStatus(status, state)


def iter_health_alerts(health: dict[str, str], issues: Iterable[str]) -> Iterator[Alert]:
    """`health` has the details of `/readyz`."""
    if health.get("hub") == "unreachable":
        yield Alert("error", "hub", "The Hub is unreachable (hub.endpoint)")
    if health.get("broker") == "never dialed":
        yield Alert(
            "warning", "hub", "The Hub has never connected to the plugin port (plugin.listen_address)"
        )
    for issue in issues:
        yield Alert("warning", "config", issue)


def iter_agent_alerts(
    summaries: dict[str, AgentSummary], state: QueueState, now: int, max_wait_ms: float
) -> Iterator[Alert]:
    pools = {slot.name: agent for agent in summaries.values() if agent.is_pool for slot in agent.slots}
    for key, agent in summaries.items():
        name, waiting = agent.name, f"Waiting tasks: {agent.waiting_count}"
        if (pool := pools.get(name)) and not agent.waiting_count:
            waiting = f"Waiting tasks of its pool {pool.name}: {pool.waiting_count}"
        suspended_count = state.suspended_counts[key]
        if not agent.is_pool and (outage := agent.slots[0].outage):
            yield Alert("error", "outage", f"{name} is unavailable: {outage}. {waiting}", name)
        elif not agent.is_paused and (crashed_names := _format_crashed_names(agent)):
            yield Alert("error", "outage", f"The Hub reports a crash of {crashed_names}. {waiting}", name)
        elif agent.is_paused:
            if agent.waiting_count or not (pool and _is_each_slot_paused(pool)):
                yield Alert("warning", "paused", f"{name} is paused. {waiting}", name)
        elif _is_each_slot_paused(agent):
            yield Alert("warning", "paused", f"Every member of {name} is paused. {waiting}", name)
        elif suspended_count:
            text = f"{name} has tasks whose caller has lost access: {suspended_count}"
            yield Alert("warning", "access", text, name)
        elif agent.oldest_queued_at is not None and (wait_ms := now - agent.oldest_queued_at) > max_wait_ms:
            yield Alert(
                "warning", "queue", f"A task has waited {wait_ms // 1000} s for {name}. {waiting}", name
            )


def sort_alerts(alerts: Iterable[Alert]) -> list[Alert]:
    """Return the errors first. The excess of each kind is replaced by one alert with its count."""
    counts, kept_alerts = Counter[str](), []
    for alert in (alerts := list(alerts)):
        counts[alert.kind] += 1
        if counts[alert.kind] <= MAX_ALERTS_PER_KIND:
            kept_alerts.append(alert)
    for kind, alert in {alert.kind: alert for alert in alerts}.items():
        if (excess := counts[kind] - MAX_ALERTS_PER_KIND) > 0:
            kept_alerts.append(Alert(alert.severity, kind, f"More alerts of the kind {kind}: {excess}"))
    return sorted(kept_alerts, key=lambda alert: alert.severity != "error")


def _format_crashed_names(agent: AgentSummary) -> str:
    return ", ".join(
        slot.name for slot in agent.slots if slot.inactive_state == "crashed" and not slot.is_paused
    )


def _is_each_slot_paused(agent: AgentSummary) -> bool:
    return bool(agent.slots) and all(slot.is_paused for slot in agent.slots)


def _iter_approval_alerts(txn: Transaction) -> Iterator[Alert]:
    if pending := approvals.list_pending(txn):
        yield Alert("warning", "approvals", f"Tool calls that wait for an operator: {len(pending)}")


def _iter_history_alerts(txn: Transaction) -> Iterator[Alert]:
    recent_points = usage.read_series(txn, MINUTE_MS, FAILURE_WINDOW_MINUTES)
    if failed_count := sum(point.usage.failed for point in recent_points):
        text = f"Tasks that failed in the last {FAILURE_WINDOW_MINUTES} minutes: {failed_count}"
        yield Alert("warning", "failures", text)
    if failing_count := webhooks.count_failing_webhooks(txn, MIN_WEBHOOK_ALERT_ATTEMPTS):
        text = f"Webhooks that keep failing and are still being retried: {failing_count}"
        yield Alert("warning", "webhooks", text)
    if dropped_count := webhooks.count_dropped_events(txn, DAY_MS):
        yield Alert("warning", "webhooks", f"Webhook events dropped in the last 24 hours: {dropped_count}")
