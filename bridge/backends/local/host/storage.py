"""A conversation's files: the agent's HOME and workspace, and a record that the agent cannot reach.

Everything here performs blocking I/O and can raise OSError.
"""

import errno
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from bridge.backends.local.host.repository import clone_repository
from bridge.backends.local.sandbox import Directories
from bridge.config.snapshot import LocalAgent
from bridge.protocol.model import Part
from bridge.task_files.inbox import render_parts
from bridge.task_files.outbox import OutboxContents, collect_artifacts

CONVERSATIONS_NAME = "conversations"
# A conversation, or one whose deletion was interrupted. Other names are probes and temporary directories.
_ROOT_NAME_PATTERN = re.compile(r"[0-9a-f]{32}|expired-.*")
_RECORD_NAME = "conversation.json"
_DISCARDED_NAME = "discarded"


class Record(msgspec.Struct):
    """Stored as JSON, so its field names must not change."""

    session_id: str = ""
    # The session's cumulative cost, as the agent last reported it.
    cost: float = 0


class ConversationFiles:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.directories = Directories(root / "home", root / "workspace")

    def load_record(self, agent: LocalAgent) -> Record:
        """Create the directories from the templates of `agent`, unless they exist.

        Call it only while the conversation has no process.
        """
        if (discarded := self._root / _DISCARDED_NAME).exists():
            remove_paths([discarded], self._root)
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self._root / _RECORD_NAME).read_bytes(), type=Record)
        # The record is written last, so these are the remains of an interrupted copy.
        remove_paths([self._root] if self._root.exists() else [], self._root.parent)
        templates = agent.home_template, agent.workspace_template
        for directory, template in zip(self.directories, templates, strict=True):
            directory.mkdir(mode=0o700, parents=True)
            if template:
                shutil.copytree(template, directory, symlinks=True, dirs_exist_ok=True)
                directory.chmod(0o700)
        if agent.workspace_repository:
            clone_repository(agent.workspace_repository, self.directories.workspace)
        for directory in (self.directories.inbox, self.directories.outbox):
            if directory.is_symlink():  # from the template; bubblewrap would mount its target
                directory.unlink()
            directory.mkdir(exist_ok=True)
        self.save_record(record := Record())
        return record

    def import_session(self, agent: LocalAgent, session_id: str) -> None:
        """Make the conversation continue `session_id`, unless it already has a session."""
        if not self.load_record(agent).session_id:
            self.save_record(Record(session_id))

    def has_record(self) -> bool:
        return (self._root / _RECORD_NAME).exists()

    def save_record(self, record: Record) -> None:
        write_json(self._root / _RECORD_NAME, record)

    def delete_record(self) -> None:
        (self._root / _RECORD_NAME).unlink()

    def prepare_request(self, parts: list[Part], prompt_id: str) -> str:
        """Empty the outbox, write the files of `parts` to the inbox, and return the text for the agent."""
        inbox, outbox = self.directories.inbox, self.directories.outbox
        for directory in (inbox, outbox):
            if directory.resolve() != directory:  # possible only without bubblewrap
                raise OSError(errno.ELOOP, f"{directory.name} was replaced with a link")
        self._empty_outbox(prompt_id)
        (inbox / prompt_id).mkdir()
        text = render_parts(parts, inbox / prompt_id)
        with suppress(OSError):
            (inbox / prompt_id).rmdir()  # succeeds if no part became a file
        return text

    def collect_files(self, agent: LocalAgent) -> OutboxContents:
        return collect_artifacts(self.directories.outbox, agent)

    def _empty_outbox(self, prompt_id: str) -> None:
        """Directories are only moved, since a running agent could put a link in one during its removal."""
        for path in self.directories.outbox.iterdir():
            try:
                path.unlink(missing_ok=True)
            except IsADirectoryError:
                destination = self._root / _DISCARDED_NAME / prompt_id
                destination.mkdir(parents=True, exist_ok=True)
                _move_path(path, destination)


def write_json(path: Path, value: object) -> None:
    """Replace the file atomically."""
    temp_path = path.with_suffix(".tmp")
    with temp_path.open("wb") as file:
        file.write(msgspec.json.encode(value))
        file.flush()
        os.fsync(file.fileno())
    temp_path.replace(path)


def load_host_id(directory: Path) -> str:
    """Return the id that is stored in the host's `directory`, after creating it if necessary."""
    if not (path := directory / "host-id.json").exists():
        write_json(path, secrets.token_hex(4))
    return msgspec.json.decode(path.read_bytes(), type=str)


def is_expired(root: Path, max_age: float) -> bool:
    """Replacing a conversation's record updates the modification time of its directory, `root`."""
    with suppress(FileNotFoundError):
        return root.stat().st_mtime < time.time() - max_age
    return False


def read_version(root: Path) -> int | None:
    """Return the modification time of `root` in nanoseconds, or None if it does not exist."""
    with suppress(FileNotFoundError):
        return root.stat().st_mtime_ns
    return None


def read_versions(conversations_directory: Path) -> dict[str, int]:
    return {
        root.name: version
        for root in conversations_directory.iterdir()
        if _ROOT_NAME_PATTERN.fullmatch(root.name) and (version := read_version(root)) is not None
    }


def remove_paths(paths: Iterable[Path], temp_parent: Path) -> None:
    """Unlike `shutil.rmtree`, this also removes read-only directories, such as Go's module cache.

    No process may be able to change `paths`, because that removal follows links in parent directories.
    """
    if listed_paths := list(paths):
        with tempfile.TemporaryDirectory(dir=temp_parent) as temp_directory:
            for path in listed_paths:
                _move_path(path, Path(temp_directory))


def _move_path(path: Path, destination_directory: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        path.chmod(0o700, follow_symlinks=False)  # a read-only directory cannot be moved
    path.rename(destination_directory / path.name)
