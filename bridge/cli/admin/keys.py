"""The `admin keys` commands."""

from typing import Any

import click

from bridge.admin import model
from bridge.cli.admin import views
from bridge.cli.admin.options import (
    CommandContext,
    pass_command_context,
)
from bridge.cli.admin.tables import join_sections


@click.group("keys")
def keys() -> None:
    """Manage partners' API keys."""


@keys.command("list")
@pass_command_context
def list_keys(context: CommandContext) -> None:
    """List the keys, and usage by caller."""
    context.print_result(context.client.get("/api/keys", model.KeyList), views.format_key_list)


@keys.command("create")
@click.argument("name")
@click.option(
    "--agent", "agents", multiple=True, metavar="PROJECT[/AGENT]", help="Repeatable. By default all."
)
@click.option("--answer-only", is_flag=True, help="Its streams carry only the answer.")
@click.option(
    "--rotate", is_flag=True, help="Add a key to the existing caller NAME, with access to its tasks."
)
@pass_command_context
def create_key(context: CommandContext, name: str, agents: tuple[str, ...], **options: bool) -> None:
    """Create a key, and print it once."""
    created = context.client.post(
        "/api/keys/create", model.CreatedKey, name=name, agents=agents or None, **options
    )
    context.print_result(created, views.format_created_key)


@keys.command("enable")
@click.argument("key", metavar="[NAME_OR_ID]", required=False)
@click.option("--all", is_flag=True, help="Every disabled key.")
@pass_command_context
def enable_keys(context: CommandContext, **request: Any) -> None:
    """Accept keys again that a restore from a backup has disabled."""
    context.print_result(
        context.client.post("/api/keys/enable", list[model.KeySummary], **request), views.format_keys
    )


@keys.command("revoke")
@click.argument("key", metavar="NAME_OR_ID")
@click.option("--cancel-tasks", is_flag=True, help="Also cancel all open tasks of its caller.")
@pass_command_context
def revoke_key(context: CommandContext, **request: Any) -> None:
    """Revoke one key, by its id or its secret, or all keys of a name."""
    result = context.client.post("/api/keys/revoke", model.RevokeResult, **request)
    text = f"Revoked keys: {len(result.keys)}. Canceled tasks: {result.canceled_task_count}"
    context.print_result(result, lambda result: join_sections(views.format_keys(result.keys), text))
