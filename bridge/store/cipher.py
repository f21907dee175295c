"""Encrypts stored secrets under a key that is kept outside the database."""

import base64
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bridge.store.engine import StoreError

KEY_BYTES = 32
NONCE_BYTES = 12


class DecryptionError(Exception):
    """The value was encrypted with another key or context, or has been modified."""


class SecretCipher:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)
        self.fingerprint = hashlib.sha256(b"fingerprint" + key).hexdigest()[:16]

    def encrypt(self, secret: bytes, context: str) -> bytes:
        """`context` is the associated data. It binds the ciphertext to its row, so it cannot be moved."""
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, secret, context.encode())

    def decrypt(self, ciphertext: bytes, context: str) -> bytes:
        try:
            return self._cipher.decrypt(ciphertext[:NONCE_BYTES], ciphertext[NONCE_BYTES:], context.encode())
        except InvalidTag, ValueError:
            raise DecryptionError from None


class KeySource(NamedTuple):
    # The name of the source in error messages.
    name: str
    # The path of the key file, or the key bytes.
    path_or_key: Path | bytes
    # Appended to the error message if the key does not match the database's fingerprint.
    hint: str = "Copy the key file from the first replica or the backup"

    def exists(self) -> bool:
        return isinstance(self.path_or_key, bytes) or os.path.exists(self.path_or_key)

    def read_key(self, *, create: bool = False) -> bytes:
        if isinstance(self.path_or_key, bytes):
            return self.path_or_key
        try:
            if create and not self.exists():
                _create_key_file(self.path_or_key)
            return parse_key(self.path_or_key.read_text("utf-8-sig", "replace"), self.name)
        except OSError as error:
            raise StoreError(f"state.key_file: cannot use {self.name}: {error.strerror}") from None


def parse_key(text: str, name: str) -> bytes:
    with suppress(ValueError):
        if len(key := base64.b64decode("".join(text.split()))) == KEY_BYTES:
            return key
    raise StoreError(
        f"state.key_file: {name} must hold {KEY_BYTES} bytes in base64, "
        f"as `openssl rand -base64 {KEY_BYTES}` writes them"
    )


def encode_key(key: bytes) -> str:
    return base64.b64encode(key).decode() + "\n"


def _create_key_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as temporary_file:
        temporary_file.write(encode_key(os.urandom(KEY_BYTES)).encode())
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
        # `os.link` is atomic, and does not replace a key file that another replica created first.
        with suppress(FileExistsError):
            os.link(temporary_file.name, path)
