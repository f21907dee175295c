"""Builds the command line that runs an agent under bubblewrap, under the operator's wrapper, or directly."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bridge.backends.local.messages import HostError
from bridge.config.snapshot import LocalAgent

INBOX_NAME, OUTBOX_NAME = "a2a-inbox", "a2a-outbox"
SANDBOX_HINT = (
    "Install bubblewrap 0.8 or later (apt install bubblewrap) and allow unprivileged user namespaces. "
    "Otherwise name another sandbox in `wrapper`, or accept the risk with `sandbox: none`"
)
# What programs need to load, resolve names and verify certificates. The rest of /etc can hold secrets.
_SYSTEM_PATHS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/os-release"),
    *("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/hosts", "/etc/resolv.conf"),
    *("/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/pki/ca-trust/extracted", "/etc/ca-certificates/extracted"),
)
_BUBBLEWRAP_OPTIONS = (
    *("--unshare-all", "--share-net", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
    # In a nested user namespace the agent could detach the inbox and the outbox, and then replace them.
    *("--unshare-user", "--disable-userns"),
    *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"),
)
# A command prefix. Its arguments are HOME, the working directory and the agent's command.
ENTER_DIRECTORIES = ("/bin/sh", "-c", 'export HOME="$1" && cd "$2" && shift 2 && exec "$@"', "sh")


class Directories(NamedTuple):
    """The only directories of this machine that a sandboxed agent can write."""

    home: Path
    workspace: Path

    # Both are inside the workspace, because agents refuse or ask before they use a path outside it.
    @property
    def inbox(self) -> Path:
        return self.workspace / INBOX_NAME

    @property
    def outbox(self) -> Path:
        return self.workspace / OUTBOX_NAME


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    workspace: Path
    # The working directory of `command`.
    directory: Path


def list_readable_paths(agent: LocalAgent) -> list[Path]:
    """Return the paths that bubblewrap mounts read-only."""
    return [Path(path) for path in (*_SYSTEM_PATHS, *agent.read_only_paths)]


def list_shared_paths(agent: LocalAgent) -> list[Path]:
    """Return the resolved paths that every conversation of `agent` gets as a mount or a copy."""
    templates = [Path(path) for path in (agent.home_template, agent.workspace_template) if path]
    mounts = list_readable_paths(agent) if agent.uses_bubblewrap else []
    return [path.resolve() for path in (*mounts, *templates)]


def build_launch(agent: LocalAgent, directories: Directories, command: Sequence[str]) -> Launch:
    """The environment is not passed in arguments, which other OS users can read. Raises HostError."""
    environment = {"PATH": os.environ.get("PATH", os.defpath), "LANG": "C.UTF-8"}
    environment |= (agent.env or {}) | {"HOME": str(directories.home)}
    if agent.sandbox == "none":
        return Launch(list(command), environment, directories.workspace, directories.workspace)
    # The sandbox's own program is unconfined. It can load settings, libraries and programs from its working
    # directory, and a wrapper also from HOME, so neither is a directory that the agent can write.
    if agent.wrapper:
        environment["HOME"] = os.path.expanduser("~")
        prefix = _build_wrapper_prefix(agent, directories)
    else:
        prefix = _build_bubblewrap_prefix(agent, directories)
    return Launch([*prefix, *command], environment, directories.workspace, Path("/"))


def _build_wrapper_prefix(agent: LocalAgent, directories: Directories) -> list[str]:
    home, workspace = map(str, directories)
    wrapper = (each.replace("{home}", home).replace("{workspace}", workspace) for each in agent.wrapper)
    return [*wrapper, *ENTER_DIRECTORIES, home, workspace]


def _build_bubblewrap_prefix(agent: LocalAgent, directories: Directories) -> list[str]:
    if (program := shutil.which("bwrap")) is None:
        raise HostError("The agent's sandbox is unavailable", "bwrap is not on PATH")
    # A program's path or shebang can name either a symbolic link or its target.
    read_only_paths = dict.fromkeys([*map(os.path.realpath, agent.read_only_paths), *agent.read_only_paths])
    mounts = [
        *(("--ro-bind-try", path) for path in _SYSTEM_PATHS),
        *(("--ro-bind", path) for path in read_only_paths),
        ("--bind", directories.home),
        ("--bind", directories.workspace),
        # A mount point cannot be renamed or replaced with a link, so the host can safely use these two.
        ("--ro-bind", directories.inbox),
        ("--bind", directories.outbox),
    ]
    mount_options = [str(argument) for option, path in mounts for argument in (option, path, path)]
    return [program, *_BUBBLEWRAP_OPTIONS, *mount_options, "--chdir", str(directories.workspace), "--"]
