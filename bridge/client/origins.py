"""The allowlist of origins for each configured credential. Cards are untrusted and cannot extend it."""

from collections.abc import Iterable
from typing import Literal, get_args
from urllib.parse import urlsplit

from bridge.client.errors import BadInput, SignInFailed
from bridge.client.options import OPTIONS_BY_FIELD
from bridge.http.origin import Origin as Origin

CredentialKind = Literal["apiKey", "token", "basic", "oauth", "tls"]
KINDS: tuple[CredentialKind, ...] = get_args(CredentialKind)

_OPTION = OPTIONS_BY_FIELD["credential_origins"]
_ANY_PORT = 0


class CredentialOrigins:
    """Entries are `ORIGIN`, for every credential, or `KIND=ORIGIN`. A port of `*` is any port."""

    def __init__(self, entries: str) -> None:
        self._allowed: set[tuple[str, Origin]] = set()
        for entry in entries.replace(",", " ").split():
            kind, _, url = entry.rpartition("=")
            kinds = [known_kind for known_kind in KINDS if kind.lower() in ("", known_kind.lower())]
            if not kinds:
                raise BadInput(f"{_OPTION}: {kind!r} is not one of {', '.join(KINDS)}")
            url = url.rstrip("/")
            try:
                origin = Origin.from_url(url.removesuffix(":*"))
                if urlsplit(url).path:
                    raise ValueError(f"it has a path; write {origin}")
            except ValueError as error:
                raise BadInput(f"{_OPTION}: {url!r} is not an origin: {error}") from None
            if url.endswith(":*"):
                origin = origin._replace(port=_ANY_PORT)
            self._allowed.update((known_kind, origin) for known_kind in kinds)

    def is_allowed(self, kind: CredentialKind, origin: Origin) -> bool:
        return (kind, origin) in self._allowed or (kind, origin._replace(port=_ANY_PORT)) in self._allowed

    def require_allowed(self, kind: CredentialKind, origins: Iterable[Origin]) -> None:
        missing = [origin for origin in dict.fromkeys(origins) if not self.is_allowed(kind, origin)]
        if missing:
            raise SignInFailed(format_origin_error(kind, missing))


def format_origin_error(kind: CredentialKind, origins: list[Origin]) -> str:
    entries = " ".join(f"{kind}={origin}" for origin in origins)
    return (
        f"The saved {kind} credential was not sent to {' or '.join(map(str, origins))}. "
        f"To allow it, add {entries} to {_OPTION}"
    )
