"""Builds the entry of `local_agents` that the flags of the `claude` command describe."""

import os
from collections.abc import Sequence
from pathlib import Path

from bridge.backends.claude.options import ServerOptions
from bridge.backends.claude.settings import AGENT, DATABASE
from bridge.backends.local.sandbox import ENTER_DIRECTORIES
from bridge.claude_code.records import PRIVATE_NAMES, escape_rule_path, list_private_paths
from bridge.config.local_agents import find_claude_program
from bridge.config.snapshot import LocalAgent

# Its name differs from the database's, since a deny rule covers every file whose name starts with that.
HOST_DIRECTORY = "agents"
_DEFAULT_PROCESS_COUNT = 4


def build_service_agent(
    options: ServerOptions,
    state_directory: Path,
    working_directory: Path | None,
    allow_rules: tuple[str, ...],
    model: str,
    key_paths: Sequence[Path],
) -> LocalAgent:
    """Claude runs with this account's HOME and environment, and only its permission rules confine it."""
    home = Path.home()
    state_pattern = escape_rule_path(state_directory)
    denied_patterns = [
        *(f"{state_pattern}/{DATABASE}*", f"{state_pattern}/{HOST_DIRECTORY}/*.*"),
        *map(escape_rule_path, (*key_paths, *list_private_paths())),
        *(f"/**/{name}" for name in PRIVATE_NAMES),
    ]
    if working_directory and home.resolve().is_relative_to(working_directory):
        denied_patterns.append(f"{escape_rule_path(home.resolve())}/.*")
    return LocalAgent(
        name=AGENT.slug,
        driver="claude",
        command=(*ENTER_DIRECTORIES, str(home), str(working_directory or "."), find_claude_program()),
        # With CLAUDECODE, Claude Code would behave as the child of another session.
        env={name: value for name, value in os.environ.items() if name != "CLAUDECODE"},
        sandbox="none",
        model=model,
        allowed_tools=allow_rules,
        denied_tools=tuple(f"{tool}(/{each})" for each in denied_patterns for tool in ("Read", "Edit")),
        # Each context has its own slot, so this limits only the idle processes.
        max_processes=options.max_concurrent_tasks or _DEFAULT_PROCESS_COUNT,
        outbox_max_files=options.outbox_max_files,
        outbox_max_file_mib=options.outbox_max_file_mib,
        outbox_max_total_mib=options.outbox_max_total_mib,
    )
