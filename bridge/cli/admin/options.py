"""The options that the `admin` commands share."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from bridge.admin.client import AdminClient
from bridge.admin.errors import AdminError
from bridge.admin.model import DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE, StateFilter
from bridge.admin.token_file import list_token_paths, read_token_file
from bridge.cli.admin.tables import escape_text
from bridge.cli.config_file import config_option, create_settings_loader, standalone_option
from bridge.cli.errors import translate_setup_errors
from bridge.config.durations import parse_duration
from bridge.config.errors import ConfigError
from bridge.protocol.text import escape_json_controls

Command = Callable[..., None]


class CommandContext:
    def __init__(self, client: AdminClient, is_json: bool) -> None:
        self.client = client
        self.is_json = is_json

    def print_result[T](self, result: T, format_result: Callable[[T], str]) -> None:
        """`format_result` escapes the text that callers and agents wrote."""
        click.echo(
            escape_json_controls(msgspec.json.encode(result)) if self.is_json else format_result(result)
        )


class TimeType(click.ParamType):  # type: ignore[type-arg]
    """Converts an age such as `90m`, or an ISO 8601 time, to a Unix time in milliseconds."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        with suppress(ValueError, OverflowError):
            return max(int(datetime.fromisoformat(value).timestamp() * 1000), 0)
        with suppress(ValueError, OverflowError):
            return max(int((time.time() - parse_duration(value)) * 1000), 0)
        raise click.BadParameter(
            f"{value!r} is neither an age such as 90m nor a time such as 2027-01-31T09:00"
        )


def pass_command_context(function: Command) -> Command:
    """Add the options that locate the bridge, and pass a `CommandContext` as the first argument."""

    @config_option
    @standalone_option
    @click.option(
        "--token-file", type=click.Path(path_type=Path), help="The bridge's token file, instead of --config."
    )
    @click.option("--json", "is_json", is_flag=True, help="Print the API's JSON.")
    @wraps(function)
    def run_command(
        path: str | None, standalone: bool, token_file: Path | None, is_json: bool, **options: Any
    ) -> None:
        with translate_setup_errors():
            endpoint = read_token_file([token_file] if token_file else _list_token_paths(path, standalone))
        try:
            function(CommandContext(AdminClient(endpoint), is_json), **options)
        except AdminError as error:
            raise click.ClickException(escape_text(error.message)) from None

    return run_command


def reject_empty_value(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    """An unset shell variable must not remove a filter."""
    if value == "":
        raise click.BadParameter("must not be empty")
    return value


def add_filter_options(function: Command) -> Command:
    for option in (
        click.option("--until", type=TimeType(), help="Last updated before this time or age."),
        click.option("--since", type=TimeType(), help="Created since this time or age, such as 2h."),
        click.option("--state", type=click.Choice(get_args(StateFilter)[1:])),
        click.option("--agent", metavar="PROJECT/AGENT", callback=reject_empty_value),
        click.option("--caller", callback=reject_empty_value, help="A caller id, such as key:partner."),
        click.option("--id", callback=reject_empty_value, help="A task id or a context id."),
    ):
        function = option(function)
    return function


def add_page_options(function: Command) -> Command:
    limit_option = click.option("--limit", type=click.IntRange(1, MAX_PAGE_SIZE), default=DEFAULT_PAGE_SIZE)
    return limit_option(click.option("--cursor", help="Continue from the previous page.")(function))


yes_option = click.option("--yes", "-y", "is_confirmed", is_flag=True, help="Do not ask for confirmation.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only show the count.")


def _list_token_paths(config_path: str | None, standalone: bool) -> list[Path]:
    snapshot = create_settings_loader(config_path, standalone)().snapshot
    if not snapshot.admin.listen_address:
        raise ConfigError(
            "admin.listen_address", 'is not set. Set it to "127.0.0.1:8444", and restart the bridge'
        )
    return list_token_paths(snapshot)
