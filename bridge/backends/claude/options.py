"""The server's options, under the same names as saved settings and as flags."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import click
from msgspec import Meta, Struct

from bridge.client.option_fields import Option, build_meta, list_options
from bridge.config.errors import ConfigError

TaskMode = Literal["inline", "subagent", "fork"]
API_KEY_VARIABLE = "A2A_SERVE_API_KEY"

_PORT = Meta(ge=0, le=65535)
_LIMIT = Meta(ge=0)
_SIZE = Meta(ge=1)
_MEDIA_RANGE = re.compile(r"\*/\*|[\w.+-]+/(\*|[\w.+-]+)", re.ASCII)


def _to_option_name(field: str) -> str:
    first, *rest = field.split("_")
    return first + "".join("MiB" if word == "mib" else word.title() for word in rest)


class ServerOptions(Struct, frozen=True, kw_only=True, rename=_to_option_name):
    port: Annotated[
        int,
        _PORT,
        build_meta("Port for the card, JSON-RPC and REST; 0 selects a free port", placeholder="PORT"),
    ] = 41241
    grpc_port: Annotated[
        int, _PORT, build_meta("Port for gRPC; 0 selects a free port", placeholder="PORT")
    ] = 41242
    transports: Annotated[
        Literal["all", "http", "grpc"], build_meta("What to serve. The card is always on the HTTP port")
    ] = "all"
    host: Annotated[
        str,
        build_meta("Address to listen on. Beyond loopback, callers must authenticate", placeholder="HOST"),
    ] = "127.0.0.1"
    public_host: Annotated[
        str, build_meta("Host that the card names, if not the one listened on", placeholder="NAME")
    ] = ""
    name: Annotated[str, build_meta("The agent's name in its card", placeholder="NAME")] = "Claude Code"
    task_mode: Annotated[
        TaskMode, build_meta("Run tasks in this conversation, in a fresh subagent, or in a copy of it")
    ] = "inline"
    api_key: Annotated[
        str, build_meta("The X-API-Key value that authenticates a caller", placeholder="KEY", sensitive=True)
    ] = ""
    allowed_users: Annotated[
        str,
        build_meta(
            "With no credential: OS users who may call besides you and root, space-separated",
            placeholder="USERS",
        ),
    ] = ""
    oidc_issuer: Annotated[str, build_meta("Issuer whose JWTs authenticate callers", placeholder="URL")] = ""
    oidc_audience: Annotated[str, build_meta("Audience that those JWTs must name", placeholder="AUD")] = ""
    required_scopes: Annotated[
        str, build_meta("Scopes that they must all have, space-separated", placeholder="SCOPES")
    ] = ""
    allowed_subjects: Annotated[
        str,
        build_meta(
            "Subjects or verified emails whose JWTs are accepted, space-separated", placeholder="SUBJECTS"
        ),
    ] = ""
    required_claims: Annotated[
        str,
        build_meta(
            "Claims that those JWTs must have, as space-separated NAME=VALUE pairs", placeholder="CLAIMS"
        ),
    ] = ""
    tls_cert: Annotated[
        str, build_meta("Certificate file that puts both ports on TLS", placeholder="PEM")
    ] = ""
    tls_key: Annotated[str, build_meta("That certificate's key file", placeholder="PEM")] = ""
    tls_client_ca: Annotated[
        str, build_meta("CA file that callers' certificates must chain to", placeholder="PEM")
    ] = ""
    card_signing_key: Annotated[
        str, build_meta("Private key file that signs the card", placeholder="PEM|JWK")
    ] = ""
    max_concurrent_tasks: Annotated[
        int, _LIMIT, build_meta("Open tasks allowed at once; 0 is no limit", placeholder="N")
    ] = 4
    tasks_per_minute: Annotated[
        int, _LIMIT, build_meta("New tasks per caller; 0 is no limit", placeholder="N")
    ] = 30
    auth_failures_per_minute: Annotated[
        int,
        _LIMIT,
        build_meta("Authentication failures per client before it is blocked; 0 is no limit", placeholder="N"),
    ] = 20
    card_extensions: Annotated[
        str, build_meta("File with an array of extensions for the card", placeholder="JSON")
    ] = ""
    input_modes: Annotated[
        str,
        build_meta(
            "Media types that callers may send, comma-separated, such as text/plain,image/*",
            placeholder="TYPES",
        ),
    ] = "text/plain,application/json,*/*"
    max_request_mib: Annotated[int, _SIZE, build_meta("Maximum request size, in MiB", placeholder="N")] = 16
    outbox_max_files: Annotated[
        int, _SIZE, build_meta("Maximum number of files in one answer", placeholder="N")
    ] = 15
    outbox_max_file_mib: Annotated[
        int, _SIZE, build_meta("Maximum size of a file in an answer, in MiB", placeholder="N")
    ] = 32
    outbox_max_total_mib: Annotated[
        int, _SIZE, build_meta("Maximum total size of an answer's files, in MiB", placeholder="N")
    ] = 90
    task_timeout_minutes: Annotated[int, _SIZE, build_meta("Task timeout, in minutes", placeholder="N")] = 30
    webhook_networks: Annotated[
        str, build_meta("Private networks that webhooks may reach, space-separated", placeholder="CIDRS")
    ] = ""

    @classmethod
    def from_sources(
        cls, environ: Mapping[str, str], saved: Mapping[str, Any], flags: Mapping[str, Any]
    ) -> ServerOptions:
        """Precedence: `flags` (by field), `saved` (by option name), `environ`. A blank value is unset."""
        values = {}
        for option in OPTIONS:
            inherited = environ.get(API_KEY_VARIABLE) if option.field == "api_key" else None
            for value in (flags.get(option.field), saved.get(option.name), inherited):
                value = value.strip() if isinstance(value, str) else value
                if value not in (None, ""):
                    try:
                        values[option.field] = option.parse_value(value)
                    except ValueError as error:
                        raise ConfigError(option.name, str(error)) from None
                    break
        return cls(**values)

    @property
    def accepted_types(self) -> tuple[str, ...]:
        """Raises ConfigError."""
        types = tuple(dict.fromkeys(self.input_modes.lower().replace(",", " ").split()))
        if not (types and all(map(_MEDIA_RANGE.fullmatch, types))):
            raise ConfigError("inputModes", "must list media types, such as text/plain,image/*")
        return types

    def __repr__(self) -> str:
        return "ServerOptions(...)"  # keeps the key out of logs


def build_click_option(option: Option) -> click.Option:
    """The click option has no default, so that an omitted flag does not override the saved value."""
    default = f" [default: {option.default}]" if option.default else ""
    metavar = option.placeholder or "|".join(option.choices)
    flag = "--" + option.field.replace("_", "-")
    return click.Option([flag], metavar=metavar, help=option.description + default)


OPTIONS = list_options(ServerOptions)
