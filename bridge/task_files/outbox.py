"""Converts the files that an agent wrote to a task's outbox into artifacts."""

import os
import stat
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from bridge.config.snapshot import MIB
from bridge.protocol.errors import InvalidAgentResponse
from bridge.protocol.media_types import BINARY_MEDIA_TYPE
from bridge.protocol.model import ANSWER_ARTIFACT_NAME, JsonObject, Part

# A fixed table, since the card lists these types and `mimetypes` is platform-dependent.
MEDIA_TYPES = {
    ".txt": "text/plain",
    ".json": "application/json",
    ".md": "text/markdown",
    ".csv": "text/csv",
    ".html": "text/html",
    ".xml": "application/xml",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
    ".pdf": "application/pdf",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".png": "image/png",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
    ".mp3": "audio/mpeg",
    ".wav": "audio/wav",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
    ".srt": "application/x-subrip",
    ".vtt": "text/vtt",
    ".tar": "application/x-tar",
    ".gz": "application/gzip",
    ".zip": "application/zip",
}
OUTPUT_MODES = (*dict.fromkeys(MEDIA_TYPES.values()), BINARY_MEDIA_TYPE)

# Never follow a symlink or block on a FIFO.
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


class OutboxLimits(Protocol):
    @property
    def outbox_max_files(self) -> int: ...

    @property
    def outbox_max_file_mib(self) -> int: ...

    @property
    def outbox_max_total_mib(self) -> int: ...


class OutboxContents(NamedTuple):
    # The name and content of each artifact.
    artifacts: list[tuple[str, Part]]
    # Why the first omitted entry was omitted, or "". The task then fails, and keeps `artifacts`.
    error: str


def list_card_limits(limits: OutboxLimits) -> tuple[tuple[str, int], ...]:
    return (
        ("outboxMaxFiles", limits.outbox_max_files),
        ("outboxMaxFileBytes", limits.outbox_max_file_mib * MIB),
        ("outboxMaxTotalBytes", limits.outbox_max_total_mib * MIB),
    )


def collect_artifacts(outbox: Path, options: OutboxLimits) -> OutboxContents:
    """Read the files in `outbox`, up to the limits in `options`. Performs blocking I/O."""
    if outbox.resolve() != outbox or not outbox.is_dir():
        return OutboxContents([], _build_error("was removed or replaced").message)
    paths = sorted(outbox.iterdir())
    files: list[tuple[Path, bytes]] = []
    errors = []
    total_bytes = 0
    for path in paths:
        if len(files) == options.outbox_max_files:
            errors.append(
                _build_error(f"holds {len(paths)} files, and outboxMaxFiles is {options.outbox_max_files}")
            )
            break
        try:
            content = _read_file(path, options.outbox_max_file_mib)
        except InvalidAgentResponse as error:
            errors.append(error)
            continue
        if total_bytes + len(content) > options.outbox_max_total_mib * MIB:
            errors.append(
                _build_error(f"holds more than outboxMaxTotalMiB, which is {options.outbox_max_total_mib}")
            )
            break
        total_bytes += len(content)
        files.append((_sanitize_name(path.name), content))
    names = _choose_artifact_names([path for path, _ in files])
    artifacts = [(name, _build_part(*file)) for name, file in zip(names, files, strict=True)]
    return OutboxContents(artifacts, errors[0].message if errors else "")


def _sanitize_name(name: str) -> Path:
    """Replace control characters, undecodable bytes and the Windows path separator."""
    return Path("".join(char if char.isprintable() and char != "\\" else "_" for char in name))


def _choose_artifact_names(paths: list[Path]) -> list[str]:
    """Return a unique name for each path: its stem, else its whole name, else that name with a number."""
    counts = Counter([ANSWER_ARTIFACT_NAME, *(name for path in paths for name in {path.stem, path.name})])
    names = [ANSWER_ARTIFACT_NAME]
    for path in paths:
        name = base_name = path.stem if counts[path.stem] == 1 else path.name
        number = 1
        while name in names:
            number += 1
            name = f"{base_name} ({number})"
        names.append(name)
    return names[1:]


def _read_file(path: Path, max_mib: int) -> bytes:
    file_type_error = _build_error(
        f"holds {path.name!r}, which is a link, a directory or a special file, not a plain file"
    )
    if not stat.S_ISREG(path.lstat().st_mode):
        raise file_type_error
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _OPEN_FLAGS)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
                raise file_type_error
            if status.st_size > max_mib * MIB:
                raise _build_error(f"holds {path.name!r}, which is over outboxMaxFileMiB, {max_mib}")
            return file.read(status.st_size)
    except OSError as error:
        raise _build_error(f"holds {path.name!r}, which cannot be read: {error.strerror}") from None


def _build_part(path: Path, content: bytes) -> Part:
    suffix = path.suffix.lower()
    if suffix == ".json":
        # An array, or JSON with comments, is sent as bytes: an A2A 0.3 data part holds only an object.
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            data = msgspec.json.decode(content.decode("utf-8-sig"), type=JsonObject)
            return Part(data=data, media_type=MEDIA_TYPES[suffix])
    return Part(raw=content, filename=path.name, media_type=MEDIA_TYPES.get(suffix, BINARY_MEDIA_TYPE))


def _build_error(detail: str) -> InvalidAgentResponse:
    return InvalidAgentResponse(f"The task's outbox {detail}")
