"""The allow-list of paths for a task in an open session: the project, and the task's inbox and outbox."""

import os
from enum import IntEnum, auto
from pathlib import Path

from bridge.backends.claude.temp_directories import get_temp_root, is_in_temp_directory
from bridge.claude_code.records import (
    PRIVATE_MEMORY_FILE,
    PRIVATE_NAMES,
    PROJECT_CONFIG_DIRECTORY,
    list_private_paths,
)

# Comparing paths takes time quadratic in their depth.
_MAX_PATH_DEPTH = 100


class Location(IntEnum):
    """Ordered from the least restricted to the most."""

    TASK = auto()
    PROJECT = auto()
    # In a project that contains the home directory, and so holds more than one project's files.
    HOME = auto()
    OUTSIDE = auto()
    PRIVATE = auto()


class TaskScope:
    """The constructor and the methods perform blocking I/O."""

    def __init__(
        self, project: str, cwd: str, task_directories: tuple[Path, ...], key_files: tuple[str, ...]
    ) -> None:
        self._project = Path(project).resolve()
        self._cwd = cwd
        self._home = Path.home().resolve()
        self._task_directories = task_directories
        key_paths = [Path(os.path.expanduser(name)).resolve() for name in key_files]
        self._private_paths = [_fold_case(path) for path in (*list_private_paths(), *key_paths)]
        self._key_paths = [_fold_case(path) for path in key_paths]
        # A recursive search must exclude these names, and PROJECT_CONFIG_DIRECTORY.
        self.excluded_names = [
            PRIVATE_MEMORY_FILE,
            *(path.name for path in key_paths if path.is_relative_to(self._project)),
        ]

    def locate_path(self, name: str) -> Location:
        if not _is_resolvable(name):
            return Location.OUTSIDE
        if _has_private_name(Path(name)):
            return Location.PRIVATE
        return max(map(self._locate_resolved_path, self._resolve_path(name)))

    def is_directory(self, name: str) -> bool:
        return _is_resolvable(name) and any(map(os.path.isdir, self._resolve_path(name)))

    def contains_private_directory(self, name: str) -> bool:
        """Whether a recursive read of `name` would reach private files that `excluded_names` misses."""
        directories = {*self._private_paths, _fold_case(get_temp_root())}.difference(self._key_paths)
        return any(
            path.name == PROJECT_CONFIG_DIRECTORY or any(each.is_relative_to(path) for each in directories)
            for path in map(_fold_case, self._resolve_path(name))
        )

    def _resolve_path(self, name: str) -> set[Path]:
        """The kernel applies `..` after following a symlink, and Claude Code's file tools before."""
        expanded = os.path.expanduser(name)
        paths = {os.path.join(self._cwd, each) for each in (name, expanded)}
        return {Path(os.path.realpath(each)) for path in paths for each in (path, os.path.normpath(path))}

    def _locate_resolved_path(self, path: Path) -> Location:
        if any(map(path.is_relative_to, self._task_directories)):
            return Location.TASK
        folded = _fold_case(path)
        if is_in_temp_directory(folded) or is_in_temp_directory(path) or _has_private_name(path):
            return Location.PRIVATE
        if any(map(folded.is_relative_to, self._private_paths)):
            return Location.PRIVATE
        if not path.is_relative_to(self._project):
            return Location.OUTSIDE
        if not self._home.is_relative_to(self._project):
            return Location.PROJECT
        is_dotfile = str(folded).startswith(os.path.join(_fold_case(self._home), "."))
        return Location.PRIVATE if is_dotfile else Location.HOME


def _is_resolvable(name: str) -> bool:
    return "\0" not in name and name.count("/") <= _MAX_PATH_DEPTH


def _has_private_name(path: Path) -> bool:
    return any(name.casefold() in _fold_case(path).parts for name in PRIVATE_NAMES)


def _fold_case(path: Path) -> Path:
    """On a case-insensitive file system, such as macOS's, realpath keeps the caller's spelling."""
    return Path(str(path).casefold())
