"""Reads the key that the Hub signs its users' tokens with."""

import base64
import os
from pathlib import Path

from bridge.config.errors import ConfigError
from bridge.config.snapshot import Hub

SECRET_TIMEOUT = 30


def load_signing_key(settings: Hub) -> bytes | None:
    """Return None if no key is configured. This blocks, so call it before serving."""
    if settings.signing_key:
        setting = "hub.signing_key"
        try:
            encoded_key = Path(os.path.expanduser(settings.signing_key)).read_bytes()
        except OSError as error:
            raise ConfigError(setting, f"cannot read the file that it names: {error.strerror}") from None
    elif settings.signing_key_secret:
        setting = "hub.signing_key_secret"
        encoded_key = _fetch_secret(settings.signing_key_secret)
    else:
        return None
    try:
        text = "".join(encoded_key.decode("utf-8-sig").split()).rstrip("=")
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise ConfigError(
            setting, "what it names must hold the Hub's user_signing_key in base64, and nothing else"
        )
    return key


def _fetch_secret(name: str) -> bytes:
    try:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError
        from google.cloud import secretmanager
    except ImportError:
        raise ConfigError(
            "hub.signing_key_secret", "needs the gcp extra: pip install 'scion-a2a-bridge[gcp]'"
        ) from None
    if "/versions/" not in name:
        name += "/versions/latest"
    try:
        with secretmanager.SecretManagerServiceClient() as secrets:
            return secrets.access_secret_version(name=name, timeout=SECRET_TIMEOUT).payload.data
    except (GoogleAPIError, GoogleAuthError) as error:
        raise ConfigError("hub.signing_key_secret", f"cannot read {name}: {error}") from None
