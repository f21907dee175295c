"""Applies `auth.oidc.allowed_subjects` and `auth.oidc.required_claims` to the claims of a verified token."""

from typing import Any

from bridge.config.snapshot import Oidc
from bridge.protocol.errors import PermissionDenied


def check_claims(claims: dict[str, Any], subject: str, settings: Oidc) -> None:
    """`subject` is the token's `sub`, or else its client. The error never reveals the expected values."""
    allowed = settings.allowed_subjects
    if allowed is not None and subject not in allowed and not _has_verified_email(claims, allowed):
        raise PermissionDenied(f"The token's subject {subject} is not allowed")
    for name, accepted_values in (settings.required_claims or {}).items():
        if not _has_claim(claims, name, accepted_values):
            raise PermissionDenied(f"The token's {name} claim is missing or has a value that is not allowed")


def _has_verified_email(claims: dict[str, Any], addresses: tuple[str, ...]) -> bool:
    email = claims.get("email")
    # Some issuers write this boolean as a string. Unicode case folding would map other addresses to ASCII.
    if claims.get("email_verified") not in (True, "true") or not (isinstance(email, str) and email.isascii()):
        return False
    return email.lower() in map(str.lower, addresses)


def _has_claim(claims: dict[str, Any], name: str, accepted_values: tuple[str, ...]) -> bool:
    if name == "email":
        return _has_verified_email(claims, accepted_values)
    claim = _get_claim(claims, name)
    if name in ("scope", "scp") and isinstance(claim, str):
        claim = claim.split()
    return any(
        _is_accepted(value, accepted_values) for value in (claim if isinstance(claim, list) else [claim])
    )


def _get_claim(claims: dict[str, Any], name: str) -> object:
    """A `name` that is not a claim itself is a dotted path, such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    value: object = claims
    for member in name.split("."):
        value = value.get(member) if isinstance(value, dict) else None
    return value


def _is_accepted(value: object, accepted_values: tuple[str, ...]) -> bool:
    if isinstance(value, bool):
        return str(value).lower() in map(str.lower, accepted_values)
    return isinstance(value, str | int) and str(value) in accepted_values
