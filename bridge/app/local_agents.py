"""Starts the backend of `local_agents`, after checking that their sandboxes work and expose no secret."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from bridge.admin.token_file import list_token_paths
from bridge.backends.local.host_client import HostClient
from bridge.backends.local.messages import CheckSandbox, HostError, ProbeAgent
from bridge.backends.local.sandbox import SANDBOX_HINT, list_readable_paths, list_shared_paths
from bridge.config.addresses import is_postgres_url
from bridge.config.errors import ConfigError
from bridge.config.local_agents import describe_missing_library
from bridge.config.snapshot import File, LocalAgent, Snapshot

# The database, SQLite's log, and the default file of the state key.
_DATABASE_SUFFIXES = ("", "-wal", ".key")


@asynccontextmanager
async def open_agent_host(
    reactor: Any, snapshot: Snapshot, config_path: str, directory: Path | None = None
) -> AsyncIterator[tuple[HostClient, int]]:
    """Yield the host and its uid. `directory` replaces that of the bridge's own host. Raises ConfigError."""
    socket_path = snapshot.agent_host.socket
    for agent in snapshot.local_agents:
        if not socket_path and (library_error := describe_missing_library(agent.driver)):
            raise ConfigError("local_agents", library_error)
    check_agent_paths(snapshot, config_path)
    host = HostClient(reactor, socket_path, directory or get_host_directory(snapshot))
    try:
        uid = await host.connect()
    except HostError as error:
        hint = "Start it with `systemctl start scion-a2a-agent-host.socket`, or remove the setting"
        own_hint = "Its log is above"
        raise ConfigError("agent_host.socket", f"{error}. {hint if socket_path else own_hint}") from None
    try:
        for index, agent in enumerate(snapshot.local_agents):
            await _check_sandbox(host, agent, f"local_agents[{index}]")
        yield host, uid
    finally:
        await host.stop_own_host()


async def probe_local_agents(reactor: Any, snapshot: Snapshot, config_path: str) -> dict[str, str]:
    """Start each agent apart from a running bridge's. Return its error or "", by name. Raises ConfigError."""
    errors = {}
    with tempfile.TemporaryDirectory() as directory:
        async with open_agent_host(reactor, snapshot, config_path, Path(directory)) as (host, _):
            for agent in snapshot.local_agents:
                try:
                    await host.send_request(ProbeAgent(agent))
                    errors[agent.name] = ""
                except HostError as error:
                    errors[agent.name] = str(error)
    return errors


def check_agent_paths(snapshot: Snapshot, config_path: str) -> None:
    """Raise ConfigError if an agent's paths are missing, or include one of the bridge's secrets."""
    check_private_paths(snapshot, config_path)
    for index, agent in enumerate(snapshot.local_agents):
        _check_paths(agent, f"local_agents[{index}]")


def check_private_paths(snapshot: Snapshot, config_path: str) -> None:
    """Raise ConfigError if an agent's mounts or templates include one of the bridge's secrets."""
    is_sqlite = not is_postgres_url(snapshot.state.database)
    paths = [
        *(snapshot.state.database + suffix for suffix in _DATABASE_SUFFIXES if is_sqlite),
        *(get_host_directory(snapshot), snapshot.agent_host.socket, config_path),
        *_iter_key_files(snapshot),
        *map(os.environ.get, ("CREDENTIALS_DIRECTORY", "GOOGLE_APPLICATION_CREDENTIALS")),
    ]
    private_paths = [Path(path).expanduser().resolve() for path in paths if path]
    # The token replaces a link at its path, so only its directory is resolved.
    if snapshot.admin.listen_address or is_sqlite:
        private_paths += [path.parent.resolve() / path.name for path in list_token_paths(snapshot)]
    for index, agent in enumerate(snapshot.local_agents):
        for shared_path, private_path in product(list_shared_paths(agent), private_paths):
            if private_path.is_relative_to(shared_path):
                raise ConfigError(
                    f"local_agents[{index}]",
                    f"its callers could read {private_path}, which is in {shared_path}. Move one of them",
                )


def get_host_directory(snapshot: Snapshot) -> Path:
    path = os.path.expanduser(snapshot.agent_host.directory) or f"{snapshot.state.database}.agents"
    return Path(os.path.abspath(path))


async def _check_sandbox(host: HostClient, agent: LocalAgent, key: str) -> None:
    if agent.uses_bubblewrap:
        agent = msgspec.structs.replace(
            agent, home_template="", workspace_template="", workspace_repository=""
        )
        try:
            await host.send_request(CheckSandbox(agent))
        except HostError as error:
            raise ConfigError(f"{key}.sandbox", f"{error}. {SANDBOX_HINT}") from None


def _check_paths(agent: LocalAgent, key: str) -> None:
    for name in ("home_template", "workspace_template", "workspace_repository"):
        if (directory := getattr(agent, name)) and not os.path.isdir(directory):
            raise ConfigError(f"{key}.{name}", f"{directory} is not a directory")
    for path in agent.read_only_paths:
        if not os.path.exists(path):
            raise ConfigError(f"{key}.read_only_paths", f"{path} does not exist")
    mounts = [path.resolve() for path in list_readable_paths(agent)] if agent.uses_bubblewrap else []
    program = shutil.which(agent.command[0], path=(agent.env or {}).get("PATH"))
    if mounts and program and not any(Path(program).resolve().is_relative_to(path) for path in mounts):
        raise ConfigError(
            f"{key}.read_only_paths",
            f"must list the directory in which {agent.command[0]} is installed, or the sandbox will not "
            f"have {Path(program).resolve()}",
        )


def _iter_key_files(section: object) -> Iterator[str]:
    if isinstance(section, tuple):
        for item in section:
            yield from _iter_key_files(item)
    elif isinstance(section, msgspec.Struct):
        for field in msgspec.structs.fields(section):
            value = getattr(section, field.name)
            if field.name.endswith("_file") or (field.type == File and "key" in field.name):
                yield value
            yield from _iter_key_files(value)
