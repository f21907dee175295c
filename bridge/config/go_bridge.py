"""Maps the Go bridge's keys, defaults and standalone environment variables to this bridge's settings."""

from collections.abc import Mapping
from typing import Any

from bridge.config.addresses import is_postgres_url
from bridge.config.errors import ConfigError
from bridge.config.overlay import PUSHED_KEYS, parse_pushed_value
from bridge.config.paths import get_setting, replace_settings
from bridge.config.restrictions import is_restriction_name
from bridge.config.snapshot import Hub, IdToken, Snapshot, Tls
from bridge.config.values import Converter, normalize_keys

_ALWAYS_AUTHENTICATED = "every binding asks for the same credentials"
_IGNORED_KEYS = {
    ("bridge", "rest_listen_address"): "REST is served on bridge.listen_address",
    ("bridge", "grpc_insecure"): _ALWAYS_AUTHENTICATED,
    ("bridge", "rest_insecure"): _ALWAYS_AUTHENTICATED,
    ("auth", "oauth"): "use auth.oidc",
    ("auth", "ge_exchange"): "use the hubBearer scheme",
    ("hub", "project"): "list projects under `projects`",
}
_TRANSLATED_SECTIONS = ("auth", "bridge", "hub", "limits", "replies", "reply_poll")
_IGNORED_VARIABLES = {
    "UPDATE_HOOK": "the bridge does not update itself",
}
_EMPTY_MEANS_DEFAULT = (
    "bridge.listen_address",
    "plugin.listen_address",
    "state.database",
    "auth.uat_cache_ttl",
    "timeouts.send_message",
    "timeouts.sse_keepalive",
    "timeouts.push_retry_max",
    "rate_limit.requests_per_sec",
    "rate_limit.burst",
)
_STANDALONE_PLUGIN_PORT = "50051"


def translate_document(document: Any, converter: Converter) -> Any:
    """Rename the Go bridge's keys in `document`, and remove the keys that have no effect."""
    warnings = converter.warnings
    sections = {
        name: normalize_keys(section, name)
        if name in _TRANSLATED_SECTIONS and isinstance(section, dict)
        else section
        for name, section in normalize_keys(document, "").items()
    }
    for (section, key), reason in _IGNORED_KEYS.items():
        if isinstance(sections.get(section), dict) and (value := sections[section].pop(key, None)):
            converter.ignore_value(f"{section}.{key}", value, is_restriction_name)
            warnings.append(f"{section}.{key}: has no effect; {reason}")
    poll = sections.get("reply_poll")
    if isinstance(poll, dict) and str(poll.pop("enabled", "")).lower() in ("false", "no", "off"):
        warnings.append("reply_poll.enabled: has no effect; replies are ordered by reading stored messages")
    _rename_key(sections, ("reply_poll", "concurrency"), ("replies", "concurrent_reads"))
    if not sections.get("reply_poll"):
        sections.pop("reply_poll", None)
    if (groves := sections.pop("groves", None)) and not sections.get("projects"):
        sections["projects"] = groves
    elif groves:
        converter.ignore_value("groves", groves, is_restriction_name)
    _rename_key(sections, ("bridge", "max_subscribers"), ("limits", "streams_per_caller"))
    return sections


def _rename_key(sections: dict[str, Any], old: tuple[str, str], new: tuple[str, str]) -> None:
    """Move the value of `old` to `new`, unless `new` is set or the value is 0 (the Go bridge's default)."""
    if isinstance(sections.get(old[0]), dict):
        value, section = sections[old[0]].pop(old[1], None), sections.get(new[0]) or {}
        if value not in (None, "0") and isinstance(section, dict):
            sections[new[0]] = {new[1]: value} | section


def apply_defaults(snapshot: Snapshot) -> Snapshot:
    empty_keys = [key for key in _EMPTY_MEANS_DEFAULT if not get_setting(snapshot, key)]
    return replace_settings(snapshot, {key: get_setting(Snapshot(), key) for key in empty_keys})


def list_unused_variable_warnings(environ: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: has no effect; {reason}" for name, reason in _IGNORED_VARIABLES.items() if environ.get(name)
    ]


