"""Caches OAuth tokens in memory and, if `oauth_token_cache` is set, in a file with mode 0600."""

import os
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct

from bridge.client.errors import BadInput
from bridge.client.options import OPTIONS_BY_FIELD


class Token(Struct, frozen=True):
    access: str
    refresh: str
    renew_at: float

    def __repr__(self) -> str:
        return "Token(...)"  # keeps secrets out of logs


class TokenCache:
    def __init__(self, path: str) -> None:
        self._path = Path(os.path.expanduser(path)) if path else None
        self._tokens: dict[str, Token] = {}

    def get_token(self, key: str) -> Token | None:
        self._reload_file()
        return self._tokens.get(key)

    def set_token(self, key: str, token: Token | None) -> None:
        self._reload_file()
        self._tokens.pop(key, None)
        if token is not None:
            self._tokens[key] = token
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as temp_file:
                temp_file.write(msgspec.json.encode(self._tokens))
            os.replace(temp_file.name, self._path)
        except OSError as error:
            raise BadInput(
                f"{OPTIONS_BY_FIELD['oauth_token_cache']}: cannot write {self._path}: {error.strerror}"
            ) from None

    def _reload_file(self) -> None:
        """Reread the file, because another process may have used and rotated the cached refresh token."""
        if self._path is None or not self._path.exists():
            return
        try:
            self._tokens = msgspec.json.decode(self._path.read_bytes() or b"{}", type=dict[str, Token])
        except (OSError, msgspec.DecodeError) as error:
            raise BadInput(
                f"{OPTIONS_BY_FIELD['oauth_token_cache']}: {self._path} is not a token cache: {error}"
            ) from None
