"""Translates an entry of `local_agents` to Claude Code's flags and variables, and its tools to ACP's."""

import json
from pathlib import Path

from bridge.backends.local.sandbox import Directories
from bridge.claude_code.records import escape_rule_path
from bridge.config.snapshot import LocalAgent
from bridge.protocol.model import JsonObject

# Claude Code runs some tools without asking, so a tool is offered only if its kind's policy is not `deny`.
_TOOL_KINDS = {
    "Read": "read",
    "Grep": "search",
    "Glob": "search",
    "Edit": "edit",
    "Write": "edit",
    "NotebookEdit": "edit",
    "Agent": "think",
    "TodoWrite": "think",
    "Bash": "execute",
    "WebFetch": "fetch",
    "WebSearch": "fetch",
    "Skill": "other",
}
# The inbox and the outbox need these under any policy.
_FILE_TOOLS = ("Read", "Edit", "Write")
# With no rule, these search only readable paths. An allow rule with the bare name would permit every path.
_SEARCH_TOOLS = ("Grep", "Glob")
_PATH_FIELDS = ("file_path", "notebook_path", "path")
_TITLE_FIELDS = ("command", "url", "query", "pattern", *_PATH_FIELDS, "skill", "description")
MAX_TITLE_LENGTH = 500
_HEX_DIGITS = "0123456789abcdef"

_PROTOCOL_FLAGS = (
    *("--input-format=stream-json", "--output-format=stream-json"),
    *("--verbose", "--include-partial-messages"),
)
_ENVIRONMENT = {
    "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
    # A background task that ends after its prompt would start a turn that belongs to no task.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    "CLAUDE_CODE_DISABLE_CRON": "1",
    # Selects TodoWrite, which reports the whole plan in each call.
    "CLAUDE_CODE_ENABLE_TASKS": "0",
}
_UNSANDBOXED_ENVIRONMENT = {
    # Auto memory is stored per repository or directory, which conversations can share.
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    # The system prompt would describe any git repository that contains the working directory.
    "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",
}


def build_environment(agent: LocalAgent) -> dict[str, str]:
    return _ENVIRONMENT | (_UNSANDBOXED_ENVIRONMENT if agent.sandbox == "none" else {})


def build_flags(agent: LocalAgent, directories: Directories) -> list[str]:
    enabled_tools = {
        tool for tool, kind in _TOOL_KINDS.items() if agent.get_approval_policy(kind)[1] != "deny"
    }
    rule_tools = {rule.partition("(")[0] for rule in agent.allowed_tools}
    inbox, outbox = escape_rule_path(directories.inbox), escape_rule_path(directories.outbox)
    allow_rules = [
        *(f"Read(/{inbox}/**)", f"Read(/{outbox}/**)", f"Edit(/{outbox}/**)"),
        *(rule for rule in agent.allowed_tools if rule not in _SEARCH_TOOLS),
    ]
    # /proc has the environment, which includes the model key.
    deny_rules = ["Read(//proc/**)", *agent.denied_tools]
    flags = [*_PROTOCOL_FLAGS, f"--tools={','.join(sorted({*_FILE_TOOLS, *enabled_tools, *rule_tools}))}"]
    if agent.sandbox == "none":
        patterns = _list_private_patterns(directories.workspace.parent)
        deny_rules += [f"{tool}(/{pattern})" for pattern in patterns for tool in ("Read", "Edit")]
        # Claude Code would also load the settings and instructions of the workspace's parent directories.
        flags += ["--setting-sources=", "--strict-mcp-config"]
    else:
        flags.append("--setting-sources=user,project")
    if enabled_tools:
        flags += ["--permission-mode=default", "--permission-prompt-tool=stdio"]
    else:
        flags.append("--permission-mode=dontAsk")
    # Otherwise read-only commands run without asking. An `ask` rule would override the rules for Bash.
    if "Bash" in enabled_tools - rule_tools:
        flags += ["--settings", json.dumps({"permissions": {"ask": ["Bash"]}})]
    values = {
        "--allowedTools": ",".join(allow_rules),
        "--disallowedTools": ",".join(deny_rules),
        "--append-system-prompt": agent.instructions,
        "--model": agent.model,
    }
    return flags + [f"{flag}={value}" for flag, value in values.items() if value]


def can_outlive_prompt(tool: str) -> bool:
    """`allowed_tools` can add a tool such as Monitor, which starts a turn after its prompt has ended."""
    return tool not in _TOOL_KINDS and not tool.startswith("mcp__")


def describe_tool_call(call_id: str, name: str, arguments: JsonObject) -> JsonObject:
    """Return the call with ACP's fields."""
    kind = _TOOL_KINDS.get(name, "other")
    # An MCP tool's fields can mean anything.
    fields = arguments if name in _TOOL_KINDS else {}
    title = " ".join([name, *[str(fields[key]) for key in _TITLE_FIELDS if fields.get(key)][:1]])
    tool_call: JsonObject = {
        "toolCallId": call_id,
        "title": title if len(title) <= MAX_TITLE_LENGTH else f"{title[:MAX_TITLE_LENGTH]}…",
        "kind": kind,
        "status": "pending",
        "rawInput": arguments,
    }
    if locations := [{"path": fields[key]} for key in _PATH_FIELDS if key in fields]:
        tool_call["locations"] = locations
    return tool_call


def _list_private_patterns(root: Path) -> list[str]:
    """Match the record in `root`, and each sibling of `root`, since a rule cannot have an exception.

    A sibling that is being deleted has a name with other letters than hexadecimal digits.
    """
    parent, name = escape_rule_path(root.parent), root.name
    siblings = (
        f"{parent}/{name[:index]}[{_HEX_DIGITS.replace(digit, '')}g-z]*/**"
        for index, digit in enumerate(name)
    )
    return [f"{parent}/{name}/conversation.*", *siblings]
