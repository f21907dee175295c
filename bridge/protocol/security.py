"""The enabled authentication schemes, independent of dialect. `bridge.auth` builds them for the cards."""

from msgspec import Struct


class Scheme(Struct, frozen=True, kw_only=True):
    # The scheme's key in a card. It must be unique.
    name: str
    description: str = ""
    # The scopes that a token must have.
    scopes: tuple[str, ...] = ()


class ApiKeyScheme(Scheme, frozen=True, kw_only=True):
    header: str = "X-API-Key"


class BearerScheme(Scheme, frozen=True, kw_only=True):
    bearer_format: str = ""


class OpenIdScheme(Scheme, frozen=True, kw_only=True):
    discovery_url: str


class OAuth2Scheme(Scheme, frozen=True, kw_only=True):
    """An issuer that has only RFC 8414 metadata. Clients discover its other flows at `metadata_url`."""

    metadata_url: str
    token_url: str


class Security(Struct, frozen=True):
    """The default requires no authentication."""

    # A caller must satisfy any one of these schemes.
    schemes: tuple[Scheme, ...] = ()
    # Requires a client certificate, in addition to one of `schemes` if there are any.
    mutual_tls: bool = False
