"""Checks out `workspace_repository` in a new workspace. Performs blocking I/O.

The workspace is a clone with its own objects. A linked worktree would need write access to the source's
objects and refs, a hard link would share their inodes, and `--shared` would break after a `git gc` there.
"""

import os
import subprocess
from pathlib import Path

from bridge.backends.local.host.driver import AgentUnusable
from bridge.backends.local.sandbox import INBOX_NAME, OUTBOX_NAME

CLONE_TIMEOUT = 300
_REASON = "The agent's workspace_repository cannot be cloned"
_CLONE_COMMAND = (
    *("git", "clone", "--quiet", "--no-local", "--single-branch", "--template="),
    # The source usually belongs to another OS user than the host's.
    "--upload-pack=git -c 'safe.directory=*' upload-pack",
    # `git commit` fails without an identity.
    *("--config=user.name=Agent", "--config=user.email=agent@localhost"),
)


def clone_repository(source: str, workspace: Path) -> None:
    """`workspace` must be empty, since git runs outside the sandbox. Raises AgentUnusable or OSError."""
    _run_git(*_CLONE_COMMAND, "--origin=origin", "--", source, str(workspace))
    _run_git("git", "-C", str(workspace), "remote", "remove", "origin")
    (workspace / ".git/info").mkdir(exist_ok=True)
    (workspace / ".git/info/exclude").write_text(f"/{INBOX_NAME}/\n/{OUTBOX_NAME}/\n")


def _run_git(*command: str) -> None:
    # No system or user configuration, whose filters and hooks the checkout would run.
    environment = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    try:
        subprocess.run(
            command,
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=CLONE_TIMEOUT,
        )
    except subprocess.CalledProcessError as error:
        raise AgentUnusable(_REASON, " ".join(error.stderr.decode(errors="replace").split())) from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise AgentUnusable(_REASON, str(error)) from None
