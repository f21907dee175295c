"""Decides who answers an agent's request to use a tool."""

import os
from pathlib import Path

from bridge.config.snapshot import ApprovalPolicy, LocalAgent
from bridge.protocol.model import JsonObject

_WRITING_KINDS = ("edit", "move", "delete")


def choose_policy(agent: LocalAgent, tool_call: JsonObject, workspace: Path) -> tuple[ApprovalPolicy, str]:
    """Return the policy, and the cause to report if it is `deny`."""
    setting, policy = agent.get_approval_policy(str(tool_call.get("kind")))
    # Hooks and MCP servers in an agent's settings run commands, so such a write would bypass `execute`.
    if (
        policy == "caller"
        and setting in _WRITING_KINDS
        and not getattr(agent.approvals, setting)
        and agent.approvals.execute in ("deny", "operator")
        and any(_can_hold_settings(path, workspace) for path in _list_paths(tool_call))
    ):
        cause = f"its path can hold settings or hooks, and approvals.{setting} is not set"
        return agent.approvals.execute, cause
    return policy, f"approvals.{setting} is deny"


def _list_paths(tool_call: JsonObject) -> list[str]:
    """Return the paths of the call's locations and diffs."""
    lists = (value for key in ("locations", "content") if isinstance(value := tool_call.get(key), list))
    return [
        str(item["path"]) for items in lists for item in items if isinstance(item, dict) and "path" in item
    ]


def _can_hold_settings(path: str, workspace: Path) -> bool:
    """A path outside `workspace` starts with `..` when it is relative to it.

    With a file named HEAD, git can take a directory for a repository, and load its `config` and `hooks`.
    """
    relative_path = Path(os.path.relpath(workspace / path, workspace))
    return any(name.startswith((".", "~")) or name == "HEAD" for name in relative_path.parts)
