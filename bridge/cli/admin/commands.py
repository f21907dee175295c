"""The `admin` commands, which call a running bridge's admin API."""

import time
from typing import Any

import click

from bridge.admin import model
from bridge.admin.model import AgentSummary, CancelResult, EraseResult, TaskContent
from bridge.cli.admin import views
from bridge.cli.admin.approvals import approvals
from bridge.cli.admin.keys import keys
from bridge.cli.admin.options import (
    CommandContext,
    TimeType,
    add_filter_options,
    add_page_options,
    dry_run_option,
    pass_command_context,
    reject_empty_value,
    yes_option,
)

DRAIN_POLL_INTERVAL = 0.5


@click.group("admin")
def admin() -> None:
    """Inspect and control a running bridge. Run it as the bridge's OS user, or as root."""


admin.add_command(approvals)
admin.add_command(keys)


@admin.command("login")
@click.option(
    "--role",
    "roles",
    multiple=True,
    type=click.Choice(("viewer", "operator", "content-reader")),
    help="Repeatable. By default all three.",
)
@pass_command_context
def create_login_link(context: CommandContext, roles: tuple[str, ...]) -> None:
    """Print a link to the console. It works once, within 5 minutes."""
    link = context.client.post("/auth/link", model.LoginLink, roles=roles or None)
    context.print_result(link, lambda link: link.url)


@admin.command("status")
@click.option("--minutes", type=int, help="The period of the charts. By default 60.")
@pass_command_context
def show_status(context: CommandContext, minutes: int | None) -> None:
    """Show what needs attention, health and throughput."""
    context.print_result(
        context.client.get("/api/status", model.Status, window_minutes=minutes), views.format_status
    )


@admin.command("tasks")
@add_filter_options
@add_page_options
@pass_command_context
def list_tasks(context: CommandContext, **query: Any) -> None:
    """Find tasks, newest first."""
    context.print_result(context.client.get("/api/tasks", model.TaskPage, **query), views.format_task_page)


@admin.command("task")
@click.argument("task_id")
@click.option("--content", "shows_content", is_flag=True, help="Print the raw events. This is audited.")
@pass_command_context
def show_task(context: CommandContext, task_id: str, shows_content: bool) -> None:
    """Show a task's timeline, and what it waits for."""
    if not shows_content:
        context.print_result(context.client.get("/api/task", model.TaskDetail, id=task_id), views.format_task)
        return
    content = TaskContent([], 0)
    while content.next_after is not None:
        page = context.client.post("/api/task/content", TaskContent, id=task_id, after=content.next_after)
        content.events += page.events
        content.next_after = page.next_after
    context.print_result(content, views.format_content)


@admin.command("cancel")
@click.argument("task_id", required=False, callback=reject_empty_value)
@add_filter_options
@dry_run_option
@yes_option
@pass_command_context
def cancel_tasks(
    context: CommandContext, task_id: str | None, dry_run: bool, is_confirmed: bool, **task_filter: Any
) -> None:
    """Cancel a task, or the open tasks that match a filter."""
    client = context.client
    if task_id and (dry_run or any(value is not None for value in task_filter.values())):
        raise click.UsageError("TASK_ID cannot be combined with a filter or --dry-run. Use --id instead")
    if task_id:
        result = client.post("/api/task/cancel", CancelResult, id=task_id)
    else:
        result = client.post("/api/tasks/cancel", CancelResult, dry_run=True, **task_filter)
        text = f"Open tasks that match: {result.task_count}"
        if dry_run or not result.task_count:
            context.print_result(result, lambda _: text)
            return
        _confirm_action(text, "Cancel them?", is_confirmed)
        result = client.post("/api/tasks/cancel", CancelResult, max_task_id=result.max_task_id, **task_filter)
    context.print_result(result, lambda result: f"Canceled tasks: {result.task_count}")


