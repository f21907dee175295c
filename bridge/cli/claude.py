"""The `claude` command: serves Claude headless, without an interactive session."""

import os
import re
import shlex
from functools import partial
from pathlib import Path
from typing import Any

import click
from txaio.tx import make_logger

from bridge.backends.claude.commands import format_summary
from bridge.backends.claude.options import API_KEY_VARIABLE, OPTIONS, ServerOptions, build_click_option
from bridge.backends.claude.settings import is_unauthenticated
from bridge.backends.claude.temp_directories import get_temp_root
from bridge.cli import runtime
from bridge.cli.errors import translate_setup_errors
from bridge.config.errors import ConfigError
from bridge.config.live import LiveConfig
from bridge.config.loader import read_secret
from bridge.config.local_agents import PERMISSION_RULE, describe_missing_library
from bridge.config.snapshot import LocalAgent, Snapshot
from bridge.config.values import find_credential_path
from bridge.telemetry.logs import start_logging
lazy from bridge.admin.token_file import list_token_paths
lazy from bridge.app.claude_application import run_claude_application
lazy from bridge.app.claude_service import create_service_backend
lazy from bridge.app.claude_service_agent import build_service_agent

log = make_logger()

# Sensitive options have no flag, because other OS users can read argv.
_SHARED_FLAGS = [
    build_click_option(each) for each in OPTIONS if not each.sensitive and each.field != "task_mode"
]
_RULE = re.compile(rf"({PERMISSION_RULE})(?:[\s,]+(?=[A-Z]|mcp__)|[\s,]*$)")


def _parse_rules(values: tuple[str, ...]) -> tuple[str, ...]:
    """Split the --allow `values` into permission rules. As in Claude Code, a value can hold several."""
    for value in values:
        if _RULE.sub("", value).strip():
            raise click.BadParameter(f"{value!r} is not a rule, such as Grep or 'Bash(git log:*)'")
    return tuple(rule for value in values for rule in _RULE.findall(value))


@click.command("claude", params=_SHARED_FLAGS)
@click.option(
    "--api-key-file",
    metavar="FILE",
    help=f"Holds the key that callers send [default: systemd's credential api-key, or ${API_KEY_VARIABLE}]",
)
@click.option("--allow-anonymous", is_flag=True, help="Serve with no credential, on loopback only")
@click.option(
    "--allow",
    "allowed",
    metavar="RULE",
    multiple=True,
    callback=lambda _context, _parameter, values: _parse_rules(values),
    help="Give Claude one more tool or permission rule, such as Grep or 'Bash(git log:*)'",
)
@click.option(
    "--workdir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Claude's working directory. Callers can read any file in it [default: one for each context]",
)
@click.option("--model", help="The model to use [default: Claude Code's]")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    envvar="STATE_DIRECTORY",
    default="a2a-claude-state",
    show_default=True,
    show_envvar=True,
    help="Keeps tasks and contexts across restarts",
)
@click.option(
    "--admin-port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve the admin console and API on this port of 127.0.0.1",
)
def serve_claude(
    api_key_file: str | None,
    allow_anonymous: bool,
    allowed: tuple[str, ...],
    workdir: Path | None,
    model: str | None,
    state_dir: Path,
    admin_port: int | None,
    **flags: Any,
) -> None:
    """Serve Claude over A2A with no open session. Each context has a Claude Code process and a workspace."""
    if error := describe_missing_library("claude"):
        raise click.ClickException(f"This {error}")
    with translate_setup_errors():
        key_file = api_key_file or find_credential_path("api-key", os.environ)
        flags["api_key"] = read_secret("", key_file, "--api-key-file")
        options = ServerOptions.from_sources(os.environ, {}, flags)
        os.environ.pop(API_KEY_VARIABLE, None)  # Claude's subprocesses inherit the environment
        if is_unauthenticated(options) and not allow_anonymous:
            raise click.ClickException(
                f"No authentication is configured. Set --api-key-file, ${API_KEY_VARIABLE}, --oidc-issuer or "
                "--tls-client-ca, or pass --allow-anonymous"
            )
        keys = filter(None, [key_file, options.tls_key, options.card_signing_key])
        key_paths = [Path(os.path.expanduser(key)).resolve() for key in keys]
        _prepare_directories(state_dir, workdir)
        agent = build_service_agent(options, state_dir, workdir, allowed, model or "", key_paths)
        admin_address = "" if admin_port is None else f"127.0.0.1:{admin_port}"
        runtime.run(partial(_run_server, options, agent, state_dir, admin_address))


def _prepare_directories(state_directory: Path, workdir: Path | None) -> None:
    for name, directory in (("--state-dir", state_directory), ("TMPDIR", get_temp_root())):
        if workdir and directory.is_relative_to(workdir):
            raise ConfigError(name, "must be outside --workdir, or callers could read each other's tasks")
    try:
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError("--state-dir", f"{error.filename} cannot be made: {error.strerror}") from None


async def _run_server(
    options: ServerOptions,
    agent: LocalAgent,
    state_directory: Path,
    admin_address: str,
    reactor: runtime.Reactor,
) -> None:
    start_logging(LiveConfig(Snapshot()))
    stopped = runtime.wait_for_stop_signal()
    create_backend = partial(create_service_backend, reactor, options, agent)
    async with run_claude_application(
        reactor, options, state_directory, create_backend, admin_address
    ) as snapshot:
        log.info("Serving Claude at {url}", url=snapshot.bridge.external_url)
        for line in format_summary(options, snapshot):
            log.info("{line}", line=line)
        if admin_address:
            token_path = shlex.quote(str(list_token_paths(snapshot)[0]))
            log.info("Console: scion-a2a-bridge admin login --token-file {path}", path=token_path)
        await stopped
