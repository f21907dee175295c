"""Extracts text from messages and removes terminal control characters."""

import re
from collections.abc import Iterable

from bridge.protocol.answer import is_thought, merge_messages
from bridge.protocol.model import STATE_NAMES, Message, Part, TaskStatus

# The last two ranges are bidirectional controls, which reorder the displayed text.
_CONTROLS = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Matches complete escape sequences. A sequence split across chunks loses only its control characters.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|" + _CONTROLS.pattern)
MAX_LINE_LENGTH = 500


def printable(text: str) -> str:
    return _ESCAPES.sub("", text)


def escape_json_controls(encoded: bytes) -> str:
    """Decode `encoded` and replace the control characters that JSON permits with Unicode escapes."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", encoded.decode())


def format_single_line(text: str) -> str:
    line = " ".join(printable(text[: 2 * MAX_LINE_LENGTH]).split())
    return line if len(line) <= MAX_LINE_LENGTH else line[:MAX_LINE_LENGTH] + "..."


def text_of(parts: Iterable[Part]) -> str:
    """Concatenate the text of `parts` with no separator: an artifact's text parts are chunks.

    A part that is marked as the model's reasoning is omitted.
    """
    return "".join(part.text for part in parts if part.text and not is_thought(part))


def get_message_text(message: Message | None) -> str:
    return text_of(merge_messages([message])) if message else ""


def format_status_line(status: TaskStatus) -> str:
    detail = format_single_line(get_message_text(status.message))
    return STATE_NAMES[status.state] + (f": {detail}" if detail else "")
