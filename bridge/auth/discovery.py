"""Reads an issuer's metadata and key set over HTTP."""

from typing import Any
from urllib.parse import urlsplit

import msgspec

from bridge.auth.card_schemes import OAUTH_PATH, OPENID_PATH
from bridge.config.addresses import is_safe_for_secrets
from bridge.http.client_request import TransportError
lazy from bridge.http.treq_client import fetch_trusted_document

FETCH_TIMEOUT = 10.0


class DiscoveryError(Exception):
    pass


class Metadata(msgspec.Struct, frozen=True):
    issuer: str
    jwks_uri: str
    token_endpoint: str = ""
    authorization_endpoint: str = ""


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


async def discover_metadata(reactor: Any, issuer: str, discovery_url: str = "") -> tuple[str, Metadata]:
    """Return the metadata's URL and content: `discovery_url`, else OpenID Connect's, else RFC 8414's."""
    parts = urlsplit(issuer.rstrip("/"))
    paths = parts.path + OPENID_PATH, OAUTH_PATH + parts.path
    errors = []
    for url in [discovery_url] if discovery_url else [parts._replace(path=path).geturl() for path in paths]:
        try:
            metadata = await _fetch_json(reactor, url, Metadata)
        except DiscoveryError as error:
            errors.append(str(error))
            continue
        if metadata.issuer.rstrip("/") != issuer.rstrip("/"):
            raise DiscoveryError(f"{url} describes another issuer, {metadata.issuer!r}")
        return url, metadata
    raise DiscoveryError("; ".join(errors))


async def fetch_keys(reactor: Any, url: str) -> list[dict[str, Any]]:
    return (await _fetch_json(reactor, url, _KeySet)).keys


async def _fetch_json[T](reactor: Any, url: str, document_type: type[T]) -> T:
    if not is_safe_for_secrets(url):
        raise DiscoveryError(f"{url!r} is not an https URL")
    try:
        return msgspec.json.decode(
            await fetch_trusted_document(reactor, url, FETCH_TIMEOUT), type=document_type
        )
    except (TransportError, ValueError, RecursionError) as error:
        raise DiscoveryError(f"cannot read {url}: {error}") from error
