"""The client's options, under the same names for the commands, the MCP server and the Claude Code plugin."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from bridge.client.errors import BadInput
from bridge.client.option_fields import build_meta, list_options


class ClientOptions(Struct, frozen=True, kw_only=True, rename="camel"):
    credential_origins: Annotated[
        str, build_meta("Origins that may receive the saved credentials", variable="A2A_CREDENTIAL_ORIGINS")
    ] = ""
    client_api_key: Annotated[
        str, build_meta("API key, for agents that ask for one", variable="A2A_API_KEY", sensitive=True)
    ] = ""
    client_token: Annotated[
        str,
        build_meta("Token for Bearer, OAuth 2.0 and OpenID Connect", variable="A2A_TOKEN", sensitive=True),
    ] = ""
    client_username: Annotated[str, build_meta("User name for HTTP Basic", variable="A2A_HTTP_USERNAME")] = ""
    client_password: Annotated[
        str, build_meta("Password for HTTP Basic", variable="A2A_HTTP_PASSWORD", sensitive=True)
    ] = ""
    oauth_client_id: Annotated[str, build_meta("OAuth client id", variable="A2A_OAUTH_CLIENT_ID")] = ""
    oauth_client_secret: Annotated[
        str, build_meta("OAuth client secret", variable="A2A_OAUTH_CLIENT_SECRET", sensitive=True)
    ] = ""
    oauth_scope: Annotated[
        str, build_meta("Scopes to request besides the card's", variable="A2A_OAUTH_SCOPE")
    ] = ""
    oauth_audience: Annotated[str, build_meta("Audience to request", variable="A2A_OAUTH_AUDIENCE")] = ""
    oauth_flow: Annotated[
        Literal["", "client-credentials", "device-code", "pkce"],
        build_meta("OAuth flow to use: client-credentials, device-code or pkce", variable="A2A_OAUTH_FLOW"),
    ] = ""
    oauth_redirect_port: Annotated[
        int,
        Meta(ge=0, le=65535),
        build_meta(
            "Loopback port for the browser sign-in; 0 is any free port", variable="A2A_OAUTH_REDIRECT_PORT"
        ),
    ] = 0
    oauth_token_cache: Annotated[
        str, build_meta("File that keeps OAuth tokens between runs", variable="A2A_OAUTH_TOKEN_CACHE")
    ] = ""
    client_tls_ca: Annotated[
        str, build_meta("PEM file of CAs to trust in place of the system's", variable="A2A_TLS_CA")
    ] = ""
    client_tls_cert: Annotated[
        str, build_meta("PEM file of the client certificate", variable="A2A_TLS_CERT")
    ] = ""
    client_tls_key: Annotated[
        str, build_meta("PEM file of the client certificate's key", variable="A2A_TLS_KEY")
    ] = ""
    trusted_card_keys: Annotated[
        str,
        build_meta("URL or file of the key set that card signatures must match", variable="A2A_CARD_JWKS"),
    ] = ""
    require_signed_cards: Annotated[
        bool,
        build_meta("Reject agents whose card has no trusted signature", variable="A2A_REQUIRE_SIGNED_CARDS"),
    ] = False
    client_files_dir: Annotated[
        str,
        build_meta(
            "Directory for received files, and the only one that tools send from", variable="A2A_FILES_DIR"
        ),
    ] = ""

    @classmethod
    def load(cls, environ: Mapping[str, str], saved: Mapping[str, Any] | None = None) -> ClientOptions:
        """`saved` is keyed by option name and overrides `environ`. Empty, 0 and false values are unset."""
        values = {}
        for option in OPTIONS:
            value = (saved or {}).get(option.name) or environ.get(option.variable, "")
            if isinstance(value, str) and option.field != "client_password":
                value = value.removeprefix("\ufeff").strip()  # $(cat FILE) keeps a BOM
            if value != "":
                try:
                    values[option.field] = option.parse_value(value)
                except ValueError as error:
                    raise BadInput(f"{option}: {error}") from None
        return cls(**values)

    def __repr__(self) -> str:
        return "ClientOptions(...)"  # keeps secrets out of logs


OPTIONS = list_options(ClientOptions)
# For error messages: OPTIONS_BY_FIELD["client_api_key"] formats as "clientApiKey ($A2A_API_KEY)".
OPTIONS_BY_FIELD = {option.field: option for option in OPTIONS}
