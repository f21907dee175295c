"""Private temporary directories, which contain callers' data and must be deleted after use."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Literal, get_args

DirectoryKind = Literal["inbox", "outbox", "state"]
# Created after the directory is locked. A marker in an unlocked directory means that its process has exited.
_MARKER_FILE = ".in-use"


def get_temp_root() -> Path:
    """Return the resolved path: Claude Code's permission rules do not follow symlinks (macOS's /var)."""
    return Path(gettempdir()).resolve()


def build_permission_rules() -> tuple[str, str]:
    """Return the allow rules that let Claude read every task's inbox and edit every task's outbox."""
    directory = get_temp_root()
    return f"Read(/{directory / _get_prefix('inbox')}*/**)", f"Edit(/{directory / _get_prefix('outbox')}*/**)"


def is_in_temp_directory(path: Path) -> bool:
    """Whether the resolved `path` is in an inbox, outbox or state directory of any session."""
    temp_root = get_temp_root()
    return str(path).startswith(tuple(str(temp_root / _get_prefix(kind)) for kind in get_args(DirectoryKind)))


def remove_abandoned_directories() -> None:
    """Delete the current user's directories that have a marker file and are not locked."""
    for kind in get_args(DirectoryKind):
        for marker in get_temp_root().glob(f"{_get_prefix(kind)}*/{_MARKER_FILE}"):
            with suppress(OSError), _lock_directory(marker.parent):
                if marker.parent.stat().st_uid == os.getuid():
                    shutil.rmtree(marker.parent)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _get_prefix(kind: DirectoryKind) -> str:
    return f"a2a-{kind}-"


class TempDirectories:
    def __init__(self) -> None:
        self._directories: set[TemporaryDirectory[str]] = set()

    @contextmanager
    def create_directory(self, kind: DirectoryKind) -> Iterator[Path]:
        directory = TemporaryDirectory(
            prefix=_get_prefix(kind), dir=get_temp_root(), ignore_cleanup_errors=True
        )
        self._directories.add(directory)
        path = Path(directory.name)
        try:
            with _lock_directory(path):
                (path / _MARKER_FILE).touch()
                yield path
        finally:
            directory.cleanup()
            self._directories.remove(directory)

    def remove_all(self) -> None:
        """Delete all open directories immediately. Call it when the process is about to be killed."""
        for directory in list(self._directories):
            directory.cleanup()
