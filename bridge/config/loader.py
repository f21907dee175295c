"""Builds the operator's snapshot from the YAML file, the environment and secret files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import inspect, structs

from bridge.config import go_bridge
from bridge.config.checks import validate_snapshot
from bridge.config.document import read_document
from bridge.config.errors import ConfigError
from bridge.config.key_digests import compute_key_sha256
from bridge.config.local_agents import check_local_agents, resolve_agent_paths
from bridge.config.paths import get_setting, replace_settings
from bridge.config.snapshot import Snapshot
from bridge.config.values import Converter, find_credential_path

DEFAULT_PATH = "scion-a2a-bridge.yaml"


class Bootstrap(NamedTuple):
    snapshot: Snapshot
    warnings: list[str]
    # The parsed YAML, which shows the settings that were set explicitly.
    document: Any = None


def load_config(
    path: str | Path | None, environ: Mapping[str, str] = os.environ, *, standalone: bool = False
) -> Bootstrap:
    """Raises ConfigError. An incomplete file loads; `list_missing_settings` reports what is unset.

    If `path` is None, the settings are read from `environ`.
    """
    file = None if path is None else Path(os.path.expanduser(path))
    document = read_document(file) if file else go_bridge.build_standalone_document(environ)
    return build_bootstrap(document, environ, file, standalone=standalone)


def build_bootstrap(
    document: Any, environ: Mapping[str, str], file: Path | None = None, *, standalone: bool = False
) -> Bootstrap:
    """Convert and validate `document`, which was read from `file` if that is set. Raises ConfigError."""
    converter = Converter(environ, file.parent if file else None)
    warnings = converter.warnings
    warnings += go_bridge.list_unused_variable_warnings(environ)
    document = go_bridge.translate_document(document or {}, converter)
    try:
        snapshot: Snapshot = converter.convert_value(document, inspect.type_info(Snapshot), "")
    except RecursionError:
        raise ConfigError(str(file), "has an alias that contains itself") from None
    converter.check_ignored_values()
    auth = snapshot.auth
    if auth.scheme == "none" and (auth.api_key or auth.api_key_file or auth.api_key_sha256):
        raise ConfigError("auth.scheme", "none would let callers skip auth.api_key; remove one of the two")
    if standalone or go_bridge.is_standalone_requested(environ):
        snapshot = go_bridge.apply_standalone_variables(snapshot, environ, warnings)
    snapshot = _normalize_snapshot(_resolve_secrets(go_bridge.apply_defaults(snapshot), environ))
    validate_snapshot(snapshot)
    _check_conflicts(snapshot)
    check_local_agents(snapshot)
    return Bootstrap(snapshot, warnings, document if file else None)


def _resolve_secrets(snapshot: Snapshot, environ: Mapping[str, str]) -> Snapshot:
    auth, hub = snapshot.auth, snapshot.hub
    key, key_file = auth.api_key, auth.api_key_file
    if not (key or key_file or auth.api_key_sha256):
        key_file = find_credential_path("api-key", environ)
        key = "" if key_file else environ.get("A2A_API_KEY", "").strip()
    changes: dict[str, object] = {
        "auth.api_key": read_secret(key, key_file, "auth.api_key_file"),
        "auth.api_keys": tuple(
            structs.replace(
                entry, key=read_secret(entry.key, entry.key_file, f"auth.api_keys[{index}].key_file")
            )
            for index, entry in enumerate(auth.api_keys)
        ),
        "state.key_file": snapshot.state.key_file or find_credential_path("state-key", environ),
    }
    if not (hub.signing_key or hub.signing_key_secret):
        changes["hub.signing_key"] = find_credential_path("signing-key", environ)
    return replace_settings(snapshot, changes)


def read_secret(inline: str, path: str, key: str) -> str:
    if not path:
        return inline
    if inline:
        raise ConfigError(key, "cannot be set together with the key itself; keep one")
    try:
        secret = Path(path).read_text("utf-8-sig").strip()
    except OSError as error:
        raise ConfigError(key, f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(key, f"{path} is not plain text; save it as UTF-8") from None
    if not (secret and secret.isprintable()):
        raise ConfigError(key, f"{path} must hold the key on one line, and nothing else, as UTF-8")
    return secret


def _normalize_snapshot(snapshot: Snapshot) -> Snapshot:
    url_keys = ("bridge.external_url", "hub.endpoint", "admin.external_url")
    changes = {key: get_setting(snapshot, key).rstrip("/") for key in url_keys}
    changes["local_agents"] = tuple(map(resolve_agent_paths, snapshot.local_agents))
    changes["state.database"] = os.path.expanduser(snapshot.state.database)
    changes["bridge.cors_origins"] = tuple(each.lower().rstrip("/") for each in snapshot.bridge.cors_origins)
    return replace_settings(snapshot, changes)


def _check_conflicts(snapshot: Snapshot) -> None:
    """Reject settings that are valid individually but conflict with each other."""
    auth = snapshot.auth
    if auth.scheme == "none" and (auth.api_keys or auth.get_oidc_sections()):
        raise ConfigError("auth.scheme", "none would let callers skip auth.api_keys and auth.oidc; remove it")
    keys = [("auth.api_key", auth.api_key, auth.api_key_sha256)]
    keys += [
        (f"auth.api_keys[{index}]", entry.key, entry.key_sha256) for index, entry in enumerate(auth.api_keys)
    ]
    names_by_digest: dict[str, str] = {}
    for name, key, digest in keys:
        if key or digest:
            first_name = names_by_digest.setdefault(digest.lower() or compute_key_sha256(key), name)
            if first_name != name:
                raise ConfigError(name, f"has the same key as {first_name}; give each its own")
