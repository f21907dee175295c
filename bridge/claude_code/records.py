"""The paths at which Claude Code stores the user's transcripts, memory, settings and credentials."""

import os
import re
import tempfile
from pathlib import Path

PROJECT_CONFIG_DIRECTORY = ".claude"
PRIVATE_MEMORY_FILE = "CLAUDE.local.md"
# Private in any directory of a project. All but the first are in PROJECT_CONFIG_DIRECTORY.
PRIVATE_NAMES = (PRIVATE_MEMORY_FILE, "settings.local.json", "agent-memory-local")


def escape_rule_path(path: Path) -> str:
    """Return a pattern for a permission rule. A wildcard replaces each character of a rule's syntax."""
    return re.sub(r"[][()*\\]", "?", str(path))


def get_config_directory() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude").resolve()


def list_record_directories() -> list[Path]:
    temp_root = os.environ.get("CLAUDE_CODE_TMPDIR") or tempfile.gettempdir()
    directories = (
        get_config_directory() / "projects",
        *(Path(root, f"claude-{os.getuid()}") for root in (temp_root, "/tmp")),
    )
    return [directory.resolve() for directory in directories]


def list_private_paths() -> list[Path]:
    """Return the resolved files and directories that no caller may read or write."""
    default_paths = [(Path.home() / name).resolve() for name in (".claude", ".claude.json")]
    # /proc exposes each process's environment, which includes the model API key.
    return [get_config_directory(), *default_paths, *list_record_directories(), Path("/proc")]