def is_standalone_requested(environ: Mapping[str, str]) -> bool:
    return environ.get("A2A_STANDALONE", "").lower() in ("true", "1")


def build_standalone_document(environ: Mapping[str, str]) -> dict[str, Any]:
    """Build the YAML document from `environ`, for a standalone replica without a configuration file."""
    return {
        "hub": {key: environ.get(f"A2A_HUB_{key.upper()}", "") for key in Hub.__struct_fields__},
        "projects": [{"slug": slug} for slug in environ.get("A2A_PROJECTS", "").replace(",", " ").split()],
    }


def apply_standalone_variables(
    snapshot: Snapshot, environ: Mapping[str, str], warnings: list[str]
) -> Snapshot:
    changes: dict[str, object] = {"state.database": environ.get("DATABASE_URL") or snapshot.state.database}
    if not is_postgres_url(str(changes["state.database"])):
        raise ConfigError("DATABASE_URL", "standalone mode needs it set to a postgresql:// URL")
    for key, path in PUSHED_KEYS.items():
        variable = f"A2A_{key.upper()}"
        if environ.get(variable) and key != "projects_json":
            changes[path] = parse_pushed_value(key, environ[variable], variable)
    if "auth.api_key" in changes:
        changes |= {"auth.api_key_file": "", "auth.api_key_sha256": ""}
    if environ.get("MUX_PORTS") == "true" or environ.get("K_SERVICE"):
        warnings.append("MUX_PORTS: the plugin port cannot share the HTTP port; the Hub must dial GRPC_PORT")
        if environ.get("PORT"):
            changes["bridge.listen_address"] = f":{environ['PORT']}"
    return _apply_plugin_variables(replace_settings(snapshot, changes), environ, warnings)


def _apply_plugin_variables(snapshot: Snapshot, environ: Mapping[str, str], warnings: list[str]) -> Snapshot:
    plugin = snapshot.plugin
    tls = Tls(
        **{
            name: environ.get(f"GRPC_TLS_{name.upper()}") or getattr(plugin.tls, name)
            for name in Tls.__struct_fields__
        }
    )
    id_token, mode = plugin.id_token, environ.get("GRPC_AUTH_MODE", "")
    if mode == "google_id_token":
        subjects = tuple(environ.get("GRPC_AUTH_SUBJECTS", "").replace(",", " ").split())
        id_token = IdToken(audience=environ.get("GRPC_AUTH_AUDIENCE", ""), subjects=subjects)
        if not (id_token.audience and subjects):
            raise ConfigError("GRPC_AUTH_MODE", f"{mode} needs GRPC_AUTH_AUDIENCE and GRPC_AUTH_SUBJECTS")
    elif mode not in ("", "local_dev"):
        raise ConfigError("GRPC_AUTH_MODE", f"{mode!r} cannot be used; write google_id_token or local_dev")
    elif not mode and (environ.get("GRPC_AUTH_AUDIENCE") or environ.get("GRPC_AUTH_SUBJECTS")):
        message = "must be google_id_token, or GRPC_AUTH_AUDIENCE and GRPC_AUTH_SUBJECTS have no effect"
        raise ConfigError("GRPC_AUTH_MODE", message)
    remote = plugin.allow_remote or bool(id_token.audience or tls.client_ca)
    address = plugin.listen_address
    if environ.get("GRPC_PORT") or address == Snapshot().plugin.listen_address:
        address = f"{'' if remote else 'localhost'}:{environ.get('GRPC_PORT') or _STANDALONE_PLUGIN_PORT}"
        if not remote:
            warnings.append(
                "GRPC_AUTH_MODE: the plugin port stays on loopback until this is google_id_token, "
                "GRPC_TLS_CLIENT_CA is set or plugin.allow_remote is true"
            )
    changes = {"listen_address": address, "allow_remote": remote, "tls": tls, "id_token": id_token}
    if users := environ.get("A2A_PLUGIN_ALLOWED_USERS", "").replace(",", " ").split():
        changes["allowed_users"] = tuple(users)
    return replace_settings(snapshot, {f"plugin.{name}": value for name, value in changes.items()})
