"""The `agent-host` command, which systemd or the bridge starts."""

import socket
from functools import partial
from pathlib import Path

import click

from bridge.app import systemd
from bridge.backends.local.messages import HostError
from bridge.cli import runtime
from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.scheduling.asyncio_compat import from_asyncio
from bridge.telemetry.logs import start_logging
lazy from bridge.backends.local.host.server import AgentHost


@click.command("agent-host")
@click.option(
    "--directory",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    envvar="STATE_DIRECTORY",
    show_envvar=True,
    required=True,
    help="Holds the workspaces, and host.sock unless systemd passes a socket",
)
@click.option(
    "--orphan-timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Exit after this long with no turn and no request from a bridge",
)
def run_agent_host(directory: Path, orphan_timeout: float | None) -> None:
    """Run the processes of local agents for a bridge, so that their turns survive its restart."""
    inherited_socket = next(iter(systemd.get_inherited_sockets()), None)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        runtime.run(partial(_run_host, directory, orphan_timeout, inherited_socket))
    except (OSError, HostError) as error:
        raise click.ClickException(str(error)) from None


async def _run_host(
    directory: Path, orphan_timeout: float | None, listener: socket.socket | None, _reactor: runtime.Reactor
) -> None:
    start_logging(LiveConfig(Snapshot()))
    host = AgentHost(directory, orphan_timeout)
    runtime.wait_for_stop_signal().addCallback(lambda _: host.stop_requested.set())
    await from_asyncio(host.serve_requests(listener))
