"""Renders a message's parts as prompt text. Binary and large parts become files, referenced by path."""

import os
from pathlib import Path

import msgspec

from bridge.protocol.filenames import sanitize_filename
from bridge.protocol.media_types import get_base_media_type
from bridge.protocol.model import Part
from bridge.task_files.outbox import MEDIA_TYPES

MAX_INLINE_PART_BYTES = 64 * 1024
# Many parts, each under the limit, would otherwise overflow the model's context.
MAX_INLINE_TOTAL_BYTES = 4 * MAX_INLINE_PART_BYTES


def render_parts(parts: list[Part], inbox: Path) -> str:
    """Return the prompt text for `parts`, and write non-inline parts to `inbox`. Performs blocking I/O."""
    sections = []
    remaining_bytes = MAX_INLINE_TOTAL_BYTES
    for part_number, part in enumerate(parts, 1):
        kind, suffix, content = _encode_part(part)
        if part.raw is None and len(content) <= min(remaining_bytes, MAX_INLINE_PART_BYTES):
            remaining_bytes -= len(content)
            label = "" if kind == "text" else f"[part {part_number}: {kind}]\n"
            sections.append(label + content.decode())
            continue
        path = inbox / f"part-{part_number}{suffix}"
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o400)) as file:
            file.write(content)
        sections.append(f"[part {part_number}: {kind}, {_format_size(len(content))}, in {path}]")
    return "\n\n".join(sections)


def _encode_part(part: Part) -> tuple[str, str, bytes]:
    if part.text is not None:
        return "text", ".txt", part.text.encode()
    if part.url is not None:
        return "url", ".txt", part.url.encode()  # not fetched: the agent may fetch it, subject to permissions
    if part.raw is not None:
        name = sanitize_filename(part.filename)
        return "bytes", f"-{name}" if name else _get_suffix(part.media_type), part.raw
    return "data", ".json", msgspec.json.encode(part.data)


def _get_suffix(media_type: str) -> str:
    """Return the file suffix for `media_type`. Agents' tools detect images and PDFs by suffix."""
    return next(
        (suffix for suffix, known in MEDIA_TYPES.items() if known == get_base_media_type(media_type)), ".bin"
    )


def _format_size(size: int) -> str:
    if size < 1024:
        return f"{size} B"
    return f"{size / 1024:.1f} KiB" if size < 1024**2 else f"{size / 1024**2:.1f} MiB"
