"""Validates names from tokens and certificates before they are used in logs, SQL and prompts."""

_MAX_NAME_LENGTH = 512


def sanitize_name(value: object) -> str:
    """Return `value` if it is a printable string of at most `_MAX_NAME_LENGTH` characters, else ""."""
    return value if isinstance(value, str) and len(value) <= _MAX_NAME_LENGTH and value.isprintable() else ""
