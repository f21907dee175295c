"""Compares `auth.oidc.required_scopes` with the grants in a verified token."""

from typing import Any

from bridge.auth.names import sanitize_name
from bridge.config.snapshot import Oidc

# Entra's version 1 tokens name the client in `appid`, and Okta's in `cid`.
_CLIENT_CLAIMS = ("azp", "client_id", "appid", "cid")


def get_client_id(claims: dict[str, Any]) -> str:
    return sanitize_name(next(filter(None, map(claims.get, _CLIENT_CLAIMS)), None))


def list_missing_scopes(claims: dict[str, Any], settings: Oidc) -> list[str]:
    scopes = _parse_names(claims.get("scope"))
    grants = _parse_names(claims.get("roles" if _is_application_token(claims) else "scp"))
    return [
        scope
        for scope in settings.required_scopes
        if scope not in scopes
        and scope not in grants
        and _strip_resource(scope, claims, settings.audience) not in grants
    ]


def _is_application_token(claims: dict[str, Any]) -> bool:
    """A user's access token and ID token can also have `roles`, which grant nothing to the client."""
    client_id, subject = get_client_id(claims), claims.get("sub")
    if not client_id or "scp" in claims:
        return False
    # Entra sets `sub` to `oid` only for an application, and sends `idtyp` only if it is configured to.
    return claims.get("idtyp") == "app" or subject in (None, client_id, claims.get("oid"))


def _strip_resource(scope: str, claims: dict[str, Any], audience: str) -> str:
    """Return `scope` without its resource URI if the token's audience implies that URI, else unchanged."""
    resource, _, name = scope.rpartition("/")
    # An Entra token, which has `tid`, names the resource by an application id that is unrelated to its URI.
    is_implied = resource in (audience.rstrip("/"), f"api://{audience}") or "tid" in claims
    return name if "://" in resource and is_implied else scope


def _parse_names(claim: object) -> list[object]:
    if isinstance(claim, str):
        return list(claim.split())
    return claim if isinstance(claim, list) else []
