"""The `admin approvals` commands."""

from collections.abc import Sequence

import click
import msgspec

from bridge.admin.model import Approval, ApprovalContent
from bridge.cli.admin.options import CommandContext, pass_command_context, yes_option
from bridge.cli.admin.tables import escape_text, format_interval, format_table, format_time, join_sections


@click.group("approvals")
def approvals() -> None:
    """Decide the local agents' tool calls that wait for an operator."""


@approvals.command("list")
@pass_command_context
def list_approvals(context: CommandContext) -> None:
    """List the pending requests, oldest first."""
    context.print_result(context.client.get("/api/approvals", list[Approval]), _format_approvals)


@approvals.command("show")
@click.argument("approval_id", metavar="ID")
@pass_command_context
def show_approval(context: CommandContext, approval_id: str) -> None:
    """Print a request's whole tool call. This is audited."""
    context.print_result(_fetch_content(context, approval_id), _format_content)


@approvals.command("allow")
@click.argument("approval_id", metavar="ID")
@yes_option
@pass_command_context
def allow_request(context: CommandContext, approval_id: str, is_confirmed: bool) -> None:
    """Show a tool call, and allow it once."""
    if not is_confirmed:
        click.echo(_format_content(_fetch_content(context, approval_id)), err=True)
        click.confirm("Allow it?", abort=True, err=True)
    approval = context.client.post("/api/approval/allow", Approval, id=approval_id)
    context.print_result(approval, lambda approval: f"Allowed the tool call of the task {approval.task_id}")


@approvals.command("deny")
@click.argument("approval_id", metavar="ID")
@pass_command_context
def deny_request(context: CommandContext, approval_id: str) -> None:
    """Deny a tool call. Its task continues."""
    approval = context.client.post("/api/approval/deny", Approval, id=approval_id)
    context.print_result(approval, lambda approval: f"Denied the tool call of the task {approval.task_id}")


def _fetch_content(context: CommandContext, approval_id: str) -> ApprovalContent:
    return context.client.post("/api/approval/content", ApprovalContent, id=approval_id)


def _format_approvals(pending: Sequence[Approval]) -> str:
    rows = [
        (
            *(each.id, each.tool_kind, each.agent, each.caller, each.task_id),
            *(format_interval(each.requested_at), format_time(each.expires_at)),
        )
        for each in pending
    ]
    headings = "id", "tool", "agent", "caller", "task", "waiting", "denied at"
    return format_table(headings, rows, "No tool call waits for an operator.")


def _format_content(content: ApprovalContent) -> str:
    lines = msgspec.json.format(bytes(content.tool_call)).decode().split("\n")
    return join_sections(_format_approvals([content.approval]), "\n".join(map(escape_text, lines)))
