"""The `init` command."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from bridge.app.installation import API_KEY, STATE_KEY, write_installation
from bridge.cli.config_file import SYSTEM_DIRECTORY
from bridge.cli.errors import translate_setup_errors
from bridge.config.loader import DEFAULT_PATH
from bridge.config.snapshot import Plugin, State
from plugin_rpc.peer_check import resolve_uid

SYSTEM_DATABASE = "/var/lib/scion-a2a-bridge/state.db"
ADMIN_ADDRESS = "127.0.0.1:8444"
_OS_USER_HINT = """\
The plugin port accepts only the bridge's OS user and root. If the Hub runs on this
machine as another user, list that user in plugin.allowed_users.
"""
_HUB_SETTINGS = """\
Add this to the Hub's settings.yaml, and restart the Hub once the bridge runs:

server:
  message_broker:
    enabled: true
    types: [a2a-bridge]  # older Hubs read `type: a2a-bridge` instead
  plugins:
    broker:
      a2a-bridge:
        self_managed: true
        mode: self-managed
        address: "{address}"
"""


@click.command("init")
@click.option("--config", "-config", "path", default=DEFAULT_PATH, show_default=True, metavar="FILE")
@click.option("--hub", default="http://localhost:8080", show_default=True, metavar="URL", help="The Hub.")
@click.option("--user", default="", metavar="EMAIL", help="The Hub user that the bridge acts as.")
@click.option("--user-id", default="", metavar="UUID", help="That user's id, which newer Hubs need.")
@click.option("--signing-key", default="", metavar="FILE", help="The Hub's user_signing_key, to copy.")
@click.option("--project", "projects", multiple=True, metavar="SLUG", help="A project to expose. Repeatable.")
@click.option("--url", default="", metavar="URL", help="Where clients will reach the bridge.")
@click.option("--hub-os-user", default="", metavar="NAME", help="The OS user of a Hub on this machine.")
def init_installation(
    path: str,
    hub: str,
    user: str,
    user_id: str,
    signing_key: str,
    projects: tuple[str, ...],
    url: str,
    hub_os_user: str,
) -> None:
    """Write a YAML file, and new keys in its directory. Existing files are never overwritten."""
    config = Path(os.path.abspath(os.path.expanduser(path)))
    if os.path.lexists(config):
        raise click.ClickException(f"{config} exists already. Edit it, or name another file with --config")
    directory = config.parent
    database = SYSTEM_DATABASE if str(directory) == SYSTEM_DIRECTORY else str(directory / State().database)
    document: dict[str, Any] = {
        "bridge": {"listen_address": ":8443", "external_url": url},
        "hub": {"endpoint": hub, "user": user, "user_id": user_id, "signing_key": ""},
        "auth": {"scheme": "apiKey", "api_key_file": API_KEY},
        "projects": [{"slug": slug} for slug in dict.fromkeys(projects)],
        "state": {"database": database, "key_file": STATE_KEY},
        "admin": {"listen_address": ADMIN_ADDRESS},
    }
    with translate_setup_errors():
        if hub_os_user:
            resolve_uid(hub_os_user, "--hub-os-user")
            document["plugin"] = {"allowed_users": [hub_os_user]}
        missing_settings = write_installation(config, document, signing_key, click.echo)

    click.echo("\nIt listens on port 8443 of every interface. Add bridge.tls, or a proxy with TLS.")
    click.echo(f"Callers send the key in {directory / API_KEY} as X-API-Key.")
    click.echo(f"Operators use {ADMIN_ADDRESS}, through `scion-a2a-bridge admin`.\n")
    if not hub_os_user:
        click.echo(_OS_USER_HINT)
    if missing_settings:
        click.echo(
            "".join(
                [f"Still to set in {config.name}:\n", *(f"  {setting}\n" for setting in missing_settings)]
            )
        )
    click.echo(_HUB_SETTINGS.format(address=Plugin().listen_address))
    click.echo(f"Then: scion-a2a-bridge check --config {shlex.quote(str(config))}")
