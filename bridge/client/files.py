"""Converts between files and parts. An untrusted file name never selects a directory or overwrites."""

import itertools
import mimetypes
import os
from pathlib import Path

from bridge.client.errors import BadInput
from bridge.protocol.filenames import sanitize_filename
from bridge.protocol.media_types import BINARY_MEDIA_TYPE
from bridge.protocol.model import Part

MAX_FILE_BYTES = 96 * 1024 * 1024


def file_part(path: Path) -> Part:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise BadInput(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    media_type, compression = mimetypes.guess_type(path.name)
    if media_type is None or compression:
        media_type = BINARY_MEDIA_TYPE
    return Part(raw=content, filename=os.fsencode(path.name).decode(errors="replace"), media_type=media_type)


def save_file(directory: Path, part: Part, fallback_name: str = "") -> Path:
    """Write `part.raw` to an unused name in `directory`. An existing identical file is reused."""
    content = part.raw or b""
    name = Path(sanitize_filename(part.filename) or sanitize_filename(fallback_name) or "file")
    suffix = name.suffix or ("" if part.filename else mimetypes.guess_extension(part.media_type) or "")
    numbers = itertools.count(2)
    path = directory / f"{name.stem}{suffix}"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        while not _has_content(path, content):
            try:
                _create_file(path, content)
                break
            except FileExistsError:
                path = directory / f"{name.stem}-{next(numbers)}{suffix}"
    except OSError as error:
        raise BadInput(f"Cannot save {path}: {error.strerror}") from None
    return path


def _create_file(path: Path, content: bytes) -> None:
    file = path.open("xb")
    try:
        with file:
            file.write(content)
    except OSError:
        path.unlink()  # do not leave a truncated file
        raise


def _has_content(path: Path, content: bytes) -> bool:
    is_regular_file = path.is_file() and not path.is_symlink()
    return is_regular_file and path.stat().st_size == len(content) and path.read_bytes() == content
