"""The `backup` command: copies the database and its key. The bridge may be running."""

import os
from pathlib import Path

import click

from bridge.app.backup import write_backup
from bridge.cli.config_file import config_option, create_settings_loader, standalone_option
from bridge.cli.errors import translate_setup_errors
from bridge.store.opening import is_postgres


@click.command("backup")
@config_option
@standalone_option
@click.option(
    "--database",
    "direct_url",
    metavar="URL",
    help="A direct PostgreSQL URL, for when state.database names a pooler in transaction mode.",
)
@click.option(
    "--keep-queue",
    is_flag=True,
    help="Send queued tasks after a restore. Use it only if the original database will not be used again.",
)
@click.argument("directory", type=click.Path(path_type=Path))
def create_backup(
    path: str | None, standalone: bool, direct_url: str | None, keep_queue: bool, directory: Path
) -> None:
    """Write a consistent copy of the database, and its key, to the new DIRECTORY."""
    if os.path.lexists(directory):
        raise click.ClickException(f"{directory} exists already. Specify a new directory")
    with translate_setup_errors():
        snapshot = create_settings_loader(path, standalone)().snapshot
        if direct_url and not (is_postgres(direct_url) and is_postgres(snapshot.state.database)):
            raise click.UsageError("--database and state.database must both be postgresql:// URLs")
        write_backup(snapshot, direct_url or snapshot.state.database, directory, keep_queue)
    click.echo(f"Wrote {', '.join(sorted(os.listdir(directory)))} to {directory}")
