"""Converts the untrusted `filename` of a part to a name that cannot select a directory."""

import re

MAX_NAME_LENGTH = 100


def sanitize_filename(name: str) -> str:
    """Return the base name in letters, digits and `._-`, with no leading `.` or `-`. May be empty."""
    base = re.split(r"[/\\]", name)[-1]
    return re.sub(r"[^A-Za-z0-9._-]", "_", base)[-MAX_NAME_LENGTH:].lstrip(".-")
