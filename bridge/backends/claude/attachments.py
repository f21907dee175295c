"""Filters the messages that Claude Code adds to a subagent's context, which include the user's memory."""

import re

from bridge.backends.claude.scope import Location, TaskScope
from bridge.protocol.model import JsonObject

# An allow-list, since each Claude Code release adds types.
_PUBLIC_TYPES = re.compile(
    r"environment|model|date|date_change|deferred_tools_delta|mcp_instructions_delta"
    r"|queued_command|todo_reminder|read_truncation_notice|(auto|plan)_mode\w*"
)
_NESTED_MEMORY_PATH = re.compile(r"Contents of (/.*):\n")


def filter_attachment(attachment: JsonObject, scope: TaskScope) -> str | None:
    """Return the text for a task's agent, or None to omit `attachment`. Performs blocking I/O."""
    text: str = attachment["text"]
    if attachment["origin"]["kind"] == "plugin":
        # A tool result's context, which carries the report of an agent that the task started.
        return text if attachment["origin"]["event"].startswith("tool.") else None
    if attachment["type"] == "instructions":
        files = [file for file in attachment["instructionFiles"] if _is_shared_file(file, scope)]
        return (
            "\n\n".join(f"Instructions from {file['path']}:\n\n{file['content']}" for file in files) or None
        )
    if attachment["type"] == "nested_memory":
        match = _NESTED_MEMORY_PATH.match(text)
        return text if match and scope.locate_path(match[1]) is Location.PROJECT else None
    return text if _PUBLIC_TYPES.fullmatch(attachment["type"]) else None


def _is_shared_file(file: JsonObject, scope: TaskScope) -> bool:
    """A `project` file can be an import from, or a symlink to, a path outside the project."""
    if file["kind"] == "project":
        return scope.locate_path(file["path"]) is Location.PROJECT
    return bool(file["kind"] == "managed")
