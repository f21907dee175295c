"""Maps the server's options to a Snapshot, so that the shared components need no special case."""

import os
import shlex
from pathlib import Path

import msgspec

from bridge.backends.claude.options import ServerOptions
from bridge.config.addresses import is_loopback, parse_http_host
from bridge.config.checks import validate_snapshot
from bridge.config.errors import ConfigError
from bridge.config.paths import replace_settings
from bridge.config.snapshot import MIB, Extension, Snapshot
from bridge.protocol.caller import AgentRef

AGENT = AgentRef("claude", "code")
# Allows a request that consists of one large table, since the inbox accepts large data parts.
JSON_VALUES_PER_MIB = MIB // 8
DATABASE = "tasks.db"

# Gateways match this exact URI on a Claude Code agent's card.
HEALTH_EXTENSION = Extension(
    uri="https://github.com/fulgas/claude-a2a/blob/main/docs/extensions/health-v1.md",
    description="Where to ask whether this agent is up, and whether it can take a task.",
    params={"livez": "/livez", "readyz": "/readyz"},
)

_OPTION_NAMES = {
    "bridge.listen_address": "port",
    "bridge.grpc_listen_address": "grpcPort",
    "bridge.tls.cert": "tlsCert",
    "bridge.tls.key": "tlsKey",
    "bridge.tls.client_ca": "tlsClientCa",
    "auth.api_key": "apiKey",
    "auth.oidc.issuer": "oidcIssuer",
    "auth.oidc.audience": "oidcAudience",
    "auth.oidc.required_scopes": "requiredScopes",
    "auth.oidc.allowed_subjects": "allowedSubjects",
    "auth.oidc.required_claims": "requiredClaims",
    "cards.signing_key": "cardSigningKey",
    "cards.extensions": "cardExtensions",
    "push.allow_networks": "webhookNetworks",
    "admin.listen_address": "--admin-port",
}


def is_unauthenticated(options: ServerOptions) -> bool:
    return not (options.api_key or options.oidc_issuer or options.tls_client_ca)


def _is_wildcard(url_host: str) -> bool:
    return url_host in ("0.0.0.0", "[::]")


def build_snapshot(
    options: ServerOptions, state_directory: Path, admin_address: str | None = None
) -> Snapshot:
    """Raises ConfigError. `translate_config_error` replaces its key with the option name."""
    host = _format_url_host("host", options.host)
    public_host = _format_url_host("publicHost", options.public_host) if options.public_host else host
    if _is_wildcard(public_host):
        public_host = "localhost"
    if is_unauthenticated(options) and not is_loopback(host.strip("[]")):
        raise ConfigError(
            "host",
            f"{options.host} would let anyone on the network run tasks; "
            "set apiKey, oidcIssuer or tlsClientCa first",
        )
    if options.allowed_users and not is_unauthenticated(options):
        raise ConfigError("allowedUsers", "has no effect with apiKey, oidcIssuer or tlsClientCa; remove it")
    has_grpc = options.transports != "http"
    if has_grpc and options.port == options.grpc_port != 0:
        raise ConfigError("grpcPort", "must differ from port")
    key_scheme = "apiKey" if options.api_key else ""
    scheme = "https" if options.tls_cert else "http"
    settings = {
        "bridge.listen_address": f"{host}:{options.port}",
        "bridge.external_url": f"{scheme}://{public_host}" + (f":{options.port}" if options.port else ""),
        "bridge.grpc_listen_address": f"{host}:{options.grpc_port}" if has_grpc else "",
        "bridge.grpc_default_agent": str(AGENT),
        "bridge.tls.cert": os.path.expanduser(options.tls_cert),
        "bridge.tls.key": os.path.expanduser(options.tls_key),
        "bridge.tls.client_ca": os.path.expanduser(options.tls_client_ca),
        "cards.signing_key": os.path.expanduser(options.card_signing_key),
        "cards.extensions": _add_health_extension(
            _load_extensions(options.card_extensions) if options.card_extensions else ()
        ),
        "auth.scheme": "none" if is_unauthenticated(options) else key_scheme,
        "auth.api_key": options.api_key,
        "auth.oidc.issuer": options.oidc_issuer,
        "auth.oidc.audience": options.oidc_audience,
        "auth.oidc.required_scopes": tuple(options.required_scopes.split()),
        "auth.oidc.allowed_subjects": split_list(options.allowed_subjects)
        if options.allowed_subjects
        else None,
        "auth.oidc.required_claims": _parse_claims(options.required_claims) or None,
        "state.database": str(state_directory / DATABASE),
        "limits.concurrent_tasks": options.max_concurrent_tasks,
        "limits.tasks_per_minute": options.tasks_per_minute,
        "limits.refuse_tasks_with": "failed_task",
        "limits.auth_failures_per_minute": options.auth_failures_per_minute,
        "limits.request_bytes": options.max_request_mib * MIB,
        "limits.json_values": options.max_request_mib * JSON_VALUES_PER_MIB,
        "timeouts.task": options.task_timeout_minutes * 60,
        "admin.listen_address": admin_address or "",
        "push.allow_networks": tuple(options.webhook_networks.split()),
    }
    snapshot = replace_settings(Snapshot(), settings)
    validate_snapshot(snapshot)
    return snapshot


def translate_config_error(error: ConfigError) -> ConfigError:
    return ConfigError(_OPTION_NAMES.get(error.key, error.key), error.reason)


def split_list(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _parse_claims(text: str) -> dict[str, tuple[str, ...]]:
    """A repeated NAME accepts any of its values. Quotes keep the spaces in a value."""
    claims: dict[str, tuple[str, ...]] = {}
    try:
        for pair in shlex.split(text):
            name, value = pair.split("=", 1)
            claims[name] = (*claims.get(name, ()), value)
    except ValueError:
        raise ConfigError("requiredClaims", "must be NAME=VALUE pairs, such as hd=example.com") from None
    return claims


def _format_url_host(option: str, host: str) -> str:
    bare_host = host.strip("[]").lower()
    url_host = f"[{bare_host}]" if ":" in bare_host else bare_host
    if not bare_host or parse_http_host(f"http://{url_host}") != bare_host:
        raise ConfigError(option, f"{host!r} must be a host name or an address, with no scheme or port")
    return url_host


def _add_health_extension(declared: tuple[Extension, ...]) -> tuple[Extension, ...]:
    return (
        declared
        if any(extension.uri == HEALTH_EXTENSION.uri for extension in declared)
        else (*declared, HEALTH_EXTENSION)
    )


def _load_extensions(path: str) -> tuple[Extension, ...]:
    try:
        text = Path(os.path.expanduser(path)).read_text("utf-8-sig")
        declared = msgspec.json.decode(text, type=list[Extension])
    except OSError as error:
        raise ConfigError("cardExtensions", f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError("cardExtensions", f"{path} must hold a JSON array of extensions: {error}") from None
    if not all(extension.uri.strip() for extension in declared):
        raise ConfigError("cardExtensions", f"{path} has an extension with an empty uri")
    return tuple(declared)
