"""Authorizes a task's tool calls. The result is never more permissive than Claude Code's own decision.

A permission mode (auto, acceptEdits, bypassPermissions) applies to the user's prompts, so it grants a caller
no access. Only an allow rule or a permission dialog does.
"""

import os
import re
import shlex
from typing import NamedTuple

from bridge.backends.claude import shell
from bridge.backends.claude.scope import Location, TaskScope
from bridge.claude_code.records import PROJECT_CONFIG_DIRECTORY
from bridge.protocol.model import JsonObject

_WRITE_TOOLS = ("Write", "Edit", "NotebookEdit")
_SEARCH_TOOLS = ("Grep", "Glob")
_PATH_ARGUMENTS = ("file_path", "notebook_path", "filePath", "path")
_UNRESTRICTED_TOOLS = ("SubagentHandback", "ToolSearch", "TodoWrite", "WaitForMcpServers")
# These act on the user's conversation, which only an inline task is part of.
_INLINE_TOOLS = ("AskUserQuestion", "ExitPlanMode", "TaskCreate", "TaskGet", "TaskList", "TaskUpdate")
_GRANTABLE_TOOLS = re.compile(r"mcp__.+|\w+McpResource\w+|WebFetch|WebSearch|Skill|LSP")
# Any other type loads a prompt, and possibly memory, that the user wrote.
_BUILT_IN_AGENT_TYPES = ("general-purpose", "Explore", "Plan", "fork")
# Each can move an agent to another directory or process, where its tool calls are not checked.
_DETACHING_AGENT_ARGUMENTS = ("isolation", "cwd", "name", "team_name")
_MAX_SCRIPT_LENGTH = 100_000

_PRIVATE_PATH = "use Claude Code's own records, private files or another task's files"
_BACKGROUND = "leave work in the background, where it would outlive the task. Run it in the foreground"
_NEEDS_APPROVAL = "An A2A caller's task requests this, which needs the user's approval."
_SHELL_HINT = (
    f" With no rule it may run {', '.join(shell.READ_ONLY_PROGRAMS)} on project paths, "
    "with basic options and no cd, variables, unquoted globs or redirection."
)


class ToolCall(NamedTuple):
    tool: str
    arguments: JsonObject
    # The user's allow rule that matched, or "".
    rule: str
    is_inline: bool


class _ForbiddenError(Exception):
    """The message completes the sentence "An A2A task may not"."""


def check_tool_call(call: ToolCall, scope: TaskScope) -> JsonObject | None:
    """Return a `deny` or `ask` decision, or None to keep Claude Code's. Performs blocking I/O."""
    try:
        if _is_permitted(call, scope):
            return None
    except _ForbiddenError as error:
        return {"decision": "deny", "reason": f"An A2A task may not {error}."}
    return {"decision": "ask", "reason": _NEEDS_APPROVAL + (_SHELL_HINT if call.tool == "Bash" else "")}


def _is_permitted(call: ToolCall, scope: TaskScope) -> bool:
    tool, arguments = call.tool, call.arguments
    if tool == "Agent":
        if names := [name for name in _DETACHING_AGENT_ARGUMENTS if arguments.get(name)]:
            raise _ForbiddenError(f"start an agent with the argument {names[0]}")
        return arguments.get("subagent_type") in (None, *_BUILT_IN_AGENT_TYPES)
    if tool in ("Monitor", "Workflow") or arguments.get("run_in_background"):
        raise _ForbiddenError(_BACKGROUND)
    if tool == "Bash":
        return _is_script_permitted(arguments["command"], call.rule, scope)
    if tool in ("Read", *_WRITE_TOOLS, *_SEARCH_TOOLS):
        return _is_file_access_permitted(call, scope)
    if _GRANTABLE_TOOLS.fullmatch(tool):
        _locate_paths(_list_path_arguments(arguments), scope)
        return bool(call.rule)
    if tool in _UNRESTRICTED_TOOLS or (call.is_inline and tool in _INLINE_TOOLS):
        return True
    raise _ForbiddenError(f"use the tool {tool}")


