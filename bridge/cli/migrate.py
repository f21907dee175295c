"""The `migrate` command: moves a SQLite store to PostgreSQL."""

import click

from bridge.app.local_agents import get_host_directory
from bridge.app.migration import migrate_to_postgres
from bridge.cli.config_file import config_option, create_settings_loader
from bridge.cli.errors import translate_setup_errors


@click.command("migrate")
@config_option
@click.argument("url")
def migrate_store(path: str | None, url: str) -> None:
    """Copy the SQLite file in state.database into the empty PostgreSQL database at URL.

    Stop the bridge first. Pass the password in PGPASSWORD, since other users can read arguments.
    """
    with translate_setup_errors():
        snapshot = create_settings_loader(path, False)().snapshot
        result = migrate_to_postgres(snapshot.state, url)
    key_step = f", set state.key_file to {result.key_file}" if result.key_file else ""
    # The default directory, which has the existing workspaces, is derived from the SQLite file's path.
    is_default_host = snapshot.local_agents and not (
        snapshot.agent_host.socket or snapshot.agent_host.directory
    )
    host_step = f", set agent_host.directory to {get_host_directory(snapshot)}" if is_default_host else ""
    click.echo(f"Tasks copied: {result.task_count}")
    click.echo(f"Now set state.database to that URL{key_step}{host_step}, and start the bridge")
