"""Builds the security schemes of agent cards."""

from collections.abc import Callable

from bridge.auth.policy import Policy
from bridge.config.snapshot import Oidc
from bridge.protocol.security import ApiKeyScheme, BearerScheme, OAuth2Scheme, OpenIdScheme, Scheme, Security
lazy from bridge.auth.oidc import Issuer

OPENID_PATH = "/.well-known/openid-configuration"
OAUTH_PATH = "/.well-known/oauth-authorization-server"
_KEY_IN_HEADER = ApiKeyScheme(name="apiKey", description="An API key")
_KEY_AS_BEARER = BearerScheme(name="bearer", description="An API key, as a bearer token")
_HUB_SCHEMES = {
    "hubUAT": BearerScheme(name="hubUAT", description="A Scion user access token (scion_pat_...)"),
    "hubJWT": BearerScheme(name="hubJWT", description="A JWT from the Scion Hub", bearer_format="JWT"),
    "hubBearer": BearerScheme(name="hubBearer", description="Any token that the Scion Hub accepts"),
}


def build_security(policy: Policy, get_issuer: Callable[[Oidc], Issuer]) -> Security:
    if not policy.needs_secret:
        return Security((), policy.needs_certificate)
    schemes: list[Scheme] = [_HUB_SCHEMES[policy.hub_scheme]] if policy.hub_scheme else []
    if policy.advertises_key_header:
        schemes.append(_KEY_IN_HEADER)
    for index, settings in enumerate(policy.oidc):
        schemes.append(_build_issuer_scheme(get_issuer(settings), settings, f"_{index + 1}" if index else ""))
    # Listed with another bearer scheme, this one would imply that a token without scopes is accepted.
    if policy.key_as_bearer and not (policy.key_in_header and (policy.oidc or policy.hub_scheme)):
        schemes.append(_KEY_AS_BEARER)
    return Security(tuple(schemes), policy.needs_certificate)


def _build_issuer_scheme(issuer: Issuer, settings: Oidc, name_suffix: str) -> Scheme:
    description = f"A JWT from {settings.issuer} for the audience {settings.audience}"
    scopes = settings.required_scopes
    if issuer.metadata and OAUTH_PATH in issuer.metadata_url:
        return OAuth2Scheme(
            name=f"oauth2{name_suffix}",
            description=description,
            scopes=scopes,
            metadata_url=issuer.metadata_url,
            token_url=issuer.metadata.token_endpoint,
        )
    url = issuer.discovery_url or issuer.url + OPENID_PATH
    return OpenIdScheme(name=f"oidc{name_suffix}", description=description, scopes=scopes, discovery_url=url)
