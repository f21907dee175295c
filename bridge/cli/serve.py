"""The default command: serves the configured agents until SIGINT or SIGTERM."""

import asyncio
import signal
import socket
from collections.abc import Callable
from functools import partial

import click
from txaio.tx import make_logger

from bridge import __version__
from bridge.app import systemd
from bridge.cli import runtime
from bridge.cli.config_file import config_option, create_config_manager, standalone_option
from bridge.cli.errors import translate_setup_errors
from bridge.config.errors import ConfigError
from bridge.config.manager import ConfigManager
from bridge.telemetry.logs import start_logging
lazy from bridge.app.application import freeze_gc
lazy from bridge.app.hub_application import run_hub_application
lazy from plugin_rpc.launch import is_launched_by_host

log = make_logger()


@click.command("serve")
@config_option
@standalone_option
def serve_hub(path: str | None, standalone: bool) -> None:
    """Serve Scion or local agents over A2A. SIGHUP reloads the settings, and SIGTERM drains and stops."""
    with translate_setup_errors():
        run_until_stopped(create_config_manager(path, standalone))


def run_until_stopped(manager: ConfigManager, on_listening: Callable[[], None] = lambda: None) -> None:
    runtime.run(partial(_run_server, manager, systemd.get_inherited_sockets(), on_listening))


async def _run_server(
    manager: ConfigManager,
    inherited_sockets: list[socket.socket],
    on_listening: Callable[[], None],
    reactor: runtime.Reactor,
) -> None:
    launched = is_launched_by_host()
    start_logging(manager.live, "host" if launched else None)
    _log_warnings(manager)
    stopped = runtime.wait_for_stop_signal()
    # A launched plugin inherits its host's NOTIFY_SOCKET, and must not notify systemd for the host's unit.
    notifier = systemd.Notifier(reactor, enabled=not launched)
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGHUP, notifier.notify_reloading()(_reload_config), manager
    )
    on_quit = partial(runtime.fire_once, stopped) if launched else None
    async with run_hub_application(reactor, manager, on_quit, inherited_sockets) as addresses:
        fields = {name: value for name, value in addresses._asdict().items() if name != "create_login_link"}
        log.info("Serving A2A at {url}", version=__version__, **fields)
        on_listening()
        freeze_gc()
        notifier.notify_ready(f"Serving A2A at {addresses.url}")
        await stopped
        notifier.notify_stopping()
        log.info("Stopping. Open tasks resume after the next start")


def _reload_config(manager: ConfigManager) -> None:
    try:
        restart_keys = manager.reload_config()
    except ConfigError as error:
        log.error("Kept the previous settings. {problem}", problem=str(error))
        return
    _log_warnings(manager)
    if restart_keys:
        log.warn("These settings change only with a restart: {keys}", keys=", ".join(restart_keys))
    log.info("Reloaded the settings")


def _log_warnings(manager: ConfigManager) -> None:
    for warning in manager.warnings:
        log.warn("{warning}", warning=warning)
