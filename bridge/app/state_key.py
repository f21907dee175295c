"""Selects the source of the key that encrypts stored secrets."""

import hmac
import os
from pathlib import Path

from bridge.config.errors import ConfigError
from bridge.config.snapshot import State
from bridge.store.cipher import KeySource, parse_key
from bridge.store.opening import is_postgres

STATE_KEY_VARIABLE = "A2A_STATE_KEY"

_PIN_KEY_HINT = (
    f"run `scion-a2a-bridge backup`, and give every replica its state.dump.key in ${STATE_KEY_VARIABLE}"
)
_KEY_ROTATED_HINT = (
    "After `migrate`, set state.key_file to the SQLite store's key file. "
    "If the Hub's key was rotated, nothing is lost yet: with hub.signing_key naming the previous one, "
    f"{_PIN_KEY_HINT}. The key of an earlier backup will do too"
)
_DERIVED_KEY_WARNING = (
    "The state key is derived from the Hub's signing key, so no replica would start after that is rotated. "
    f"To pin it, {_PIN_KEY_HINT}"
)


def resolve_state_key(state: State, hub_key: bytes | None) -> KeySource:
    """Replicas never generate a key: other replicas would not have it, and the disk may be ephemeral."""
    if state.key_file:
        return KeySource(state.key_file, Path(state.key_file))
    if text := os.environ.get(STATE_KEY_VARIABLE):
        return KeySource(f"${STATE_KEY_VARIABLE}", parse_key(text, f"${STATE_KEY_VARIABLE}"))
    if not is_postgres(state.database):
        return KeySource(f"{state.database}.key", Path(f"{state.database}.key"))
    if hub_key is None:
        raise ConfigError(
            "state.key_file",
            f"replicas need one shared key. Make it with `openssl rand -base64 32`, and give it to each "
            f"in this file or in ${STATE_KEY_VARIABLE}",
        )
    derived = hmac.digest(hub_key, b"scion-a2a-bridge state key", "sha256")
    return KeySource("the key derived from the Hub's signing key", derived, _KEY_ROTATED_HINT)


def list_state_key_warnings(state: State) -> list[str]:
    is_derived = is_postgres(state.database) and not (state.key_file or os.environ.get(STATE_KEY_VARIABLE))
    return [_DERIVED_KEY_WARNING] if is_derived else []
