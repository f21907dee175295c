"""Formats the admin API's results for a terminal."""

import json
from collections.abc import Sequence

from bridge.admin.model import (
    AgentSummary,
    CreatedKey,
    KeyList,
    KeySummary,
    SeriesPoint,
    Setting,
    Status,
    TaskContent,
    TaskDetail,
    TaskPage,
    Usage,
    WebhookFailure,
    WebhookPage,
)
from bridge.cli.admin.tables import (
    escape_text,
    format_duration,
    format_interval,
    format_table,
    format_time,
    join_sections,
)

_BARS = " ▁▂▃▄▅▆▇█"


def format_status(status: Status) -> str:
    alerts = [(alert.severity.upper(), alert.text) for alert in status.alerts]
    counts = f"{status.running_count} running, {status.waiting_count} waiting"
    fields = [
        ("Bridge", f"{status.version} on {status.engine}, {'ready' if status.is_ready else 'not ready'}"),
        *((name if "/" in name else name.capitalize(), value) for name, value in status.health.items()),
        ("Tasks", f"{counts}, {status.input_required_count} need input"),
        ("Webhooks", f"{status.webhook_backlog} with events to deliver"),
    ]
    replicas = [
        (
            replica.id + " (this one)" * replica.is_current,
            "alive" if replica.is_alive else "expired",
            replica.running_count,
        )
        for replica in status.replicas
    ]
    return join_sections(
        format_table((), alerts, "Nothing needs attention."),
        # During a database outage there is no series, and the counts are unknown.
        format_table((), fields if status.series else fields[:-2]),
        _format_series(status.series, status.step_ms),
        format_table(("replica", "lease", "running"), replicas),
    )


def format_task_page(page: TaskPage) -> str:
    rows = [
        (
            task.id,
            task.state,
            task.agent,
            task.caller,
            format_time(task.created_at),
            format_interval(task.updated_at),
        )
        for task in page.tasks
    ]
    table = format_table(
        ("id", "state", "agent", "caller", "created", "unchanged for"), rows, "No task matches."
    )
    return join_sections(table, _format_next_page(page.next_cursor))


def format_task(detail: TaskDetail) -> str:
    task, wait = detail.task, detail.waiting_for
    fields = {
        "Task": task.id,
        "State": task.state,
        "Waits for": wait and wait.text,
        "Queue position": wait and wait.queue_position,
        "Agent": task.agent,
        "Caller": task.caller,
        "Context": task.context_id,
        "Tokens": detail.usage.tokens_text,
        "Cost": detail.usage.cost_text,
        "Slot": detail.slot,
        "Replica": detail.replica,
        "Matched by": detail.matched_by,
    }
    spans = [
        (
            span.kind,
            format_time(span.started_at),
            format_interval(span.started_at, span.ended_at) + " so far" * (span.ended_at is None),
        )
        for span in detail.timeline
    ]
    events = [
        (each.seq, each.kind, each.state, format_time(each.created_at), each.size) for each in detail.events
    ]
    webhooks = [
        (each.id, each.host, each.delivered_seq, format_time(each.due_at)) for each in detail.webhooks
    ]
    return join_sections(
        format_table((), [(name, value) for name, value in fields.items() if value]),
        format_table(("phase", "started", "duration"), spans),
        format_table(("event", "kind", "state", "time", "bytes"), events),
        format_table(("webhook", "host", "cursor", "due"), webhooks),
        _format_failures(detail.webhook_failures),
    )


def format_content(content: TaskContent) -> str:
    return "\n".join(
        f"{event.seq} {event.kind} {escape_text(bytes(event.body).decode())}" for event in content.events
    )