def _is_file_access_permitted(call: ToolCall, scope: TaskScope) -> bool:
    paths = _list_path_arguments(call.arguments)
    if call.tool in _SEARCH_TOOLS:
        paths = [_trim_path(call.arguments.get("path", "")) or "."]
    if call.tool == "Glob":
        pattern = _trim_path(call.arguments["pattern"])
        if ".." in pattern:
            raise _ForbiddenError("use .. in a glob pattern")
        # Claude Code searches from the pattern's literal prefix, which may be an absolute path.
        paths = [os.path.join(paths[0], os.path.dirname(re.split(r"[*?[{]", pattern)[0]))]
    location = _locate_paths(paths, scope)
    if not paths or location is Location.OUTSIDE:
        raise _ForbiddenError("use files outside the project, its inbox and its outbox")
    if call.tool in _SEARCH_TOOLS and scope.is_directory(paths[0]):
        if scope.contains_private_directory(paths[0]):
            raise _ForbiddenError("search a directory that contains private files. Search a subdirectory")
        exclusions = [f"!{name}" for name in (*scope.excluded_names, PROJECT_CONFIG_DIRECTORY)]
        glob = call.arguments.get("glob", "")
        # Python and Claude Code split at different unprintable characters.
        has_exclusions = glob.isprintable() and glob.split()[-len(exclusions) :] == exclusions
        if call.tool == "Grep" and not has_exclusions:
            raise _ForbiddenError(
                f"search private files. End the glob argument with `{' '.join(exclusions)}`"
            )
    unrestricted = Location.TASK if call.tool in _WRITE_TOOLS else Location.PROJECT
    return location <= unrestricted or bool(call.rule)


def _is_script_permitted(script: str, rule: str, scope: TaskScope) -> bool:
    if len(script) > _MAX_SCRIPT_LENGTH:
        raise _ForbiddenError(f"run a command longer than {_MAX_SCRIPT_LENGTH} characters")
    commands = shell.parse_commands(script)
    if commands is None:
        words = [os.path.expandvars(word) for word in shell.split_words(script) if word != os.devnull]
        return _locate_paths(words, scope) < Location.OUTSIDE and rule == "Bash"
    # Claude Code reports one rule per script, and also allows the commands that it classifies as read-only.
    rule_prefix = re.split(r":?\*|\)$", rule.partition("(")[2])[0].strip()
    results = []
    for argv in commands:
        has_rule = bool(rule) and (len(commands) == 1 or " ".join(argv).startswith(rule_prefix))
        if argv[0] in shell.READ_ONLY_PROGRAMS and not shell.is_read_only(argv) and rule != "Bash":
            has_rule = False  # such as `grep -R`, which follows symlinks out of the project
        results.append(_is_command_permitted(argv, has_rule, scope))
    return all(results)


def _is_command_permitted(argv: list[str], has_rule: bool, scope: TaskScope) -> bool:
    program, *words = argv
    exclusions = [
        *(f"--exclude={name}" for name in scope.excluded_names),
        f"--exclude-dir={PROJECT_CONFIG_DIRECTORY}",
    ]
    # Of several --include and --exclude options that match a file, the last one decides.
    has_exclusions = program == "grep" and words[-len(exclusions) :] == exclusions and "--" not in words
    if has_exclusions:
        words = words[: -len(exclusions)]
    paths = [*words, *(word.partition("=")[2] for word in words if "=" in word)]
    is_recursive = program == "grep" and any(re.match(r"-\w*[rR]|--.*recurs", word) for word in words)
    directories = [path for path in words if scope.is_directory(path)]
    # With no path operand these read the working directory. A pattern is indistinguishable from a path here.
    is_recursive |= program == "find" and (not words or words[0].startswith(("-", "(", "!")))
    if is_recursive or (program == "ls" and not directories):
        directories.append(".")
    location = _locate_paths([*paths, *directories], scope)
    if program == "grep" and directories and not has_exclusions:
        raise _ForbiddenError(f"search private files. End the grep command with `{shlex.join(exclusions)}`")
    if location is Location.OUTSIDE or any(map(scope.contains_private_directory, directories)):
        return False
    return has_rule or (location <= Location.PROJECT and shell.is_read_only(argv))


def _list_path_arguments(arguments: JsonObject) -> list[str]:
    return [_trim_path(str(arguments[name])) for name in _PATH_ARGUMENTS if arguments.get(name)]


def _trim_path(path: str) -> str:
    """Claude Code trims paths, but not of the same characters as `str.strip`: U+FEFF is one difference."""
    path = path.strip(" ")
    if not (path[:1] + path[-1:]).isprintable():
        raise _ForbiddenError("use a path that starts or ends with an unprintable character")
    return path


def _locate_paths(paths: list[str], scope: TaskScope) -> Location:
    """Return the most restricted location among `paths`. Raises _ForbiddenError if that is PRIVATE."""
    location = max(map(scope.locate_path, set(paths)), default=Location.TASK)
    if location is Location.PRIVATE:
        raise _ForbiddenError(_PRIVATE_PATH)
    return location