@admin.command("erase")
@click.argument("task_id", required=False)
@click.option("--caller", help="Erase all tasks of this caller id, such as key:partner.")
@dry_run_option
@yes_option
@pass_command_context
def erase_tasks(context: CommandContext, dry_run: bool, is_confirmed: bool, **target: str | None) -> None:
    """Delete a task, or a caller's tasks, with all their content."""
    if bool(target["task_id"]) == bool(target["caller"]):
        raise click.UsageError("Pass either TASK_ID or --caller")
    result = context.client.post("/api/tasks/erase", EraseResult, dry_run=True, **target)
    label = "Tasks to erase"
    if result.task_count and not dry_run:
        _confirm_action(f"{label}: {result.task_count}", "Erase them? This cannot be undone.", is_confirmed)
        result, label = context.client.post("/api/tasks/erase", EraseResult, **target), "Erased tasks"
    context.print_result(result, lambda result: f"{label}: {result.task_count}")
    if result.active_task_count:
        text = f"Tasks kept because they are queued or hold an agent: {result.active_task_count}. "
        text += "Cancel them, and erase again"
        if not dry_run:
            raise click.ClickException(text)
        click.echo(text, err=True)


@admin.command("agents")
@pass_command_context
def list_agents(context: CommandContext) -> None:
    """List agents and pools, with their tasks and queues."""
    context.print_result(context.client.get("/api/agents", list[AgentSummary]), views.format_agents)


@admin.command("pause")
@click.argument("name", metavar="PROJECT/AGENT")
@pass_command_context
def pause_agent(context: CommandContext, name: str) -> None:
    """Start no more turns. Sends are accepted, and wait."""
    _print_agent(context, context.client.post("/api/agent/pause", AgentSummary, name=name))


@admin.command("drain")
@click.argument("name", metavar="PROJECT/AGENT")
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Fail if the turns take longer.")
@pass_command_context
def drain_agent(context: CommandContext, name: str, timeout: float | None) -> None:
    """Pause, and wait until the running turns have ended."""
    agent, started_at = context.client.post("/api/agent/pause", AgentSummary, name=name), time.monotonic()
    while not agent.is_drained:
        if timeout is not None and time.monotonic() - started_at >= timeout:
            raise click.ClickException(f"A turn is still running after {timeout:g} s. The agent stays paused")
        time.sleep(DRAIN_POLL_INTERVAL)
        agent = context.client.get("/api/agent", AgentSummary, name=name)
        if not agent.is_paused:
            raise click.ClickException("Another operator has resumed the agent")
    _print_agent(context, agent)


@admin.command("resume")
@click.argument("name", metavar="PROJECT/AGENT")
@pass_command_context
def resume_agent(context: CommandContext, name: str) -> None:
    """Start turns again, after pause or drain."""
    _print_agent(context, context.client.post("/api/agent/resume", AgentSummary, name=name))


@admin.command("webhooks")
@click.option("--task", "task_id", help="Only this task's.")
@click.option("--dropped", "dropped_only", is_flag=True, help="Only the events that are no longer retried.")
@click.option("--since", type=TimeType(), help="Failed since this time or age, such as 2h.")
@add_page_options
@pass_command_context
def list_webhook_failures(context: CommandContext, **query: Any) -> None:
    """List failed webhook deliveries, newest first."""
    context.print_result(
        context.client.get("/api/webhooks", model.WebhookPage, **query), views.format_webhook_page
    )


@admin.command("redeliver")
@click.argument("task_id", required=False, callback=reject_empty_value)
@click.option("--webhook", "webhook_id", callback=reject_empty_value, help="Only the webhook with this id.")
@click.option("--since", type=TimeType(), help="Failed since this time or age, such as 2h.")
@pass_command_context
def redeliver_webhooks(context: CommandContext, **request: Any) -> None:
    """Deliver failed webhook events again, now."""
    if request["task_id"] is None and request["since"] is None:
        raise click.UsageError("Pass TASK_ID or --since, such as --since 2h")
    result = context.client.post("/api/webhooks/redeliver", model.RedeliverResult, **request)
    context.print_result(result, lambda result: f"Webhooks scheduled for redelivery: {result.webhook_count}")
    if not result.webhook_count:
        click.echo("No matching event is dropped or being retried. `admin webhooks` lists them", err=True)


@admin.command("config")
@pass_command_context
def list_settings(context: CommandContext) -> None:
    """Show the settings in force, with their sources."""
    context.print_result(context.client.get("/api/config", list[model.Setting]), views.format_settings)


def _confirm_action(count_text: str, question: str, is_confirmed: bool) -> None:
    click.echo(count_text, err=True)
    if not is_confirmed:
        click.confirm(question, abort=True, err=True)


def _print_agent(context: CommandContext, agent: AgentSummary) -> None:
    context.print_result(agent, lambda agent: views.format_agents([agent]))
