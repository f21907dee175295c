"""Validates `local_agents`, and makes its paths absolute for the agent host."""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import astuple, replace

from bridge.config.addresses import is_postgres_url
from bridge.config.errors import ConfigError
from bridge.config.snapshot import LOCAL_PROJECT, LocalAgent, Snapshot
from bridge.protocol.caller import SLUG

# By driver, which is also the name of the extra that installs it: the module, and its name for users.
_LIBRARIES = {"acp": ("acp", "the ACP library"), "claude": ("claude_agent_sdk", "the Agent SDK")}
_CLAUDE_SETTINGS = ("instructions", "model", "allowed_tools", "denied_tools")
# One of Claude Code's permission rules, such as `Grep` or `Bash(git log:*)`.
PERMISSION_RULE = r"(?:[A-Z]|mcp__)[\w*-]*(?:\(.*?\))?"


def describe_missing_library(driver: str) -> str:
    """Return the predicate of an error message, or "" if the library of `driver` is installed."""
    module, title = _LIBRARIES[driver]
    return "" if find_spec(module) else f"needs {title}: pip install 'scion-a2a-bridge[{driver}]'"


def find_claude_program() -> str:
    """Return the path of the Agent SDK's copy of Claude Code, or "" without the SDK.

    The SDK has a copy only for some platforms. On the others it uses the one on PATH.
    """
    if not ((spec := find_spec("claude_agent_sdk")) and spec.origin):
        return ""
    bundled_path = Path(spec.origin).parent / "_bundled" / "claude"
    return (not bundled_path.exists() and shutil.which("claude")) or str(bundled_path)


def resolve_agent_paths(agent: LocalAgent) -> LocalAgent:
    def resolve_path(path: str) -> str:
        return path and os.path.abspath(os.path.expanduser(path))

    def resolve_program(command: tuple[str, ...]) -> tuple[str, ...]:
        return (resolve_path(command[0]), *command[1:]) if command and os.sep in command[0] else command

    if agent.driver == "claude" and not agent.command and (program := find_claude_program()):
        mounts = (program,) if agent.uses_bubblewrap else ()
        agent = replace(agent, command=(program,), read_only_paths=(*agent.read_only_paths, *mounts))
    return replace(
        agent,
        command=resolve_program(agent.command),
        wrapper=resolve_program(agent.wrapper),
        read_only_paths=tuple(resolve_path(path) for path in agent.read_only_paths if path),
        home_template=resolve_path(agent.home_template),
        workspace_template=resolve_path(agent.workspace_template),
        workspace_repository=resolve_path(agent.workspace_repository),
    )


def check_local_agents(snapshot: Snapshot) -> None:
    """Raises ConfigError."""
    names = set()
    for index, agent in enumerate(snapshot.local_agents):
        key = f"local_agents[{index}]"
        if not re.fullmatch(SLUG, agent.name) or agent.name in names:
            raise ConfigError(f"{key}.name", "must be a unique slug of letters, digits and hyphens")
        names.add(agent.name)
        _check_driver(agent, key)
        if agent.wrapper and agent.sandbox == "none":
            raise ConfigError(f"{key}.sandbox", "cannot be none if wrapper is set; keep one")
        if agent.read_only_paths and not agent.uses_bubblewrap:
            raise ConfigError(f"{key}.read_only_paths", "has no effect without bubblewrap; remove it")
        if agent.workspace_repository and agent.workspace_template:
            raise ConfigError(
                f"{key}.workspace_repository", "cannot be used with workspace_template; keep one"
            )
        # With PostgreSQL, another replica can have the listener.
        has_inbox = snapshot.admin.listen_address or is_postgres_url(snapshot.state.database)
        if "operator" in astuple(agent.approvals) and not has_inbox:
            raise ConfigError(f"{key}.approvals", "can be operator only if admin.listen_address is set")
        if agent.approval_timeout <= 0:
            raise ConfigError(f"{key}.approval_timeout", "must be more than 0")
        for name in agent.env or ():
            if name == "HOME" or not re.fullmatch(r"[^=\0]+", name):
                raise ConfigError(f"{key}.env", f"cannot set {name!r}; for files in HOME, use home_template")
    host = snapshot.agent_host
    if host.socket and host.directory:
        raise ConfigError("agent_host.directory", "has no effect if agent_host.socket is set; keep one")
    if names and is_postgres_url(snapshot.state.database) and not (host.socket or host.directory):
        raise ConfigError(
            "agent_host.directory",
            "or agent_host.socket is required with PostgreSQL, for this replica's workspaces",
        )
    for error in list_shadowed_projects(snapshot):
        raise ConfigError("projects", error)


def _check_driver(agent: LocalAgent, key: str) -> None:
    if not agent.command:
        if agent.driver == "claude":
            raise ConfigError(f"{key}.driver", describe_missing_library(agent.driver))
        raise ConfigError(f"{key}.command", "is required, unless driver is claude")
    for name in _CLAUDE_SETTINGS:
        if getattr(agent, name) and agent.driver != "claude":
            raise ConfigError(f"{key}.{name}", "has no effect unless driver is claude; remove it")
    for name, rules in (("allowed_tools", agent.allowed_tools), ("denied_tools", agent.denied_tools)):
        for rule in rules:
            if not re.fullmatch(PERMISSION_RULE, rule):
                raise ConfigError(f"{key}.{name}", f"{rule!r} is not a rule, such as Grep or Bash(git log:*)")


def list_shadowed_projects(snapshot: Snapshot) -> list[str]:
    """The Hub can also push such a project, and an error would make it disconnect the plugin."""
    if not (snapshot.local_agents and snapshot.find_project(LOCAL_PROJECT)):
        return []
    return [
        f"The Hub's project {LOCAL_PROJECT} cannot be served, because local_agents uses its URLs. "
        "Rename the project, or serve local_agents from a separate bridge"
    ]
