"""Formats tables and times for a terminal."""

import time
from collections.abc import Iterable, Sequence
from datetime import datetime


def escape_text(text: str) -> str:
    """Make control characters visible, so that a caller's text cannot move the cursor or add a line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty_text: str = "") -> str:
    """Omit the heading line if `headings` is empty. Return `empty_text` if `rows` is."""
    cells = [["-" if value in (None, "") else escape_text(str(value)) for value in row] for row in rows]
    if not cells:
        return empty_text
    if headings:
        cells.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def join_sections(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))


def format_time(time_ms: int | None) -> str:
    return "" if time_ms is None else f"{datetime.fromtimestamp(time_ms / 1000):%Y-%m-%d %H:%M:%S}"


def format_duration(duration_ms: float) -> str:
    for unit, unit_ms in (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000)):
        if duration_ms >= unit_ms:
            return f"{duration_ms / unit_ms:.1f}{unit}"
    return f"{max(duration_ms, 0):.0f}ms"


def format_interval(started_at: int | None, ended_at: int | None = None) -> str:
    """Without `ended_at`, return the time since `started_at`."""
    return "" if started_at is None else format_duration((ended_at or time.time() * 1000) - started_at)
