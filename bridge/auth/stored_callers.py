"""Decides whether the current configuration still accepts the credential of a stored caller.

A token's expiry is not checked: it limits when a task can be submitted, not how long the task can be queued.
"""

import json

from bridge.auth.hub_tokens import UAT_SCHEME
from bridge.auth.policy import ANONYMOUS, Policy
from bridge.config.snapshot import Oidc
from bridge.protocol.caller import Caller
from bridge.protocol.errors import A2AError, Unauthenticated
lazy from bridge.auth.oidc import authorize_claims


def refresh_caller(policy: Policy, caller: Caller) -> Caller:
    """Return `caller` with the rights that `policy` gives it. Raises `Unauthenticated`."""
    match caller.id.partition(":")[0]:
        case "key" | "api-key":
            if current := policy.find_key_caller(caller):
                return current
            raise Unauthenticated("the API key that submitted it was removed")
        case "oidc":
            _check_oidc_caller(policy.oidc, caller)
        case "hub":
            is_compatible = (caller.credential, policy.hub_scheme) == (UAT_SCHEME, "hubBearer")
            if not policy.hub_scheme or not (caller.credential in ("", policy.hub_scheme) or is_compatible):
                raise Unauthenticated("auth.scheme no longer accepts the Hub token that submitted it")
        case "mtls":
            if policy.needs_secret or not policy.needs_certificate:
                raise Unauthenticated("a client certificate is no longer accepted as the only credential")
        case ANONYMOUS.id:
            if policy.needs_secret or policy.needs_certificate:
                raise Unauthenticated("anonymous callers are no longer accepted")
    return caller


def _check_oidc_caller(sections: tuple[Oidc, ...], caller: Caller) -> None:
    issuer = caller.id.removeprefix("oidc:").partition("#")[0]
    if not any(settings.has_issuer(issuer) for settings in sections):
        raise Unauthenticated("auth.oidc.issuer no longer names the issuer of the token that submitted it")
    if not caller.credential:
        return
    try:
        authorize_claims(json.loads(caller.credential), sections)
    except A2AError as error:
        raise Unauthenticated(
            f"auth.oidc no longer accepts the token that submitted it. {error.message}"
        ) from None
