"""Serializes an overlay as JSON, in the format of the Go bridge's admin-overlay.json."""

import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from bridge.config.errors import ConfigError
from bridge.config.overlay import Overlay, parse_push

FILE_NAME = "admin-overlay.json"

_DURATIONS = ("uat_cache_ttl", "send_message_timeout", "sse_keepalive")
# The Go bridge's format lacks these fields of a project, so they are written only if set.
_POOL_FIELDS = ("pools", "pools_only")
# The Go bridge omits the zero value of a pushed key.
_OMITTED_VALUES = {"projects_json": [], "rate_limit_enabled": False, "rate_limit_burst": 0}


def encode_overlay(overlay: Overlay, *, with_key_hash: bool) -> str:
    document: dict[str, Any] = {"present_keys": sorted(overlay.values)}
    for key, value in overlay.values.items():
        if value != "":
            document[_get_field_name(key)] = _format_duration(value) if key in _DURATIONS else value
    if projects := document.get("projects"):
        document["projects"] = [
            {name: value for name, value in project.items() if value or name not in _POOL_FIELDS}
            for project in msgspec.to_builtins(projects)
        ]
    if with_key_hash:
        document["api_key_sha256"] = overlay.api_key_sha256
    return msgspec.json.format(msgspec.json.encode(document, order="deterministic")).decode() + "\n"


def decode_overlay(text: str) -> Overlay:
    """Raises ConfigError."""
    try:
        document = msgspec.json.decode(text, type=dict[str, Any])
        present_keys = msgspec.convert(document.get("present_keys") or [], list[str])
        digest = msgspec.convert(document.get("api_key_sha256"), str | None)
    except (ValueError, RecursionError) as error:
        raise ConfigError(FILE_NAME, f"is damaged: {error}") from None
    pushed = {}
    for key in present_keys:
        value = document.get(_get_field_name(key))
        value = _OMITTED_VALUES.get(key, "") if value is None else value
        pushed[key] = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    pushed.pop("api_key", None)
    return Overlay(parse_push(pushed, Overlay()).values, digest)


def read_overlay(path: Path) -> Overlay:
    """A missing file is an empty overlay. Raises ConfigError."""
    try:
        return decode_overlay(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return Overlay()
    except (OSError, UnicodeError) as error:
        raise ConfigError(FILE_NAME, f"cannot be read: {error}") from None


def write_overlay(path: Path, overlay: Overlay) -> None:
    """Write `overlay` to `path` atomically. This function blocks, so call it in a thread."""
    descriptor, temp_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(encode_overlay(overlay, with_key_hash=False))
            file.flush()
            os.fsync(descriptor)
        os.replace(temp_path, path)
    finally:
        Path(temp_path).unlink(missing_ok=True)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)


def _get_field_name(key: str) -> str:
    return key.removesuffix("_json")


def _format_duration(seconds: float) -> str:
    return f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"
