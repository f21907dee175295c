"""Template filters. The script replaces the UTC text of a time with the viewer's local or relative time."""

from datetime import UTC, datetime
from urllib.parse import urlencode

from markupsafe import Markup
from msgspec import json

_DURATION_UNITS = (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000))
_SIZE_UNITS = (("MB", 10**6), ("kB", 10**3))


def format_duration(milliseconds: float) -> str:
    for unit, unit_ms in _DURATION_UNITS:
        if milliseconds >= unit_ms:
            return f"{milliseconds / unit_ms:.1f}".removesuffix(".0") + f"\N{NO-BREAK SPACE}{unit}"
    return f"{max(milliseconds, 0):.0f}\N{NO-BREAK SPACE}ms"


def format_size(byte_count: int) -> str:
    for unit, unit_bytes in _SIZE_UNITS:
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count} B"


def format_count(count: float, noun: str = "") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}" if noun else f"{count:,}"


def format_time(timestamp_ms: int, style: str = "relative") -> Markup:
    """`style` is `relative`, `local` or `clock`."""
    text = datetime.fromtimestamp(timestamp_ms / 1000, UTC).isoformat(timespec="milliseconds")
    return Markup(f'<time datetime="{text}" data-style="{style}">{text[:10]} {text[11:19]} UTC</time>')


def format_json(value: object, indent: int = 2) -> str:
    return json.format(json.encode(value), indent=indent).decode()


def format_visible_json(value: object) -> str:
    """Escape all but ASCII, so that no invisible, reordering or look-alike character can mislead."""
    return format_json(value).encode("ascii", "backslashreplace").decode()


def build_url(path: str, **parameters: object) -> str:
    """Empty `parameters` are omitted."""
    query = urlencode({name: value for name, value in parameters.items() if value}, safe="/:")
    return f"{path}?{query}" if query else path