def format_agents(agents: Sequence[AgentSummary]) -> str:
    rows: list[Sequence[object]] = []
    for agent in agents:
        usage = agent.usage
        tagged_share = f"{usage.tagged_answers / usage.matched_answers:.0%}" if usage.matched_answers else ""
        totals = (
            agent.waiting_count,
            format_interval(agent.oldest_queued_at),
            usage.created,
            usage.failed,
            tagged_share,
            usage.reported.tokens_text,
            usage.reported.cost_text,
        )
        if agent.is_pool or not agent.slots:
            rows.append((agent.name, "pool" * agent.is_pool + " (paused)" * agent.is_paused, "", *totals))
        for slot in agent.slots:
            state = (slot.inactive_state if slot.phase == "free" else "") or slot.phase
            state += " (paused)" * slot.is_paused + " (unavailable)" * bool(slot.outage)
            if agent.is_pool:
                rows.append((f"  {slot.name}", state, slot.task_id, *[""] * len(totals)))
            else:
                rows.append((agent.name, state, slot.task_id, *totals))
    headings = (
        "agent",
        "state",
        "task",
        "waiting",
        "oldest wait",
        "tasks 24h",
        "failed",
        "tagged",
        "tokens",
        "cost",
    )
    return format_table(headings, rows, "No agent is exposed.")


def format_webhook_page(page: WebhookPage) -> str:
    table = _format_failures(page.failures) or "No failed delivery matches."
    return join_sections(table, _format_next_page(page.next_cursor))


def format_key_list(key_list: KeyList) -> str:
    usage_rows = [
        (
            *(each.caller, each.usage.created, each.usage.completed, each.usage.failed, each.usage.canceled),
            *(each.usage.reported.tokens_text, each.usage.reported.cost_text),
        )
        for each in key_list.callers
    ]
    return join_sections(
        format_keys(key_list.keys),
        format_table(
            ("caller", "tasks 30d", "completed", "failed", "canceled", "tokens", "cost"), usage_rows
        ),
    )


def format_keys(keys: Sequence[KeySummary]) -> str:
    rows = [
        (
            *(
                key.id,
                key.name + " (disabled)" * key.is_disabled,
                key.source,
                "all" if key.agents is None else ",".join(key.agents) or "none",
            ),
            *(format_time(key.created_at), key.created_by),
        )
        for key in keys
    ]
    return format_table(("id", "name", "source", "agents", "created", "by"), rows, "There is no API key.")


def format_created_key(created: CreatedKey) -> str:
    key = created.key
    return f"Created the key {key.id} for {key.caller}. It is shown only once:\n\n  {created.header}"


def format_settings(settings: Sequence[Setting]) -> str:
    rows = [(each.name, each.source, json.dumps(each.value, ensure_ascii=False)) for each in settings]
    return format_table(("setting", "source", "value"), rows)


def _format_series(series: Sequence[SeriesPoint], step_ms: int) -> str:
    if not series:
        return ""
    usages = [point.usage for point in series]
    total = Usage(
        started_turns=sum(each.started_turns for each in usages), wait_ms=sum(each.wait_ms for each in usages)
    )
    rows: list[Sequence[object]] = [
        (name.capitalize(), sum(counts := [getattr(usage, name) for usage in usages]), _format_bars(counts))
        for name in ("created", "completed", "failed")
    ]
    rows.append(
        (
            "Mean queue wait",
            format_duration(total.mean_wait_ms),
            _format_bars([each.mean_wait_ms for each in usages]),
        )
    )
    return format_table((f"last {format_duration(step_ms * len(series))}", "total", "trend"), rows)


def _format_bars(values: Sequence[float]) -> str:
    maximum = max(values) or 1
    return "".join(_BARS[int(-(-value * (len(_BARS) - 1) // maximum))] for value in values)


def _format_failures(failures: Sequence[WebhookFailure]) -> str:
    rows = []
    for each in failures:
        event: tuple[object, ...] = (
            each.task_id,
            each.webhook_id,
            each.seq,
            each.host,
            each.status,
            each.attempt_count,
        )
        for attempt in each.recent_attempts:
            rows.append((*event, format_time(attempt.failed_at), attempt.error))
            event = ("",) * len(event)
    return format_table(
        ("task", "webhook", "event", "host", "status", "failures", "failed at", "error"), rows
    )


def _format_next_page(cursor: str) -> str:
    return cursor and f"For the next page, add --cursor {cursor}"
