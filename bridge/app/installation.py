"""Writes the settings and keys of a new installation."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from bridge.backends.hub.signing_key import load_signing_key
from bridge.config.loader import DEFAULT_PATH, load_config
from bridge.config.missing_settings import list_missing_settings
from bridge.config.snapshot import Hub
from bridge.store.cipher import KEY_BYTES, encode_key

# The systemd unit loads credentials of the same names.
API_KEY, SIGNING_KEY, STATE_KEY = "api-key", "signing-key", "state-key"

_HEADER = "# A file name with no directory is a systemd credential, or a file in this file's directory.\n"


class _IndentingDumper(yaml.SafeDumper):
    """Indents a list under its key as the manual does, so that its examples can be pasted into the file."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def write_installation(
    config: Path, document: dict[str, Any], signing_key: str, report: Callable[[str], None]
) -> list[str]:
    """Write `document` to `config` and the keys beside it, and return the settings that are still missing.

    `signing_key` is the path of the Hub's key, to copy. `report` receives one line for each file.
    """
    directory = config.parent
    keys = {API_KEY: _generate_api_key()}
    if hub_key := load_signing_key(Hub(signing_key=signing_key)):
        keys[SIGNING_KEY] = encode_key(hub_key)
    if hub_key or os.path.exists(directory / SIGNING_KEY):
        document["hub"]["signing_key"] = SIGNING_KEY
    # Reuse the key of an existing database, whose secrets are encrypted with it.
    existing_key_path = Path(f"{document['state']['database']}.key")
    keys[STATE_KEY] = (
        existing_key_path.read_text() if existing_key_path.exists() else encode_key(os.urandom(KEY_BYTES))
    )
    text = _HEADER + yaml.dump(document, Dumper=_IndentingDumper, sort_keys=False, allow_unicode=True)
    missing_settings = _validate_config(text, keys[API_KEY])
    directory.mkdir(parents=True, exist_ok=True)
    for name, key in keys.items():
        _write_new_file(directory / name, key, 0o600, report)
    _write_new_file(config, text, 0o644, report)
    return missing_settings


def ensure_api_key_file(directory: Path) -> Path:
    """Return the path of the API key in `directory`, after generating it if there is none."""
    _write_new_file(directory / API_KEY, _generate_api_key(), 0o600, lambda _: None)
    return directory / API_KEY


def _generate_api_key() -> str:
    return secrets.token_urlsafe(KEY_BYTES) + "\n"


def _validate_config(text: str, api_key: str) -> list[str]:
    """Validate the YAML `text` in a temporary directory, and return its missing settings."""
    with TemporaryDirectory() as temp_directory:
        Path(temp_directory, API_KEY).write_text(api_key)
        Path(temp_directory, DEFAULT_PATH).write_text(text, "utf-8")
        return list_missing_settings(load_config(Path(temp_directory, DEFAULT_PATH), {}).snapshot)


def _write_new_file(path: Path, text: str, mode: int, report: Callable[[str], None]) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        report(f"Kept  {path}")
    else:
        report(f"Wrote {path}")
